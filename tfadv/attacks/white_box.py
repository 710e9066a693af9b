"""The base of attacks that hold the model."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self, override

import numpy as np
import tensorflow as tf

from tfadv.attacks import transforming
from tfadv.attacks.base import Attack
from tfadv.attacks.batch import Batch
from tfadv.attacks.saving import load_arrays, save_arrays
from tfadv.attacks.stepping import Stepping
from tfadv.core import arguments
from tfadv.core.tensors import choose, in_chunks, require, take
from tfadv.engine import restarts
from tfadv.engine.hardware import avoid_batch_of_one
from tfadv.engine.loop import Outcome, Search, at_clean_input
from tfadv.engine.objective import Averaged, Chunked
from tfadv.engine.updates import Step
from tfadv.objectives.metric import MetricObjective
from tfadv.tasks import Task, resolve
from tfadv.threats.allowed import AllowedSet
from tfadv.victims.keras_models import check_registered
from tfadv.victims.victim import Victim


class Mode(NamedTuple):
    """How `evaluate` has an attack run. The defaults are those of a layer.

    Attributes:
        early_batch_size: if set, broken examples are dropped, and the model sees this many survivors at a time.
        metrics: an example counts as broken once these, and the attacked one, are at their worst.
        straight_through: pass the gradient through whatever cuts it.
        samples: the gradients to average on each step, for a random model.
        output_shape: as for `MetricObjective`. It spares a trace of the model.
    """

    early_batch_size: int | None = None
    metrics: Sequence[str] = ()
    straight_through: bool = False
    samples: int = 1
    output_shape: tuple[int, ...] | None = None


class WhiteBox(Attack):
    """Raises `score`, which a subclass defines from the model's outputs.

    Args:
        model: a Keras model, or a function that TensorFlow can differentiate.
        task: `Classification()` by default.
        random_start: begin at a random allowed point, and not at the input.
        keep_best: return each example's most damaging iterate by the task's metric, and not its last.
        restarts: run this often, and keep each example's most damaging result.
        preprocess: applied to the input before the model, so that epsilon stays in the input's own units.
        output: the name or position of the output to attack, if the model has several.
        input: the name of the input to attack, if the model has several. Calls then take and return a dict of them all.
        **kwargs: the arguments of `Attack`, and the fields of `Stepping`.

    Call arguments, beside those of `Attack`:
        labels: the truth to move away from. Without them, that is the model's own prediction.
        target: labels to move towards instead. `labels` are then not used.
        level: find the smallest change, up to epsilon, that brings each example's metric to this value.
        lengths: each example's length along its first axis. What follows is padding, and stays as it is.
        start: where to begin, for the examples in which it differs from the input.
    """

    keywords: ClassVar[tuple[str, ...]] = ("labels", "target", "lengths", "level", "region", "start")
    takes_any_size = False
    # This is false for an attack that follows the model's scores alone.
    uses_gradients: ClassVar[bool] = True
    # This is false for an attack whose steps score a transformed copy of the iterate, which says little of the iterate.
    scores_iterate: ClassVar[bool] = True

    def __init__(
        self,
        model: Any,
        task: Task | None = None,
        *,
        steps: int = 40,
        random_start: bool = False,
        keep_best: bool = True,
        restarts: int = 1,
        preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None,
        output: str | int | None = None,
        input: str | None = None,
        **kwargs: Any,
    ) -> None:
        stepping = Stepping.take(kwargs, self.default_stepping(arguments.whole_number("steps", steps, 1)))
        super().__init__(steps=steps, **kwargs)
        self._victim = Victim.of(model, preprocess, output, input)
        self._task = resolve(task, self._victim.model)
        self._restarts = arguments.whole_number("restarts", restarts, 1)
        self._stepping, self._random_start, self._keep_best = stepping, bool(random_start), bool(keep_best)
        self._mode = Mode()

    @property
    @override
    def victim(self) -> Victim:
        return self._victim

    @property
    @override
    def task(self) -> Task:
        return self._task

    @property
    def restarts(self) -> int:
        """How often the attack runs on each example."""
        return self._restarts

    # A subclass must define `score`, and may override the three methods that follow it.

    @abc.abstractmethod
    def score(self, outputs: Any, labels: Any, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        """What to raise for each example. `progress` runs from 0 on the first step to 1 on the last."""

    def objective(self, targeted: bool, restart: tf.Tensor | int) -> MetricObjective:
        """Runs the model, and gives `score` with its gradient and the task's real metric."""
        return MetricObjective(self.victim, self.task.for_target() if targeted else self.task, self.score, targeted)

    def search(self, objective: MetricObjective) -> Search:
        """The objective, view, update and start that the loop gets."""
        start = AllowedSet.sample if self._random_start else at_clean_input
        return Search(objective, self._stepping.update(), start=start)

    @staticmethod
    def default_stepping(steps: int) -> dict[str, Any]:
        """The fields of `Stepping` for a run of this length."""
        return {"relative_step": (1, 0.1)}

    @override
    def perturb(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        if threat := self.threat.transformation:
            objective = MetricObjective(self.victim, self.task, self.score)
            return transforming.worst_of(threat, objective, batch, steps * self.restarts, self.value_range)
        if batch.level is not None:
            if not self.scores_iterate:
                raise ValueError(f"{type(self).__name__} scores transformed inputs, so it cannot search for a level.")
            beyond = (batch.level < 0) | (batch.level > (1 if self.task.higher_is_better else np.inf))
            require(~beyond, "level is a value of the metric, as a fraction: not {}.", batch.level)
        if batch.lengths is None or not self.victim.takes_any_length:
            return self._all_restarts(batch, steps)

        # Padding changes what most models answer, and a clip is saved and heard without it.
        def without_padding(example: Batch) -> Outcome:
            (length,) = tf.unstack(example.lengths, 1)
            parts = {
                name: part[:, :length]
                for name in ("x", "region", "start")
                if (part := getattr(example, name)) is not None
            }
            found = self._all_restarts(example._replace(**parts), steps)
            return found._replace(x=tf.concat([found.x, example.x[:, length:]], 1))

        return in_chunks(without_padding, batch, 1)

    def _runs_in_a_restart(self, batch: Batch) -> int:
        """How many runs share the steps of each restart."""
        return 1

    def _all_restarts(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        runs = self._runs_in_a_restart(batch)
        if self.restarts * runs == 1:
            return self._one_restart(batch, steps, 0)
        steps = (steps + runs - 1) // runs

        def restart(rows: tf.Tensor, number: tf.Tensor) -> tuple[Outcome, tf.Tensor, tf.Tensor]:
            part = take(batch, rows)
            found, objective = self._one_restart(part, steps, number), self._search_in_mode(part, steps, 0).objective
            context = objective.prepare(part.x, self._objective_data(part))
            calls = found.calls + objective.calls + objective.calls_to_prepare(context)
            return found._replace(calls=calls), *objective.judge(found.x, context)

        stop_early = self._mode.early_batch_size is not None
        return restarts.best_of(
            restart, self.restarts * runs, self.allowed(batch), self._goal(batch), stop_early=stop_early
        )

    def _one_restart(self, batch: Batch, steps: tf.Tensor, number: tf.Tensor | int) -> Outcome:
        def run(batch: Batch) -> Outcome:
            # Each restart shifts the keys, so that it draws other random numbers.
            keys = batch.keys + tf.cast(number, tf.int64) * [2**40, 0]
            goal = self._goal(batch) if self._keep_best or batch.level is not None else None
            search = self._search_in_mode(batch, steps, number)
            return search.run(self.allowed(batch), keys, steps, self._objective_data(batch), goal)

        return avoid_batch_of_one(run, batch)

    def _objective_data(self, batch: Batch) -> Any:
        return batch.labels if batch.target is None else batch.target, batch.others

    def _in_mode(self, objective: MetricObjective) -> MetricObjective:
        mode = self._mode
        gradient = "none" if not self.uses_gradients else "straight-through" if mode.straight_through else "exact"
        return dataclasses.replace(objective, metrics=mode.metrics, gradient=gradient, output_shape=mode.output_shape)

    def _own_search(self, batch: Batch, steps: tf.Tensor, restart: tf.Tensor | int) -> Search:
        return self.search(self._in_mode(self.objective(batch.target is not None, restart)))

    def _search_in_mode(self, batch: Batch, steps: tf.Tensor, restart: tf.Tensor | int) -> Search:
        mode = self._mode
        own = search = self._own_search(batch, steps, restart)

        def given_start(allowed: AllowedSet, keys: tf.Tensor) -> tf.Tensor:
            given = allowed.project(batch.start)
            return choose(allowed.distance(given) > 0, given, own.start(allowed, keys))

        if batch.start is not None:
            search = dataclasses.replace(search, start=given_start)
        if mode.samples > 1:
            search = dataclasses.replace(search, objective=Averaged(search.objective, mode.samples))
        if mode.early_batch_size is not None:
            chunked = Chunked(search.objective, mode.early_batch_size)
            search = dataclasses.replace(search, objective=chunked, stop_early=True)
        return search

    def _goal(self, batch: Batch) -> tf.Tensor:
        """The damage that is enough for each example."""
        if batch.level is None:
            return tf.fill(tf.shape(batch.epsilon), np.inf)
        return self.objective(batch.target is not None, 0).sign * batch.level

    def against(self, victim: Victim, mode: Mode) -> Self:
        """A twin that attacks `victim` in this mode, and whose steps scale with a call's budget."""
        twin = self.copy()
        twin._victim, twin._mode, twin._stepping = victim, mode, self._stepping.relative_to(self.epsilon)
        return twin

    def reach(self) -> float:
        """The sum of all step sizes, as a share of epsilon."""
        first, last = self._stepping.relative_to(self.epsilon).relative_step
        return float(np.linspace(first, last, self.steps).sum())

    @override
    def objective_gradient(self, batch: Batch, x: tf.Tensor, step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if not self.uses_gradients:
            return super().objective_gradient(batch, x, step)
        halfway = Step(x, self.allowed(batch), batch.keys, step, 2 * step + 1)  # Its progress is one half.
        return self._search_in_mode(batch, halfway.steps, 0).read_once(halfway, self._objective_data(batch))[:2]

    @override
    def input_shape(self) -> Sequence[int | None]:
        if shape := self.victim.input_shape or ((None,) if self.task.audio else None):
            return shape
        # Preprocessing seldom changes the shape. Where it does, or the model is a function, a past call tells.
        behind, called = self.victim.model_input_shape, self._graph.last_input_shape
        if called is not None and not (behind and called[1:].is_compatible_with(behind)):
            return tuple(called[1:])
        if behind:
            return behind
        raise ValueError(
            "The model does not tell what shape it takes. Pass input_signature=[tf.TensorSpec([None, 224, 224, 3])], "
            "with None for axes of any length, or call the attack once first."
        )

    @override
    def source(self) -> str:
        return self.victim.name

    def get_config(self) -> dict[str, Any]:
        victim = {name: getattr(self.victim, name) for name in ("model", "preprocess", "output", "input")}
        search = {"random_start": self._random_start, "keep_best": self._keep_best, "restarts": self.restarts}
        return {**super().get_config(), **victim, "task": self.task, **search, **dataclasses.asdict(self._stepping)}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        check_registered(type(self.task))
        save_arrays(store, self.victim.get_weights())

    def load_own_variables(self, store: Any) -> None:
        self.victim.set_weights(load_arrays(store))

    @override
    def _revision(self, batch: Batch) -> object:
        return self.victim.revision(batch.x, batch.others)
