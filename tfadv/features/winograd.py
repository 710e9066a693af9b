"""A 3x3 convolution with frozen weights, by Winograd's method: about a quarter of the multiplications.

Overlapping tiles of the input are transformed, multiplied with the transformed filters, and transformed back into 4x4
or 5x5 tiles of the output. The transforms are sums of slices, which XLA fuses. Without XLA they are matmuls.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_POINTS = (0, 1, -1, 2, -2, 0.5)  # The polynomials are evaluated at these points and at infinity.
_STRIP_VALUES = 1_200_000  # The transformed tiles of this many activations fit the cache.


class Convolution:
    """Equals `tf.nn.conv2d(x, kernel, 1, "SAME")`, and is differentiable in `x`.

    Args:
        kernel: `(3, 3, in, out)`.
        full_size: use 5x5 tiles, and work through the image in strips. From about 220 pixels a side that runs a tenth
            faster, but it takes nearly twice as long to compile.
    """

    def __init__(self, kernel: np.ndarray, full_size: bool = False) -> None:
        self._strip_values = _STRIP_VALUES if full_size else None
        self._tile = 5 if full_size else 4
        # The gradient is the same convolution with the kernel turned around.
        self._forward, self._backward = map(self._transform, (kernel, kernel[::-1, ::-1].swapaxes(2, 3)))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def convolve(x: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return self._convolve(x, self._forward), lambda upstream: self._convolve(upstream, self._backward)

        return convolve(x)

    def _transform(self, kernel: np.ndarray) -> tf.Tensor:
        matrix = _matrices(self._tile).filter
        tiles = np.einsum("ia,jb,abcd->ijcd", matrix, matrix, kernel, optimize=True)
        return tf.constant(tiles.reshape(-1, *kernel.shape[2:]).astype(np.float32))

    def _convolve(self, x: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
        y = _traced(self._tile, self._strip_values)(x, filters)
        return tf.ensure_shape(y, [None, None, None, filters.shape[-1]])


class UnfusedConvolution(Convolution):
    """The same for a runtime without XLA, in a few large operations: two gathers around three matmuls."""

    def _transform(self, kernel: np.ndarray) -> tf.Variable:
        # As constants, the filters would be copied into each signature of an export.
        return tf.Variable(super()._transform(kernel), trainable=False)

    def _convolve(self, x: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
        tile, span, matrices = self._tile, self._tile + 2, _matrices(self._tile)
        batch, height, width, _ = tf.unstack(tf.shape(x))
        _, channels_in, channels_out = filters.shape
        rows, columns = -(-height // tile), -(-width // tile)
        x = tf.pad(x, [[0, 0], [1, rows * tile - height + 1], [1, columns * tile - width + 1], [0, 0]])
        image, line = tf.range(batch)[:, None, None], columns * tile + 2

        def mix(matrix: np.ndarray, y: tf.Tensor) -> tf.Tensor:
            return tf.matmul(np.kron(matrix, matrix).astype(np.float32), tf.reshape(y, [span**2, -1]))

        corners = (image * (rows * tile + 2) + tile * tf.range(rows)[:, None]) * line + tile * tf.range(columns)
        cells = tf.range(span)[:, None] * line + tf.range(span)
        y = tf.gather(tf.reshape(x, [-1, channels_in]), tf.reshape(cells, [-1, 1]) + tf.reshape(corners, [-1]))
        y = mix(matrices.output, tf.reshape(mix(matrices.input, y), [span**2, -1, channels_in]) @ filters)
        down, across = tf.range(height)[:, None], tf.range(width)
        cell = down % tile * tile + across % tile
        places = ((cell * batch + image) * rows + down // tile) * columns + across // tile
        return tf.gather(tf.reshape(y, [-1, channels_out]), places)


@functools.cache
def _traced(tile: int, strip_values: int | None) -> Callable[[tf.Tensor, tf.Tensor], tf.Tensor]:
    """One trace serves every layer in both directions, which shortens the first call."""
    specs = [tf.TensorSpec([None] * 4), tf.TensorSpec([(tile + 2) ** 2, None, None])]
    return tf.function(functools.partial(_by_slices, tile, strip_values), input_signature=specs, autograph=False)


def _by_slices(tile: int, strip_values: int | None, x: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
    span, matrices = tile + 2, _matrices(tile)
    batch, height, width, _ = tf.unstack(tf.shape(x))
    _, channels_in, channels_out = tf.unstack(tf.shape(filters))
    values = batch * height * width * tf.maximum(channels_in, channels_out)
    strips = tf.maximum(values // strip_values, 1) if strip_values else 1
    rows, columns = -(-height // (tile * strips)), -(-width // tile)
    padded_height, padded_width = strips * rows * tile, columns * tile
    x = tf.pad(x, [[0, 0], [1, padded_height - height + 1], [1, padded_width - width + 1], [0, 0]])

    def strip(index: tf.Tensor | int) -> tf.Tensor:
        y = tf.slice(x, [0, index * rows * tile, 0, 0], [batch, rows * tile + 2, padded_width + 2, channels_in])
        # The transform runs along the width first, which puts a new axis in front, and then along the height.
        for _ in range(2):
            y = _mix(matrices.input, [y[:, :, start : start + 1 - span or None : tile] for start in range(span)])
        y = tf.reshape(y, [span**2, -1, channels_in]) @ filters
        y = tf.reshape(y, [span, span, batch, rows, columns, channels_out])
        return _mix(matrices.output, tf.unstack(_mix(matrices.output, tf.unstack(y)), axis=1))

    # This loop holds matmuls, which XLA does not slow down as it does convolutions.
    y = tf.map_fn(strip, tf.range(strips), fn_output_signature=tf.float32) if strip_values else strip(0)[None]
    y = tf.reshape(tf.transpose(y, [3, 0, 4, 2, 5, 1, 6]), [batch, padded_height, padded_width, channels_out])
    return y[:, :height, :width]


def _mix(matrix: np.ndarray, parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Multiplies a small constant matrix with stacked `parts`, skipping its zeros and ones."""
    rows = [zip(row, parts, strict=True) for row in matrix.tolist()]
    return tf.stack([tf.add_n([part if k == 1 else k * part for k, part in row if k]) for row in rows])


class _Matrices(NamedTuple):
    input: np.ndarray
    filter: np.ndarray
    output: np.ndarray


@functools.cache
def _matrices(tile: int) -> _Matrices:
    points = _POINTS[: tile + 1]

    def evaluation(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    # Moving the fractions to the filters, which are transformed once, leaves the input short exact factors.
    scale = np.array([*(np.prod([a - b for b in points if b != a]) for a in points), 1])[:, None]
    interpolation = np.round(np.linalg.inv(evaluation(tile + 2)).T * scale, 8)
    return _Matrices(interpolation, evaluation(3) / scale, evaluation(tile).T)
