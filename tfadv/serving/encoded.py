"""Attacking an image file in a graph: decoding, the way to the attack's units and back, and PNG."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfadv.core.tensors import require
from tfadv.io.images import MAX_PIXELS
from tfadv.serving.exif import upright
from tfadv.serving.interface import Exportable
from tfadv.threats.allowed import AllowedSet
from tfadv.victims.graph.operations import after_checks

_TOLERANCE = 1 + 1e-6  # 8 / 255 is eight levels, however it was rounded.


def takes_files(attack: Exportable, spec: tf.TensorSpec) -> bool:
    """Whether the attack's input, which has this spec, can come from an image file."""
    return (
        spec.shape.rank == 4
        and spec.shape[-1] in (1, 3)
        and bool(np.all((_level(attack) > 0) & (_level(attack) < np.inf)))
    )


def changes_files(attack: Exportable) -> bool:
    """Whether the budget is at least one of a file's 255 levels."""
    return attack.threat.epsilon == 0 or attack.threat.epsilon * _TOLERANCE >= _level(attack).min()


def attack_file(
    attack: Exportable, run: Callable[[tf.Tensor], tf.Tensor], file: tf.Tensor, shape: tf.TensorShape
) -> tf.Tensor:
    """Returns a PNG of what `run` makes of a batch of this `shape` that holds the file's image."""
    too_small = (
        f"epsilon={attack.threat.epsilon:g} is less than a level of an 8-bit file. Use the signature serving_default."
    )
    require(tf.constant(changes_files(attack)), too_small)
    pixels, alpha = _decode(file, shape[1:])
    if not all(np.all(np.equal(end, usual)) for end, usual in zip(attack.value_range, (0, 255), strict=True)):
        run = _in_levels(attack, run)
    attacked = run(pixels[None])[0] if changes_files(attack) else pixels
    return tf.io.encode_png(tf.concat([attacked, alpha], -1), compression=1)  # Perturbed pixels hardly compress.


def to_file(attack: Exportable, image: tf.Tensor) -> tf.Tensor:
    """A PNG of an image in the attack's units."""
    levels = (tf.cast(image, tf.float32) - attack.value_range[0]) / _level(attack)
    return tf.io.encode_png(tf.saturate_cast(tf.round(levels), tf.uint8))


def _level(attack: Exportable) -> np.ndarray:
    low, high = np.array(attack.value_range)
    return (high - low) / 255


def _decode(file: tf.Tensor, shape: tf.TensorShape) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the colours, and the alpha channel or an empty one."""
    # This op reads PNG and GIF too. Its default arithmetic for JPEG differs from Pillow's by several levels.
    image = upright(tf.io.decode_jpeg(file, dct_method="INTEGER_ACCURATE"), file)
    height, width, channels = tf.unstack(tf.shape(image))
    require(
        height * width <= MAX_PIXELS, f"An image has {{}} x {{}} pixels; the limit is {MAX_PIXELS:,}.", width, height
    )
    size = tf.stack([shape[0] or height, shape[1] or width])
    message = "An image is {} pixels high and wide, but this model takes {}. Resize it first."
    require(tf.shape(image)[:2] == size, message, tf.shape(image)[:2], size)
    image = after_checks(image)
    colours = tf.where(channels < 3, 1, 3)
    pixels = tf.ensure_shape(tf.gather(image, tf.range(3) % colours, axis=-1), [None, None, 3])
    if shape[-1] == 1:  # These are Pillow's weights, which leave grey as it is.
        grey = tf.reduce_sum(tf.cast(pixels, tf.float32) * [0.299, 0.587, 0.114], -1, keepdims=True)
        pixels = tf.saturate_cast(tf.round(grey), tf.uint8)
    return tf.ensure_shape(pixels, shape), image[..., colours:]


def _in_levels(attack: Exportable, run: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    """Spreads 0..255 over the value range, and rounds the result to levels that are still within the budget."""
    level = _level(attack)

    def run_in_levels(pixels: tf.Tensor) -> tf.Tensor:
        clean = tf.cast(pixels, tf.float32)
        x = clean * level + attack.value_range[0]
        # Channels may differ in the size of a level. Counting in the largest keeps all of them within the budget.
        epsilon = tf.constant([attack.threat.epsilon * _TOLERANCE / level.max()], tf.float32)
        allowed = AllowedSet(attack.threat, clean, epsilon, (0, 255), grid=1.0)
        return tf.cast(allowed.snap(allowed.project(clean + (run(x) - x) / level)), tf.uint8)

    return run_in_levels
