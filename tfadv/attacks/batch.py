"""One call's inputs on their way into an attack's float32, and back."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.core.tensors import require


class Batch(NamedTuple):
    """One call's checked arguments. Every tensor's first axis counts examples, and what was not given is `None`.

    Attributes:
        x: the inputs in float32; `dtype` is the one that they came in.
        keys: decide each example's random numbers.
        others: the model's other inputs.
    """

    x: tf.Tensor
    dtype: tf.DType
    epsilon: tf.Tensor
    keys: tf.Tensor
    others: dict[str, tf.Tensor]
    region: Any = None
    labels: Any = None
    target: Any = None
    level: Any = None
    lengths: Any = None
    start: Any = None
    table: Any = None


def check_epsilon(epsilon: tf.Tensor, x: tf.Tensor, dtype: tf.DType, grid: float | None) -> None:
    """Refuses a budget that inputs of this dtype, stored in steps of `grid`, cannot use or keep."""
    require(tf.math.is_finite(epsilon) & (epsilon >= 0), "epsilon must be finite and at least 0, not {}.", epsilon)
    smallest = tf.reduce_min(tf.where(epsilon > 0, epsilon, np.inf))
    if grid:
        require(
            smallest >= grid,
            f"epsilon={{}} allows no change, since these {dtype.name} inputs are stored in steps of {grid:g}. It "
            "is in the input's own units: 8/255 on images in 0..1 is 8 on images in 0..255.",
            smallest,
        )
    if dtype.size >= 4 and dtype != tf.float32:
        # float32 holds whole numbers up to 2**24, and others to about one part in 2**23.
        most = tf.reduce_max(tf.abs(x))
        require(
            most < 2**24 if dtype.is_integer else most * 2**-23 <= smallest / 100,
            f"Attacks compute in float32, which cannot keep epsilon={{}} on {dtype.name} inputs as large as {{}}. "
            "Subtract an offset from the inputs, and add it back in the model or with preprocess=.",
            smallest,
            most,
        )


def in_dtype_of(inputs: tf.Tensor, adversarial: tf.Tensor, value_range: Any) -> tf.Tensor:
    """Converts a float32 result back."""
    adversarial, dtype = tf.ensure_shape(adversarial, inputs.shape), inputs.dtype
    if dtype.is_integer:
        return tf.cast(adversarial, dtype)
    # For the layers before this one the change is a constant, so their gradient passes through.
    if dtype == tf.float64:  # The change is added to the inputs themselves, whose last digits float32 dropped.
        x, (low, high) = tf.stop_gradient(tf.cast(inputs, tf.float32)), np.array(value_range)
        moved = tf.clip_by_value(inputs + tf.cast(adversarial - x, dtype), low, high)
        return tf.where(adversarial == x, inputs, moved)
    return tf.cast(adversarial, dtype) + (inputs - tf.stop_gradient(inputs))
