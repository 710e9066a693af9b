"""Logits from a model that may end in softmax or sigmoid. Gradients through saturated probabilities vanish."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfadv.core.tensors import example_axes, expand_like

type Model = Callable[[tf.Tensor], tf.Tensor]

_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "EnsureShape")
_TINY = float(np.finfo(np.float32).tiny)


def class_logits(outputs: tf.Tensor, from_logits: bool | None) -> tf.Tensor:
    """Scores whose softmax over the last axis is the model's distribution. `None` finds out what `outputs` are."""
    if from_logits:
        return outputs
    if (known := ranking_logits(outputs)) is not None or (known := _before_written_softmax(outputs)) is not None:
        return known
    if (mixed := _log_of_mixture(outputs, "Softmax", tf.nn.log_softmax)) is not None:
        return mixed
    if from_logits is None and _last_operation(outputs) == "BiasAdd":  # Such logits may add up to 1 by chance.
        return outputs
    if from_logits is None:
        plausible = (tf.reduce_min(outputs, -1) >= 0) & (tf.abs(tf.reduce_sum(outputs, -1) - 1) < 0.02)
        return tf.where(expand_like(tf.reduce_all(plausible, example_axes(plausible)), outputs), _log(outputs), outputs)
    return _log(outputs)


def binary_logits(outputs: tf.Tensor, from_logits: bool | None, model: Model, x: tf.Tensor | None) -> tf.Tensor:
    """Scores that are positive where the model says yes."""
    if from_logits:
        return outputs
    if (known := before_activation(outputs)) is not None:
        return known
    if (yes := _log_of_mixture(outputs, "Sigmoid", tf.math.log_sigmoid)) is not None:
        no = _log_of_mixture(outputs, "Sigmoid", lambda logits: tf.math.log_sigmoid(-logits))
        is_mean = tf.abs(tf.exp(yes) + tf.exp(no) - 1) < 1e-3  # The weights of a mean add up to 1.
        return tf.where(is_mean, yes - no, _log(outputs) - _log(1 - outputs))

    def bounded(values: tf.Tensor) -> tf.Tensor:
        return ~tf.reduce_any((values < 0) | (values > 1))

    def bounded_on_extreme_inputs() -> tf.Tensor:
        # Logits can lie in 0..1 by chance, but they do not stay there on inputs this large.
        noise = 1e4 * tf.random.stateless_normal(tf.concat([[2], tf.shape(x)[1:]], 0), (0, 0))
        # The two batches meet the same values of the model's other inputs, so a linear model changes its sign.
        batches = tf.ensure_shape(tf.stack([noise, -noise]), [2, None, *tf.convert_to_tensor(x).shape[1:]])
        return tf.reduce_all(tf.map_fn(lambda batch: bounded(model(batch)), batches, fn_output_signature=tf.bool))

    probabilities = tf.constant(from_logits is False)
    if from_logits is None and x is not None:
        probabilities = tf.cond(bounded(outputs), bounded_on_extreme_inputs, lambda: tf.constant(False))
    return tf.where(probabilities, _log(outputs) - _log(1 - outputs), outputs)


def _log(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, _TINY))


def _source(outputs: tf.Tensor) -> tf.Operation | None:
    """Walks back through the traced graph to the operation that computed these values."""
    if not tf.is_symbolic_tensor(outputs):
        return None
    op = outputs.op
    while op.type in _KEEP_VALUES or (op.type == "StridedSlice" and op.inputs[0].shape[1:] == [1]):
        op = op.inputs[0].op
    return op


def _last_operation(outputs: tf.Tensor) -> str | None:
    return getattr(_source(outputs), "type", None)


def final_activation(outputs: tf.Tensor) -> tf.Operation | None:
    """The softmax or sigmoid that ends the traced model, if one does."""
    return _source(outputs) if _last_operation(outputs) in ("Softmax", "Sigmoid") else None


