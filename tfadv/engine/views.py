"""Views decide what the model sees on each step. The gradient flows back through them."""

import dataclasses
import math

import tensorflow as tf

from tfadv.core import randomness
from tfadv.core.tensors import axis_size
from tfadv.engine import hardware


class View:
    """The identity, and the base of other views."""

    @property
    def period(self) -> int | None:
        """The number of steps after which the view repeats; `None` if it never does."""
        return 1

    def __call__(self, x: tf.Tensor, step: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        return x

    def pixels(self, images: tf.Tensor) -> tf.Tensor:
        """The most pixels that any step shows of one image."""
        return tf.shape(images)[1] * tf.shape(images)[2]


@dataclasses.dataclass(frozen=True)
class Scales(View):
    """Cycles through square versions of the image with sides of `sizes` pixels.

    A small image is shown at about its own size, rounded up to a multiple of 32. Images of all shapes thus share a
    few compiled programs. An image that is 2 to 5 times as large as the largest of `sizes` gets `detail_sizes`, if
    there are any: models of dense tasks see such an image whole, while nearly every model shrinks a larger one.
    """

    sizes: tuple[int, ...]
    detail_sizes: tuple[int, ...] | None = None

    @property
    def period(self) -> int:
        return math.lcm(len(self.sizes), len(self.detail_sizes or self.sizes))

    def __call__(self, x: tf.Tensor, step: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        side = tf.gather(self._sides(x), step % self.period)
        return resize(x, side, side)

    def pixels(self, images: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(self._sides(images)) ** 2

    def _sides(self, images: tf.Tensor) -> tf.Tensor:
        own = tf.sqrt(tf.cast(super().pixels(images), tf.float32))
        usual, detail = (sizes * (self.period // len(sizes)) for sizes in (self.sizes, self.detail_sizes or self.sizes))
        chosen = tf.where((own > 2 * max(usual)) & (own <= 5 * max(usual)), detail, usual)
        return tf.minimum(chosen, 32 * tf.cast(tf.math.ceil(own / 32), tf.int32))


@dataclasses.dataclass(frozen=True)
class Diverse(View):
    """Input diversity: with this probability, shrinks the image by up to a tenth and pads it back at a random place.

    Reference: Xie et al., "Improving Transferability of Adversarial Examples with Input Diversity", as the NRDM paper
    uses it. The image keeps its size, so that one compiled program serves every step.
    """

    probability: float
    inner: View = dataclasses.field(default_factory=View)

    @property
    def period(self) -> None:
        return None

    def __call__(self, x: tf.Tensor, step: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        if x.shape.rank != 4:
            raise ValueError(f"Input diversity needs images (batch, height, width, channels), not {x.shape}.")
        x = self.inner(x, step, keys)
        chance, shrink, *offsets = tf.unstack(randomness.uniform(keys, step + 1, [4])[..., None, None], 4, axis=1)
        scale = tf.where(chance < self.probability, 1 - 0.1 * shrink, 1.0)
        matrices = []
        for size, offset in zip(tf.unstack(tf.shape(x)[1:3]), offsets, strict=True):
            margin = tf.cast(size, tf.float32) * (1 - scale)
            matrices.append(_resampling(size, size, 1 / scale, -offset * margin / scale))
        return tf.ensure_shape(_resample(x, *matrices), x.shape)

    def pixels(self, images: tf.Tensor) -> tf.Tensor:
        return self.inner.pixels(images)


def resize(images: tf.Tensor, height: tf.Tensor | int, width: tf.Tensor | int) -> tf.Tensor:
    """Antialiased bilinear resizing."""
    if not hardware.current().resize_by_matmul:
        return tf.image.resize(images, tf.stack([height, width]), antialias=True)
    sizes = zip(tf.unstack(tf.shape(images)[1:3]), (height, width), strict=True)
    return _resample(images, *(_resampling(old, new, tf.cast(old / new, tf.float32))[None] for old, new in sizes))


def _resampling(old: tf.Tensor, new: tf.Tensor | int, stride: tf.Tensor, start: tf.Tensor | float = 0.0) -> tf.Tensor:
    """A `(..., new, old)` triangle filter. New samples that fall outside the old ones are 0."""
    length = tf.cast(old, tf.float32)
    centres = start + (tf.range(tf.cast(new, tf.float32))[:, None] + 0.5) * stride
    weights = tf.nn.relu(1 - tf.abs(tf.range(length) + 0.5 - centres) / tf.maximum(stride, 1))
    weights = tf.where((centres > 0) & (centres < length), weights, 0.0)
    return tf.math.divide_no_nan(weights, tf.reduce_sum(weights, -1, keepdims=True))


def _resample(images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    for matrix in (rows, columns):
        batch, height, width, channels = (axis_size(images, axis) for axis in range(4))
        mixed = matrix @ tf.reshape(images, [batch, height, width * channels])
        mixed = tf.reshape(mixed, [batch, tf.shape(matrix)[-2], width, channels])
        images = tf.transpose(mixed, [0, 2, 1, 3])
    return images
