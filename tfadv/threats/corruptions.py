"""The threat of bad weather and a poor camera. Each corruption takes a batch of images in 0..1, and one amount.

The amounts at the five severities are those of ImageNet-C: Hendrycks and Dietterich, "Benchmarking Neural Network
Robustness to Common Corruptions and Perturbations".
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments, randomness
from tfadv.core.tensors import divide_by, largest, put
from tfadv.threats.room import check_finite
from tfadv.threats.transformation import Transformation

_SEVERITIES = 5
_USUAL_SIDE, _LEAST_BLUR = 224, 0.3  # Blur scales with the image's shorter side, down to this share.
_OCTAVES = 6


def _noise(x: tf.Tensor, deviation: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    return x + deviation * randomness.normal(keys, 0, tf.shape(x)[1:])


def _blur(x: tf.Tensor, sigma: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """A Gaussian filter that reaches four sigmas, and repeats the pixels at the edges."""
    sigma *= tf.maximum(tf.cast(tf.reduce_min(tf.shape(x)[1:3]), tf.float32) / _USUAL_SIDE, _LEAST_BLUR)
    reach = tf.floor(4 * sigma + 0.5)
    weights = tf.nn.softmax(-((tf.range(-reach, reach + 1) / sigma) ** 2) / 2)
    kernel, reach = tf.tile(weights[:, None, None], [1, tf.shape(x)[3], 1]), tf.cast(reach, tf.int32)
    for axis in (1, 2):
        length = tf.shape(x)[axis]
        padded = tf.gather(x, tf.clip_by_value(tf.range(-reach, length + reach), 0, length - 1), axis=axis)
        x = tf.nn.depthwise_conv2d(padded, tf.expand_dims(kernel, 2 - axis), [1] * 4, "VALID")
    return x


def _fog(x: tf.Tensor, amounts: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Adds clouds of noise at several scales, each weaker than the last by a factor, and keeps the brightest value."""
    density, factor, clouds = amounts[0], amounts[1], 0.0
    for octave in range(_OCTAVES):
        side = 2 ** (octave + 1) + 1
        grid = tf.reshape(randomness.few(keys, octave, side * side), [-1, side, side, 1])
        clouds += tf.image.resize(grid, tf.shape(x)[1:3]) / factor ** (2 * octave)
    clouds -= tf.reduce_min(clouds, [1, 2], keepdims=True)
    brightest = tf.reduce_max(x, [1, 2, 3], keepdims=True)
    return (x + density * divide_by(clouds, largest(clouds))) * brightest / (brightest + density)


