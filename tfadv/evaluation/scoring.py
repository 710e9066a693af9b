"""A model's metrics and predictions under a task."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.core import arguments
from tfadv.core.tensors import require, take
from tfadv.engine.hardware import avoid_batch_of_one
from tfadv.engine.memory import MemoryLimit
from tfadv.engine.tracing import Graph
from tfadv.evaluation.windows import Stack
from tfadv.objectives.metric import MetricObjective
from tfadv.tasks import Task, resolve
from tfadv.victims.graph.cuts import has_cut
from tfadv.victims.victim import Victim


class Transformed(NamedTuple):
    """How a version came about under a threat that transforms the image, and the label that is true of it."""

    label: np.ndarray
    settings: np.ndarray


class Scores(NamedTuple):
    """One version of each of some examples, and what the model makes of it.

    Attributes:
        x, answers: arrays of objects, since examples may differ in shape.
        damage: the attacked metric, signed so that the attacker wants it high.
        survives: whether it can still get worse.
        margin: the task's smooth measure of how near the model is to failing.
        damages: the damage in each of the scorer's `metrics`.
        leads: the task's, if its examples are right or wrong, or its error is two-sided.
        how: a `Transformed` for each version that is one, and else `None`.
    """

    rows: np.ndarray
    x: np.ndarray
    answers: np.ndarray
    statistics: np.ndarray
    damage: np.ndarray
    survives: np.ndarray
    margin: np.ndarray
    damages: np.ndarray
    leads: np.ndarray
    how: np.ndarray

    def take(self, chosen: Any) -> "Scores":
        return Scores(*(part[chosen] for part in self))

    def stacked(self, rows: np.ndarray) -> np.ndarray:
        """The versions of those rows, which have one shape, as a batch."""
        return np.stack(list(self.x[np.searchsorted(self.rows, rows)]))

    def worse_than(self, other: "Scores") -> np.ndarray:
        tie = np.where(self.survives == other.survives, self.margin > other.margin, other.survives)
        return np.where(self.damage == other.damage, tie, self.damage > other.damage)

    def replacing(self, other: "Scores") -> "Scores":
        """A copy of these scores, which cover a whole window, with the rows of `other` put in."""
        parts = [part.copy() for part in self]
        for part, new in zip(parts, other, strict=True):
            part[other.rows] = new
        return Scores(*parts)

    def worst_with(self, other: "Scores") -> "Scores":
        """The same, with only those rows put in that are worse for the model."""
        return self.replacing(other.take(other.worse_than(self.take(other.rows))))


class Verdicts(NamedTuple):
    """The fields of `Scores` by which a search compares inputs."""

    damage: np.ndarray
    survives: np.ndarray
    margin: np.ndarray
    leads: np.ndarray


class Scorer:
    """Scores inputs exactly as an attack on the same model and task does. Keep one, and it traces the model once.

    >>> scorer = tfadv.Scorer(model, tfadv.tasks.Segmentation(ignore_class=11))
    >>> scorer(images, masks)["miou"], scorer(adversarial, masks)["miou"]

    `preprocess` and `output` are as for the attacks.
    """

    def __init__(
        self,
        model: Any,
        task: Task | None = None,
        *,
        batch_size: int = 16,
        preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None,
        output: str | int | None = None,
    ) -> None:
        self.victim = Victim.of(model, preprocess, output)
        self.task = resolve(task, self.victim.model)
        self.batch_size = arguments.whole_number("batch_size", batch_size, 1)
        self.has_cut = False  # Tracing sets this if some path through the model loses its gradient.
        self.metrics: list[str] = []  # Tracing sets these to the names of all the task's metrics.
        self.output_shape: tuple[int, ...] | None = None  # Tracing sets this if it is all that reading labels needs.
        self._is_prepared = isinstance(model, Victim)
        self._graph = Graph(lambda *batch: avoid_batch_of_one(self._score, *batch))
        self._memory = MemoryLimit()

    def __call__(self, inputs: Any, labels: Any, *, lengths: Any = None) -> dict[str, float]:
        """The metrics of all examples together, as fractions. The attacked one comes first."""
        return self.task.pool(self._score_arrays(inputs, labels, lengths).statistics)

    def each(self, inputs: Any, labels: Any, *, lengths: Any = None) -> dict[str, np.ndarray]:
        """The metrics of each example, which `level=` refers to. NaN marks one that has nothing to score."""
        statistics = tf.constant(self._score_arrays(inputs, labels, lengths).statistics)
        return {name: np.asarray(value) for name, value in self.task.example_metrics(statistics).items()}

    def predict(self, inputs: Any, *, lengths: Any = None) -> Any:
        """The model's answers as labels: an array, or a list of transcripts."""
        answers = list(self._score_arrays(inputs, None, lengths).answers)
        return [text.decode() for text in answers] if self.task.audio else np.stack(answers)

    def score(self, stacks: Iterable[Stack], revision: object = None) -> Scores:
        """Scores batches, in the order of their rows."""
        parts = []
        for stack in stacks:
            batch = tf.cast(stack.x, tf.float32), stack.labels, stack.others
            answers, *results = (result.numpy() for result in self._run(batch, revision))
            parts.append((stack.rows, _objects(stack.x), _objects(answers), *results, np.full(len(answers), None)))
        scores = Scores(*map(np.concatenate, zip(*parts, strict=True)))
        return scores.take(np.argsort(scores.rows))

    def judge(self, stack: Stack, at: np.ndarray, x: np.ndarray) -> Verdicts:
        """The part of the scores that a search needs, for versions `x` of the examples at those places in the stack."""
        parts = []
        for start in range(0, len(x), self.batch_size):
            chosen = at[start : start + self.batch_size]
            inputs = tf.constant(x[start : start + self.batch_size].astype("f"))
            *_, damage, survives, margin, _, leads = self._run((inputs, *take((stack.labels, stack.others), chosen)))
            parts.append((damage, survives, margin, leads))
        return Verdicts(*map(np.concatenate, zip(*parts, strict=True)))

    def _run(self, batch: tuple[Any, ...], revision: object = None) -> tuple[tf.Tensor, ...]:
        return self._memory.run(lambda part: self._graph(*part, revision=revision), batch)

    def _score(self, x: tf.Tensor, labels: Any, others: Any) -> tuple[tf.Tensor, ...]:
        task = self.task
        objective = MetricObjective(self.victim, task, lambda *_: None)
        _, outputs, operations, judged = seen = objective.run(x, others, _refuse_nan)
        self.has_cut = has_cut(x, operations)
        if labels is None:
            return task.predict(judged), *[tf.zeros(tf.shape(x)[:1])] * 6
        if not task.spatial_labels and not task.labels_need_outputs(outputs):
            self.output_shape = tuple(outputs.shape[1:])
        labels = task.read_labels(labels, outputs)
        statistics = task.statistics(judged, labels)
        metrics, margin = task.example_metrics(statistics), seen.scored(lambda one: task.margin(one, labels))
        self.metrics = list(metrics)
        damages = objective.sign * tf.stack([tf.cast(value, tf.float32) for value in metrics.values()], 1)
        leads = task.leads(outputs, labels) if task.is_right_or_wrong or task.two_sided else margin[:, None]
        return task.predict(judged), statistics, *objective.damage_of(statistics), margin, damages, leads

    def _score_arrays(self, inputs: Any, labels: Any, lengths: Any) -> Scores:
        inputs = np.asarray(arguments.as_tensor(inputs))
        if not len(inputs):
            raise ValueError("There are no inputs to score.")
        rows, like_inputs = np.arange(len(inputs)), tf.zeros((*inputs.shape[:2], 0))
        labels = arguments.labels("labels", arguments.as_tensor(labels), like_inputs)
        if lengths is not None and self.victim.takes_any_length:
            ends = arguments.lengths(lengths, like_inputs).numpy()
            parts: list[Any] = [np.s_[row : row + 1, :end] for row, end in enumerate(ends)]
        else:
            parts = [np.s_[start : start + self.batch_size, :] for start in rows[:: self.batch_size]]
        if not self._is_prepared:
            self.victim.prepare(inputs[parts[0]][:2])
            self._is_prepared = True
        stacks = (Stack(rows[at[0]], inputs[at], None if labels is None else labels[at[0]], {}, None) for at in parts)
        return self.score(stacks, revision=self.victim.revision(tf.cast(inputs[parts[0]], tf.float32)))


def _refuse_nan(outputs: Any) -> Any:
    for part in tf.nest.flatten(outputs):
        require(~tf.math.is_nan(part), "The model returns NaN, so it cannot be scored.")
    return outputs


def _objects(parts: Any) -> np.ndarray:
    """An array whose elements are these arrays."""
    return np.fromiter(parts, object, len(parts))
