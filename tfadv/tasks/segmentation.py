"""Semantic segmentation."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from tfadv.core import arguments
from tfadv.core.tensors import axis_size, count, require
from tfadv.tasks import choices, drawing
from tfadv.tasks.base import (
    NARROW_SIGMA,
    Task,
    Terms,
    attacked_first,
    check_metric,
    resized_like,
    shares,
    without_defaults,
)
from tfadv.tasks.intervals import bootstrap
from tfadv.threats.images import Warp
from tfadv.victims.graph.logits import Model, binary_logits, class_logits

# The terms take a class's Dice to be at least this, since false pixels still lower the Dice of the whole data set.
_LEAST_DICE = 0.3


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Segmentation(Task):
    """Outputs are `(batch, height, width, classes)`; a single channel means foreground or not.

    Labels are masks of class indices, with or without a last axis of 1, or one-hot. Outputs of another size are
    resized to the masks bilinearly.

    Args:
        ignore_class: the label of pixels that do not count.
        metric: `"miou"`, `"pixel_accuracy"` or `"dice"`.
        from_logits: whether the outputs are logits, and not probabilities. `None` finds out.
        background: the class that Dice leaves out of its mean; `None` keeps all.
        all_metrics: compute Dice even if it is not attacked, as for a `Scorer`.
    """

    ignore_class: int | None = None
    metric: str = "miou"
    from_logits: bool | None = None
    background: int | None = 0
    all_metrics: bool = False

    kind: ClassVar[str] = "segmentation"

    def __post_init__(self) -> None:
        check_metric(self.metric, ("miou", "pixel_accuracy", "dice"))
        if self.background is not None:
            object.__setattr__(self, "background", arguments.whole_number("background", self.background, 0))

    @property
    def on_request(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("miou", "pixel_accuracy") if self.metric == "dice" else ("dice",)

    def reporting(self, names: Sequence[str]) -> Self:
        return dataclasses.replace(self, all_metrics=True) if "dice" in names else self

    def get_config(self) -> dict[str, Any]:
        return without_defaults(self, "background", "all_metrics")

    @property
    def relative_sigma(self) -> tuple[float, float]:
        return NARROW_SIGMA

    def run(self, model: Model, x: tf.Tensor | None) -> tf.Tensor:
        outputs = model(x)
        if outputs.shape.rank != 4:
            raise ValueError(f"Segmentation needs outputs (batch, height, width, classes), not {outputs.shape}.")
        if outputs.shape[-1] == 1:
            return choices.two_classes(binary_logits(outputs, self.from_logits, model, x)[..., 0])
        return class_logits(outputs, self.from_logits)

    def read_labels(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        classes, labels = tf.shape(outputs)[-1], tf.cast(labels, tf.float32)
        if labels.shape.rank not in (3, 4):
            raise ValueError(f"Masks must be (batch, height, width), not {labels.shape}.")
        blank = tf.constant(False)
        if labels.shape.rank == 4:
            depth = tf.shape(labels)[-1]
            require(
                (depth == 1) | ((depth == classes) & tf.reduce_all(tf.reduce_sum(labels, -1) < 1.01)),
                "Masks must hold class indices, or be one-hot over the model's {} classes; colours will not do.",
                classes,
            )
            blank = (depth > 1) & (tf.reduce_max(labels, -1) == 0)
            labels = tf.where(depth == 1, labels[..., 0], tf.cast(tf.argmax(labels, -1), tf.float32))
        advice = " If it marks pixels to skip, pass it as ignore_class=. If it is foreground, make it 1."
        return tf.where(blank, -1, choices.class_indices(labels, classes, self.ignore_class, advice))

    def label_spec(self, answers: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, None, None], answers.dtype)

    def move_labels(self, labels: tf.Tensor, warp: Warp) -> tf.Tensor:
        """What comes from outside the image is ignored if masks can say so, and is background otherwise."""
        is_one_hot = labels.shape.rank == 4 and labels.shape[-1] != 1
        outside = 0 if is_one_hot else (self.background or 0) if self.ignore_class is None else self.ignore_class
        if labels.dtype.is_unsigned and not 0 <= outside <= labels.dtype.max:
            raise ValueError(f"Masks of {labels.dtype.name} cannot hold ignore_class={outside}. Give them as int32.")
        return tf.cast(warp.images(tf.cast(labels, tf.float32), outside, nearest=True), labels.dtype)

    def predict(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.argmax(outputs, -1, tf.int32)

    def pixels(self, outputs: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns logits `(batch, pixels, classes)` and labels `(batch, pixels)`, at the masks' size."""
        outputs, batch = resized_like(outputs, labels), tf.shape(labels)[0]
        return tf.reshape(outputs, [batch, -1, axis_size(outputs, -1)]), tf.reshape(labels, [batch, -1])

    def statistics(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """`(batch, 3, classes)`: the pixels of each class that are right, that are labelled and that are predicted."""
        return _overlaps(*self.pixels(outputs, labels))

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._metrics(statistics, tf.reduce_sum(statistics, -2) > 0)

    def example_metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        # If absent classes counted, one stray pixel of each would pass for heavy damage.
        metrics = self._metrics(statistics, statistics[..., 1, :] > 0)
        if "dice" in metrics:  # An image without foreground has no Dice, but its false pixels lower the data set's.
            metrics["dice"] = tf.where(tf.math.is_nan(metrics["dice"]), metrics["pixel_accuracy"], metrics["dice"])
        return metrics

    def _metrics(self, statistics: tf.Tensor, counted: tf.Tensor) -> dict[str, tf.Tensor]:
        right, labelled, predicted = tf.unstack(statistics, 3, axis=-2)
        if self.ignore_class is not None:
            counted &= tf.range(tf.shape(right)[-1]) != self.ignore_class
        miou = _mean(right / (labelled + predicted - right), counted)
        accuracy = tf.reduce_sum(right, -1) / tf.reduce_sum(labelled, -1)
        metrics = {"miou": miou, "pixel_accuracy": accuracy}
        if self.all_metrics or self.metric == "dice":
            metrics["dice"] = _mean(2 * right / (labelled + predicted), counted & self._foreground(tf.shape(right)[-1]))
        return attacked_first(metrics, self.metric)

    def _foreground(self, classes: tf.Tensor | int) -> tf.Tensor:
        """Whether Dice counts each class."""
        background, ignored = (-1 if index is None else index for index in (self.background, self.ignore_class))
        return (tf.range(classes) != background) & (tf.range(classes) != ignored)

    def _foreground_areas(self, statistics: np.ndarray) -> np.ndarray:
        """The labelled pixels of each image and class, with 0 for the classes that Dice leaves out."""
        return statistics[:, 1] * np.asarray(self._foreground(statistics.shape[-1]))

    def intervals(self, statistics: np.ndarray) -> dict[str, tuple[float, float]]:
        sizes = {"dice": self._foreground_areas(statistics).any(1).sum()}
        return bootstrap(self, statistics, adds_up=type(self).pool is Task.pool, sizes=sizes)

    def constant_answer(self, statistics: np.ndarray) -> float:
        """That of calling every pixel the commonest class that the metric counts."""
        areas = statistics[:, 1].sum(0, dtype=np.float64)
        if self.metric == "dice":
            counted = self._foreground_areas(statistics).sum(0, dtype=np.float64)
            return float(2 * counted.max() / (counted.max() + areas.sum()) / (np.count_nonzero(counted) or 1))
        return float(areas.max() / areas.sum() / (np.count_nonzero(areas) if self.metric == "miou" else 1))

    def per_class(self, statistics: np.ndarray) -> dict[int, float]:
        """Each class's IoU or Dice, or its share of right pixels if pixel accuracy is attacked."""
        right, labelled, predicted = statistics.sum(0, dtype=np.float64)
        if self.metric == "dice":
            return shares(2 * right, (labelled + predicted) * np.asarray(self._foreground(len(right))))
        values = shares(right, labelled + predicted - right if self.metric == "miou" else labelled)
        return {index: value for index, value in values.items() if index != self.ignore_class}

    def draw(self, image: np.ndarray, answer: Any, names: drawing.Names = None) -> np.ndarray:
        mask = np.asarray(Image.fromarray(self._mask(answer)).resize(image.shape[1::-1], Image.Resampling.NEAREST))
        colours = np.array([drawing.colour(index) for index in range(max(mask.max(), 0) + 1)])
        return np.where(mask[..., None] < 0, image, (colours[mask] + image) // 2).astype(np.uint8)

    def caption(self, answer: Any, names: drawing.Names = None) -> str:
        """The classes in the mask, the largest first."""
        mask = self._mask(answer)
        classes, areas = np.unique(mask[mask >= 0], return_counts=True)
        return drawing.listing(classes[np.argsort(-areas, kind="stable")], names)

    def _mask(self, answer: Any) -> np.ndarray:
        """Class indices `(height, width)`, with -1 where a pixel does not count."""
        planes = np.atleast_3d(answer)
        mask = planes[..., 0] if planes.shape[-1] == 1 else np.where(planes.any(-1), planes.argmax(-1), -1)
        return np.where(mask == self.ignore_class, -1, mask.astype(np.int32))

    def loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(choices.cross_entropy(*self.pixels(outputs, labels)), 1)

    def terms(self, outputs: tf.Tensor, labels: tf.Tensor, targeted: bool) -> Terms:
        logits, labels = self.pixels(outputs, labels)
        loss = tf.cast(labels >= 0, tf.float32)
        if self.metric == "miou":  # A pixel of a small class is worth more.
            worth = tf.maximum(_areas(labels, tf.shape(logits)[-1]), 1) ** -0.5
            loss *= tf.gather(worth, tf.maximum(labels, 0), batch_dims=1)
        if self.metric == "dice":
            loss *= self._worth_in_dice(tf.stop_gradient(logits), labels)
        return Terms(choices.gap(logits, labels), loss)

    def _worth_in_dice(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """A wrong pixel lowers its own class's Dice in proportion to `2 - dice`, and its rival's to `dice`."""
        right, labelled, predicted = tf.unstack(_overlaps(logits, labels), 3, axis=1)
        sizes = tf.where(labelled > 0, labelled + predicted, tf.cast(tf.shape(labels)[1], tf.float32))
        dice = tf.maximum(2 * right / sizes, _LEAST_DICE)
        worth = tf.where(self._foreground(tf.shape(logits)[-1]), sizes**-0.5, 0.0)
        rivals = tf.argmax(choices.split(logits, labels)[1], -1, tf.int32)
        missed = tf.gather(worth * (2 - dice), tf.maximum(labels, 0), batch_dims=1)
        return missed + tf.gather(worth * dice, rivals, batch_dims=1)


def _overlaps(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The statistics, from what `pixels` returns."""
    predicted = tf.where(labels >= 0, tf.argmax(logits, -1, tf.int32), -1)
    right = tf.where(predicted == labels, labels, -1)
    return tf.stack([_areas(part, tf.shape(logits)[-1]) for part in (right, labels, predicted)], 1)


def _mean(values: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
    """The mean over the counted classes, or NaN if there is none."""
    return tf.reduce_sum(tf.where(counted, values, 0), -1) / tf.cast(count(counted, -1), values.dtype)


def _areas(labels: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """Counts each class in each row of `labels`."""
    batch = tf.shape(labels)[0]
    bins = tf.where(labels >= 0, labels + classes * tf.range(batch)[:, None], -1)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, batch * classes)
    return tf.cast(tf.reshape(counts, [batch, classes]), tf.float32)
