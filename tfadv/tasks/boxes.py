"""Batches of boxes `(batch, boxes, 4)`: x1, y1, x2, y2 in pixels. Class -1 marks padding."""

from typing import Any, NamedTuple

import tensorflow as tf


class Candidates(NamedTuple):
    """A model's boxes. Final detections have one score each, for the class that they name."""

    boxes: tf.Tensor
    scores: tf.Tensor  # (batch, n, classes or 1)
    logits: tf.Tensor  # the same, before a final sigmoid
    classes: tf.Tensor | None  # (batch, n), for final detections


class Truths(NamedTuple):
    """Labels, as `Detection` has read them."""

    boxes: tf.Tensor
    classes: tf.Tensor
    crowd: tf.Tensor  # A crowd box need not be found, and detections inside it do not count as false.
    anchors: Any = ()  # This is the candidate that should find each box. Final detections have none.

    @property
    def counted(self) -> tf.Tensor:
        return (self.classes >= 0) & ~self.crowd


class Detections(NamedTuple):
    """The highest score comes first."""

    boxes: tf.Tensor
    classes: tf.Tensor
    scores: tf.Tensor


def overlap(first: tf.Tensor, second: tf.Tensor, crowd: tf.Tensor | bool = False) -> tf.Tensor:
    """The IoU of boxes that broadcast. Where `second` is a crowd, it is the share of `first` that lies inside."""
    (left, top, right, bottom), (x1, y1, x2, y2) = tf.unstack(first, 4, -1), tf.unstack(second, 4, -1)
    width, height = tf.minimum(right, x2) - tf.maximum(left, x1), tf.minimum(bottom, y2) - tf.maximum(top, y1)
    shared, own = tf.nn.relu(width) * tf.nn.relu(height), (right - left) * (bottom - top)
    return tf.math.divide_no_nan(shared, tf.where(crowd, own, own + (x2 - x1) * (y2 - y1) - shared))


def closeness(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """The IoU, continued down to -1 for boxes that lie apart, so that they too have a gradient."""
    apart = tf.maximum(first[..., :2], second[..., :2]) - tf.minimum(first[..., 2:], second[..., 2:])
    span = tf.maximum(first[..., 2:], second[..., 2:]) - tf.minimum(first[..., :2], second[..., :2])
    return overlap(first, second) - tf.reduce_mean(tf.math.divide_no_nan(tf.nn.relu(apart), span), -1)


def front(flags: tf.Tensor) -> tf.Tensor:
    """Indices that put each row's flagged entries first, in order: as many as any row needs, and at least 1."""
    flags = tf.cast(flags, tf.int32)
    return tf.math.top_k(flags, tf.maximum(tf.reduce_max(tf.reduce_sum(flags, 1)), 1)).indices


def pick(parts: tuple[tf.Tensor, ...], indices: tf.Tensor) -> list[tf.Tensor]:
    """The boxes at each image's own indices, from every part."""
    return [tf.gather(part, indices, batch_dims=1) for part in parts]


def resized(x: tf.Tensor, size: tf.Tensor | int, fill: float) -> tf.Tensor:
    """Cuts or pads the axis after the batch."""
    padding = [[0, 0], [0, tf.maximum(size - tf.shape(x)[1], 0)], *[[0, 0]] * (x.shape.rank - 2)]
    return tf.pad(x[:, :size], padding, constant_values=tf.cast(fill, x.dtype))
