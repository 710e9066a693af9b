"""Any number of examples through a function that takes one batch size only."""

from typing import Any

import tensorflow as tf

from tfadv.victims.graph.inlining import inline
from tfadv.victims.graph.logits import before_activation, final_activation


def in_batches(trace: Any, arguments: Any) -> Any:
    """Loops a concrete function over `arguments`. A final activation is applied after the loop, where tasks find it."""
    size, total = trace.inputs[0].shape[0], tf.shape(tf.nest.flatten(arguments)[0])[0]
    indices = tf.reshape(tf.minimum(tf.range(-(-total // size) * size), total - 1), [-1, size])
    activations: dict[int, Any] = {}

    def one(chunk: tf.Tensor) -> list[tf.Tensor]:
        batch = tf.nest.map_structure(lambda part: tf.gather(part, chunk), arguments)
        parts = tf.nest.flatten(trace(*batch) if tf.executing_eagerly() else inline(trace, batch))
        for index, part in enumerate(parts):
            if op := final_activation(part):
                activations[index] = tf.nn.softmax if op.type == "Softmax" else tf.sigmoid
                parts[index] = before_activation(part)
        return parts

    dtypes = [tf.float32] * len(tf.nest.flatten(trace.structured_outputs))
    results = []
    for index, stacked in enumerate(tf.map_fn(one, indices, fn_output_signature=dtypes, parallel_iterations=1)):
        joined = tf.reshape(stacked, tf.concat([[-1], tf.shape(stacked)[2:]], 0))[:total]
        joined.set_shape(tf.TensorShape([None]).concatenate(stacked.shape[2:]))
        results.append(activations.get(index, tf.identity)(joined))
    return tf.nest.pack_sequence_as(trace.structured_outputs, results)
