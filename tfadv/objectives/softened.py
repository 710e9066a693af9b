"""An objective whose first gradients see past the corners of rectifiers."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfadv.engine.objective import Reading, Wrapper
from tfadv.objectives.metric import MetricObjective

_UNTIL = 0.75  # From this progress on, the gradients are exact.


@dataclasses.dataclass(frozen=True)
class Softened(Wrapper):
    """Starts with this `width` for `softening.soften`, and narrows it. The model's outputs stay exact."""

    inner: MetricObjective
    width: float

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        softness = tf.fill(tf.shape(x)[:1], self.width * tf.nn.relu(1 - progress / _UNTIL))
        return dataclasses.replace(self.inner, softness=softness).read(x, context, progress)
