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


def few(keys: tf.Tensor, stream: tf.Tensor, count: tf.Tensor | int) -> tf.Tensor:
    """Draws `(batch, count)` numbers in 0..1 by hashing (SplitMix64), which for a small count beats a loop."""
    hashes, seeds = tf.unstack(keys[..., None], 2, axis=1)
    counter = tf.cast(stream, tf.int64) * 2**20 + tf.range(tf.cast(count, tf.int64))
    return tf.cast(_shift(_scramble(_scramble(hashes + _scramble(seeds)) + counter), 40), tf.float32) / 2**24


def _scramble(bits: tf.Tensor) -> tf.Tensor:
    bits *= 0x9E3779B97F4A7C15 - 2**64
    for places, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = tf.bitwise.bitwise_xor(bits, _shift(bits, places)) * (factor - 2**64)
    return tf.bitwise.bitwise_xor(bits, _shift(bits, 31))


def _shift(bits: tf.Tensor, places: int) -> tf.Tensor:
    """Shifts right without the sign."""
    return tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, places), 2 ** (64 - places) - 1)


def _draw(
    sample: Callable[..., tf.Tensor], keys: tf.Tensor, stream: tf.Tensor | int, shape: tf.Tensor | list[int]
) -> tf.Tensor:
    keys += tf.cast(stream, tf.int64) * [1, 0]
    return tf.map_fn(lambda key: sample(shape, key), keys, fn_output_signature=tf.float32)
