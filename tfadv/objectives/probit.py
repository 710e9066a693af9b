"""The Probit objective: another objective's gradient, averaged over copies of the model with noisy weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfadv.engine.loop import Objective, Reading


@dataclasses.dataclass(frozen=True)
class NoisyWeights(Objective):
    """`noise` is relative to each variable's standard deviation. The variables themselves are never written."""

    inner: Objective
    variables: Sequence[keras.Variable]
    samples: int
    noise: float

    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        return self.inner.prepare(clean, data)

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        def add_sample(sample: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            noisy = []
            for index, variable in enumerate(self.variables):
                seed = tf.stack([sample * len(self.variables) + index, tf.bitcast(progress, tf.int32)])
                value = tf.convert_to_tensor(variable)
                spread = self.noise * tf.math.reduce_std(value)
                noisy.append(
                    (variable, value + spread * tf.random.stateless_normal(value.shape, seed, dtype=value.dtype))
                )
            with keras.StatelessScope(noisy):
                return sample + 1, total + self.inner.read(x, context, progress).gradient

        _, total = tf.while_loop(
            lambda i, _: i < self.samples, add_sample, (0, tf.zeros_like(x)), parallel_iterations=1
        )
        return self.inner.read(x, context, progress)._replace(gradient=total / self.samples)

    def damage(self, x: tf.Tensor, context: Any) -> tf.Tensor:
        return self.inner.damage(x, context)
