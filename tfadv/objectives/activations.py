"""Objectives on all of a model's hidden activations, which are found in its traced graph."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import example_axes
from tfadv.engine.gradients import differentiate
from tfadv.engine.objective import Objective, Reading
from tfadv.objectives.metric import Context, MetricObjective, Pass
from tfadv.victims.graph.operations import hidden_activations, recorded
from tfadv.victims.victim import Victim


def _by_example(values: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [tf.shape(x)[0], -1])


@dataclasses.dataclass(frozen=True)
class Excitement(Objective):
    """Fast Feature Fool's objective: the sum over layers of the logarithm of the mean activation."""

    victim: Victim

    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        return ()

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        def score(x: tf.Tensor) -> tf.Tensor:
            operations: list[tf.Operation] = []
            with recorded(operations):
                self.victim(x)
            means = [tf.reduce_mean(tf.abs(_by_example(layer, x)), 1) for layer in hidden_activations(operations)]
            return tf.add_n([tf.math.log(mean + 1e-12) for mean in means])

        value, backward = differentiate(score, x)
        return Reading(backward(None), value)


@dataclasses.dataclass(frozen=True)
class Transferable(MetricObjective):
    """TAP's objective: the score, plus the distance of all layers' signed square roots, less the smoothed change.

    Attributes:
        width: of the value range. The change is counted in such units.
    """

    feature_weight: float = 0.0
    smoothness: float = 0.0
    width: float = 1.0

    def _remember(self, clean: Pass, labels: Any) -> Any:
        return clean.x, self._roots(clean)

    def _score(self, seen: Pass, context: Context, progress: tf.Tensor) -> tf.Tensor:
        if seen.x.shape.rank != 4:
            raise ValueError(f"TAP needs images (batch, height, width, channels), not {seen.x.shape}.")
        clean, roots = context.memory
        pairs = zip(self._roots(seen), roots, strict=False)
        distance = tf.add_n([tf.reduce_mean((new - old) ** 2, 1) for new, old in pairs])
        smoothed = tf.nn.avg_pool2d((seen.x - clean) / self.width, 3, 1, "SAME")
        penalty = tf.reduce_mean(tf.abs(smoothed), example_axes(smoothed))
        return super()._score(seen, context, progress) + self.feature_weight * distance - self.smoothness * penalty

    @staticmethod
    def _roots(seen: Pass) -> list[tf.Tensor]:
        layers = [_by_example(layer, seen.x) for layer in hidden_activations(seen.operations)]
        return [tf.sign(layer) * tf.sqrt(tf.abs(layer) + 1e-6) for layer in layers]
