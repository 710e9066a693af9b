"""The loop: view the input, take the objective's gradient, update, and project on the constraint."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.engine.constraints import Ball, LinfBall
from tfadv.engine.gradients import CUT, differentiate, finite
from tfadv.engine.objective import Objective, Reading
from tfadv.engine.selection import Best
from tfadv.engine.tensors import choose, example_axes, require, take
from tfadv.engine.updates import Now, Update
from tfadv.engine.views import View

# Takes the allowed set and the examples' keys. Returns the first iterate.
type Start = Callable[[Ball, tf.Tensor], tf.Tensor]


def at_centre(ball: Ball, keys: tf.Tensor) -> tf.Tensor:
    """Starts at the clean input."""
    return ball.centre


class Outcome(NamedTuple):
    """What a search found for each example.

    Attributes:
        x: a point of the ball.
        steps: the readings that it took.
        moved: whether it ever had a gradient.
        stuck: whether it needed one all along, and had none.
        flawed: whether a part of its last gradient was NaN.
    """

    x: tf.Tensor
    steps: tf.Tensor
    moved: tf.Tensor
    stuck: tf.Tensor
    flawed: tf.Tensor


class _Active(NamedTuple):
    """The examples that are still being attacked."""

    rows: tf.Tensor
    x: tf.Tensor
    update: Any
    best: Any
    moved: tf.Tensor
    wanted: tf.Tensor
    flawed: tf.Tensor
    singular: tf.Tensor  # Whether gradients are taken just beside the iterate.


@dataclasses.dataclass(frozen=True)
class Search:
    """An attack, as the parts that it hands to the loop.

    Attributes:
        stop_early: drop an example as soon as the objective has nothing left to attack in it, and return that iterate.
            The objective's context must then have one row for each example.
        nudge: take every gradient just beside the iterate. Otherwise that starts once one is infinite or NaN.
    """

    objective: Objective
    update: Update
    view: View = dataclasses.field(default_factory=View)
    start: Start = at_centre
    stop_early: bool = False
    nudge: bool = False

    def run(
        self, ball: Ball, keys: tf.Tensor, steps: tf.Tensor, data: Any = (), goal: tf.Tensor | None = None
    ) -> Outcome:
        """Returns a point of `ball` after `steps` gradients.

        Without a `goal` that is the last iterate. With one, it is the smallest whose damage reaches the goal, or else
        the most damaging.
        """
        contexts = self._contexts(ball.centre, keys, data)

        def select(rows: tf.Tensor, step: tf.Tensor) -> tuple[Any, ...]:
            parts = keys, goal, contexts(step)
            return (ball.take(rows), *take(parts, rows)) if self.stop_early else (ball, *parts)

        def advance(step: tf.Tensor, active: _Active, done: Any) -> tuple[tf.Tensor, _Active, Any]:
            ball, keys, goal, context = select(active.rows, step)
            now = Now(active.x, ball, keys, step, steps)
            # What is scored is what would be stored.
            x = ball.snap(active.x) if goal is not None or self.stop_early else active.x
            beside = _if_any(active.singular, lambda: choose(active.singular, ball.nudged(x), x), x)
            reading = self._read(beside, context, now)
            # One pass finds the rare gradients that need mending.
            odd = ~tf.math.is_finite(tf.reduce_sum(reading.gradient, example_axes(x)))
            flawed = _if_any(odd, lambda: tf.reduce_any(tf.math.is_nan(reading.gradient), example_axes(x)), odd)
            reading = reading._replace(gradient=_if_any(odd, lambda: finite(reading.gradient), reading.gradient))
            moved = active.moved | (LinfBall.norm(reading.gradient) > 0)

            best: Any = () if goal is None else active.best.offer(x, reading.damage, ball, goal, now.progress)
            now = now._replace(ball=ball if goal is None else ball.with_radius(best.radius), score=reading.score)
            change, update = self.update.apply(ball.restrict(reading.gradient), active.update, now)
            moved_to = now.ball.project(active.x + change)
            wanted = active.wanted & reading.open
            following = _Active(active.rows, moved_to, update, best, moved, wanted, flawed, active.singular | odd)

            def retire() -> tuple[_Active, Outcome]:
                ended = tf.where(~reading.open)[:, 0]
                found = Outcome(x, tf.fill(tf.shape(moved), step + 1), moved, tf.zeros_like(moved), flawed)
                remaining = take(following, tf.where(reading.open)[:, 0])
                return remaining, _record(done, *take((active.rows, found), ended))

            state = following, done
            if self.stop_early:
                state = tf.cond(tf.reduce_all(reading.open), lambda: (following, done), retire)
            state = tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), state, (active, done))
            return step + 1, *state

        x = self.start(ball, keys)
        movable = (ball.radius > 0) & (True if ball.region is None else LinfBall.norm(ball.region) > 0)
        rows, no = tf.range(tf.shape(x)[0]), tf.zeros_like(movable)
        first = _Active(
            rows, x, self.update.init(x), () if goal is None else Best.start(ball), no, movable, no, no | self.nudge
        )
        _, last, done = tf.while_loop(
            lambda step, active, _: (step < steps) & (tf.size(active.rows) > 0),
            advance,
            (tf.constant(0), first, Outcome(x, tf.zeros_like(rows), no, no, no) if self.stop_early else ()),
            parallel_iterations=1,
        )

        def finish() -> Outcome:
            ball, keys, goal, context = select(last.rows, steps)
            x = ball.snap(self.update.finish(last.x, last.update))
            if goal is not None:
                x = last.best.offer(x, self.objective.damage(self.view(x, steps, keys), context), ball, goal, 1.0).x
            stuck = last.wanted & ~last.moved if self.objective.has_gradient else tf.zeros_like(last.moved)
            found = Outcome(x, tf.fill(tf.shape(last.rows), steps), last.moved, stuck, last.flawed)
            return _record(done, last.rows, found) if self.stop_early else found

        outcome = tf.cond(tf.size(last.rows) > 0, finish, lambda: done) if self.stop_early else finish()
        return outcome._replace(x=tf.stop_gradient(outcome.x))

    def read_once(self, now: Now, data: Any = ()) -> Reading:
        """The reading of a single step, for those who move the input by other means."""
        reading = self._read(now.x, self._context(now.ball.centre, now.keys, data, now.step), now)
        return reading._replace(gradient=finite(reading.gradient))

    def _read(self, x: tf.Tensor, context: Any, now: Now) -> Reading:
        seen, backward = differentiate(lambda x: self.view(x, now.step, now.keys), x)
        reading = self.objective.read(seen, context, now.progress)
        return reading._replace(gradient=backward(reading.gradient))

    def _context(self, clean: tf.Tensor, keys: tf.Tensor, data: Any, step: tf.Tensor) -> Any:
        return self.objective.prepare(self.view(clean, step, keys) if self.objective.follows_view else clean, data)

    def _contexts(self, clean: tf.Tensor, keys: tf.Tensor, data: Any) -> Callable[[tf.Tensor], Any]:
        """Maps a step to the objective's context, which is computed once for each view that recurs."""
        period = self.view.period if self.objective.follows_view else 1
        if period is None:
            return lambda step: self._context(clean, keys, data, step)
        contexts = [self._context(clean, keys, data, tf.constant(step)) for step in range(period)]
        if period == 1:
            return lambda step: contexts[0]
        return lambda step: tf.switch_case(step % period, [lambda known=known: known for known in contexts])


def _if_any(flags: tf.Tensor, compute: Callable[[], tf.Tensor], otherwise: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.cond(tf.reduce_any(flags), compute, lambda: otherwise), otherwise.shape)


def _record(done: Outcome, rows: tf.Tensor, found: Outcome) -> Outcome:
    return tf.nest.map_structure(lambda old, new: tf.tensor_scatter_nd_update(old, rows[:, None], new), done, found)


def checked(outcome: Outcome) -> tf.Tensor:
    """Returns the points. Examples without a gradient are an error, unless that would spoil the results of others."""
    cause = f"gradient was zero or NaN on every step: the model quantises or saturates. {CUT}"
    any_moved = tf.reduce_any(outcome.moved)
    require(any_moved | ~outcome.stuck, f"The {cause}")
    warning = f"tfadv: some examples were not attacked, since their {cause}"
    tf.cond(any_moved & tf.reduce_any(outcome.stuck), lambda: tf.raw_ops.PrintV2(input=warning), tf.no_op)
    return outcome.x
