"""The interface of a threat that transforms an image, where others add a change to it."""

import abc
from typing import Any, ClassVar, NoReturn, override

import numpy as np
import tensorflow as tf

from tfadv.threats import images
from tfadv.threats.base import Threat


class Transformation(Threat):
    """Each allowed version of an image follows from a few numbers, its `settings`. They are searched without gradients.

    Methods take a row of settings for each example.
    """

    is_in_input_units: ClassVar[bool] = False

    @property
    @override
    def transformation(self) -> "Transformation":
        return self

    @property
    @abc.abstractmethod
    def dimensions(self) -> int:
        """How many numbers `settings` takes for each example."""

    @abc.abstractmethod
    def settings(self, draws: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """The settings that numbers in 0..1 stand for, within each example's budget."""

    @abc.abstractmethod
    def apply(self, x: tf.Tensor, settings: tf.Tensor, keys: tf.Tensor, value_range: Any) -> tf.Tensor:
        """Transforms float32 images `(batch, height, width, channels)`. `keys` decide all randomness."""

    @abc.abstractmethod
    def strength(self, settings: np.ndarray) -> np.ndarray:
        """The smallest epsilon that allows each row."""

    @abc.abstractmethod
    def caption(self, settings: np.ndarray) -> str:
        """One row in words."""

    def listed(self) -> dict[str, np.ndarray]:
        """All settings, if they are few: for each kind, a row for each strength. Each is then tried and reported."""
        return {}

    def warp(self, settings: tf.Tensor, x: tf.Tensor) -> images.Warp | None:
        """How places in the images move, if they do."""
        return None

    @override
    def check_shape(self, shape: tf.TensorShape) -> None:
        images.check_images(shape, type(self).__name__)

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError(
            f"{type(self).__name__} adds no change that a gradient could shape. Use it with evaluate, with Noise, or "
            "with an attack that holds the model, such as Houdini or PGD."
        )

    size = project = steepest = sample = squash = _refuse  # type: ignore[assignment]
