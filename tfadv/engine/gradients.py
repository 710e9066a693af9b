"""Gradients with respect to the input."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import expand_like, largest

ADVICE = "That hides weakness and is not robustness. Attack the model without that step, or use tfadv.evaluate."


class NoGradientError(ValueError):
    """No path from the input to the score has a gradient."""

    def __init__(self, message: str | None = None) -> None:  # Keras rebuilds errors from their message.
        cause = "the model rounds it, casts it to integers, stops the gradient or leaves TensorFlow"
        super().__init__(message or f"No gradient reaches the input: {cause}. {ADVICE}")


def differentiate(function: Callable[[tf.Tensor], Any], x: tf.Tensor) -> tuple[Any, Callable[[Any], tf.Tensor]]:
    """Returns `function(x)`, and a function that carries a gradient from its first output back to `x`.

    Given a tuple, that function carries one gradient from each output.
    """
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        outputs = function(x)

    def backward(upstream: Any) -> tf.Tensor:
        targets = outputs if isinstance(upstream, tuple) else tf.nest.flatten(outputs)[0]
        return _required(lambda: tape.gradient(targets, x, upstream))

    return outputs, backward


def graph_gradient(score: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """The gradient from the traced operations themselves, without a tape."""
    return _required(lambda: tf.gradients(score, x)[0])


def _required(find: Callable[[], Any]) -> tf.Tensor:
    try:
        gradient = find()
    except LookupError as error:  # TensorFlow raises this for an operation that has no gradient.
        raise NoGradientError from error
    if gradient is None:
        raise NoGradientError
    return tf.convert_to_tensor(gradient)


def finite(gradient: tf.Tensor) -> tf.Tensor:
    """Makes NaN 0, and an infinite entry as large as its example's largest other one."""
    rest = tf.where(tf.math.is_finite(gradient), gradient, 0.0)
    most = expand_like(largest(rest), rest)
    return tf.where(tf.math.is_inf(gradient), tf.sign(gradient) * tf.where(most > 0, most, 1.0), rest)
