"""The objective of attacks that hold the model: a score made from its outputs, judged by the task's real metric."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfadv.engine.loop import Objective, Reading, differentiate
from tfadv.tasks import Task
from tfadv.victims.logits import Model

# Takes outputs, labels, whether they are a target, and the progress. Returns what to raise for each example.
Score = Callable[[Any, Any, bool, tf.Tensor], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class MetricObjective(Objective):
    model: Model
    task: Task
    score: Score
    targeted: bool

    @property
    def sign(self) -> float:
        """Turns a value of the metric into damage."""
        return 1.0 if self.targeted == self.task.higher_is_better else -1.0

    @property
    def _most_damage(self) -> float:
        if self.sign < 0:
            return 0.0
        return 1.0 if self.task.higher_is_better else float("inf")

    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        outputs = self.task.run(self.model, clean)
        return self.task.read_labels(data if tf.is_tensor(data) else self.task.predict(outputs), outputs)

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        def forward(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
            outputs = self.task.run(self.model, x)
            return self.score(outputs, context, self.targeted, progress), outputs

        (_, outputs), backward = differentiate(forward, x)
        damage = self._damage(outputs, context)
        return Reading(backward(None), damage, open=damage < self._most_damage)

    def damage(self, x: tf.Tensor, context: Any) -> tf.Tensor:
        return self._damage(self.task.run(self.model, x), context)

    def _damage(self, outputs: Any, labels: Any) -> tf.Tensor:
        attacked, *_ = self.task.example_metrics(self.task.statistics(outputs, labels)).values()
        return self.sign * attacked
