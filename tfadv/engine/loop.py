"""The loop: view the input, take the objective's gradient, update, and project on the constraint."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.engine.constraints import Ball, LinfBall
from tfadv.engine.selection import Best
from tfadv.engine.tensors import require
from tfadv.engine.updates import Update
from tfadv.engine.views import View

_CUT = "That hides weakness and is not robustness. Attack the model without that step."


class Reading(NamedTuple):
    """What an objective finds at one point.

    Attributes:
        gradient: of each example's score.
        damage: the real metric, signed so that the attacker wants it high.
        open: false for an example that has nothing left to attack, such as a mask that is all ignored.
    """

    gradient: tf.Tensor
    damage: tf.Tensor | None = None
    open: tf.Tensor | bool = True


class Objective(abc.ABC):
    """A score for each example, which the loop raises."""

    @abc.abstractmethod
    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        """Computes the context: what stays the same for as long as the view does."""

    @abc.abstractmethod
    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        """Measures `x`. `progress` runs from 0 on the first step to 1 on the last."""

    def damage(self, x: tf.Tensor, context: Any) -> tf.Tensor:
        """The damage alone. Only a search with a goal asks for it."""
        raise NotImplementedError


class _State(NamedTuple):
    step: tf.Tensor
    x: tf.Tensor
    update: Any
    best: Any
    moved: tf.Tensor  # Whether each example has had a gradient,
    wanted: tf.Tensor  # and whether it has needed one all along.


@dataclasses.dataclass(frozen=True)
class Search:
    """An attack, as the parts that it hands to the loop."""

    objective: Objective
    update: Update
    view: View = dataclasses.field(default_factory=View)
    random_start: bool = False

    def run(
        self, ball: Ball, keys: tf.Tensor, steps: tf.Tensor, data: Any = (), goal: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns a point of `ball` after `steps` gradients.

        Without a `goal` that is the last iterate. With one, it is the smallest whose damage reaches the goal, or else
        the most damaging.
        """
        context = self._contexts(ball.centre, keys, data)
        movable = (ball.radius > 0) & (True if ball.region is None else LinfBall.norm(ball.region) > 0)

        def advance(state: _State) -> tuple[_State]:
            progress = tf.cast(state.step / tf.maximum(steps - 1, 1), tf.float32)
            x = state.x if goal is None else ball.snap(state.x)  # What is scored is what would be stored.
            seen, backward = differentiate(lambda x: self.view(x, state.step, keys), x)
            reading = self.objective.read(seen, context(state.step), progress)
            gradient = backward(reading.gradient)
            gradient = tf.where(tf.math.is_finite(gradient), gradient, 0.0)
            moved = state.moved | (LinfBall.norm(gradient) > 0)
            wanted = state.wanted & reading.open

            best: Any = () if goal is None else state.best.offer(x, reading.damage, ball, goal, progress)
            allowed = ball if goal is None else ball.with_radius(best.radius)
            change, update = self.update.apply(ball.restrict(gradient), state.update, allowed, progress)
            following = _State(state.step + 1, allowed.project(state.x + change), update, best, moved, wanted)
            return (tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), following, state),)

        x = ball.sample(keys) if self.random_start else ball.centre
        best = () if goal is None else Best.start(ball)
        first = _State(tf.constant(0), x, self.update.init(x), best, tf.zeros_like(movable), movable)
        (last,) = tf.while_loop(lambda state: state.step < steps, advance, (first,), parallel_iterations=1)
        _report_stuck(last.wanted & ~last.moved, tf.reduce_any(last.moved))
        x = ball.snap(last.x)
        if goal is not None:
            x = last.best.offer(x, self.objective.damage(self.view(x, steps, keys), context(steps)), ball, goal, 1.0).x
        return tf.stop_gradient(x)

    def _contexts(self, clean: tf.Tensor, keys: tf.Tensor, data: Any) -> Callable[[tf.Tensor], Any]:
        """Maps a step to the objective's context, which is computed once for each view that recurs."""

        def prepare(step: tf.Tensor) -> Any:
            return self.objective.prepare(self.view(clean, step, keys), data)

        period = self.view.period
        if period is None:
            return prepare
        contexts = [prepare(tf.constant(step)) for step in range(period)]
        if period == 1:
            return lambda step: contexts[0]
        return lambda step: tf.switch_case(step % period, [lambda known=known: known for known in contexts])


def _report_stuck(stuck: tf.Tensor, any_moved: tf.Tensor) -> None:
    """Examples without a gradient are an error, unless that would spoil the results of others."""
    cause = f"gradient was zero or NaN on every step: the model quantises or saturates. {_CUT}"
    require(any_moved | ~stuck, f"The {cause}")
    warning = f"tfadv: some examples were not attacked, since their {cause}"
    tf.cond(any_moved & tf.reduce_any(stuck), lambda: tf.raw_ops.PrintV2(input=warning), tf.no_op)


def differentiate(function: Callable[[tf.Tensor], Any], x: tf.Tensor) -> tuple[Any, Callable[[Any], tf.Tensor]]:
    """Returns `function(x)`, and a function that carries a gradient from its first output back to `x`."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        outputs = function(x)

    def backward(upstream: tf.Tensor | None) -> tf.Tensor:
        gradient = tape.gradient(tf.nest.flatten(outputs)[0], x, upstream)
        if gradient is None:
            raise ValueError(
                "No gradient reaches the input: the model rounds it, casts it to integers, stops the gradient or "
                f"leaves TensorFlow. {_CUT}"
            )
        return tf.convert_to_tensor(gradient)

    return outputs, backward
