"""Input transforms that are meant to undo an attack, from the NRDM paper's section 5.2.

Each works on a batch of images `(batch, height, width, channels)`, and passes gradients straight through.
"""

import abc
import dataclasses
import io
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.ndimage
import skimage.restoration
import tensorflow as tf
from PIL import Image

from tfadv.core import arguments
from tfadv.io.images import to_pillow
from tfadv.threats import ranges
from tfadv.victims.victim import Victim


@dataclasses.dataclass(frozen=True)
class Defense(abc.ABC):
    """Subclass this as a frozen dataclass, with one method in NumPy.

    >>> tfadv.evaluate(model, data, ..., defenses=[tfadv.defenses.JPEG(50)])
    >>> smoothed = tfadv.defenses.JPEG(50, value_range=(0, 255))(images)

    Args:
        value_range: of the images. `evaluate` fills it in.
    """

    value_range: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    @abc.abstractmethod
    def transform(self, image: np.ndarray) -> np.ndarray:
        """Transforms one image, which has been scaled to 0..1."""

    def __call__(self, images: Any) -> tf.Tensor:
        """Transforms a batch, and returns it in the same shape and dtype."""
        images = tf.convert_to_tensor(images)
        arguments.check_images(type(self).__name__, images)
        low, high = map(np.array, ranges.read(self.value_range, needed_by=type(self).__name__))

        def each(batch: np.ndarray) -> np.ndarray:
            results = [self.transform(image).reshape(image.shape) for image in (batch - low) / (high - low)]
            return (np.reshape(results, batch.shape) * (high - low) + low).astype(np.float32)

        x = tf.cast(images, tf.float32)
        ranges.check_inputs(x, (low.tolist(), high.tolist()))
        result = _straight_through(x, tf.numpy_function(each, [tf.stop_gradient(x)], tf.float32, stateful=False))
        return tf.cast(tf.round(result) if images.dtype.is_integer else result, images.dtype)


@dataclasses.dataclass(frozen=True)
class JPEG(Defense):
    """Compresses and decompresses with Pillow, at a `quality` from 1 to 100."""

    quality: int = 75

    def __post_init__(self) -> None:
        arguments.amount("quality", arguments.whole_number("quality", self.quality, 1), 100)

    def transform(self, image: np.ndarray) -> np.ndarray:
        if image.shape[-1] not in (1, 3):
            raise ValueError(f"JPEG needs grey or RGB images, but these have {image.shape[-1]} channels.")
        pixels = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
        to_pillow(pixels).save(file := io.BytesIO(), "JPEG", quality=self.quality)
        return np.asarray(Image.open(file)) / 255


@dataclasses.dataclass(frozen=True)
class TotalVariation(Defense):
    """Total-variation minimisation by scikit-image's split Bregman method. A smaller `weight` smooths more."""

    weight: float = 30

    def __post_init__(self) -> None:
        if not arguments.amount("weight", self.weight):
            raise ValueError("weight must be above 0.")

    def transform(self, image: np.ndarray) -> np.ndarray:
        return skimage.restoration.denoise_tv_bregman(image, self.weight, channel_axis=-1).clip(0, 1)


@dataclasses.dataclass(frozen=True)
class Median(Defense):
    """The median of each `size` by `size` window, mirrored at the borders."""

    size: int = 3

    def __post_init__(self) -> None:
        if arguments.whole_number("size", self.size, 1) % 2 == 0:
            raise ValueError(f"size must be odd, not {self.size}.")

    def transform(self, image: np.ndarray) -> np.ndarray:
        return scipy.ndimage.median_filter(image, (self.size, self.size, 1), mode="mirror")


@dataclasses.dataclass(frozen=True)
class Gaussian(Defense):
    """A Gaussian blur of `sigma` pixels, cut at four times that, and mirrored at the borders."""

    sigma: float = 1.0

    def __post_init__(self) -> None:
        arguments.amount("sigma", self.sigma)

    def transform(self, image: np.ndarray) -> np.ndarray:
        return scipy.ndimage.gaussian_filter(image, (self.sigma, self.sigma, 0), mode="mirror")


_BY_NAME: dict[str, Any] = {"jpeg": JPEG, "tvm": TotalVariation, "median": Median, "gaussian": Gaussian}


def resolve(defense: Any, value_range: Any, sample: np.ndarray) -> tuple[str, Callable[[tf.Tensor], tf.Tensor]]:
    """The name and the function of a `Defense`, of a text such as `"jpeg:50"`, or of any function of a batch."""
    if isinstance(defense, str):
        name, _, setting = defense.lower().partition(":")
        if name not in _BY_NAME or not (setting or "0").replace(".", "", 1).isdecimal():
            raise ValueError(f"A defence is one of {', '.join(_BY_NAME)}, or such as jpeg:50; not {defense!r}.")
        defense = _BY_NAME[name](*[int(setting) if setting.isdecimal() else float(setting)] if setting else [])
    if isinstance(defense, Defense):
        return repr(defense), dataclasses.replace(defense, value_range=value_range)
    if isinstance(defense, type):
        raise TypeError(f"A defence must be an instance, such as {defense.__name__}().")
    function = Victim(defense).snapshot()
    function.prepare(sample)
    return function.name, lambda x: _straight_through(x, function(tf.stop_gradient(x)))


def _straight_through(x: tf.Tensor, transformed: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(tf.ensure_shape(transformed, x.shape)) + (x - tf.stop_gradient(x))
