"""Weights for conv3_3's channels that have been fitted for transfer.

Stored layers and generators refer to these files, so a file must never change. A new fit gets a new name.
"""

import functools
import importlib.resources
from typing import Any, NamedTuple

import numpy as np

NAMES = ("conv3_3-pairs-1",)


class FittedWeights(NamedTuple):
    """The terms of `FittedDistortion`.

    Attributes:
        pairs: `(256, 256)`, for two channels of the perturbed image.
        with_clean: `(256, 256)`, for a channel of the clean image and one of the perturbed image.
        offset: `(256,)`.
    """

    pairs: Any
    with_clean: Any
    offset: Any


@functools.cache
def pair_weights(name: str) -> FittedWeights:
    """The weights with this name, which is one of `NAMES`."""
    with importlib.resources.files(__package__).joinpath(f"{name}.npz").open("rb") as file:
        return FittedWeights(**{key: array.astype(np.float32) for key, array in np.load(file).items()})


@functools.cache
def single_weights() -> np.ndarray:
    """One weight for each channel."""
    with importlib.resources.files(__package__).joinpath("conv3_3_channel_weights.txt").open() as file:
        return np.loadtxt(file).ravel()
