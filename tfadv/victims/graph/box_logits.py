"""The logits behind a detector's scores. Its sigmoid is seldom last: levels are joined, and boxes are picked."""

import inspect

import tensorflow as tf

from tfadv.victims.graph.logits import before_activation

# These operations only pick and move the values of their first input, so they can be applied to logits instead.
_MOVES = ("Identity", "EnsureShape", "Reshape", "Squeeze", "ExpandDims", "Transpose", "Slice", "StridedSlice", "Max")
_PICKS = ("GatherV2", "GatherNd", "ConcatV2", "Pack")


def box_logits(scores: tf.Tensor) -> tf.Tensor:
    """Walks back through the traced graph as far as it can, since a saturated sigmoid passes no gradient."""
    if (known := before_activation(scores)) is not None:
        return known
    op = scores.op if tf.is_symbolic_tensor(scores) and scores.dtype.is_floating else None
    if op is not None and op.type == "Cast":
        return box_logits(op.inputs[0])
    if op is not None and op.type == "TopKV2":  # Saturated scores tie, so the order must stay the model's.
        return tf.gather(box_logits(op.inputs[0]), op.outputs[1], axis=-1, batch_dims=-1)
    if op is not None and op.type in _MOVES + _PICKS:
        return _repeat_on_logits(op)
    scores = tf.cast(scores, tf.float32)
    # Unlike a clip, the small sums keep whatever gradient a saturated score has left.
    return tf.math.log(tf.nn.relu(scores) + 1e-30) - tf.math.log(tf.abs(1 - scores) + 1e-7)


def _repeat_on_logits(op: tf.Operation) -> tf.Tensor:
    first, *others = op.op_def.input_arg
    moved = [box_logits(part) for part in op.inputs[: len(op.inputs) - len(others)]]
    values = [moved if first.number_attr else moved[0], *op.inputs[len(moved) :]]
    function = getattr(tf.raw_ops, op.type)
    names = list(inspect.signature(function).parameters)  # The inputs come first, then the attributes.
    attributes = {name: op.get_attr(name) for name in names if name in op.node_def.attr}
    return function(**dict(zip(names, values, strict=False)), **attributes)
