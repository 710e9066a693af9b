"""Semantic segmentation."""

import dataclasses
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from tfadv.core.tensors import axis_size, count, require
from tfadv.tasks import choices, drawing
from tfadv.tasks.base import NARROW_SIGMA, Task, Terms, attacked_first, check_metric, shares
from tfadv.victims.graph.logits import Model, binary_logits, class_logits


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Segmentation(Task):
    """Outputs are `(batch, height, width, classes)`; a single channel means foreground or not.

    Labels are masks of class indices, with or without a last axis of 1, or one-hot. Outputs of another size are
    resized to the masks bilinearly.

    Args:
        ignore_class: the label of pixels that do not count.
        metric: `"miou"` or `"pixel_accuracy"`.
        from_logits: whether the outputs are logits, and not probabilities. `None` finds out.
    """

    ignore_class: int | None = None
    metric: str = "miou"
    from_logits: bool | None = None

    kind: ClassVar[str] = "segmentation"

    def __post_init__(self) -> None:
        check_metric(self.metric, ("miou", "pixel_accuracy"))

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

    def predict(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.argmax(outputs, -1, tf.int32)

    def pixels(self, outputs: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns logits `(batch, pixels, classes)` and labels `(batch, pixels)`, at the masks' size."""
        if not (outputs.shape[1:3].is_fully_defined() and outputs.shape[1:3] == labels.shape[1:3]):
            outputs = tf.image.resize(outputs, tf.shape(labels)[1:])
        batch = tf.shape(labels)[0]
        return tf.reshape(outputs, [batch, -1, axis_size(outputs, -1)]), tf.reshape(labels, [batch, -1])

    def statistics(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """`(batch, 3, classes)`: the pixels of each class that are right, that are labelled and that are predicted."""
        logits, labels = self.pixels(outputs, labels)
        predicted = tf.where(labels >= 0, tf.argmax(logits, -1, tf.int32), -1)
        right = tf.where(predicted == labels, labels, -1)
        return tf.stack([_areas(part, tf.shape(logits)[-1]) for part in (right, labels, predicted)], 1)

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._metrics(statistics, tf.reduce_sum(statistics, -2) > 0)

    def example_metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        # If absent classes counted, one stray pixel of each would pass for heavy damage.
        return self._metrics(statistics, statistics[..., 1, :] > 0)

    def _metrics(self, statistics: tf.Tensor, counted: tf.Tensor) -> dict[str, tf.Tensor]:
        right, labelled, predicted = tf.unstack(statistics, 3, axis=-2)
        if self.ignore_class is not None:
            counted &= tf.range(tf.shape(right)[-1]) != self.ignore_class
        iou = tf.where(counted, right / (labelled + predicted - right), 0)
        miou = tf.reduce_sum(iou, -1) / tf.cast(count(counted, -1), iou.dtype)
        accuracy = tf.reduce_sum(right, -1) / tf.reduce_sum(labelled, -1)
        return attacked_first({"miou": miou, "pixel_accuracy": accuracy}, self.metric)

    def constant_answer(self, statistics: np.ndarray) -> float:
        """That of calling every pixel the commonest class."""
        areas = statistics[:, 1].sum(0, dtype=np.float64)
        return float(areas.max() / areas.sum() / (np.count_nonzero(areas) if self.metric == "miou" else 1))

    def per_class(self, statistics: np.ndarray) -> dict[int, float]:
        """Each class's IoU, or its share of right pixels if pixel accuracy is attacked."""
        right, labelled, predicted = statistics.sum(0, dtype=np.float64)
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
        return Terms(choices.gap(logits, labels), loss)


def _areas(labels: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """Counts each class in each row of `labels`."""
    batch = tf.shape(labels)[0]
    bins = tf.where(labels >= 0, labels + classes * tf.range(batch)[:, None], -1)
    counts = tf.math.unsorted_segment_sum(tf.ones_like(bins), bins, batch * classes)
    return tf.cast(tf.reshape(counts, [batch, classes]), tf.float32)
