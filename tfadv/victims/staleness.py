"""Noticing that a model has changed in a way that its traces do not follow.

A trace reads a model's variables when it runs. All else is frozen into it: a Normalization layer's statistics, an
attribute such as a temperature, the code itself. Such a change shows as a difference between the trace's answers and
the model's own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.core.tensors import take
from tfadv.engine.tracing import concrete

# A trace and an eager call may order their sums differently. Answers within this share of the largest count as equal.
_ROUNDING = 1e-4


class Revision:
    """The model as it was when this was made. Whoever keeps traces of it drops them when it gets a new revision.

    Args:
        traced, eager: both run the model on the attacked input and a dict of the others.
        x, others: a batch, from which two inputs are made to compare the answers on.
        tolerance: the share of the largest answer by which the two may differ.
    """

    def __init__(
        self, traced: Callable[..., Any], eager: Callable[..., Any], x: tf.Tensor, others: Any, tolerance: float
    ) -> None:
        # A model may be saturated on real examples, so the second input is the batch's mean, blended with noise.
        noise = tf.random.stateless_uniform(x.shape[1:], (0, 0), tf.reduce_min(x), tf.reduce_max(x))
        self._inputs = tf.stack([x[0], 0.75 * tf.reduce_mean(x, 0) + 0.25 * noise]), take(others, tf.zeros(2, tf.int32))
        self._trace = concrete(tf.function(traced, autograph=False), *self._inputs)
        self._functions, self._tolerance = (traced, eager), max(tolerance, _ROUNDING)

    def current(self) -> "Revision":
        """This revision if its trace still answers as the model does, and else a new one."""
        if self._difference() <= self._tolerance:
            return self
        following = Revision(*self._functions, *self._inputs, self._tolerance)
        # If even a new trace differs, the model is random or has low precision, and that much must be tolerated.
        following._tolerance = max(self._tolerance, 4 * following._difference())
        return following

    def _difference(self) -> float:
        _, eager = self._functions
        old, new = (
            np.nan_to_num(np.concatenate([np.ravel(part) for part in tf.nest.flatten(answers)]), posinf=0, neginf=0)
            for answers in (self._trace(*self._inputs), eager(*self._inputs))
        )
        if old.shape != new.shape:
            return np.inf
        return float(np.abs(old - new).max(initial=0) / (np.abs(new).max(initial=0) or 1))
