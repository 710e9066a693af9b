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
from tfadv.engine.tracing import Tracer
from tfadv.victims.graph.keras_internals import before_last_activation

# A trace and an eager call may order their sums differently. Answers within this share of the largest count as equal.
_ROUNDING = 1e-4
# Answers are compared on up to this many of a call's examples, and on fewer if they hold more than these values.
_EXAMPLES, _VALUES = 16, 2**14


class Revision:
    """The model as it was when this was made. Whoever keeps traces of it drops them when it gets a new revision.

    Args:
        model: takes the attacked input and a dict of the others.
        x, others: a batch. The model is traced for examples of its shape.
    """

    def __init__(self, model: Callable[..., Any], x: tf.Tensor, others: Any) -> None:
        self._model, self._inputs, self._tolerance = model, _probes(x, others), _ROUNDING
        specs = tf.nest.map_structure(lambda part: tf.TensorSpec([None, *part.shape[1:]], part.dtype), self._inputs)
        self.trace = Tracer(self._answers).trace(*specs)

    def current(self, x: tf.Tensor, others: Any) -> "Revision":
        """This revision if its trace still answers as the model does, and else a new one."""
        probes = _probes(x, others)
        if _example_shapes(probes) == _example_shapes(self._inputs):
            self._inputs = probes
        now = self._answers(*self._inputs)
        difference = _difference(self.trace(*self._inputs), now)
        if difference <= self._tolerance:
            return self
        luck = _difference(self._answers(*self._inputs), now)
        if difference <= 4 * luck:  # A random model differs from its trace about as much as from itself.
            return self
        following = Revision(self._model, x, others)
        if not luck:  # If even a new trace differs, the model has low precision, and that much must be tolerated.
            inputs = following._inputs
            following._tolerance += 4 * _difference(following.trace(*inputs), self._answers(*inputs))
        return following

    def _answers(self, x: tf.Tensor, others: Any) -> tf.Tensor:
        """A saturated softmax or sigmoid would hide a change, so its input is compared."""
        parts = map(before_last_activation, tf.nest.flatten(self._model(x, others)))
        return tf.concat([tf.reshape(tf.cast(part, tf.float32), [-1]) for part in parts], 0)


def _probes(x: tf.Tensor, others: Any) -> Any:
    """Some of the examples, and the same blended with noise, which keeps a batch of zeros from hiding a change."""
    count = int(np.clip(_VALUES // max(x.shape[1:].num_elements(), 1), 1, _EXAMPLES))
    rows = np.linspace(0, len(x) - 1, count).astype("int32")
    x = take(x, rows)
    noise = tf.random.stateless_uniform(x.shape, (0, 0), tf.reduce_min(x), tf.maximum(tf.reduce_max(x), 1))
    return tf.concat([x, (x + noise) / 2], 0), take(others, np.tile(rows, 2))


def _example_shapes(batch: Any) -> Any:
    return [(part.shape[1:], part.dtype) for part in tf.nest.flatten(batch)]


def _difference(first: tf.Tensor, second: tf.Tensor) -> float:
    """The largest difference, as a share of the largest answer."""
    old, new = (np.nan_to_num(answers, posinf=0, neginf=0) for answers in (first, second))
    if old.shape != new.shape:
        return np.inf
    return float(np.abs(old - new).max(initial=0) / (np.abs(new).max(initial=0) or 1))
