"""One picture for all images, which is pasted at random.

Reference: Brown, Mané, Roy, Abadi and Gilmer, "Adversarial Patch".
"""

import os
from collections.abc import Sequence
from typing import Any, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.batch import Batch
from tfadv.core import arguments, randomness
from tfadv.engine.loop import Outcome
from tfadv.io import images
from tfadv.threats import Patch, ranges
from tfadv.threats.images import Warp


@keras.saving.register_keras_serializable("tfadv")
class Sticker(Attack):
    """Pastes a picture at a random place, size, angle and light. `train_sticker` makes one that breaks a model.

    Its threat is the `Patch` that holds the picture at any of those sizes and angles.

    Args:
        picture: `uint8` pixels `(height, width, channels)`. They are scaled to the value range.
        rotation: the most degrees, either way.
        scale: the most by which the size may grow or shrink, as a share.
        light: the most by which the brightness may, as a share.
        **kwargs: `value_range` and `seed`, as for `Attack`.
    """

    def __init__(
        self, picture: Any, *, rotation: float = 20.0, scale: float = 0.2, light: float = 0.2, **kwargs: Any
    ) -> None:
        pixels = np.atleast_3d(picture)
        if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not np.array_equal(pixels, pixels.astype(np.uint8)):
            raise ValueError("picture must be (height, width, 1 or 3 channels), with whole numbers in 0..255.")
        limits = (
            arguments.amount("rotation", rotation, 180),
            *(arguments.amount(name, value, 0.9) for name, value in (("scale", scale), ("light", light))),
        )
        extent = _extent(pixels.shape[:2], *limits[:2])
        super().__init__(steps=1, threat=Patch(extent), **kwargs)
        ranges.read(self.value_range, needed_by="A sticker")
        self._pixels, self._limits, self._extent = pixels.astype(np.uint8), np.array(limits), np.array(extent)

    @property
    def picture(self) -> np.ndarray:
        """The `uint8` pixels."""
        return self._pixels.copy()

    def with_picture(self, picture: Any) -> "Sticker":
        """A sticker with the same settings and another picture. Of the same size, it lands on the same places."""
        return self.from_config({**self.get_config(), "picture": picture, "name": None})

    def save_png(self, path: str | os.PathLike[str]) -> None:
        """Writes the picture, pixel for pixel."""
        images.write_png(path, images.Picture(self._pixels))

    def paste(self, picture: tf.Tensor, x: tf.Tensor, keys: tf.Tensor) -> tf.Tensor:
        """Pastes a float picture in 0..1 on float32 images, with a gradient. `keys` decide where and how."""
        if x.shape.rank == 3:
            return self.paste(picture, x[..., None], keys)[..., 0]
        draws, (low, high) = randomness.few(keys, 0, 5), np.array(self.value_range, "f")
        degrees, zoom, light = tf.unstack((2 * draws[:, :3] - 1) * self._limits.astype("f"), axis=1)
        size, extent = (np.array(sides[1::-1], "f") for sides in (picture.shape, self._extent))
        corner = tf.floor(draws[:, 3:] * (tf.cast(tf.shape(x)[2:0:-1], tf.float32) - extent + 1))
        lit = tf.minimum(picture * (1 + light[:, None, None, None]), 1)
        # The last channel is the sticker's opacity, which fades at its edges as the colours do.
        warp = Warp(degrees, 1 + zoom, corner + (extent - size) / 2, tf.constant(size))
        placed = warp.images(tf.concat([lit, tf.ones_like(lit[..., :1])], -1), onto=tf.shape(x)[1:3])
        return tf.ensure_shape(x + placed[..., :-1] * (high - low) - placed[..., -1:] * (x - low), x.shape)

    def get_config(self) -> dict[str, Any]:
        config = {key: value for key, value in super().get_config().items() if key not in ("threat", "steps")}
        limits = dict(zip(("rotation", "scale", "light"), self._limits.tolist(), strict=True))
        # The pixels are stored as weights, so the config needs only their shape.
        return {**config, **limits, "picture": {"shape": list(self._pixels.shape)}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Sticker":
        picture = config["picture"]
        return cls(**{**config, "picture": np.zeros(picture["shape"]) if isinstance(picture, dict) else picture})

    def save_own_variables(self, store: Any) -> None:
        store["picture"] = self._pixels

    def load_own_variables(self, store: Any) -> None:
        self._pixels = np.asarray(store["picture"])
        self.forget_traces()

    @override
    def check_shape(self, inputs: tf.Tensor) -> None:
        if inputs.shape.rank not in (3, 4) or self._pixels.shape[2] not in (1, *inputs.shape[3:]):
            raise ValueError(f"This sticker needs images with {self._pixels.shape[2]} channels, not {inputs.shape}.")
        if any(whole is not None and side > whole for side, whole in zip(self._extent, inputs.shape[1:3], strict=True)):
            raise ValueError(
                "A sticker of {}x{} needs {}x{} pixels to turn and grow in, which is larger than the image, {}x{}. "
                "Give a smaller size, rotation or scale.".format(
                    *self._pixels.shape[:2], *self._extent, *inputs.shape[1:3]
                )
            )

    @override
    def input_shape(self) -> Sequence[int | None]:
        return None, None, self._pixels.shape[2]

    @override
    def perturb(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        allowed, picture = self.allowed(batch), tf.constant(self._pixels / 255, tf.float32)
        return Outcome.of(allowed.snap(allowed.project(self.paste(picture, batch.x, batch.keys))))

    @override
    def source(self) -> str:
        return "one picture"


def _extent(sides: Sequence[int], rotation: float, scale: float) -> list[int]:
    """The height and the width that hold a picture at every angle and size. Interpolation adds a pixel to each."""
    angles = np.radians(np.linspace(0, min(rotation, 90), 91))[:, None]
    padded = np.add(sides, 1 if rotation or scale else 0)
    return (
        np.ceil((1 + scale) * np.max(padded * np.cos(angles) + padded[::-1] * np.sin(angles), 0)).astype(int).tolist()
    )
