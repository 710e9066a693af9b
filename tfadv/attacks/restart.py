"""One restart of `evaluate`'s search. It follows a table of steps, so that a single trace serves all restarts."""

import dataclasses
from typing import Any, Literal, NamedTuple, override

import numpy as np
import tensorflow as tf

from tfadv.attacks.batch import Batch
from tfadv.attacks.houdini import Houdini, adaptive_score
from tfadv.core.tensors import expand_like, take
from tfadv.engine.loop import Search
from tfadv.engine.objective import Reading, Wrapper
from tfadv.engine.updates import Step, Update, with_momentum
from tfadv.objectives.metric import MetricObjective

_GROWTH, _DECLINE = 0.2, -0.6  # A step that adapts changes its logarithm by these after a gain and after a loss.


class Steps(NamedTuple):
    """What each example does on each step. Arrays are `(examples, steps)` unless they say otherwise.

    Attributes:
        objective: what to raise. `"rivals"` is for a task whose examples are right or wrong, and follows `weights`.
        rivals: `(examples, rivals)`, some places in the task's `leads`.
        size: of the step, as a share of epsilon.
        momentum: the decay of the sum of past gradients.
        softness: the width of the rectifiers' softened gradient; 0 is exact.
        sigma: Houdini's, as a share of the gaps that are yet to close.
        weights: `(examples, steps, 2 + rivals)`, of Houdini's objective, of the margin, and of those rivals' leads.
        enough: `(examples,)`, the margin at which an example counts as safely broken.
        adapts: `(examples,)`, whether the step also grows after a gain and shrinks after a loss.
        skips: `(examples,)`, whether a straight-through gradient skips all steps whose result resembles the input.
    """

    objective: Literal["rivals", "houdini", "loss"]
    rivals: Any
    size: Any
    momentum: Any
    softness: Any
    sigma: Any
    weights: Any
    enough: Any
    adapts: Any
    skips: Any

    def of(self, chosen: np.ndarray) -> "Steps":
        """Those examples' part."""
        return Steps(self.objective, *(part[chosen] for part in self[1:]))

    def as_tensors(self) -> "Steps":
        return Steps(self.objective, *map(tf.constant, self[1:]))


class Restart(Houdini):
    """Follows the `Steps` that `run` gets as `table=`, and returns each example's best iterate."""

    keywords = (*Houdini.keywords, "table")

    @override
    def _own_search(self, batch: Batch, steps: tf.Tensor, restart: tf.Tensor | int) -> Search:
        objective = _Tabled(self._in_mode(MetricObjective(self.victim, self.task, self.score)), batch.table, steps)
        return Search(objective, _tabled_update(batch.table), nudge=True, judge_last=False)

    @override
    def _objective_data(self, batch: Batch) -> Any:
        return super()._objective_data(batch), tf.range(tf.shape(batch.x)[0])


@dataclasses.dataclass(frozen=True)
class _Tabled(Wrapper):
    """The context also holds each example's row in the table, which stays right when other examples are dropped."""

    inner: MetricObjective
    table: Steps
    steps: tf.Tensor

    @override
    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        return self.inner.prepare(clean, data[0]), data[1]

    @override
    def calls_to_prepare(self, context: Any) -> tf.Tensor | int:
        return self.inner.calls_to_prepare(context[0])

    @override
    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        (context, rows), table, task = context, self.table, self.inner.task
        number = tf.cast(tf.round(progress * tf.cast(self.steps - 1, tf.float32)), tf.int32)
        softness, sigma, weights = _look_up((table.softness, table.sigma, table.weights), rows, number)
        rivals, skips, enough = take((table.rivals, table.skips, table.enough), rows)

        def score(outputs: Any, labels: Any, *_: Any) -> tf.Tensor:
            if table.objective == "loss":
                return task.steady_loss(outputs, labels)
            houdini = adaptive_score(*task.terms(outputs, labels, False), sigma[:, None])
            if table.objective == "houdini" and not task.two_sided:
                return houdini
            leads = task.leads(outputs, labels)
            margin = houdini if task.two_sided else tf.reduce_max(leads, 1)
            parts = tf.concat([houdini[:, None], margin[:, None], tf.gather(leads, rivals, batch_dims=1)], 1)
            mixture = tf.reduce_sum(weights * parts, 1)
            # The gradient is the mixture's, and the value is the margin, by which iterates are compared.
            return tf.stop_gradient(margin) + (mixture - tf.stop_gradient(mixture))

        objective = dataclasses.replace(self.inner, score=score, softness=softness, skips=skips)
        reading = objective.read(x, context, progress)
        if table.objective != "rivals":
            return reading
        # Where scores tie, the margin is 0, and only the metric tells whether the example is broken.
        damage = tf.where(reading.survives, tf.minimum(reading.score, -1e-30), tf.maximum(reading.score, 0.0))
        return reading._replace(damage=damage, survives=damage < enough)


class _State(NamedTuple):
    rows: tf.Tensor
    past: tf.Tensor
    last_score: tf.Tensor
    log_scale: tf.Tensor


def _tabled_update(table: Steps) -> Update:
    def init(x: tf.Tensor) -> _State:
        zeros = tf.zeros(tf.shape(x)[:1])
        return _State(tf.range(tf.shape(x)[0]), tf.zeros_like(x), zeros - np.inf, zeros)

    def apply(gradient: tf.Tensor, state: _State, step: Step) -> tuple[tf.Tensor, _State]:
        size, decay = _look_up((table.size, table.momentum), state.rows, step.number)
        total = with_momentum(gradient, state.past, expand_like(decay, gradient))
        change = tf.where(step.score > state.last_score, _GROWTH, _DECLINE)
        log_scale = tf.where(tf.gather(table.adapts, state.rows), tf.minimum(state.log_scale + change, 0.0), 0.0)
        length = step.allowed.epsilon * size * tf.exp(log_scale)
        return step.allowed.step(step.x, total, length), _State(state.rows, total, step.score, log_scale)

    return Update(init, apply)


def _look_up(columns: Any, rows: tf.Tensor, number: tf.Tensor) -> Any:
    return take([column[:, number] for column in columns], rows)
