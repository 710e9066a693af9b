"""95% intervals of metrics over the choice of examples."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.stats
import tensorflow as tf

_RESAMPLES = 200
_TAIL = 0.025


def wilson(share: float, count: int) -> tuple[float, float]:
    """For a share of examples that are each right or wrong."""
    if not count:
        return 0.0, 1.0
    return scipy.stats.binomtest(round(share * count), count).proportion_ci(method="wilson")


def mean_of_shares(shares: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """For the mean of independent shares. Their Wilson intervals add up as errors do, so a rare class keeps it wide."""
    pairs, places = np.unique(np.stack([shares, counts], 1), axis=0, return_inverse=True)
    ends = np.array([wilson(share, int(count)) for share, count in pairs])[places.ravel()]
    below, above = np.linalg.norm(ends - shares[:, None], axis=0) / len(shares)
    return shares.mean() - below, shares.mean() + above


def bootstrap(
    task: Any, statistics: np.ndarray, *, adds_up: bool, sizes: Mapping[str, Any] | None = None
) -> dict[str, tuple[float, float]]:
    """For any metric. If the rows `adds_up`, the totals of all resamples are scored in one call.

    A bootstrap cannot see kinds of example that the sample lacks, so on a handful of them it is far too narrow. The
    interval therefore also covers the largest share of examples that a sample of this size misses once in forty times.
    `sizes` has that size for the metrics on which only some of the examples bear.
    """
    generator, count = np.random.default_rng(0), len(statistics)
    samples = (statistics[generator.integers(count, size=count)] for _ in range(_RESAMPLES))
    if adds_up:
        resampled = task.metrics(tf.constant(np.stack([sample.sum(0, dtype=np.float64) for sample in samples])))
    else:
        pools = [task.pool(sample) for sample in samples]
        resampled = {name: [pool[name] for pool in pools] for name in pools[0]}

    intervals = {}
    for name, value in task.pool(statistics).items():
        if np.isnan(value):
            intervals[name] = value, value
            continue
        seen = _TAIL ** (1 / max((sizes or {}).get(name, count), 1))
        low, high = np.nanquantile(resampled[name], (_TAIL, 1 - _TAIL))
        # The missed examples may score anything from 0 to 1. An error without a limit is scaled up by their share.
        most = value / seen if task.total_failure is None else seen * value + (1 - seen) * max(1, value)
        intervals[name] = min(low, seen * value), max(high, most)
    return intervals
