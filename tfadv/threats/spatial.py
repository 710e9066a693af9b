"""The threat of a turned camera: rotation, shift and zoom.

Reference: Engstrom, Tran, Tsipras, Schmidt and Madry, "Exploring the Landscape of Spatial Robustness".
"""

import dataclasses
from typing import Any, ClassVar, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments
from tfadv.threats.images import Warp
from tfadv.threats.transformation import Transformation


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True, init=False)
class Spatial(Transformation):
    """The image may be turned and zoomed about its centre, and then shifted. Masks, keypoints and boxes move with it.

    Pixels are interpolated bilinearly, and what comes from outside the image gets the low end of the value range.

    Args:
        rotation: the most degrees, either way.
        shift: the most pixels along each axis.
        scale: the most by which the size may grow or shrink, as a share: 0.1 allows 0.9 to 1.1 times.
        epsilon: multiplies all three, as on the curve.
    """

    rotation: float
    shift: float
    scale: float

    moves_labels: ClassVar[bool] = True
    curve_shares: ClassVar[tuple[float, ...]] = (1 / 4, 1 / 2)

    def __init__(self, rotation: float = 0.0, shift: float = 0.0, scale: float = 0.0, epsilon: float = 1.0) -> None:
        for name, value in {"rotation": rotation, "shift": shift, "scale": scale, "epsilon": epsilon}.items():
            object.__setattr__(self, name, arguments.amount(name, value))
        if not self.dimensions:
            raise ValueError("Spatial allows no change. Give rotation in degrees, shift in pixels, or scale.")
        if self.scale * self.epsilon >= 1:
            raise ValueError(f"scale is a share below 1, such as 0.1 for 0.9 to 1.1 times the size, not {scale}.")

    @property
    @override
    def dimensions(self) -> int:
        return int(np.count_nonzero(self._limits))

    @override
    def settings(self, draws: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """Degrees, pixels to the right and down, and the zoom less 1."""
        return tf.matmul((2 * draws - 1) * epsilon[:, None], np.diag(self._limits)[self._limits > 0])

    @override
    def warp(self, settings: tf.Tensor, x: tf.Tensor) -> Warp:
        return Warp(settings[:, 0], 1 + settings[:, 3], settings[:, 1:3], tf.cast(tf.shape(x)[2:0:-1], tf.float32))

    @override
    def apply(self, x: tf.Tensor, settings: tf.Tensor, keys: tf.Tensor, value_range: Any) -> tf.Tensor:
        black = np.nan_to_num(np.array(value_range[0], "f"), neginf=0)
        return self.warp(settings, x).images(x - black) + black

    @override
    def strength(self, settings: np.ndarray) -> np.ndarray:
        return np.max(np.abs(settings) / np.where(self._limits > 0, self._limits, 1), -1)

    @override
    def caption(self, settings: np.ndarray) -> str:
        degrees, right, down, zoom = (settings + 0.0).tolist()
        parts = f"turned by {degrees:.4g}°", f"shifted by ({right:.4g}, {down:.4g})", f"scaled by {1 + zoom:.4g}"
        return ", ".join(part for part, limit in zip(parts, self._limits[[0, 1, 3]], strict=True) if limit)

    @override
    def describe(self) -> str:
        rotation, shift, _, scale = (self.epsilon * self._limits).tolist()
        parts = {
            f"rotation ±{rotation:.4g}°": rotation,
            f"shift ±{shift:.4g} px": shift,
            f"scale ±{100 * scale:.4g}%": scale,
        }
        return ", ".join(part for part, limit in parts.items() if limit) or "no movement"

    @override
    def explain(self) -> str:
        return f"move the camera, by any mix of {self.describe()}"

    @property
    def _limits(self) -> np.ndarray:
        return np.array([self.rotation, self.shift, self.shift, self.scale], "f")
