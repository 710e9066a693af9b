"""Verification by embeddings, as of faces or voices."""

import dataclasses
import math
import numbers
from typing import ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfadv.core.tensors import axis_size, divide_by, largest, require, unit_length
from tfadv.tasks.base import Task, Terms
from tfadv.tasks.intervals import wilson
from tfadv.victims.graph.logits import Model

_DIRECTIONS = 4  # The search may leave an enrolled vector along so many fixed directions, each way.
_TIE_BREAK = 1e-3  # The gradient gets this share of one of them, since the cosine has none where it is 1.


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Embedding(Task):
    """Outputs are vectors `(batch, size)`, and each label is the enrolled vector that the example is compared with.

    Args:
        threshold: an example is accepted if its cosine with the enrolled vector is at least this.
        impostors: by default the examples are genuine users, and the metric is the share `"accepted"`. If true, each
            label is the vector of someone else, as whom the example tries to pass, and the metric is the share of
            `"impostors_rejected"`. An attack lowers either one.
    """

    threshold: float = 0.6
    impostors: bool = False

    stops_early: ClassVar[bool] = True
    kind: ClassVar[str] = "embedding"
    spatial_labels: ClassVar[bool] = False
    softness: ClassVar[float] = 0.15

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, numbers.Real) or not -1 < float(self.threshold) < 1:
            raise ValueError(f"threshold is a cosine, above -1 and below 1, not {self.threshold!r}.")
        if self.impostors not in (True, False):
            raise ValueError(f"impostors must be True or False, not {self.impostors!r}. Vectors go in the labels.")
        object.__setattr__(self, "threshold", float(self.threshold))

    @property
    def is_right_or_wrong(self) -> bool:
        return True

    @property
    def tries_noise_as_constant(self) -> bool:
        return not self.impostors

    def for_target(self) -> Self:
        if self.impostors:
            raise ValueError("With impostors=True, the vectors to pass as are the labels. Give them without target=.")
        return self

    def run(self, model: Model, x: tf.Tensor | None) -> tf.Tensor:
        outputs = model(x)
        if isinstance(outputs, dict) or outputs.shape.rank < 2 or outputs.shape[-1] == 1:
            raise ValueError("Embedding needs a vector for each example, and not one number or boxes.")
        if any(size != 1 for size in outputs.shape[1:-1]):
            raise ValueError(f"Embedding needs outputs (batch, size), not {outputs.shape}. Pool them in the model.")
        return tf.reshape(outputs, [-1, axis_size(outputs, -1)])

    def read_labels(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        labels, size = tf.reshape(tf.cast(labels, tf.float32), [tf.shape(labels)[0], -1]), tf.shape(outputs)[1]
        given = tf.shape(labels)[1]
        require(given == size, "Each label must be an enrolled vector of {} values, but has {}.", size, given)
        require(tf.math.is_finite(labels) & (largest(labels) > 0)[:, None], "An enrolled vector is 0, NaN or infinite.")
        return unit_length(labels)

    def labels_need_outputs(self, outputs: tf.Tensor) -> bool:
        return outputs.shape[1] is None

    def predict(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs

    def statistics(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        cosine = _cosine(outputs, labels)
        right = tf.cast(cosine < self.threshold if self.impostors else cosine >= self.threshold, tf.float32)
        return tf.stack([right, tf.ones_like(right)], 1)

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"impostors_rejected" if self.impostors else "accepted": statistics[..., 0] / statistics[..., 1]}

    def intervals(self, statistics: np.ndarray) -> dict[str, tuple[float, float]]:
        return {name: wilson(share, len(statistics)) for name, share in self.pool(statistics).items()}

    def constant_answer(self, statistics: np.ndarray) -> float | None:
        """Almost any constant rejects every impostor, so it is no baseline for them."""
        return None if self.impostors else self.total_failure

    def loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return 1 + self._sign * _cosine(outputs, labels)

    def margin(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return self._sign * (_cosine(outputs, labels) - self.threshold)

    def leads(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The accepted vectors form a cone. There is one way into it, but planes that touch it show many ways out."""
        gap = self._gap(outputs, labels)
        if self.impostors:
            return gap
        along, across = _parts(outputs, labels)
        planes = self.threshold * tf.concat([across, -across], 1) - math.sqrt(1 - self.threshold**2) * along
        # Only the gradient is the plane's where its value would pass the gap, which alone decides.
        return tf.concat([gap, planes - tf.stop_gradient(tf.nn.relu(planes - gap + _TIE_BREAK))], 1)

    def terms(self, outputs: tf.Tensor, labels: tf.Tensor, targeted: bool) -> Terms:
        gap = self.margin(outputs, labels)[:, None] if targeted else self._gap(outputs, labels)
        return Terms(gap, tf.ones_like(gap))

    @property
    def _sign(self) -> float:
        """Whether the attacker wants the cosine high or low."""
        return 1.0 if self.impostors else -1.0

    def _gap(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The margin `(batch, 1)`, with a gradient that also shortens the vector, since a short one turns more easily.

        That is the gradient of `label . output - threshold * |output|`, which has the same zeros as the margin.
        """
        margin = self.margin(outputs, labels)[:, None]
        length = tf.reduce_sum(_scaled(outputs) * tf.stop_gradient(unit_length(outputs)), 1, keepdims=True)
        extra = tf.stop_gradient(tf.minimum(margin, 0.0)) * length
        if not self.impostors:
            extra += _TIE_BREAK * _parts(outputs, labels)[1][:, :1]
        return margin + (extra - tf.stop_gradient(extra))


def _cosine(outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.math.l2_normalize(_scaled(outputs), 1) * labels, 1)


def _scaled(outputs: tf.Tensor) -> tf.Tensor:
    """Vectors of length 1, with the length that they were divided by as a constant."""
    outputs = divide_by(outputs, tf.stop_gradient(largest(outputs)))
    return divide_by(outputs, tf.stop_gradient(tf.norm(outputs, axis=1)))


def _parts(outputs: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The scaled outputs' part along the labels, and their parts along fixed directions at right angles to those."""
    directions = tf.random.stateless_normal([tf.shape(labels)[1], _DIRECTIONS], (0, 0), alg="philox")
    outputs, overlaps = _scaled(outputs), labels @ directions
    along = tf.reduce_sum(outputs * labels, 1, keepdims=True)
    lengths = tf.sqrt(tf.maximum(tf.reduce_sum(directions**2, 0) - overlaps**2, 1e-6))
    return along, (outputs @ directions - along * overlaps) / lengths
