"""Single-person pose estimation from heatmaps."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw

from tfadv.core.tensors import axis_size, require
from tfadv.tasks import drawing
from tfadv.tasks.base import Task, Terms, shares
from tfadv.tasks.choices import IMPOSSIBLE
from tfadv.threats.images import Warp
from tfadv.victims.graph.logits import Model, ranking_logits

# These are the chains of joints in LSP, MPII and COCO, by the number of joints.
_CHAINS = {
    14: ((0, 1, 2, 3, 4, 5), (6, 7, 8, 12, 9, 10, 11), (2, 8), (3, 9), (12, 13)),
    16: ((0, 1, 2, 6, 3, 4, 5), (10, 11, 12, 7, 13, 14, 15), (6, 7, 8, 9)),
    17: ((15, 13, 11, 12, 14, 16), (9, 7, 5, 6, 8, 10), (11, 5, 3, 1, 0, 2, 4, 6, 12)),
}


class Heatmaps(NamedTuple):
    """Outputs, as `Pose` has read them."""

    values: tf.Tensor  # (batch, joints, cells)
    scores: tf.Tensor  # the same, before a final sigmoid or softmax
    centres: tf.Tensor  # (cells, 2): x and y in input pixels
    stride: tf.Tensor  # x and y


class Joints(NamedTuple):
    """Labels, as `Pose` has read them."""

    squared_distance: tf.Tensor  # (batch, joints, cells), in input pixels
    near: tf.Tensor  # (batch, joints, cells): whether a peak there counts as right
    visible: tf.Tensor  # (batch, joints)
    scored: tf.Tensor  # (batch, joints): visible, on a person whose head size is known


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Pose(Task):
    """Outputs are heatmaps `(batch, height, width, joints)` at any stride. A joint lies at its highest cell's centre.

    Labels are `(batch, joints, 3)`: x and y in input pixels, and a visibility that is 0 for a joint that does not
    count. A fourth column, if there is one, holds the head size in pixels.

    Args:
        head: the two joints whose distance is the head size. Where one is not visible, the person is not scored.
        threshold: PCKh counts a joint as right within this many head sizes.
        spread: the standard deviation, in heatmap cells, of the peaks that the model was trained on. Only PGD uses it.
        stride: input pixels for each heatmap cell. `None` takes it from the two sizes.
        skeleton: the pairs of joints to draw as limbs. `None` takes LSP's, MPII's or COCO's for 14, 16 or 17 joints.
    """

    head: tuple[int, int] | None = None
    threshold: float = 0.5
    spread: float = 1.0
    stride: float | None = None
    skeleton: Sequence[Sequence[int]] | None = None

    stops_early: ClassVar[bool] = True
    kind: ClassVar[str] = "pose"

    def __post_init__(self) -> None:
        if self.head is not None and len(set(self.head)) != 2:
            raise ValueError(f"head must name two different joints, not {self.head!r}.")
        if not (self.threshold > 0 and self.spread > 0):
            raise ValueError("threshold and spread must be above 0.")
        if self.skeleton is not None:
            if any(np.shape(limb) != (2,) or min(limb) < 0 for limb in self.skeleton):
                raise ValueError(f"skeleton must hold pairs of joints, counted from 0, not {self.skeleton!r}.")
            object.__setattr__(self, "skeleton", tuple((int(first), int(second)) for first, second in self.skeleton))

    def run(self, model: Model, x: tf.Tensor | None) -> Heatmaps:
        outputs = model(x)
        if outputs.shape.rank != 4:
            raise ValueError(f"Pose needs heatmaps (batch, height, width, joints), not {outputs.shape}.")
        batch, height, width, joints = (axis_size(outputs, axis) for axis in range(4))
        if self.stride is not None:
            stride = tf.fill([2], float(self.stride))
        elif x is None:
            raise ValueError("A loss does not see the images, so it needs Pose(stride=...).")
        else:
            stride = tf.cast(tf.shape(x)[2:0:-1] / tf.stack([width, height]), tf.float32)
        cells = tf.reshape(tf.stack(tf.meshgrid(tf.range(width), tf.range(height)), -1), [-1, 2])
        logits = ranking_logits(outputs)
        values, scores = (
            tf.transpose(tf.reshape(maps, [batch, height * width, joints]), [0, 2, 1])
            for maps in (outputs, outputs if logits is None else logits)
        )
        return Heatmaps(values, scores, (tf.cast(cells, tf.float32) + 0.5) * stride, stride)

    def read_labels(self, labels: tf.Tensor, outputs: Heatmaps) -> Joints:
        if labels.shape.rank != 3 or labels.shape[-1] not in (3, 4):
            raise ValueError(f"Pose labels must be (batch, joints, 3): x, y and visibility. Got {labels.shape}.")
        labels, joints = tf.cast(labels, tf.float32), axis_size(outputs.scores, 1)
        given = axis_size(labels, 1)
        require(given == joints, "The labels have {} joints, but the heatmaps' last axis has {}.", given, joints)
        last = max(itertools.chain([0], *self.skeleton or ()))
        require(last < joints, f"The skeleton names joint {last}, but the model's {{}} are counted from 0.", joints)
        visible = labels[..., 2] > 0
        places = tf.where(visible[..., None], labels[..., :2], 0.0)
        require(tf.math.is_finite(places), "A visible joint has NaN or infinite coordinates.")
        require(
            (tf.reduce_max(places) > 1) | (tf.reduce_max(places) <= 0),
            "The joints all lie within 0..1. Give them in input pixels.",
        )
        if labels.shape[-1] == 4:
            size = tf.reduce_max(tf.where(visible, labels[..., 3], 0.0), 1)
        elif self.head is None:
            raise ValueError("PCKh needs a head size: use Pose(head=(joint, joint)), or give it as a fourth column.")
        else:
            require(max(self.head) < joints, f"head={self.head} names a joint beyond the model's {{}}.", joints)
            first, second = self.head
            size = tf.where(
                visible[:, first] & visible[:, second], tf.norm(places[:, first] - places[:, second], axis=1), 0
            )
        squared = tf.reduce_sum((outputs.centres - places[:, :, None]) ** 2, -1)
        near = squared < (self.threshold * size[:, None, None]) ** 2
        return Joints(squared, near, visible, visible & (size[:, None] > 0))

    def stack_labels(self, labels: list[Any]) -> tf.Tensor:
        """Writes the head size into a fourth column, so that it stays known if a move takes the head out of view."""
        return super().stack_labels([self._with_head_size(np.asarray(joints, np.float32)) for joints in labels])

    def _with_head_size(self, joints: np.ndarray) -> np.ndarray:
        if self.head is None or joints.shape[1:] != (3,) or max(self.head) >= len(joints):
            return joints
        ends = joints[list(self.head)]
        size = np.linalg.norm(ends[0, :2] - ends[1, :2]) if np.all(ends[:, 2] > 0) else 0
        return np.pad(joints, [(0, 0), (0, 1)], constant_values=size)

    def label_spec(self, answers: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([*answers.shape[:-1], 3 if self.head else 4])

    def move_labels(self, labels: tf.Tensor, warp: Warp) -> tf.Tensor:
        """A joint that leaves the image is no longer visible."""
        joints = tf.cast(labels, tf.float32)
        places = warp.points(joints[..., :2])
        is_inside = tf.reduce_all((places >= 0) & (places <= warp.size), -1, keepdims=True)
        visibility, head_size = tf.where(is_inside, joints[..., 2:3], 0.0), joints[..., 3:] * warp.zoom[:, None, None]
        moved = tf.concat([places, visibility, head_size], -1)
        return tf.cast(tf.round(moved) if labels.dtype.is_integer else moved, labels.dtype)

    def predict(self, outputs: Heatmaps) -> tf.Tensor:
        places = tf.gather(outputs.centres, tf.argmax(outputs.scores, -1))
        labels = tf.concat([places, tf.ones_like(places[..., :1])], -1)
        if self.head is None:
            return labels
        # Both ends of the head may fall into one cell, which must not leave the person unscored.
        size = tf.maximum(
            tf.norm(places[:, self.head[0]] - places[:, self.head[1]], axis=1), tf.reduce_max(outputs.stride)
        )
        return tf.concat([labels, size[:, None, None] * labels[..., 2:]], -1)

    def statistics(self, outputs: Heatmaps, labels: Joints) -> tf.Tensor:
        """`(batch, 2, joints)`: whether each joint is right, and whether it counts."""
        right = tf.gather(labels.near, tf.argmax(outputs.scores, -1), batch_dims=2)
        return tf.cast(tf.stack([right & labels.scored, labels.scored], 1), tf.float32)

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        totals = tf.reduce_sum(statistics, -1)
        return {"pckh": totals[..., 0] / totals[..., 1]}

    def per_class(self, statistics: np.ndarray) -> dict[int, float]:
        return shares(*statistics.sum(0, dtype=np.float64))

    def draw(self, image: np.ndarray, answer: Any, names: drawing.Names = None) -> np.ndarray:
        picture = Image.fromarray(image)
        pen, width = ImageDraw.Draw(picture), drawing.line_width(picture.size)
        places = {index: (float(x), float(y)) for index, (x, y, visible, *_) in enumerate(answer) if visible > 0}
        chains = _CHAINS.get(len(answer), ()) if self.skeleton is None else self.skeleton
        for index, limb in enumerate(pair for chain in chains for pair in itertools.pairwise(chain)):
            if places.keys() >= set(limb):
                pen.line([places[joint] for joint in limb], drawing.colour(index), width)
        for joint, place in places.items():
            pen.circle(place, width + 0.5, drawing.colour(joint))
        return np.array(picture)

    def caption(self, answer: Any, names: drawing.Names = None) -> str:
        return drawing.counted(int(np.sum(np.asarray(answer)[:, 2] > 0)), "joint", "joints")

    def loss(self, outputs: Heatmaps, labels: Joints) -> tf.Tensor:
        peaks = tf.exp(-labels.squared_distance / (2 * self.spread**2 * tf.reduce_prod(outputs.stride)))
        return tf.reduce_mean(tf.where(labels.visible, tf.reduce_mean((outputs.values - peaks) ** 2, -1), 0.0), 1)

    def terms(self, outputs: Heatmaps, labels: Joints, targeted: bool) -> Terms:
        """The rival is the best cell outside the PCKh radius (equation 11), and the reference the best one inside."""
        inside = tf.reduce_max(tf.where(labels.near, outputs.scores, IMPOSSIBLE), -1)
        outside = tf.reduce_max(tf.where(labels.near, IMPOSSIBLE, outputs.scores), -1)
        undecided = labels.scored & (inside > IMPOSSIBLE) & (outside > IMPOSSIBLE)
        return Terms(tf.where(undecided, outside - inside, 0.0), tf.cast(undecided, tf.float32))
