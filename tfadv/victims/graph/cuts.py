"""Operations that cut a model's gradient, such as rounding: finding them, and passing a gradient through them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops

from tfadv.core.tensors import choose, example_axes, largest
from tfadv.engine.gradients import NoGradientError
from tfadv.victims.graph.operations import functions_of

_STEPS = dict.fromkeys(("Ceil", "Floor", "Rint", "Round", "Sign", "StopGradient", "PreventGradient"), "Identity")
# These cut the gradient too, but their result does not resemble their input, so a gradient of 1 would mean nothing.
_CHOICES = ("ArgMax", "ArgMin", "Bucketize", "FloorDiv")


def rounding_as_identity() -> contextlib.AbstractContextManager[None]:
    """Gives a gradient of 1 to the rounding and `stop_gradient` that are traced in the block."""
    return tf.compat.v1.get_default_graph().gradient_override_map(_STEPS)


def straight_through(score: tf.Tensor, x: tf.Tensor, operations: Sequence[tf.Operation]) -> tf.Tensor:
    """The gradient at the earliest tensor that has one and has the shape of `x`, as if all before it were the identity.

    Reference: Athalye, Carlini and Wagner's backward pass differentiable approximation.
    """
    # `barred` counts the candidates that come before the last operation which may have no gradient.
    candidates, barrier, barred = [x], 0, 0
    for operation in _downstream([x], operations):
        barrier = len(candidates) if _may_refuse(operation) else barrier
        if alike := [t for t in operation.outputs if t.dtype.is_floating and _may_match(t.shape, x.shape)]:
            candidates, barred = candidates + alike, barrier
    found = []
    for start in sorted({0, barred}):
        # TensorFlow raises InvalidArgumentError when it differentiates a loop for the second time.
        with contextlib.suppress(LookupError, tf.errors.InvalidArgumentError):
            found = [gradient for gradient in tf.gradients(score, candidates[start:]) if gradient is not None]
            break
    if not found:
        raise NoGradientError

    chosen = tf.zeros_like(x)
    for gradient in reversed(found):
        gradient = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
        fits = tf.reduce_all(tf.shape(gradient) == tf.shape(x))
        gradient = tf.ensure_shape(tf.cond(fits, lambda g=gradient: g, lambda: tf.zeros_like(x)), x.shape)
        whole = tf.reduce_all(tf.math.is_finite(gradient), example_axes(x)) & (largest(gradient) > 0)
        chosen = choose(whole | (largest(chosen) == 0), gradient, chosen)
    return chosen


def has_cut(x: tf.Tensor, operations: Sequence[tf.Operation]) -> bool:
    """Whether some path from `x` loses its gradient. A normalisation's stopped mean or maximum does not count."""

    def cuts(operation: tf.Operation) -> bool:
        source = operation.inputs[0]
        # A power, a custom gradient or a threshold counts only on the input itself: activations are made of them.
        if operation.type in ("Sqrt", "Pow", "IdentityN") or (operation.type == "Cast" and source.dtype.is_bool):
            return _may_match(source.shape, x.shape)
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
