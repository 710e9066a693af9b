"""The objective for an error that can grow on either side of the truth."""

import dataclasses

import tensorflow as tf

from tfadv.objectives.metric import Context, MetricObjective, Pass
from tfadv.tasks.choices import IMPOSSIBLE

AIMED = 0.25  # A run keeps to its side for this share of its steps. By then the error's own gradient does so.


@dataclasses.dataclass(frozen=True)
class TowardsSide(MetricObjective):
    """Opens along one of the task's `leads`. Run 0 takes the largest on the clean input, and run 1 its opposite.

    Each further pair of runs takes the next largest.
    """

    number: tf.Tensor | int = 0

    def _remember(self, clean: Pass, labels: tf.Tensor) -> tf.Tensor:
        leads = self.task.leads(clean.outputs, labels)
        pairs = tf.reduce_sum(tf.cast(leads > IMPOSSIBLE, tf.int32), 1) // 2
        ranked = tf.math.top_k(leads, tf.shape(leads)[1]).indices
        return tf.gather(ranked, self.number // 2 % tf.maximum(pairs, 1), batch_dims=1)

    def _score(self, seen: Pass, context: Context, progress: tf.Tensor) -> tf.Tensor:
        leads = self.task.leads(seen.outputs, context.labels)
        lead = tf.reduce_sum(tf.one_hot(context.memory, tf.shape(leads)[1]) * leads, 1)
        sign = tf.cast(1 - 2 * (self.number % 2), tf.float32)
        return tf.where(progress <= AIMED, sign * lead, super()._score(seen, context, progress))
