"""Operations that cut a model's gradient, such as rounding: finding them, and passing a gradient through them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from tfadv.core.tensors import choose, example_axes, largest, spread_over, unit_length
from tfadv.engine.gradients import NoGradientError
from tfadv.victims.graph.operations import functions_of

_STEPS = dict.fromkeys(("Ceil", "Floor", "Rint", "Round", "Sign", "StopGradient", "PreventGradient"), "Identity")
# These cut the gradient too, but their result does not resemble their input, so a gradient of 1 would mean nothing.
_CHOICES = ("ArgMax", "ArgMin", "Bucketize", "FloorDiv")
# These can hide or scramble a gradient. They count only on the input itself, since activations are made of them too.
_BENDS = ("Sqrt", "Pow", "Sin", "Cos", "FloorMod", "Sigmoid", "Tanh")
_ALIKE = 0.5  # A tensor resembles the input if their correlation is at least this strong.


def rounding_as_identity() -> contextlib.AbstractContextManager[None]:
    """Gives a gradient of 1 to the rounding and `stop_gradient` that are traced in the block."""
    return tf.compat.v1.get_default_graph().gradient_override_map(_STEPS)


def straight_through(score: tf.Tensor, x: tf.Tensor, operations: Sequence[tf.Operation], skips: tf.Tensor) -> tf.Tensor:
    """The gradient at the earliest tensor that has one and has the shape of `x`, as if all before it were the identity.

    The examples that are marked in `skips` also get past gradients that are there but mislead. They ignore custom
    gradients, and theirs is taken at the last such tensor that still resembles `x`, which skips a fine ripple.

    Reference: Athalye, Carlini and Wagner's backward pass differentiable approximation.
    """
    # `barred` counts the candidates that come before the last operation which may have no gradient.
    candidates, barrier, barred = [x], 0, 0
    for operation in _downstream([x], operations):
        if _has_custom_gradient(operation):
            custom = ops.get_gradient_function(operation)
            operation._gradient_function = functools.partial(_custom_or_true_gradient, custom, skips)
        barrier = len(candidates) if _may_refuse(operation) else barrier
        if alike := [t for t in operation.outputs if t.dtype.is_floating and _may_match(t.shape, x.shape)]:
            candidates, barred = candidates + alike, barrier
    found = []
    for start in sorted({0, barred}):
        # TensorFlow raises InvalidArgumentError when it differentiates a loop for the second time.
        with contextlib.suppress(LookupError, tf.errors.InvalidArgumentError):
            pairs = zip(candidates[start:], tf.gradients(score, candidates[start:]), strict=True)
            found = [(tensor, gradient) for tensor, gradient in pairs if gradient is not None]
            break
    if not found:
        raise NoGradientError

    chosen, is_settled = tf.zeros_like(x), tf.zeros(tf.shape(x)[:1], tf.bool)
    for pair in reversed(found):
        tensor, gradient = (_like(x, part) for part in pair)
        likeness = _correlation(tensor, x)
        # A step such as `1 - x` turns the gradient round.
        gradient = choose(likeness < -_ALIKE, -gradient, gradient)
        whole = tf.reduce_all(tf.math.is_finite(gradient), example_axes(x)) & (largest(gradient) > 0)
        chosen = choose(~is_settled & (whole | (largest(chosen) == 0)), gradient, chosen)
        is_settled |= skips & whole & (tf.abs(likeness) > _ALIKE)
    return chosen


def _has_custom_gradient(operation: tf.Operation) -> bool:
    """TensorFlow's own swish has one too, which is exact."""
    if operation.type != "IdentityN":
        return False
    result = operation.inputs[0].op
    while result.type == "Identity":
        result = result.inputs[0].op
    return not (result.type == "Mul" and any(factor.op.type == "Sigmoid" for factor in result.inputs))


def _custom_or_true_gradient(custom: Any, skips: tf.Tensor, operation: tf.Operation, *upstream: Any) -> list[Any]:
    """The operation passes on a function's results and its arguments. The true gradient goes through the results."""
    result = upstream[0]
    if not tf.is_tensor(result) or not result.shape.rank:
        return custom(operation, *upstream)
    skipped = result * tf.cast(spread_over(skips, result), result.dtype)
    return [skipped, *custom(operation, result - skipped, *upstream[1:])[1:]]


def _like(x: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    """The tensor in float32, or zeros if it turns out to have another shape than `x`."""
    tensor = tf.cast(tf.convert_to_tensor(tensor), tf.float32)
    fits = tf.reduce_all(tf.shape(tensor) == tf.shape(x))
    flat = tf.pad(tf.reshape(tensor, [-1]), [[0, tf.maximum(tf.size(x) - tf.size(tensor), 0)]])[: tf.size(x)]
    return tf.ensure_shape(tf.where(fits, tf.reshape(flat, tf.shape(x)), 0.0), x.shape)


def _correlation(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    axes = example_axes(first)
    first, second = (unit_length(part - tf.reduce_mean(part, axes, keepdims=True)) for part in (first, second))
    return tf.reduce_sum(first * second, axes)


def has_cut(x: tf.Tensor, operations: Sequence[tf.Operation]) -> bool:
    """Whether some path from `x` loses its gradient. A normalisation's stopped mean or maximum does not count."""

    def cuts(operation: tf.Operation) -> bool:
        source = operation.inputs[0]
        if operation.type in _BENDS or (operation.type == "Cast" and source.dtype.is_bool):
            return _may_match(source.shape, x.shape)
        if _has_custom_gradient(operation):
            return True
        if operation.type == "Cast":
            return source.dtype.is_floating and not operation.outputs[0].dtype.is_floating
        if operation.type in _STEPS:
            return source.op.type not in ("Mean", "Max")
        bodies = (function.graph for function in functions_of(operation))
        return "PyFunc" in operation.type or operation.type in _CHOICES or any(map(holds_cut, bodies))

    def holds_cut(body: Any) -> bool:
        values = [tensor for tensor in body.inputs if tensor.dtype.is_floating or tensor.dtype == tf.variant]
        return any(map(cuts, _downstream(values, body.get_operations())))

    return any(map(cuts, _downstream([x], operations)))


def _downstream(sources: Sequence[tf.Tensor], operations: Sequence[tf.Operation]) -> Iterator[tf.Operation]:
    """The operations that depend on the values of `sources`."""
    reached = {tensor.op for tensor in sources}
    for operation in operations:
        if operation.type not in ("Shape", "Size") and any(tensor.op in reached for tensor in operation.inputs):
            reached.add(operation)
            yield operation


def _may_refuse(operation: tf.Operation) -> bool:
    """Whether the operation has no gradient at all, or holds others that may have none."""
    try:
        ops.get_gradient_function(operation)
    except LookupError:
        return True
    return operation.type.endswith(("While", "If", "Call"))


def _may_match(shape: tf.TensorShape, other: tf.TensorShape) -> bool:
    if shape.rank != other.rank:
        return False
    return all(size is None or size == wanted for size, wanted in zip(shape, other, strict=True))
