"""What NRDM needs of a feature network."""

import abc
import copy
from typing import Any, Self

import numpy as np
import tensorflow as tf


class Features(abc.ABC):
    """Maps images to activations.

    Attributes:
        name: for a report.
        input_shape: one example's shape, if it is a user's model that tells.
        fusable: whether XLA should compile the network.
        full_size: whether it will see images that have not been shrunk. Set it before the first call.
        max_pixels: the most that one view may have.
        size: the height and width, if it accepts only one.
    """

    name: str
    input_shape: tuple[int | None, ...] | None = None
    fusable = False
    max_pixels = 4_000_000  # VGG16's gradient takes about 2 kB for each pixel that it sees.
    full_size = False
    size: tuple[int, int] | None = None

    @abc.abstractmethod
    def __call__(self, images: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns each chosen layer's activations for `images`, whose values range from `low` to `high`."""

    def zeros(self, images: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Tensors with the shapes of those activations, found without running the network. Only `fusable` needs it."""
        raise NotImplementedError

    def revision(self, images: tf.Tensor) -> object:
        """As `Victim.revision`. The built-in network changes only through `set_weights`."""
        return None

    def snapshot(self) -> Self:
        """A copy to trace for the current device, which later weights cannot change."""
        return copy.copy(self)

    @abc.abstractmethod
    def get_config(self) -> dict[str, Any]:
        """The arguments of `NRDM` that rebuild this network."""

    @abc.abstractmethod
    def get_weights(self) -> list[np.ndarray]:
        """The arrays that a saved layer holds."""

    @abc.abstractmethod
    def set_weights(self, weights: list[np.ndarray]) -> None:
        """Restores what `get_weights` returned."""


def check_channels(network: str, images: tf.Tensor) -> None:
    if images.shape[-1] not in (1, 3):
        raise ValueError(
            f"{network} needs grey or RGB images with their channels last, but these have {images.shape[-1]} channels. "
            "Drop an alpha channel, or move the channels to the last axis."
        )
