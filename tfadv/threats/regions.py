"""The part of an input that may change."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import expand_like, require


def combine(x: tf.Tensor, region: Any, lengths: tf.Tensor | None, padding: tf.Tensor | None) -> tf.Tensor | None:
    """Returns ones where `x` may change and zeros elsewhere, or `None` if all of it may.

    The result has a batch axis, and broadcasts to `x`. `padding` is true where the model masks its input.
    """
    parts = []
    if region is not None:
        region = tf.cast(align(tf.cast(region, tf.float32), x.shape) != 0, tf.float32)
        shape = tf.shape(region)
        require((shape == 1) | (shape == tf.shape(x)), "A region of shape {} does not fit {}.", shape, tf.shape(x))
        parts.append(tf.broadcast_to(region, tf.concat([tf.shape(x)[:1], shape[1:]], 0)))
    if lengths is not None:
        parts.append(expand_like(tf.sequence_mask(lengths, tf.shape(x)[1], tf.float32), x))
    if padding is not None:
        parts.append(tf.cast(~padding, tf.float32))
    return math.prod(parts) if parts else None


def align(region: Any, shape: Sequence[int | None]) -> Any:
    """Adds the channel axis, the batch axis or both to a region that lacks them. `shape` is the batch's."""
    channel = [region[..., None]] if len(shape) > 2 else []
    for candidate in (region, region[None], *channel, region[None, ..., None]):
        sizes = zip(candidate.shape, shape, strict=False)
        if len(candidate.shape) == len(shape) and all(a in (1, b, None) or b is None for a, b in sizes):
            return candidate
    raise ValueError(f"A region of shape {region.shape} does not fit inputs of shape {shape}.")
