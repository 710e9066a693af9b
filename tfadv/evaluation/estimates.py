"""Metrics with 95% intervals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.stats
import tensorflow as tf

from tfadv.objectives.margins import picks_one_class
from tfadv.tasks import Task

_RESAMPLES = 200

# For each metric: "value", "low" and "high".
type Estimates = dict[str, dict[str, Any]]


def estimate(task: Task, statistics: np.ndarray, metrics: Sequence[str]) -> Estimates:
    """Wilson's interval where each example is right or wrong, and else a bootstrap over examples."""
    values, count = task.pool(statistics), len(statistics)
    if any(np.isnan(values[name]) for name in metrics):
        raise ValueError("The labels hold nothing to score: every pixel, joint or box is ignored or missing.")
    if picks_one_class(task):
        tests = {name: scipy.stats.binomtest(round(values[name] * count), count) for name in metrics}
        intervals = {name: test.proportion_ci(method="wilson") for name, test in tests.items()}
    else:
        pools = _resampled(task, statistics)
        intervals = {name: np.nanquantile(pools[name], (0.025, 0.975)) for name in metrics}
    return {
        name: {"value": values[name], "low": min(float(low), values[name]), "high": max(float(high), values[name])}
        for name, (low, high) in intervals.items()
    }


def _resampled(task: Task, statistics: np.ndarray) -> dict[str, Any]:
    """Each metric on all bootstrap samples."""
    generator, count = np.random.default_rng(0), len(statistics)
    samples = (statistics[generator.integers(count, size=count)] for _ in range(_RESAMPLES))
    if type(task).pool is Task.pool and type(task).__module__.startswith("tfadv."):  # These take all totals at once.
        return task.metrics(tf.constant(np.stack([sample.sum(0, dtype=np.float64) for sample in samples])))
    pools = [task.pool(sample) for sample in samples]
    return {name: [pool[name] for pool in pools] for name in pools[0]}


def worst(task: Task, candidates: Sequence[Estimates]) -> Estimates:
    """For each metric, the candidate's estimate that is worst for the model."""
    pick = min if task.higher_is_better else max
    return {name: pick((one[name] for one in candidates), key=lambda e: e["value"]) for name in candidates[0]}
