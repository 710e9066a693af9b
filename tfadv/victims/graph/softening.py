"""Softened gradients. The model's outputs stay exact, but a unit that is nearly active shows the way to activate it."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import example_axes, spread_over

_RECTIFIERS, _S_SHAPES = ("Relu", "Relu6", "LeakyRelu"), ("Sigmoid", "Tanh")
_EXACT = 1e-9  # A width of this share of a layer's scale gives the exact gradient.
_STRETCH = 4.0  # An S-shaped activation is stretched until this many widths fit into its steep part.


def soften(operations: Sequence[tf.Operation], width: tf.Tensor, *, saturated_too: bool = False) -> None:
    """Makes `tf.gradients` use a smooth step for the slope of each rectifier among these operations.

    Args:
        width: of that step, for each example, as a share of the root mean square of the layer's input.
        saturated_too: also stretch the slopes of sigmoids and tanh, which are 0 where those have saturated.
    """
    kinds = _RECTIFIERS + _S_SHAPES if saturated_too else _RECTIFIERS
    for operation in operations:
        if operation.type in kinds and operation.inputs[0].shape.rank:
            operation._gradient_function = functools.partial(_gradient, width)


def _gradient(width: tf.Tensor, operation: tf.Operation, upstream: tf.Tensor) -> tf.Tensor:
    x, leak = operation.inputs[0], operation.get_attr("alpha") if operation.type == "LeakyRelu" else 0.0
    backward = _backward(operation.type, leak, x.dtype, x.shape.rank)
    return tf.ensure_shape(backward(tf.convert_to_tensor(upstream), x, width), x.shape)


@functools.cache
def _backward(kind: str, leak: float, dtype: tf.DType, rank: int) -> Any:
    """One function serves all layers of a kind, which keeps a deep model quick to trace."""
    layer = tf.TensorSpec([None] * rank, dtype)

    @tf.function(
        input_signature=[layer, layer, tf.TensorSpec([None])],
        autograph=False,
        experimental_attributes={"_noinline": True},
    )
    def backward(upstream: tf.Tensor, x: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
        def softened() -> tf.Tensor:
            return upstream * tf.cast(_slope(kind, leak, tf.cast(x, tf.float32), width), dtype)

        if kind != "Relu":
            return softened()
        return tf.cond(tf.reduce_any(width > 0), softened, lambda: tf.raw_ops.ReluGrad(gradients=upstream, features=x))

    return backward


def _slope(kind: str, leak: float, x: tf.Tensor, width: tf.Tensor) -> tf.Tensor:
    width = (spread_over(width, x) + _EXACT) * tf.sqrt(tf.reduce_mean(tf.square(x), example_axes(x), keepdims=True))
    if kind in _S_SHAPES:
        stretch, factor = tf.maximum(_STRETCH * width, 1.0), 2.0 if kind == "Tanh" else 1.0  # tanh is a scaled sigmoid.
        return factor**2 * tf.sigmoid(factor * x / stretch) * tf.sigmoid(-factor * x / stretch) / stretch
    sharpness = tf.math.reciprocal_no_nan(width)
    slope = tf.sigmoid(x * sharpness)
    if kind == "Relu6":
        return slope - tf.sigmoid((x - 6) * sharpness)
    return slope + leak * (1 - slope) if leak else slope
