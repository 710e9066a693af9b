"""APGD's scores for classifiers that pick one class."""

import dataclasses

import tensorflow as tf

from tfadv.objectives.metric import Context, MetricObjective, Pass
from tfadv.tasks import choices


def ratio(lead: tf.Tensor, outputs: tf.Tensor, ranks: tuple[int, ...]) -> tf.Tensor:
    """The difference-of-logits ratio: `lead` over the distance from the best score to the mean of those at `ranks`."""
    if (outputs.shape[-1] or 0) <= max(ranks):  # With so few classes the ratio can be constant.
        return lead
    best = tf.math.top_k(outputs[:, 0], max(ranks)).values
    return tf.math.divide_no_nan(lead, best[:, 0] - tf.add_n([best[:, rank - 1] for rank in ranks]) / len(ranks))


@dataclasses.dataclass(frozen=True)
class TowardsRival(MetricObjective):
    """Raises one wrong class over the labelled one: the class at place `rank`, from 0, on the clean input."""

    rank: tf.Tensor | int = 0

    def _remember(self, clean: Pass, labels: tf.Tensor) -> tf.Tensor:
        _, wrong = choices.split(clean.outputs, labels)
        return tf.math.top_k(wrong, self.rank % (tf.shape(wrong)[-1] - 1) + 1).indices[..., -1]

    def _score(self, seen: Pass, context: Context, progress: tf.Tensor) -> tf.Tensor:
        rival, right = (choices.split(seen.outputs, chosen)[0][:, 0] for chosen in (context.memory, context.labels))
        return ratio(rival - right, seen.outputs, (3, 4))
