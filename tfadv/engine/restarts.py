"""Running a search several times, and keeping each example's best result."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfadv.core.tensors import put, shaped_like, take
from tfadv.engine.loop import Outcome
from tfadv.engine.selection import Best
from tfadv.threats.allowed import AllowedSet

# A restart takes rows of the batch and its own number. It returns their outcome, their damage, and which survive.
type Restart = Callable[[tf.Tensor, tf.Tensor], tuple[Outcome, tf.Tensor, tf.Tensor]]


def best_of(restart: Restart, count: int, allowed: AllowedSet, goal: tf.Tensor, *, stop_early: bool) -> Outcome:
    """Chooses among `count` restarts as the loop does among iterates. With `stop_early`, only survivors restart."""

    def again(number: tf.Tensor, *state: Any) -> tuple[Any, ...]:
        rows, best, total = state
        found, damage, survives = restart(rows, number)
        chosen = take(best, rows).offer(found.x, damage, allowed.take(rows), tf.gather(goal, rows), 1.0)
        so_far = take(total, rows)
        had_gradient = so_far.had_gradient | found.had_gradient
        merged = Outcome(
            chosen.x,
            so_far.calls + found.calls,
            had_gradient,
            found.no_gradient & ~had_gradient,
            so_far.nan_gradient | found.nan_gradient,
            so_far.seemed_broken | found.seemed_broken | (~survives & stop_early),
        )
        following = rows[survives] if stop_early else rows, put(best, rows, chosen), put(total, rows, merged)
        return number + 1, *shaped_like(following, state)

    first = tf.constant(0), tf.range(tf.shape(allowed.clean)[0]), Best.start(allowed), Outcome.of(allowed.clean)
    return tf.while_loop(
        lambda number, rows, *_: (number < count) & (tf.size(rows) > 0), again, first, parallel_iterations=1
    )[-1]
