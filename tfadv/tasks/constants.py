"""How well one number can do as the answer to many numeric labels."""

import numpy as np


def least_distance(labels: np.ndarray, weights: np.ndarray | float) -> float:
    """The smallest weighted sum of distances from one number to the labels, which their weighted median has."""
    order = np.argsort(labels)
    below = np.cumsum(np.broadcast_to(weights, labels.shape)[order])
    median = labels[order[np.searchsorted(below, below[-1] / 2)]]
    return float(np.sum(weights * np.abs(labels - median)))


def most_covered(lows: np.ndarray, highs: np.ndarray) -> int:
    """The most intervals that hold one number."""
    lows, highs = np.sort(lows), np.sort(highs)
    return int(np.max(np.searchsorted(lows, lows, "right") - np.searchsorted(highs, lows, "left")))
