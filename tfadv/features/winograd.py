"""A 3x3 convolution with frozen weights, by Winograd's F(4x4, 3x3): a quarter of the multiplications.

Each 6x6 tile of the input is transformed, multiplied with the transformed filters, and transformed back into a 4x4
tile of the output. The transforms are sums of slices, which XLA fuses; without XLA this code is slow.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

# The interpolation points are 0, 1, -1, 2, -2 and infinity.
_INPUT = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_FILTER = np.array([(6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24)]) / 24
_OUTPUT = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


class Filters(NamedTuple):
    forward: tf.Tensor
    backward: tf.Tensor


def transform(kernel: np.ndarray) -> Filters:
    """Prepares a `(3, 3, in, out)` kernel. The gradient is the same convolution with the kernel turned around."""

    def prepare(kernel: np.ndarray) -> tf.Tensor:
        tiles = np.einsum("ia,jb,abcd->ijcd", _FILTER, _FILTER, kernel, optimize=True)
        return tf.constant(tiles.reshape(36, *kernel.shape[2:]).astype(np.float32))

    return Filters(prepare(kernel), prepare(kernel[::-1, ::-1].swapaxes(2, 3)))


def conv2d(x: tf.Tensor, filters: Filters) -> tf.Tensor:
    """Equals `tf.nn.conv2d(x, kernel, 1, "SAME")`, and is differentiable in `x`."""

    @tf.custom_gradient
    def convolve(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        return _convolve(x, filters.forward), lambda upstream: _convolve(upstream, filters.backward)

    return convolve(x)


@tf.custom_gradient
def max_pool(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """2x2 max pooling in a form that XLA fuses with its neighbours. Each of several equal maxima gets the gradient."""
    batch, height, width, _ = tf.unstack(tf.shape(x))
    rows, columns, channels = height // 2, width // 2, x.shape[-1]
    cells = tf.reshape(x[:, : 2 * rows, : 2 * columns], [batch, rows, 2, columns, 2, channels])
    pooled = tf.maximum(
        tf.maximum(cells[:, :, 0, :, 0], cells[:, :, 0, :, 1]), tf.maximum(cells[:, :, 1, :, 0], cells[:, :, 1, :, 1])
    )

    def backward(upstream: tf.Tensor) -> tf.Tensor:
        spread = tf.where(cells == pooled[:, :, None, :, None], upstream[:, :, None, :, None], 0.0)
        spread = tf.reshape(spread, [batch, 2 * rows, 2 * columns, channels])
        return tf.pad(spread, [[0, 0], [0, height % 2], [0, width % 2], [0, 0]])

    return pooled, backward


def _mix(matrix: Sequence[Sequence[int]], parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Multiplies a small constant matrix with stacked `parts`, skipping its zeros and ones."""
    return tf.stack(
        [tf.add_n([part if k == 1 else k * part for k, part in zip(row, parts, strict=True) if k]) for row in matrix]
    )


def _convolve(x: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
    batch, height, width, _ = tf.unstack(tf.shape(x))
    _, channels_in, channels_out = filters.shape
    rows, columns = (height + 3) // 4, (width + 3) // 4
    x = tf.pad(x, [[0, 0], [1, 4 * rows - height + 1], [1, 4 * columns - width + 1], [0, 0]])
    for _ in range(2):  # Along the width; then, with the new axis in front, along the height.
        x = _mix(_INPUT, [x[:, :, start : start - 5 or None : 4] for start in range(6)])
    y = tf.reshape(x, [36, -1, channels_in]) @ filters
    y = tf.reshape(y, [6, 6, batch, rows, columns, channels_out])
    y = _mix(_OUTPUT, tf.unstack(_mix(_OUTPUT, tf.unstack(y)), axis=1))
    y = tf.reshape(tf.transpose(y, [2, 3, 1, 4, 0, 5]), [batch, 4 * rows, 4 * columns, channels_out])
    return tf.ensure_shape(y[:, :height, :width], [None, None, None, channels_out])
