"""The objective of attacks that hold the model: a score made from its outputs, judged by the task's real metric."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.engine import device, gradients
from tfadv.engine.objective import Objective, Reading
from tfadv.tasks import Classification, Task
from tfadv.victims.victim import Victim

# Takes outputs, labels, whether they are a target, and the progress. Returns what to raise for each example.
type Score = Callable[[Any, Any, bool, tf.Tensor], tf.Tensor]


class Context(NamedTuple):
    """What a `MetricObjective` keeps from step to step."""

    labels: Any  # as the task has read them
    others: dict[str, tf.Tensor]  # the model's other inputs
    memory: Any  # what a subclass keeps of the clean input


class Pass(NamedTuple):
    """One run of the model."""

    x: tf.Tensor
    outputs: Any
    operations: list[tf.Operation]


@dataclasses.dataclass(frozen=True)
class MetricObjective(Objective):
    """Its data is `(labels, other inputs)`, where labels of `()` stand for the model's own prediction.

    Attributes:
        transforms: applied to the input in turn, before the victim.
        metrics: an example is open until these, and the attacked one, are at their worst.
        gradient: `"exact"`, `"straight-through"` or `"none"`.
    """

    victim: Victim
    task: Task
    score: Score
    targeted: bool = False
    transforms: Sequence[Callable[[tf.Tensor], tf.Tensor]] = ()
    metrics: Sequence[str] = ()
    gradient: str = "exact"

    @property
    def has_gradient(self) -> bool:
        return self.gradient != "none"

    @property
    def sign(self) -> float:
        """Turns a value of the metric into damage."""
        return 1.0 if self.targeted == self.task.higher_is_better else -1.0

    def prepare(self, clean: tf.Tensor, data: Any) -> Context:
        labels, others = data
        seen = dataclasses.replace(self, transforms=()).run(clean, others)
        if not tf.is_tensor(labels):
            labels = self.task.read_labels(self.task.predict(seen.outputs), seen.outputs)
        elif type(self.task) is Classification and seen.outputs.shape[1:].is_fully_defined():
            # Only the shape matters here, which spares a run of the model.
            labels = self.task.read_labels(labels, tf.zeros([tf.shape(clean)[0], *seen.outputs.shape[1:]]))
        else:
            labels = self.task.read_labels(labels, seen.outputs)
        return Context(labels, others, self._remember(seen, labels))

    def read(self, x: tf.Tensor, context: Context, progress: tf.Tensor) -> Reading:
        def forward(x: tf.Tensor) -> tuple[tf.Tensor, Pass]:
            seen = self.run(x, context.others)
            return self._score(seen, context, progress), seen

        def reading(gradient: tf.Tensor, score: tf.Tensor, seen: Pass) -> Reading:
            return Reading(gradient, score, *self.judge(self.task.statistics(seen.outputs, context.labels)))

        def exact() -> Reading:
            found, backward = gradients.differentiate(forward, x)
            return reading(backward(None), *found)

        if self.gradient == "exact":
            return device.apart(exact)
        score, seen = forward(x)
        gradient = gradients.straight_through(score, x, seen.operations) if self.has_gradient else tf.zeros_like(x)
        return reading(gradient, score, seen)

    def damage(self, x: tf.Tensor, context: Context) -> tf.Tensor:
        return self.judge(self.task.statistics(self.run(x, context.others).outputs, context.labels))[0]

    def run(self, x: tf.Tensor, others: dict[str, tf.Tensor], check: Callable[[Any], Any] = lambda raw: raw) -> Pass:
        operations: list[tf.Operation] = []

        def model(x: tf.Tensor) -> Any:
            with gradients.recorded(operations, smooth=self.gradient == "straight-through"):
                for transform in self.transforms:
                    x = transform(x)
                return check(self.victim.bind(others)(x))

        return Pass(x, self.task.run(model, x), operations)

    def judge(self, statistics: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each example's damage, and whether it is open."""
        damages = {name: self.sign * value for name, value in self.task.example_metrics(statistics).items()}
        attacked = next(iter(damages))
        if unknown := [name for name in self.metrics if name not in damages]:
            raise ValueError(f"The task has no metric {unknown[0]!r}. Choose from: {', '.join(damages)}.")
        most = 0.0 if self.sign < 0 else 1.0 if self.task.higher_is_better else float("inf")
        return damages[attacked], tf.reduce_any([damages[name] < most for name in (attacked, *self.metrics)], 0)

    def _remember(self, clean: Pass, labels: Any) -> Any:
        return ()

    def _score(self, seen: Pass, context: Context, progress: tf.Tensor) -> tf.Tensor:
        return self.score(seen.outputs, context.labels, self.targeted, progress)
