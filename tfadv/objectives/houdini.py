"""The Houdini loss, from Cisse, Adi, Neverova and Keshet, "Houdini: Fooling Deep Structured Visual and Speech
Recognition Models with Adversarial Examples"."""

import math
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tfadv.core.tensors import collected_requirements, divide_by
from tfadv.tasks import Task, resolve
from tfadv.victims.graph.operations import is_traced_for_xla


def houdini(gap: tf.Tensor, loss: tf.Tensor, sigma: tf.Tensor | float = 1.0, *, rescale: bool = False) -> tf.Tensor:
    """Returns `sum(Phi(gap / sigma) * loss)` over the last axis: equation 6, for many units at once.

    Its gradient in `gap` is equation 9, `exp(-(gap / sigma) ** 2 / 2) * loss / (sigma * sqrt(2 * pi))`. `loss` and
    `sigma` count as constants.

    Args:
        gap: the rival's score less the reference's.
        loss: the task loss if the rival wins.
        sigma: the scale of the scores; the paper's is 1.
        rescale: divide each example's gradient by its largest entry. In float32, equation 9 is 0 from a gap of about 13
            sigma. The division is done on logarithms, so the direction survives any gap.
    """
    gap = tf.convert_to_tensor(gap)
    loss, sigma = (tf.stop_gradient(tf.cast(value, gap.dtype)) for value in (loss, sigma))
    return _with_custom_gradient(gap, loss, sigma, rescale)


# TensorFlow never frees a graph in which a custom gradient was defined. Inside a `tf.function` of its own, that is one
# small graph, and not the whole of every attack that is traced.
@tf.function(autograph=False, reduce_retracing=True)
def _with_custom_gradient(gap: tf.Tensor, loss: tf.Tensor, sigma: tf.Tensor, rescale: bool) -> tf.Tensor:
    @tf.custom_gradient
    def function(gap: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        z = gap / sigma

        def backward(upstream: tf.Tensor) -> tf.Tensor:
            log_weights = tf.math.log(loss / (sigma * math.sqrt(2 * math.pi))) - z**2 / 2
            if rescale:
                log_weights -= tf.reduce_max(log_weights, -1, keepdims=True)
            return upstream[..., None] * tf.where(loss > 0, tf.exp(log_weights), 0.0)

        return tf.reduce_sum(loss * tf.math.erfc(-z / math.sqrt(2)) / 2, -1), backward

    return function(gap)


def score_scale(gap: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """The weighted root mean square of each row's gaps, with a last axis of 1; 1 where there is none."""
    gap = tf.where(weights > 0, gap, 0.0)
    scale = tf.sqrt(divide_by(tf.reduce_sum(weights * gap**2, -1), tf.reduce_sum(weights, -1)))
    return tf.where(scale > 0, scale, 1.0)[..., None]


@keras.saving.register_keras_serializable("tfadv")
class HoudiniLoss(keras.losses.Loss):
    """Houdini as a Keras loss: a smooth stand-in, from 0 to 1, for the share of the metric that an example loses.

    >>> model.compile("adam", tfadv.HoudiniLoss(tfadv.tasks.Segmentation(ignore_class=11)))

    Args:
        task: `Classification()` by default.
        sigma: the scale of the scores. `None` takes it from each batch's gaps, so that gradients never vanish.
    """

    def __init__(self, task: Task | None = None, sigma: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if sigma is not None and not sigma > 0:
            raise ValueError(f"sigma must be above 0, not {sigma!r}.")
        self.task, self.sigma = resolve(task), sigma
        if self.task.audio:
            raise ValueError("A Keras loss takes numbers, and not transcripts. Use tfadv.houdini on the task's terms.")

    def call(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        if not is_traced_for_xla():
            return self._loss(y_true, y_pred)
        with collected_requirements() as conditions:
            loss = self._loss(y_true, y_pred)
        return tf.where(
            tf.reduce_all([True, *conditions]), loss, float("nan")
        )  # Keras's losses mark bad labels so too.

    def _loss(self, y_true: tf.Tensor, y_pred: tf.Tensor) -> tf.Tensor:
        outputs = self.task.run(lambda _: y_pred, None)
        labels = self.task.read_labels(y_true, outputs)
        gap, loss = self.task.terms(outputs, labels, targeted=True)
        sigma = self.sigma or score_scale(tf.reshape(gap, [1, -1]), tf.reshape(loss, [1, -1]))
        return houdini(gap, divide_by(loss, tf.reduce_sum(loss, -1)), sigma) * self.task.example_weights(
            outputs, labels
        )

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "task": keras.saving.serialize_keras_object(self.task), "sigma": self.sigma}
