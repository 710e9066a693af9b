"""How large a change is. Each function takes two batches, and returns one number for each example."""

from typing import Any

import numpy as np
from skimage.metrics import structural_similarity

from tfadv.threats import ranges


def rms(clean: Any, adversarial: Any, *, value_range: Any, lengths: Any = None) -> np.ndarray:
    """The Houdini paper's perceptibility: the root mean square of the change, with the value range scaled to 1."""
    low, high = ranges.read(value_range, needed_by="This measure")
    pairs, width = _pairs(clean, adversarial, lengths), np.subtract(high, low)
    return np.sqrt([np.square((b - a) / width).sum() / a.size for a, b in pairs])


def ssim(clean: Any, adversarial: Any, *, value_range: Any) -> np.ndarray:
    """The structural similarity of `(batch, height, width, channels)` images, with a 7x7 window. 1 means equal."""
    low, high = map(np.array, ranges.read(value_range, needed_by="This measure"))
    scaled = ((pair - low) / (high - low) for pair in map(np.stack, _pairs(clean, adversarial, None)))
    return np.array([structural_similarity(a, b, data_range=1, channel_axis=-1) for a, b in scaled])


def snr(clean: Any, adversarial: Any, *, lengths: Any = None) -> np.ndarray:
    """The clean signal's power over the change's, in decibels."""
    with np.errstate(divide="ignore"):
        pairs = _pairs(clean, adversarial, lengths)
        return np.array([10 * np.log10(np.sum(a**2) / np.sum((b - a) ** 2)) for a, b in pairs])


def _pairs(clean: Any, adversarial: Any, lengths: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    clean, adversarial = np.asarray(clean, float), np.asarray(adversarial, float)
    if clean.shape != adversarial.shape or clean.ndim < 2:
        raise ValueError(f"Expected two batches of one shape, not {clean.shape} and {adversarial.shape}.")
    ends = [None] * len(clean) if lengths is None else np.asarray(lengths)
    return [(a[:end], b[:end]) for a, b, end in zip(clean, adversarial, ends, strict=True)]