def _brightness(x: tf.Tensor, amount: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    """Raises HSV's value, which keeps hue and saturation."""
    value = tf.reduce_max(x, -1, keepdims=True)
    return tf.where(value > 0, tf.math.divide_no_nan(x, value), 1.0) * tf.minimum(value + amount, 1)


def _contrast(x: tf.Tensor, share: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    return tf.image.adjust_contrast(x, share)


def _pixelation(x: tf.Tensor, share: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    size = tf.shape(x)[1:3]
    small = tf.image.resize(x, tf.maximum(tf.cast(share * tf.cast(size, tf.float32), tf.int32), 1), "area")
    return tf.image.resize(small, size, "nearest")


def _jpeg(x: tf.Tensor, quality: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
    def recode(image: tf.Tensor) -> tf.Tensor:
        return tf.image.adjust_jpeg_quality(image, tf.cast(quality, tf.int32), "INTEGER_ACCURATE")

    return tf.cast(tf.map_fn(recode, tf.cast(tf.round(255 * x), tf.uint8)), tf.float32) / 255


class _Kind(NamedTuple):
    corrupt: Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]
    amounts: Sequence[Any]


KINDS = {
    "noise": _Kind(_noise, (0.08, 0.12, 0.18, 0.26, 0.38)),
    "blur": _Kind(_blur, (1, 2, 3, 4, 6)),
    "fog": _Kind(_fog, ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))),
    "brightness": _Kind(_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": _Kind(_contrast, (0.4, 0.3, 0.2, 0.1, 0.05)),
    "pixelation": _Kind(_pixelation, (0.6, 0.5, 0.4, 0.3, 0.25)),
    "jpeg": _Kind(_jpeg, (25, 18, 15, 10, 7)),
}


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True, init=False)
class Corruptions(Transformation):
    """The image may get any one corruption, at any severity up to the given one. Its `epsilon` is that severity.

    Args:
        severity: from 1 to 5.
        kinds: some of `"noise"`, `"blur"`, `"fog"`, `"brightness"`, `"contrast"`, `"pixelation"` and `"jpeg"`. By
            default, all.
    """

    kinds: tuple[str, ...]

    curve_shares: ClassVar[tuple[float, ...]] = (0.2, 0.4, 0.6, 0.8)  # Rounded down, these give every severity.

    def __init__(self, severity: int = _SEVERITIES, kinds: Sequence[str] | None = None) -> None:
        if arguments.whole_number("severity", severity, 1) > _SEVERITIES:
            raise ValueError(f"severity runs from 1 to {_SEVERITIES}, so it cannot be {severity}.")
        given = [str(kind).lower() for kind in (KINDS if kinds is None else np.ravel(kinds))]
        if not given or not set(given) <= set(KINDS):
            raise ValueError(f"kinds must name some of {', '.join(KINDS)}, not {kinds!r}.")
        object.__setattr__(self, "epsilon", float(severity))
        object.__setattr__(self, "kinds", tuple(kind for kind in KINDS if kind in given))

    @property
    @override
    def dimensions(self) -> int:
        return 2

    @override
    def settings(self, draws: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """The place among `kinds`, and the severity. A severity of 0 changes nothing."""
        severities = tf.math.ceil((1 - draws[:, 1]) * tf.minimum(tf.floor(epsilon), _SEVERITIES))
        return tf.stack([tf.floor(draws[:, 0] * len(self.kinds)), severities], 1)

    @override
    def listed(self) -> dict[str, np.ndarray]:
        severities = range(1, int(self.epsilon) + 1)
        return {kind: np.array([[place, one] for one in severities], "f") for place, kind in enumerate(self.kinds)}

    @override
    def apply(self, x: tf.Tensor, settings: tf.Tensor, keys: tf.Tensor, value_range: Any) -> tf.Tensor:
        low, high = np.array(value_range, "f")
        codes = tf.cast(settings[:, 0] * _SEVERITIES + settings[:, 1], tf.int32) - 1
        present, _ = tf.unique(codes[settings[:, 1] > 0])

        def corrupt_next(index: tf.Tensor, done: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rows = tf.where((codes == present[index]) & (settings[:, 1] > 0))[:, 0]
            part, severity = (tf.gather(x, rows) - low) / (high - low), present[index] % _SEVERITIES

            def branch(kind: _Kind) -> Callable[[], tf.Tensor]:
                return lambda: kind.corrupt(
                    part, tf.constant(kind.amounts, tf.float32)[severity], tf.gather(keys, rows)
                )

            corrupted = tf.switch_case(present[index] // _SEVERITIES, [branch(KINDS[name]) for name in self.kinds])
            return index + 1, put(done, rows, low + tf.ensure_shape(corrupted, part.shape) * (high - low))

        return tf.while_loop(lambda index, _: index < tf.size(present), corrupt_next, (0, x))[1]

    @override
    def strength(self, settings: np.ndarray) -> np.ndarray:
        return settings[..., 1]

    @override
    def caption(self, settings: np.ndarray) -> str:
        return f"{self.kinds[int(settings[0])]} at severity {settings[1]:g}"

    @override
    def usable(self, epsilon: float) -> float:
        return math.floor(epsilon + 1e-6)

    @override
    def with_epsilon(self, epsilon: float) -> "Corruptions":
        return Corruptions(int(epsilon) if epsilon == int(epsilon) else epsilon, self.kinds)  # type: ignore[arg-type]

    @override
    def check_epsilon(self, epsilon: tf.Tensor, width: float) -> None:
        check_finite(width, "corruptions")

    @override
    def check_shape(self, shape: tf.TensorShape) -> None:
        super().check_shape(shape)
        if "jpeg" in self.kinds and shape.rank == 4 and shape[-1] not in (1, 3):
            raise ValueError(f"JPEG needs 1 or 3 channels, not {shape[-1]}. Give kinds= without it.")

    @property
    @override
    def name(self) -> str:
        return f"Corruptions({', '.join(self.kinds)})"

    @override
    def describe(self) -> str:
        return f"corruptions up to severity {self.epsilon:g}"

    @override
    def explain(self) -> str:
        return f"pick any one of {', '.join(self.kinds)}, up to severity {self.epsilon:g} of {_SEVERITIES}"

    @override
    def get_config(self) -> dict[str, Any]:
        return {"severity": int(self.epsilon), "kinds": list(self.kinds)}
