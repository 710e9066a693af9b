"""Object detection."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from PIL import Image, ImageDraw

from tfadv.core.tensors import count, require
from tfadv.tasks import average_precision, box_losses, choices, drawing
from tfadv.tasks.average_precision import PER_CLASS, THRESHOLDS
from tfadv.tasks.base import Task, Terms, attacked_first, check_metric
from tfadv.tasks.boxes import Candidates, Detections, Truths, front, pick, resized
from tfadv.tasks.choices import IMPOSSIBLE
from tfadv.threats.images import Warp
from tfadv.victims.graph.box_logits import box_logits
from tfadv.victims.graph.logits import Model

_FORMATS = tuple(prefix + name for prefix in ("", "rel_") for name in ("xyxy", "yxyx", "xywh", "center_xywh"))
_RELATIVE = 1.5  # Coordinates that all lie below this are shares of the image, and not pixels.
_LEAST_NAMED = 128  # A narrower image has no room for class names.


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Detection(Task):
    """Outputs are a dict, of final detections or of candidates. The metrics are COCO's.

    Final detections are `boxes` `(batch, n, 4)`, `scores` `(batch, n)` and `classes` `(batch, n)`. Candidates are
    `boxes` and `scores` `(batch, n, classes)`, and go through non-maximum suppression. Scores are probabilities.

    Labels are `(batch, boxes, 5)`: x1, y1, x2, y2 in input pixels, and the class. A sixth column, if there is one, is 1
    for a crowd. Class -1 marks padding, in labels and in final detections.

    Args:
        metric: `"map"`, over IoU thresholds from 0.5 to 0.95, or `"ap50"`.
        threshold: the score from which a box is one of the model's answers. The metrics also count boxes below it.
        box_format: of the model's boxes: `"xyxy"`, `"yxyx"`, `"xywh"` or `"center_xywh"`, in input pixels. With
            `"rel_"` in front, they are shares of the image's size.
        nms_iou: a candidate suppresses those of its class that overlap it by more. `None`, as for DETR, keeps all.
        min_score: candidates need a higher score.
        max_boxes: how many of an image's candidates are kept. More final detections, or true boxes, are an error.
    """

    metric: str = "map"
    threshold: float = 0.5
    box_format: str = "xyxy"
    nms_iou: float | None = 0.5
    min_score: float = 0.001
    max_boxes: int = 300

    kind: ClassVar[str] = "detection"
    pixel_outputs: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_metric(self.metric, ("map", "ap50"))
        if self.box_format not in _FORMATS:
            raise ValueError(f"box_format must be one of {', '.join(_FORMATS)}, not {self.box_format!r}.")
        if not 0 <= self.min_score < self.threshold < 1:
            raise ValueError("min_score and threshold are probabilities, with 0 <= min_score < threshold < 1.")
        if self.nms_iou is not None and not 0 < self.nms_iou <= 1:
            raise ValueError(f"nms_iou must be above 0 and at most 1, or None to keep all boxes, not {self.nms_iou!r}.")
        if not isinstance(self.max_boxes, int) or self.max_boxes < 1:
            raise ValueError(f"max_boxes must be a whole number of at least 1, not {self.max_boxes!r}.")

    def run(self, model: Model, x: tf.Tensor | None) -> Candidates:
        outputs: Any = model(x)
        _check_layout(outputs)
        boxes, scores = (tf.cast(outputs[name], tf.float32) for name in ("boxes", "scores"))
        logits, classes = box_logits(scores), None
        if scores.shape.rank == 2:  # A row of padding is added, so that there is one even if nothing is found.
            size = tf.shape(scores)[1] + 1
            classes = resized(tf.cast(outputs["classes"], tf.int32), size, -1)
            boxes, scores, logits = (
                tf.where(classes[..., None] >= 0, resized(part, size, fill), fill)
                for part, fill in ((boxes, 0.0), (scores[..., None], 0.0), (logits[..., None], IMPOSSIBLE))
            )
        require(~((scores < 0) | (scores > 1)), "The model's scores must be probabilities. End it with a sigmoid.")
        return Candidates(self._corners(boxes, x), scores, logits, classes)

    def _corners(self, boxes: tf.Tensor, x: tf.Tensor | None) -> tf.Tensor:
        """Keras has such a conversion, but in 3.13 it swaps the image's sides for `rel_center_xywh`."""
        if self.box_format.endswith("yxyx"):
            boxes = tf.gather(boxes, [1, 0, 3, 2], axis=-1)
        if not self.box_format.startswith("rel_"):
            advice = f"box_format='rel_{self.box_format}'"
            require(_in_pixels(boxes), f"The model's boxes all lie within 0..1. Use Detection({advice}).")
        elif x is None:
            raise ValueError("A loss does not see the images, so it needs boxes in pixels.")
        else:
            require(~(tf.reduce_mean(boxes) > _RELATIVE), "The model's boxes are in pixels. Drop rel_ from box_format.")
            boxes *= tf.cast(tf.gather(tf.shape(x), [2, 1, 2, 1]), tf.float32)
        start, end = tf.split(boxes, 2, -1)
        if self.box_format.endswith("center_xywh"):
            start -= end / 2
        if self.box_format.endswith("xywh"):
            end += start
        return tf.concat([start, tf.maximum(end, start)], -1)

    def read_labels(self, labels: tf.Tensor, outputs: Candidates) -> Truths:
        if labels.shape[1:] == [0]:
            labels = tf.zeros([tf.shape(labels)[0], 0, 5])
        if labels.shape.rank != 3 or labels.shape[-1] not in (5, 6):
            raise ValueError(f"Detection labels must be (batch, boxes, 5): x1, y1, x2, y2, class. Got {labels.shape}.")
        labels = resized(tf.cast(labels, tf.float32), tf.shape(labels)[1] + 1, -1)
        (labels,) = pick((labels,), front(labels[..., 4] != -1))
        if outputs.classes is None:
            advice = " Classes count from 0, and -1 marks padding."
            classes = choices.class_indices(labels[..., 4], tf.shape(outputs.scores)[-1], -1, advice)
        else:  # Final detections do not tell how many classes there are.
            classes = tf.cast(labels[..., 4], tf.int32)
            whole = (classes >= -1) & (tf.cast(classes, tf.float32) == labels[..., 4])
            require(whole, "The label {} is not a class, nor -1 for padding.", labels[..., 4][~whole][:1])
        real = classes >= 0
        boxes, crowd = (tf.where(real[..., None], part, 0.0) for part in (labels[..., :4], labels[..., 5:]))
        require(tf.math.is_finite(boxes), "A true box has NaN or infinite coordinates.")
        require(boxes[..., 2:] >= boxes[..., :2], "A true box ends before it begins. Give x1, y1, x2, y2, not sizes.")
        require(~real | tf.reduce_any(boxes != 0, -1), "A true box is all zeros. Give padding the class -1.")
        require(_in_pixels(boxes), "The true boxes all lie within 0..1. Give them in input pixels.")
        require((crowd == 0) | (crowd == 1), "The labels' sixth column marks crowds, and must be 0 or 1.")
        self._check_room(real, "true boxes")
        return box_losses.anchored(outputs, Truths(boxes, classes, tf.reduce_any(crowd > 0, -1)), self.threshold)

    def check_label(self, label: Any) -> np.ndarray:
        boxes = super().check_label(label).astype(np.float32)
        return boxes if boxes.size else np.zeros((0, 5), np.float32)

    def label_shape(self, label: Any) -> tuple[int, ...]:
        return np.shape(label)[1:]

    def stack_labels(self, labels: list[Any]) -> tf.Tensor:
        most = max(1, *map(len, labels))
        padded = [np.pad(boxes, [(0, most - len(boxes)), (0, 0)], constant_values=-1) for boxes in labels]
        return super().stack_labels(padded)

    def label_spec(self, answers: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, None, 5])

    def _check_room(self, real: tf.Tensor, what: str) -> None:
        most = tf.cast(tf.reduce_max(count(real, 1)), tf.int32)
        require(most <= self.max_boxes, f"An image has {{}} {what}. Raise max_boxes from {self.max_boxes}.", most)

    def detections(self, outputs: Candidates) -> Detections:
        """The boxes that the metrics count."""
        boxes, scores = tf.stop_gradient(outputs.boxes), tf.stop_gradient(outputs.scores)
        if outputs.classes is None:
            boxes, scores, classes, kept = tf.image.combined_non_max_suppression(
                boxes[:, :, None], scores, PER_CLASS, self.max_boxes, self.nms_iou or 1.0, self.min_score, False, False
            )
            real = tf.sequence_mask(kept, tf.shape(scores)[1])
            return Detections(boxes, tf.where(real, tf.cast(classes, tf.int32), -1), scores)
        order = tf.math.top_k(scores[..., 0], tf.shape(scores)[1]).indices
        boxes, classes, scores = pick((boxes, outputs.classes, scores[..., 0]), order)
        places = tf.range(tf.shape(classes)[1])
        rank = count((classes[..., None] == classes[:, None]) & (places[:, None] > places), -1)
        real = (classes >= 0) & (rank < PER_CLASS)
        self._check_room(real, "detections")
        return Detections(*pick((boxes, tf.where(real, classes, -1), scores), front(real)))

    def move_labels(self, labels: tf.Tensor, warp: Warp) -> tf.Tensor:
        """A box becomes the one around its moved corners, cut to the image. One that mostly leaves is dropped."""
        rows = tf.cast(labels, tf.float32)
        corners = tf.stack([warp.points(tf.gather(rows, [x, y], axis=2)) for x in (0, 2) for y in (1, 3)])
        low, high = tf.reduce_min(corners, 0), tf.reduce_max(corners, 0)
        first, last = (tf.minimum(tf.nn.relu(end), warp.size) for end in (low, high))
        stays = (tf.reduce_prod(last - first, -1) > tf.reduce_prod(high - low, -1) / 4) & (rows[..., 4] >= 0)
        moved = tf.where(stays[..., None], tf.concat([first, last, rows[..., 4:]], -1), -1.0)
        return tf.cast(tf.round(moved) if labels.dtype.is_integer else moved, labels.dtype)

    def predict(self, outputs: Candidates) -> tf.Tensor:
        """`(batch, max_boxes, 5)`: the boxes whose score reaches the threshold, the best first."""
        boxes, classes, scores = self.detections(outputs)
        shown = (classes >= 0) & (scores >= self.threshold) & tf.reduce_all(boxes[..., 2:] > boxes[..., :2], -1)
        rows = tf.where(shown[..., None], tf.concat([boxes, tf.cast(classes, tf.float32)[..., None]], -1), -1.0)
        return tf.ensure_shape(resized(rows, self.max_boxes, -1), [None, self.max_boxes, 5])

    def statistics(self, outputs: Candidates, labels: Truths) -> tf.Tensor:
        """`(batch, max_boxes, 4)`: each image's record. Records do not add up: `pool` combines them."""
        records = average_precision.record(self.detections(outputs), labels, self.max_boxes)
        return tf.ensure_shape(records, [None, self.max_boxes, 4])

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        """Of each image alone."""
        precisions = average_precision.of_each(statistics)
        return attacked_first({"map": tf.reduce_mean(precisions, -1), "ap50": precisions[:, 0]}, self.metric)

    def pool(self, statistics: np.ndarray) -> dict[str, float]:
        precisions = np.array([*average_precision.of_all(statistics).values()] or [np.full(1, np.nan)])
        return attacked_first({"map": float(precisions.mean()), "ap50": float(precisions[:, 0].mean())}, self.metric)

    def per_class(self, statistics: np.ndarray) -> dict[int, float]:
        precisions = average_precision.of_all(statistics)
        return {index: float(values[: len(self._thresholds)].mean()) for index, values in precisions.items()}

    @property
    def _thresholds(self) -> np.ndarray:
        return THRESHOLDS if self.metric == "map" else THRESHOLDS[:1]

    def loss(self, outputs: Candidates, labels: Truths) -> tf.Tensor:
        return box_losses.training_loss(outputs, labels)

    def terms(self, outputs: Candidates, labels: Truths, targeted: bool) -> Terms:
        return box_losses.terms(outputs, labels, targeted, self.threshold, self._thresholds)

    def draw(self, image: np.ndarray, answer: Any, names: drawing.Names = None) -> np.ndarray:
        picture = Image.fromarray(image)
        pen, width = ImageDraw.Draw(picture), drawing.line_width(picture.size)
        for *box, index in _rows(answer)[::-1].tolist():
            colour = drawing.colour(int(index))
            pen.rectangle(box, outline=colour, width=width)
            if picture.width >= _LEAST_NAMED:
                corner = max(box[0], 0) + width, max(box[1], 0)
                text = drawing.name(int(index), names)
                pen.text(corner, text, "white", font_size=7 + 3 * width, stroke_width=1, stroke_fill="black")
        return np.array(picture)

    def caption(self, answer: Any, names: drawing.Names = None) -> str:
        classes = _rows(answer)[:, 4].tolist()
        number = drawing.counted(len(classes), "box", "boxes")
        return (
            f"{number}: {drawing.listing(dict.fromkeys(classes), names)}" if classes and names is not None else number
        )


def _check_layout(outputs: Any) -> None:
    parts = outputs if isinstance(outputs, Mapping) else {"one tensor": outputs}
    shapes = {name: tf.TensorShape(part.shape) for name, part in parts.items()}
    boxes, scores, classes = (shapes.get(name, tf.TensorShape([])) for name in ("boxes", "scores", "classes"))
    fits = boxes.rank == 3 and boxes[-1] in (4, None) and (scores.rank == 3 or scores.rank == classes.rank == 2)
    if not (fits and scores[:2].is_compatible_with(boxes[:2])):
        raise ValueError(
            "Detection needs a dict of boxes (batch, n, 4) with either scores (batch, n, classes), or scores and "
            f"classes (batch, n). The model returns {', '.join(f'{name} {shape}' for name, shape in shapes.items())}."
        )


def _in_pixels(boxes: tf.Tensor) -> tf.Tensor:
    most = tf.reduce_max(boxes)
    return ~((most > 0) & (most <= _RELATIVE))


def _rows(answer: Any) -> np.ndarray:
    rows = np.asarray(answer, float)[:, :5] if np.size(answer) else np.zeros((0, 5))
    return rows[rows[:, 4] >= 0]
