"""The base of attacks that hold the model."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.attacks import arguments
from tfadv.attacks.base import Attack, Batch
from tfadv.attacks.stepping import Stepping
from tfadv.engine.loop import Objective, Search
from tfadv.engine.tensors import in_chunks, require
from tfadv.objectives.metric import MetricObjective
from tfadv.tasks import Task, resolve
from tfadv.victims.victim import Victim, check_registered


class _Request(NamedTuple):
    """Each field is a tensor with a batch axis, or `()` if the caller did not give it."""

    labels: Any
    target: Any
    level: Any
    lengths: Any


class WhiteBox(Attack):
    """Raises `score`, which a subclass defines from the model's outputs.

    Args:
        model: a Keras model, or a function that TensorFlow can differentiate.
        task: `Classification()` by default.
        random_start: begin at a random point of the ball, and not at the input.
        keep_best: return each example's most damaging iterate by the task's metric, and not its last.
        preprocess: applied to the input before the model, so that epsilon stays in the input's own units.
        output: the name or position of the output to attack, if the model has several.
        **kwargs: the arguments of `Attack`, and the fields of `Stepping`.

    Call arguments, beside those of `Attack`:
        labels: the truth to move away from. Without them, that is the model's own prediction.
        target: labels to move towards instead. `labels` are then not used.
        level: find the smallest change, up to epsilon, that brings each example's metric to this value.
        lengths: each example's length along its first axis. What follows is padding, and stays as it is.
    """

    def __init__(
        self,
        model: Any,
        task: Task | None = None,
        *,
        random_start: bool,
        keep_best: bool,
        preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None,
        output: str | int | None = None,
        **kwargs: Any,
    ) -> None:
        stepping = Stepping.take(kwargs, self._default_stepping(arguments.whole_number("steps", kwargs["steps"], 1)))
        super().__init__(**kwargs)
        self._victim = Victim(model, preprocess, output)
        self._task = resolve(task)
        self._stepping, self._random_start, self._keep_best = stepping, bool(random_start), bool(keep_best)

    @staticmethod
    def _default_stepping(steps: int) -> dict[str, Any]:
        return {"relative_step": (1, 0.1)}

    @property
    def task(self) -> Task:
        return self._task

    @abc.abstractmethod
    def score(self, outputs: Any, labels: Any, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        """What to raise for each example. `progress` runs from 0 on the first step to 1 on the last."""

    def call(
        self,
        inputs: tf.Tensor,
        labels: tf.Tensor | None = None,
        *,
        target: tf.Tensor | None = None,
        level: Any = None,
        lengths: tf.Tensor | None = None,
        epsilon: Any = None,
        seed: Any = None,
        region: tf.Tensor | None = None,
        training: bool | None = None,
    ) -> tf.Tensor:
        if level is not None:
            level = arguments.per_example("level", level, inputs, tf.float32)
            most = 1 if self.task.higher_is_better else float("inf")
            require(~((level < 0) | (level > most)), "level is a value of the metric, as a fraction: not {}.", level)
        lengths = None if lengths is None else arguments.lengths(lengths, inputs)
        labels, target = arguments.labels("labels", labels, inputs), arguments.labels("target", target, inputs)
        request = _Request(*(() if part is None else part for part in (labels, target, level, lengths)))
        options = {"epsilon": epsilon, "seed": seed, "region": region, "lengths": lengths, "training": training}
        return self._perturb(inputs, request, **options)

    def get_config(self) -> dict[str, Any]:
        victim = {"model": self._victim.model, "preprocess": self._victim.preprocess, "output": self._victim.output}
        search = {"random_start": self._random_start, "keep_best": self._keep_best}
        return {**super().get_config(), **victim, "task": self.task, **search, **dataclasses.asdict(self._stepping)}

    def save_own_variables(self, store: Any) -> None:
        check_registered(type(self.task))
        super().save_own_variables(store)

    def _network(self) -> Victim:
        return self._victim

    def _grid(self, x: tf.Tensor, dtype: tf.DType) -> float | None:
        return super()._grid(x, dtype) or self.task.grid(x.shape.rank, self.value_range)

    def _objective(self, metric: MetricObjective) -> Objective:
        return metric

    def _search(self, batch: Batch, steps: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        targeted = tf.is_tensor(batch.data.target)
        metric = MetricObjective(self._victim, self.task, self.score, targeted)
        search = Search(self._objective(metric), self._stepping.update(), random_start=self._random_start)

        def run(batch: Batch) -> tf.Tensor:
            goal = tf.fill(tf.shape(batch.epsilon), float("inf")) if self._keep_best else None
            if tf.is_tensor(batch.data.level):
                goal = metric.sign * batch.data.level
            labels = batch.data.target if targeted else batch.data.labels
            return search.run(self._ball(batch, dtype), batch.keys, steps, labels, goal)

        def run_unpadded(example: Batch) -> tf.Tensor:
            (length,) = tf.unstack(example.data.lengths, 1)
            trimmed = example._replace(x=example.x[:, :length], region=example.region[:, :length])
            return tf.concat([run(trimmed), example.x[:, length:]], 1)

        # Padding changes what most models answer, and a clip is saved and heard without it.
        if tf.is_tensor(batch.data.lengths) and self._victim.takes_any_length:
            return in_chunks(run_unpadded, batch, tf.constant(1))
        return run(batch)
