"""VGG16's 2x2 max pooling."""

from collections.abc import Callable

import tensorflow as tf


def max_pool(x: tf.Tensor, *, xla: bool, smooth: bool = False) -> tf.Tensor:
    """Equals `tf.nn.max_pool2d(x, 2, 2, "VALID")`.

    Args:
        xla: use a form that XLA fuses with its neighbours.
        smooth: give it the gradient of average pooling, which all four inputs share.
    """
    if xla:
        return tf.custom_gradient(lambda x: _fusable(x, smooth))(x)
    return _unfused_smooth(x) if smooth else tf.nn.max_pool2d(x, 2, 2, "VALID")


def _fusable(x: tf.Tensor, smooth: bool) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    batch, height, width, _ = tf.unstack(tf.shape(x))
    rows, columns, channels = height // 2, width // 2, x.shape[-1]
    cells = tf.reshape(x[:, : 2 * rows, : 2 * columns], [batch, rows, 2, columns, 2, channels])
    a, b, c, d = (cells[:, :, row, :, column] for row in (0, 1) for column in (0, 1))
    pooled = tf.maximum(tf.maximum(a, b), tf.maximum(c, d))

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        spread = upstream[:, :, None, :, None]
        if smooth:
            spread = tf.broadcast_to(spread / 4, [batch, rows, 2, columns, 2, channels])
        else:
            winner = tf.where(a == pooled, 0.0, tf.where(b == pooled, 1.0, tf.where(c == pooled, 2.0, 3.0)))
            spread = tf.where(winner[:, :, None, :, None] == tf.reshape(tf.range(4.0), [2, 1, 2, 1]), spread, 0.0)
        spread = tf.reshape(spread, [batch, 2 * rows, 2 * columns, channels])
        return tf.pad(spread, [[0, 0], [0, height % 2], [0, width % 2], [0, 0]])

    return pooled, backward


@tf.custom_gradient
def _unfused_smooth(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    batch, height, width, _ = tf.unstack(tf.shape(x))
    rows, columns = height // 2, width // 2

    # One gather does the work of a broadcast and a pad, which without XLA would each pass over the tensor.
    def backward(upstream: tf.Tensor) -> tf.Tensor:
        places = tf.range(batch)[:, None, None] * rows + (tf.range(height) // 2)[:, None]
        places = places * columns + tf.range(width) // 2
        inside = (tf.range(height) < 2 * rows)[:, None] & (tf.range(width) < 2 * columns)
        pixels = tf.pad(tf.reshape(upstream / 4, [-1, x.shape[-1]]), [[1, 0], [0, 0]])
        return tf.gather(pixels, tf.where(inside, places + 1, 0))

    return tf.nn.max_pool2d(x, 2, 2, "VALID"), backward
