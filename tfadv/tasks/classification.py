"""Classification: one of many classes, yes or no, or several labels at once."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments
from tfadv.core.tensors import axis_size, count, require
from tfadv.tasks import choices, drawing
from tfadv.tasks.base import (
    NARROW_SIGMA,
    WIDE_SIGMA,
    Task,
    Terms,
    attacked_first,
    check_metric,
    shares,
    without_defaults,
)
from tfadv.tasks.intervals import bootstrap, mean_of_shares, wilson
from tfadv.victims.graph.logits import Model, binary_logits, class_logits

_LARGEST = 1e18  # Infinite logits would make scores NaN. The square of this is still finite.
_RIVALS = 10
_REACH = 1e3  # A rival this many times as far behind as the first, such as a masked class, would swamp the scale.
_RANK_DECAY = 0.5  # Each rival counts this share of the one just ahead of it.
_BY_CLASS = ("recall", "balanced_accuracy")


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """Outputs are `(batch, classes)`; a single output means yes or no. Labels are class indices or one-hot.

    Args:
        metric: `"top1"`, `"top5"`, `"recall"` or `"balanced_accuracy"`; with `multi_label`, `"accuracy"` or
            `"exact_match"`.
        multi_label: every output is a yes or no of its own, and labels are `(batch, outputs)` zeros and ones. The
            default metric is then the accuracy over all labels.
        from_logits: whether the outputs are logits, and not probabilities. `None` finds out.
        positive: the class whose recall is meant.
        all_metrics: compute recall and balanced accuracy even if neither is attacked, as for a `Scorer`.
    """

    metric: str = "top1"
    multi_label: bool = False
    from_logits: bool | None = None
    positive: int = 1
    all_metrics: bool = False

    stops_early: ClassVar[bool] = True
    kind: ClassVar[str] = "classification"
    spatial_labels: ClassVar[bool] = False

    def __post_init__(self) -> None:
        check_metric(
            self.metric, ("top1", "accuracy", "exact_match") if self.multi_label else ("top1", "top5", *_BY_CLASS)
        )
        object.__setattr__(self, "positive", arguments.whole_number("positive", self.positive, 0))

    @property
    def on_request(self) -> tuple[str, ...]:  # type: ignore[override]
        # An attack on recall leaves the other classes alone, so it says nothing about top-1.
        return "top5", *_BY_CLASS, *["top1"] * (self.metric == "recall")

    @property
    def _scores_classes(self) -> bool:
        return not self.multi_label and (self.all_metrics or self.metric in _BY_CLASS)

    def reporting(self, names: Sequence[str]) -> Self:
        return dataclasses.replace(self, all_metrics=True) if set(names) & set(_BY_CLASS) else self

    def for_target(self) -> Self:
        return dataclasses.replace(self, metric="top1", all_metrics=True) if self.metric == "recall" else self

    def get_config(self) -> dict[str, Any]:
        return without_defaults(self, "positive", "all_metrics")

    @property
    def picks_one_class(self) -> bool:
        return not self.multi_label

    @property
    def is_right_or_wrong(self) -> bool:
        return not self.multi_label or self.metric == "exact_match"

    @property
    def relative_sigma(self) -> tuple[float, float]:
        return WIDE_SIGMA if self.is_right_or_wrong else NARROW_SIGMA

    def run(self, model: Model, x: tf.Tensor | None) -> tf.Tensor:
        outputs = model(x)
        if isinstance(outputs, dict):
            raise ValueError("The model returns boxes. Give task=tfadv.tasks.Detection().")
        if any(size != 1 for size in outputs.shape[1:-1]):
            likely = {3: "Speech or ", 4: "Segmentation, Pose or "}.get(outputs.shape.rank, "") + "Regression"
            raise ValueError(
                f"Classification needs outputs (batch, classes), not {outputs.shape}. Name another task: {likely}."
            )
        if self.metric == "top5" and (outputs.shape.rank == 1 or (outputs.shape[-1] or 6) <= 5):
            raise ValueError("With five classes or fewer, top5 is always 1. Attack top1.")
        if self.multi_label or outputs.shape.rank == 1 or outputs.shape[-1] == 1:
            logits = binary_logits(outputs, self.from_logits, model, x)
            logits = choices.two_classes(tf.reshape(logits, [tf.shape(logits)[0], -1]))
        else:
            logits = tf.reshape(class_logits(outputs, self.from_logits), [-1, 1, axis_size(outputs, -1)])
        return tf.maximum(tf.minimum(logits, _LARGEST), -_LARGEST)

    def read_labels(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        batch, units, classes = tf.unstack(tf.shape(outputs))
        if not self.multi_label and self.from_logits is None and (outputs.shape[-1] or 0) > 2:
            # Several rows of logits never all have a length of 1 by chance.
            is_unit = tf.abs(tf.norm(outputs, axis=-1) - 1) < 1e-5
            is_embedding = (batch > 1) & tf.reduce_all(is_unit)
            require(~is_embedding, not_a_classifier("The model's outputs have a length of 1, as embeddings do"))
        labels = tf.reshape(tf.cast(labels, tf.float32), [batch, -1])
        width = tf.shape(labels)[1]
        are_shares = (
            (width > 1) & tf.reduce_all(labels >= 0) & (tf.abs(tf.reduce_sum(labels, 1, keepdims=True) - 1) < 0.01)
        )
        require(are_shares | (labels % 1 == 0), not_a_classifier("The labels hold fractions"))
        if self.multi_label:
            require(width == units, "Each example needs {} zeros and ones, but has {} labels.", units, width)
            return choices.class_indices(labels, classes)
        require(
            (width == 1) | ((width == classes) & tf.reduce_all(tf.abs(tf.reduce_sum(labels, 1) - 1) < 0.01)),
            "Labels must be class indices, or one-hot over the model's {} classes. For several labels at once, use "
            "Classification(multi_label=True).",
            classes,
        )
        if self._scores_classes:
            require(
                self.positive < classes, f"positive={self.positive} is not one of the model's {{}} classes.", classes
            )
        indices = tf.where(width == 1, labels[:, 0], tf.cast(tf.argmax(labels, 1), tf.float32))
        return choices.class_indices(indices[:, None], classes)

    def labels_need_outputs(self, outputs: tf.Tensor) -> bool:
        return type(self).read_labels is not Classification.read_labels or not outputs.shape[1:].is_fully_defined()

    def predict(self, outputs: tf.Tensor) -> tf.Tensor:
        best = tf.argmax(outputs, -1, tf.int32)
        return best if self.multi_label else best[:, 0]

    def statistics(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Right and all for both metrics; then the labels; then which of several are right, or the class count.

        For recall, a last column says whether the answer is the positive class.
        """
        right, wrong = choices.split(outputs, labels)
        hits = tf.argmax(outputs, -1, tf.int32) == labels
        top1 = count(hits, 1)
        units = count(labels >= 0, 1)
        second = (top1 == units)[:, None]
        if not self.multi_label:  # Ties, as among saturated probabilities, count against the model.
            second |= count(wrong >= right[..., None], -1) < 5
        counts = tf.stack([top1, units, count(second, 1), tf.ones_like(units)], 1)
        details = [labels, hits if self.multi_label else tf.fill(tf.shape(labels), tf.shape(outputs)[-1])]
        if self._scores_classes:
            details.append(tf.argmax(outputs, -1, tf.int32) == self.positive)
        return tf.concat([counts, *(tf.cast(part, tf.float32) for part in details)], 1)

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        first, second = statistics[..., 0] / statistics[..., 1], statistics[..., 2] / statistics[..., 3]
        if self.multi_label:
            attacked = "exact_match" if self.is_right_or_wrong else "accuracy"
            return attacked_first({"accuracy": first, "exact_match": second}, attacked)
        return attacked_first({"top1": first, "top5": second}, "top5" if self.metric == "top5" else "top1")

    def example_metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        metrics = self.metrics(statistics)
        if not self._scores_classes:
            return metrics
        recall = tf.where(statistics[..., 4] == self.positive, metrics["top1"], np.nan)
        return attacked_first({**metrics, "recall": recall, "balanced_accuracy": metrics["top1"]}, self.metric)

    def pool(self, statistics: np.ndarray) -> dict[str, float]:
        metrics = super().pool(statistics)
        if not self._scores_classes:
            return metrics
        recalls = _by_class(statistics)
        metrics |= {
            "recall": recalls.get(self.positive, np.nan),
            "balanced_accuracy": float(np.mean([*recalls.values()])),
        }
        return attacked_first(metrics, self.metric)

    def intervals(self, statistics: np.ndarray) -> dict[str, tuple[float, float]]:
        if self.multi_label:
            return bootstrap(self, statistics, adds_up=type(self).pool is Classification.pool)
        sizes = {"recall": int(np.sum(statistics[:, 4] == self.positive))}
        found = {name: wilson(share, sizes.get(name, len(statistics))) for name, share in self.pool(statistics).items()}
        if self._scores_classes:
            counts = np.unique(statistics[:, 4], return_counts=True)[1]
            found["balanced_accuracy"] = mean_of_shares(np.array([*_by_class(statistics).values()]), counts)
        return found

    def constant_answer(self, statistics: np.ndarray) -> float:
        labels = statistics[:, 4:]
        if self.metric == "recall":
            # Always answering yes would be perfect, so the baseline answers it as often as the model does in error.
            false_alarms = statistics[labels[:, 0] != self.positive, 6]
            return float(false_alarms.mean(dtype=np.float64)) if len(false_alarms) else 1.0
        if self.metric == "balanced_accuracy":
            return 1 / len(np.unique(labels[:, 0]))
        if self.metric == "exact_match":
            counts = np.unique(labels[:, : labels.shape[1] // 2], axis=0, return_counts=True)[1]
            return float(counts.max() / len(labels))
        if self.multi_label:
            yes = labels[:, : labels.shape[1] // 2].mean(0, dtype=np.float64)
            return float(np.maximum(yes, 1 - yes).mean())
        counts = np.sort(np.bincount(labels[:, 0].astype(int)))
        return float(counts[-5 if self.metric == "top5" else -1 :].sum() / len(labels))

    def class_count(self, statistics: np.ndarray) -> int | None:
        return None if self.multi_label or self.metric == "recall" else int(statistics[0, 5])

    def per_class(self, statistics: np.ndarray) -> dict[int, float]:
        if self.multi_label:
            _, hits = np.split(statistics[:, 4:], 2, 1)
            return dict(enumerate(hits.mean(0, dtype=np.float64).tolist()))
        values = _by_class(statistics, 2 if self.metric == "top5" else 0)
        return {index: value for index, value in values.items() if self.metric != "recall" or index == self.positive}

    def example_weights(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor | float:
        """Each class of the batch counts the same. A loss on the positives alone would teach a model to say yes."""
        if self.metric not in _BY_CLASS:
            return 1.0
        weights = 1 / count(labels == labels[:, 0], 1)
        return weights / tf.reduce_mean(weights)

    def caption(self, answer: Any, names: drawing.Names = None) -> str:
        values = np.ravel(answer)
        if self.multi_label:
            return drawing.listing(np.flatnonzero(values), names)
        return drawing.name(int(values[0] if len(values) == 1 else values.argmax()), names)

    def loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(choices.cross_entropy(outputs, labels), 1)

    def steady_loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        if self.multi_label:
            return self.loss(outputs, labels)
        right, wrong = choices.split(outputs, labels)
        return (tf.reduce_logsumexp(wrong, -1) - right)[:, 0]

    def margin(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """By how much the rival that must win leads the labelled class."""
        return tf.reduce_max(self.leads(outputs, labels), 1) if self.is_right_or_wrong else self.loss(outputs, labels)

    def leads(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The rivals are the wrong classes, or each label's wrong answer. For top-5, four others must lead as well."""
        if self.multi_label:
            return choices.gap(outputs, labels)
        leads = super().leads(outputs, labels)
        return tf.math.top_k(leads, tf.shape(leads)[1]).values[:, 4:] if self.metric == "top5" else leads

    def terms(self, outputs: tf.Tensor, labels: tf.Tensor, targeted: bool) -> Terms:
        if not self.is_right_or_wrong or (targeted and self.metric != "top5"):
            gap = choices.gap(outputs, labels)
            return Terms(gap, tf.ones_like(gap))
        leads = choices.gap(outputs, labels) if self.multi_label else super().leads(outputs, labels)
        rivals = tf.shape(leads)[1] - (0 if self.multi_label else 1)
        gap = tf.math.top_k(leads, tf.minimum(5 if self.metric == "top5" else _RIVALS, rivals)).values
        if self.metric == "top5":  # All five must pass the right class.
            return Terms(gap, tf.ones_like(gap))
        # The runner-up may be the hardest class to move, so several rivals compete until one of them has won.
        rank = tf.range(tf.shape(gap)[1], dtype=tf.float32)
        competes = (gap[:, :1] <= 0) & (gap >= _REACH * gap[:, :1])
        return Terms(gap, tf.where(competes | (rank == 0), _RANK_DECAY**rank, 0.0))


def _by_class(statistics: np.ndarray, column: int = 0) -> dict[int, float]:
    """The share of each labelled class's examples that this column calls right."""
    classes = statistics[:, 4].astype(int)
    return shares(np.bincount(classes, statistics[:, column]), np.bincount(classes))


def not_a_classifier(sign: str) -> str:
    """The message for a model or labels that show this `sign` of belonging to another task."""
    return (
        f"{sign}, but the task is classification. For a regressor give task=tfadv.tasks.Regression(), for an "
        "embedding Embedding(threshold=...), and for a classifier Classification(from_logits=True). The command takes "
        "--task regression or --task embedding."
    )