def before_activation(outputs: tf.Tensor) -> tf.Tensor | None:
    """What went into a final softmax or sigmoid."""
    if (op := final_activation(outputs)) is None:
        return None
    logits = tf.cast(op.inputs[0], tf.float32)
    if op.type == "Softmax":
        logits = tf.nn.log_softmax(logits)
    return tf.ensure_shape(tf.reshape(logits, tf.shape(outputs)), outputs.shape)


def ranking_logits(outputs: tf.Tensor) -> tf.Tensor | None:
    """The same, for outputs whose largest is the answer.

    Sigmoids that have rounded to 1 tie, and the model's owner then gets the first of them, whatever its logit. So the
    values here come from the sigmoids themselves, and only the gradient comes from their logits.
    """
    logits = before_activation(outputs)
    if logits is None or _last_operation(outputs) != "Sigmoid":
        return logits
    values = _log(outputs) - tf.math.log(tf.maximum(1 - outputs, 2**-25))
    return tf.stop_gradient(values) + (logits - tf.stop_gradient(logits))


def _before_written_softmax(outputs: tf.Tensor) -> tf.Tensor | None:
    """The same for a softmax that is spelled out, or that is followed by a logarithm or by a guard against 0 and 1."""
    if not tf.is_symbolic_tensor(outputs):
        return None
    op = outputs.op
    while op.type in ("Identity", "Cast", "Log", "Exp") or _is_guard(op):
        op = op.inputs[0].op
    if op.type == "RealDiv":
        powers, total = op.inputs
        is_softmax = powers.op.type == "Exp" and total.op.type == "Sum" and total.op.inputs[0] is powers
        if not is_softmax or np.ravel(tf.get_static_value(total.op.inputs[1])).tolist() not in (
            [-1],
            [outputs.shape.rank - 1],
        ):
            return None
        op = powers.op
    elif op.type not in ("Softmax", "LogSoftmax"):
        return None
    return tf.nn.log_softmax(tf.cast(op.inputs[0], tf.float32))


def _log_of_mixture(outputs: tf.Tensor, activation: str, log_of: Model) -> tf.Tensor | None:
    """The logarithm of a weighted sum of softmaxes or sigmoids, as an ensemble gives. It is built from their logits."""
    if not tf.is_symbolic_tensor(outputs):
        return None
    op = outputs.op
    if op.type == activation:
        return log_of(tf.cast(op.inputs[0], tf.float32))

    def log(part: tf.Tensor) -> tf.Tensor | None:
        return _log_of_mixture(part, activation, log_of)

    if op.type in ("Identity", "Cast"):
        return log(op.inputs[0])
    if op.type in ("Mul", "RealDiv"):
        first, second = op.inputs
        for part, factor in [(first, second), (second, first)] if op.type == "Mul" else [(first, second)]:
            weight = tf.get_static_value(factor) if factor.shape.rank == 0 else None
            if weight is not None and weight > 0 and (found := log(part)) is not None:
                return found + float(np.log(float(weight))) * (1 if op.type == "Mul" else -1)
        return None
    is_stack = op.type in ("Mean", "Sum") and op.inputs[0].op.type == "Pack" and not op.get_attr("keep_dims")
    if is_stack and np.ravel(tf.get_static_value(op.inputs[1])).tolist() == [op.inputs[0].op.get_attr("axis")]:
        parts = list(op.inputs[0].op.inputs)
    elif op.type in ("AddV2", "AddN"):
        parts = list(op.inputs)
    else:
        return None
    logs = [log(part) for part in parts]
    if any(found is None or not found.shape.is_compatible_with(outputs.shape) for found in logs):
        return None
    return tf.reduce_logsumexp(tf.stack(logs), 0) - (float(np.log(len(logs))) if op.type == "Mean" else 0.0)


def _is_guard(op: tf.Operation) -> bool:
    if op.type not in ("AddV2", "Maximum", "Minimum") or op.inputs[1].shape.rank != 0:
        return False
    limit = tf.get_static_value(op.inputs[1])
    return limit is not None and bool(limit > 0.9 if op.type == "Minimum" else 0 <= limit < 1e-3)
