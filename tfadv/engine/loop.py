"""The loop: view the input, take the objective's gradient, update, and project on the allowed set."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfadv.core.tensors import choose, example_axes, largest, put, require, shaped_like, take
from tfadv.engine import hardware
from tfadv.engine.gradients import ADVICE, NoGradientError, differentiate, finite
from tfadv.engine.objective import Objective, Reading
from tfadv.engine.selection import Best
from tfadv.engine.updates import Step, Update
from tfadv.engine.views import View
from tfadv.threats.allowed import AllowedSet

# A start takes the allowed set and the examples' random keys, and returns the first iterate.
type Start = Callable[[AllowedSet, tf.Tensor], tf.Tensor]


def at_clean_input(allowed: AllowedSet, keys: tf.Tensor) -> tf.Tensor:
    return allowed.clean


class Outcome(NamedTuple):
    """What an attack found for each example.

    Attributes:
        x: the attacked input.
        calls: how often the attack ran the model on it, or on a copy that filled up a batch.
        had_gradient: whether any step had a gradient.
        no_gradient: whether every step needed a gradient, and none had one.
        nan_gradient: whether a part of its last gradient was NaN.
        seemed_broken: whether a search that stops early saw it broken.
        labels: under a threat that transforms the image, the given labels, moved with it.
    """

    x: tf.Tensor
    calls: tf.Tensor
    had_gradient: tf.Tensor
    no_gradient: tf.Tensor
    nan_gradient: tf.Tensor
    seemed_broken: tf.Tensor
    labels: Any = ()

    @classmethod
    def of(cls, x: tf.Tensor) -> Self:
        """The outcome of an attack that reached `x` without a model."""
        zeros = tf.zeros(tf.shape(x)[:1], tf.int32)
        return cls(x, zeros, zeros > 0, zeros > 0, zeros > 0, zeros > 0)

    def checked(self) -> tf.Tensor:
        """Returns `x`. It raises if no example had the gradient that some needed, and warns if only some lacked it."""
        cause = f"gradient was zero or NaN on every step: the model quantises or saturates. {ADVICE}"
        any_gradient = tf.reduce_any(self.had_gradient)
        require(any_gradient | ~self.no_gradient, f"The {cause}", error=NoGradientError)
        warning = f"tfadv: some examples were not attacked, since their {cause}"
        tf.cond(any_gradient & tf.reduce_any(self.no_gradient), lambda: tf.raw_ops.PrintV2(input=warning), tf.no_op)
        return self.x


class _Active(NamedTuple):
    """The examples that are still being attacked. `rows` are their places in the batch."""

    rows: tf.Tensor
    x: tf.Tensor
    update_state: Any
    best: Any
    had_gradient: tf.Tensor
    needs_gradient: tf.Tensor
    nan_gradient: tf.Tensor
    nudge: tf.Tensor
    calls: tf.Tensor
    was_broken: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Search:
    """An attack, as the parts that it hands to the loop.

    Attributes:
        stop_early: drop an example as soon as it is broken, and return that iterate. The objective's context must then
            have one row for each example.
        nudge: take gradients slightly away from 0 and the range's ends. If false, this starts once one is not finite.
        judge_last: with a goal, run the model once more on the point that the last step reaches, which may then win.
    """

    objective: Objective
    update: Update
    view: View = dataclasses.field(default_factory=View)
    start: Start = at_clean_input
    stop_early: bool = False
    nudge: bool = False
    judge_last: bool = True

    def run(
        self, allowed: AllowedSet, keys: tf.Tensor, steps: tf.Tensor, data: Any = (), goal: tf.Tensor | None = None
    ) -> Outcome:
        """Returns an allowed point after `steps` gradients.

        Without a `goal` that is the last iterate. With one, it is the smallest whose damage reaches the goal, or else
        the most damaging.
        """
        context_at, has_goal = self._contexts(allowed.clean, keys, data), goal is not None

        def select(rows: tf.Tensor, context: Any) -> tuple[Any, ...]:
            parts = keys, goal, context
            return (allowed.take(rows), *take(parts, rows)) if self.stop_early else (allowed, *parts)

        def outcome(active: _Active, x: tf.Tensor) -> Outcome:
            no_gradient = active.needs_gradient & ~active.had_gradient & self.objective.has_gradient
            return Outcome(x, active.calls, active.had_gradient, no_gradient, active.nan_gradient, active.was_broken)

        def advance(number: tf.Tensor, active: _Active, done: Any) -> tuple[tf.Tensor, _Active, Any]:
            allowed, keys, goal, context = select(active.rows, context_at(number))
            following, scored, survives = self._step(
                active, Step(active.x, allowed, keys, number, steps), context, goal
            )

            def drop_broken() -> tuple[_Active, Outcome]:
                rows, broken = take((active.rows, outcome(following, scored)), tf.where(~survives)[:, 0])
                # On some devices, an example just over the boundary may flip back later, so it must break twice.
                stays = survives | ~active.was_broken if hardware.current().rounds_by_shape else survives
                return take(following, tf.where(stays)[:, 0]), put(done, rows, broken)

            state = following, done
            if self.stop_early:
                state = tf.cond(tf.reduce_all(survives), lambda: (following, done), drop_broken)
            return number + 1, *shaped_like(state, (active, done))

        first = self._first(allowed, keys, goal)
        _, last, done = tf.while_loop(
            lambda number, active, _: (number < steps) & (tf.size(active.rows) > 0),
            advance,
            (tf.constant(0), first, Outcome.of(first.x) if self.stop_early else ()),
            parallel_iterations=1,
        )

        def finish() -> Outcome:
            allowed, keys, goal, context = select(last.rows, context_at(steps) if has_goal else ())
            x = allowed.snap(self.update.finish(last.x, last.update_state))
            ended = last
            if goal is not None and self.judge_last:
                damage, _ = self.objective.judge(self.view(x, steps, keys), context)
                ended = last._replace(best=last.best.offer(x, damage, allowed, goal, 1.0), calls=self._counted(last))
            found = outcome(ended, x if goal is None else ended.best.x)
            if not self.stop_early:
                return found
            return put(done, last.rows, found._replace(x=choose(last.was_broken, take(done.x, last.rows), found.x)))

        found = tf.cond(tf.size(last.rows) > 0, finish, lambda: done) if self.stop_early else finish()
        calls = found.calls + (0 if self.objective.follows_view else self.objective.calls_to_prepare(context_at(steps)))
        return found._replace(x=tf.stop_gradient(found.x), calls=calls)

    def read_once(self, step: Step, data: Any = ()) -> Reading:
        """The reading of a single step, for a generator, which moves the input by other means."""
        reading = self._read(step.x, self._context(step.allowed.clean, step.keys, data, step.number), step)
        return reading._replace(gradient=finite(reading.gradient))

    def _first(self, allowed: AllowedSet, keys: tf.Tensor, goal: tf.Tensor | None) -> _Active:
        x = self.start(allowed, keys)
        can_move = (allowed.epsilon > 0) & (True if allowed.region is None else largest(allowed.region) > 0)
        best, no = () if goal is None else Best.start(allowed), tf.zeros_like(can_move)
        rows = tf.range(tf.shape(x)[0])
        return _Active(rows, x, self.update.init(x), best, no, can_move, no, no | self.nudge, tf.zeros_like(rows), no)

    def _counted(self, active: _Active) -> tf.Tensor:
        """The calls after one more reading. Copies that fill up a batch are those of its last example."""
        count = tf.size(active.rows)
        copies = tf.one_hot(count - 1, count, dtype=tf.int32) * self.objective.filling(count)
        return active.calls + self.objective.calls * (1 + copies)

    def _step(self, active: _Active, step: Step, context: Any, goal: tf.Tensor | None) -> tuple[_Active, Any, Any]:
        """Returns the examples after one step, the point that was scored, and whether each one survived there."""
        allowed = step.allowed
        # An iterate that may be returned is scored as it would be stored.
        if allowed.threat.is_discrete:
            x = (allowed if goal is None else allowed.with_epsilon(active.best.epsilon)).snap(active.x)
        else:
            x = allowed.snap(active.x) if goal is not None or self.stop_early else active.x
        beside = _if_any(active.nudge, lambda: choose(active.nudge, allowed.nudged(x), x), x)
        reading = self._read(beside, context, step)

        # Gradients that are not finite are rare, so one sum finds them and the slower operations run only then.
        not_finite = ~tf.math.is_finite(tf.reduce_sum(reading.gradient, example_axes(x)))
        nan = _if_any(not_finite, lambda: tf.reduce_any(tf.math.is_nan(reading.gradient), example_axes(x)), not_finite)
        gradient = _if_any(not_finite, lambda: finite(reading.gradient), reading.gradient)

        best = active.best
        if goal is not None:
            best = best.offer(x, reading.damage, allowed, goal, step.progress)
            allowed = allowed.with_epsilon(best.epsilon)
        step = step._replace(allowed=allowed, score=reading.score)
        change, state = self.update.apply(allowed.restrict(gradient), active.update_state, step)
        following = active._replace(
            x=allowed.project(active.x + change),
            update_state=state,
            best=best,
            had_gradient=active.had_gradient | (largest(gradient) > 0),
            needs_gradient=active.needs_gradient & reading.survives,
            nan_gradient=nan,
            nudge=active.nudge | not_finite,
            calls=self._counted(active),
            was_broken=active.was_broken | tf.logical_not(reading.survives) if self.stop_early else active.was_broken,
        )
        return following, x, reading.survives

    def _read(self, x: tf.Tensor, context: Any, step: Step) -> Reading:
        seen, backward = differentiate(lambda x: self.view(x, step.number, step.keys), x)
        reading = self.objective.read(seen, context, step.progress)
        return reading._replace(gradient=backward(reading.gradient))

    def _context(self, clean: tf.Tensor, keys: tf.Tensor, data: Any, number: tf.Tensor) -> Any:
        return self.objective.prepare(self.view(clean, number, keys) if self.objective.follows_view else clean, data)

    def _contexts(self, clean: tf.Tensor, keys: tf.Tensor, data: Any) -> Callable[[tf.Tensor], Any]:
        """Maps a step's number to the objective's context, which is computed once for each view that recurs."""
        period = self.view.period if self.objective.follows_view else 1
        if period is None:
            return lambda number: self._context(clean, keys, data, number)
        contexts = [self._context(clean, keys, data, tf.constant(number)) for number in range(period)]
        if period == 1:
            return lambda number: contexts[0]
        return lambda number: tf.switch_case(number % period, [lambda known=known: known for known in contexts])


def _if_any(flags: tf.Tensor, compute: Callable[[], tf.Tensor], otherwise: tf.Tensor) -> tf.Tensor:
    return shaped_like(tf.cond(tf.reduce_any(flags), compute, lambda: otherwise), otherwise)
