"""Training steps in which each example counts once, however unevenly a batch is split among replicas."""

from typing import Any

import keras
import tensorflow as tf

from tfadv.victims.graph.keras_internals import all_layers


def share(data: Any) -> tuple[Any, Any, Any, tf.Tensor]:
    """Returns this replica's inputs, labels and weights, and the number of its own examples.

    BatchNorm and oneDNN fail on an empty batch, so a replica with no example borrows those of the first replica.
    """
    parts, context = keras.utils.unpack_x_y_sample_weight(data), tf.distribute.get_replica_context()
    count = tf.cast(tf.shape(next(x for x in tf.nest.flatten(parts) if x is not None))[0], tf.float32)
    if context.num_replicas_in_sync > 1:
        own = parts
        first = context.merge_call(lambda strategy, parts: strategy.experimental_local_results(parts)[0], (own,))
        parts = tf.cond(count > 0, lambda: own, lambda: first)
    return *parts, count


def total(value: tf.Tensor) -> tf.Tensor:
    """The sum over all replicas."""
    return tf.distribute.get_replica_context().all_reduce("sum", value)


def weigh(loss: tf.Tensor, count: tf.Tensor, compiled: Any) -> tf.Tensor:
    """This replica's part of the whole batch's loss. Keras divides a mean equally among the replicas instead."""
    if all(getattr(one, "reduction", None) == "sum" for one in tf.nest.flatten(compiled)):
        return loss * tf.cast(count > 0, loss.dtype)
    return loss * tf.cast(tf.distribute.get_strategy().num_replicas_in_sync * count / total(count), loss.dtype)


def average_statistics(model: keras.Layer, count: tf.Tensor) -> None:
    """Gives all replicas the same moving statistics. Keras lets each keep its own, and saves those of the first."""
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        weight = count / total(count)
        for layer in all_layers(model):
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
                for statistic in layer.non_trainable_weights:
                    statistic.assign(total(tf.cast(weight, statistic.dtype) * statistic))
