"""The Probit objective: another objective's gradient, averaged over copies of the model with noisy weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfadv.engine.objective import Reading, Wrapper, mean_reading


@dataclasses.dataclass(frozen=True)
class NoisyWeights(Wrapper):
    """`noise` is relative to each variable's standard deviation. The variables themselves are never written."""

    variables: Sequence[keras.Variable]
    samples: int
    noise: float

    @property
    def calls(self) -> int:
        return (self.samples + 1) * self.inner.calls

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        def read_copy(sample: tf.Tensor) -> Reading:
            noisy = []
            for index, variable in enumerate(self.variables):
                seed = tf.stack([sample * len(self.variables) + index, tf.bitcast(progress, tf.int32)])
                value = tf.convert_to_tensor(variable)
                spread = self.noise * tf.math.reduce_std(value)
                noisy.append(
                    (variable, value + spread * tf.random.stateless_normal(value.shape, seed, dtype=value.dtype))
                )
            with keras.StatelessScope(noisy):
                return self.inner.read(x, context, progress)

        gradient = mean_reading(read_copy, x, self.samples).gradient
        return self.inner.read(x, context, progress)._replace(gradient=gradient)
