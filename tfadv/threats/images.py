"""What the threats on images share: checks of shapes, and moving an image with its labels."""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.core import arguments

_SHORTEST_SIDE = 3


def check_images(shape: tf.TensorShape, name: str) -> None:
    if shape.rank not in (3, 4) or any(side is not None and side < _SHORTEST_SIDE for side in shape[1:3]):
        raise ValueError(
            f"{name} needs images (batch, height, width, channels), and cannot apply to audio or a table. The inputs "
            f"have the shape {shape}."
        )


def by_pixel(values: tf.Tensor) -> tf.Tensor:
    """Sums a batch over its channels, if it has any."""
    return tf.reduce_sum(values, -1) if values.shape.rank > 3 else values


def read_sides(size: Any) -> tuple[int, int]:
    """Reads a height and a width in pixels, or one number for both."""
    sides = [arguments.whole_number("size", side, 1) for side in np.ravel(size).tolist()]
    if len(sides) not in (1, 2):
        raise ValueError(f"size must be (height, width) in pixels, or one number for both, not {size!r}.")
    return sides[0], sides[-1]


class Warp(NamedTuple):
    """For each example, a turn and a zoom about the image's centre, and then a shift.

    Attributes:
        degrees: counterclockwise.
        shift: `(batch, 2)`, to the right and down, in pixels.
        size: the image's width and height. Its top left corner is at (0, 0), so pixels' centres are at halves.
    """

    degrees: tf.Tensor
    zoom: tf.Tensor
    shift: tf.Tensor
    size: tf.Tensor

    def points(self, xy: tf.Tensor) -> tf.Tensor:
        """Where the points `(batch, n, 2)` go."""
        return tf.matmul(xy - self.size / 2, self._matrix, transpose_b=True) + self.size / 2 + self.shift[:, None]

    def images(
        self, x: tf.Tensor, fill: Any = 0.0, *, nearest: bool = False, onto: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Moves float32 images or maps, of any resolution. What comes from outside gets `fill`.

        With `onto`, a height and a width, the result is a canvas of that size, which shares its top left corner.
        """
        if x.shape.rank == 3:
            return self.images(x[..., None], fill, nearest=nearest, onto=onto)[..., 0]
        # The operation asks where each pixel of the result comes from, and counts from the first pixel's centre.
        pixel = self.size / tf.cast(tf.shape(x)[2:0:-1], tf.float32)
        back = tf.transpose(self._matrix, [0, 2, 1]) / self.zoom[:, None, None] ** 2
        origin = (tf.linalg.matvec(back, pixel / 2 - self.size / 2 - self.shift) + self.size / 2) / pixel - 0.5
        rows = tf.concat([back * pixel / pixel[:, None], origin[..., None]], 2)
        moved = tf.raw_ops.ImageProjectiveTransformV3(
            images=x,
            transforms=tf.pad(tf.reshape(rows, [-1, 6]), [(0, 0), (0, 2)]),
            output_shape=tf.shape(x)[1:3] if onto is None else onto,
            fill_value=tf.cast(fill, tf.float32),
            interpolation="NEAREST" if nearest else "BILINEAR",
        )
        return tf.ensure_shape(moved, x.shape if onto is None else [x.shape[0], None, None, x.shape[3]])

    @property
    def _matrix(self) -> tf.Tensor:
        cos, sin = (self.zoom * part(self.degrees * (np.pi / 180)) for part in (tf.cos, tf.sin))
        return tf.stack([tf.stack([cos, sin], 1), tf.stack([-sin, cos], 1)], 1)
