"""The objective of attacks that hold the model: a score made from its outputs, judged by the task's real metric."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.engine.gradients import differentiate, graph_gradient
from tfadv.engine.objective import Objective, Reading
from tfadv.tasks import Task
from tfadv.victims.graph import cuts
from tfadv.victims.graph.operations import as_separate_graph, has_effects, recorded
from tfadv.victims.graph.softening import soften
from tfadv.victims.victim import Victim

# A score takes outputs, labels, whether they are a target, and the progress. It returns what to raise for each example.
type Score = Callable[[Any, Any, bool, tf.Tensor], tf.Tensor]

_SURROGATE_SHARE = 0.01


class Context(NamedTuple):
    """What a `MetricObjective` keeps from step to step.

    Attributes:
        labels: as the task has read them.
        others: the model's other inputs.
        memory: what a subclass keeps of the clean input.
        calls: for each example, 1 if the model had to run on the clean input for all this, and else 0.
    """

    labels: Any
    others: dict[str, tf.Tensor]
    memory: Any
    calls: tf.Tensor


class Pass(NamedTuple):
    """One run of the model. `judged` are the outputs that count: those of the shipped model, if this is a surrogate."""

    x: tf.Tensor
    outputs: Any
    operations: list[tf.Operation]
    judged: Any

    def scored(self, score: Callable[[Any], tf.Tensor]) -> tf.Tensor:
        """The score of the outputs that count. A surrogate breaks ties, since a quantised model moves in steps."""
        own = score(self.outputs)
        return own if self.judged is self.outputs else score(self.judged) + _SURROGATE_SHARE * own


@dataclasses.dataclass(frozen=True)
class MetricObjective(Objective):
    """Runs the victim and scores its outputs. Its data is `(labels, other inputs)`; `None` means its own answers.

    Attributes:
        transform: applied to the input before the victim, on every step.
        metrics: an example survives until these, and the attacked one, are at their worst.
        gradient: `"exact"`, `"straight-through"` or `"none"`.
        softness: if given, each example's width for `softening.soften`.
        output_shape: that of one example's outputs, if it is known and is all that the task needs to read labels.
        skips: as for `cuts.straight_through`.
    """

    victim: Victim
    task: Task
    score: Score
    targeted: bool = False
    transform: Callable[[tf.Tensor], tf.Tensor] | None = None
    metrics: Sequence[str] = ()
    gradient: str = "exact"
    softness: tf.Tensor | None = None
    output_shape: tuple[int, ...] | None = None
    skips: tf.Tensor | None = None

    @property
    def has_gradient(self) -> bool:
        return self.gradient != "none"

    @property
    def sign(self) -> float:
        """Turns a value of the metric into damage."""
        return 1.0 if self.targeted == self.task.higher_is_better else -1.0

    @property
    def prepares_without_model(self) -> bool:
        return self.output_shape is not None and type(self)._remember is MetricObjective._remember

    def prepare(self, clean: tf.Tensor, data: Any) -> Context:
        (labels, others), batch = data, tf.shape(clean)[0]
        if self.prepares_without_model:
            labels = self.task.read_labels(labels, tf.zeros([batch, *(self.output_shape or ())]))
            return Context(labels, others, (), tf.zeros([batch], tf.int32))
        # A surrogate's outputs are enough here, so the shipped model is spared a query.
        alone = self.victim.without_shipped() if self.victim.shipped else self.victim
        seen = dataclasses.replace(self, victim=alone, transform=None).run(clean, others)
        outputs = seen.outputs
        if labels is None:
            labels = self.task.predict(outputs)
        elif not self.task.labels_need_outputs(outputs):  # TensorFlow then leaves this run of the model out.
            outputs = tf.zeros([batch, *outputs.shape[1:]])
        labels = self.task.read_labels(labels, outputs)
        memory = self._remember(seen, labels)
        runs = outputs is seen.outputs or bool(tf.nest.flatten(memory)) or has_effects(seen.operations)
        runs &= self.victim.shipped is None
        return Context(labels, others, memory, tf.fill([batch], int(runs)))

    def calls_to_prepare(self, context: Context) -> tf.Tensor:
        return context.calls

    def read(self, x: tf.Tensor, context: Context, progress: tf.Tensor) -> Reading:
        def forward(x: tf.Tensor) -> tuple[tf.Tensor, Pass]:
            seen = self.run(x, context.others)
            if self.softness is not None:
                soften(seen.operations, self.softness, saturated_too=self.gradient == "straight-through")
            return self._score(seen, context, progress), seen

        def reading(gradient: tf.Tensor, score: tf.Tensor, seen: Pass) -> Reading:
            return Reading(gradient, score, *self.damage_of(self.task.statistics(seen.judged, context.labels)))

        def exact() -> Reading:
            found, backward = differentiate(forward, x)
            return reading(backward(None), *found)

        def softened() -> Reading:  # A tape would not use the softened slopes.
            score, seen = forward(tf.identity(x))
            return reading(graph_gradient(score, seen.x), score, seen)

        if self.gradient == "exact":
            return as_separate_graph(exact if self.softness is None else softened)
        score, seen = forward(x)
        if not self.has_gradient:
            return reading(tf.zeros_like(x), score, seen)
        return reading(cuts.straight_through(score, x, seen.operations, self.skips), score, seen)

    def judge(self, x: tf.Tensor, context: Context) -> tuple[tf.Tensor, tf.Tensor]:
        return self.damage_of(self.task.statistics(self.run(x, context.others).judged, context.labels))

    def run(self, x: tf.Tensor, others: dict[str, tf.Tensor], check: Callable[[Any], Any] = lambda raw: raw) -> Pass:
        operations: list[tf.Operation] = []

        def model(x: tf.Tensor) -> Any:
            smooth = cuts.rounding_as_identity() if self.gradient == "straight-through" else contextlib.nullcontext()
            with recorded(operations), smooth:
                return check(self.victim.bind(others)(self.transform(x) if self.transform else x))

        outputs = self.task.run(model, x)
        if (shipped := self.victim.shipped) is None:
            return Pass(x, outputs, operations, outputs)
        judged = self.task.run(lambda x: check(shipped.bind(others)(x)), tf.stop_gradient(x))
        return Pass(x, outputs, operations, judged)

    def damage_of(self, statistics: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each example's damage, and whether it survives."""
        damages = {name: self.sign * value for name, value in self.task.example_metrics(statistics).items()}
        attacked = next(iter(damages))
        if unknown := [name for name in self.metrics if name not in damages]:
            raise ValueError(f"The task has no metric {unknown[0]!r}. Choose from: {', '.join(damages)}.")
        most = 0.0 if self.sign < 0 else 1.0 if self.task.higher_is_better else float("inf")
        return damages[attacked], tf.reduce_any([damages[name] < most for name in (attacked, *self.metrics)], 0)

    def _remember(self, clean: Pass, labels: Any) -> Any:
        return ()

    def _score(self, seen: Pass, context: Context, progress: tf.Tensor) -> tf.Tensor:
        def score(outputs: Any) -> tf.Tensor:
            return self.score(outputs, context.labels, self.targeted, progress)

        return score(seen.outputs) if self.has_gradient else seen.scored(score)
