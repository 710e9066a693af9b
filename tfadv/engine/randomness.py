"""Random numbers keyed by a seed and by the example itself, so that batching and resuming do not change them."""

from collections.abc import Callable

import tensorflow as tf


def example_keys(x: tf.Tensor, seeds: tf.Tensor, lengths: tf.Tensor | None = None) -> tf.Tensor:
    """Returns a `(batch, 2)` key: a hash of each example's values, without its padding, and its seed."""
    if lengths is None:
        hashes = tf.fingerprint(x)
    else:
        hashes = tf.map_fn(lambda a: tf.fingerprint(a[0][None, : a[1]])[0], (x, lengths), fn_output_signature=tf.uint8)
    return tf.stack([tf.bitcast(tf.reshape(hashes, [-1, 8]), tf.int64), seeds], 1)


def uniform(keys: tf.Tensor, stream: tf.Tensor | int, shape: tf.Tensor | list[int]) -> tf.Tensor:
    """Draws `(batch, *shape)` numbers in 0..1. Different streams are independent."""
    return _draw(tf.random.stateless_uniform, keys, stream, shape)


def normal(keys: tf.Tensor, stream: tf.Tensor | int, shape: tf.Tensor | list[int]) -> tf.Tensor:
    """Draws `(batch, *shape)` standard normal numbers."""
    return _draw(tf.random.stateless_normal, keys, stream, shape)


def _draw(
    sample: Callable[..., tf.Tensor], keys: tf.Tensor, stream: tf.Tensor | int, shape: tf.Tensor | list[int]
) -> tf.Tensor:
    keys += tf.cast(stream, tf.int64) * [1, 0]
    return tf.map_fn(lambda key: sample(shape, key), keys, fn_output_signature=tf.float32)
