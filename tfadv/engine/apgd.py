"""APGD's update, from Croce and Hein, "Reliable evaluation of adversarial robustness with an ensemble of diverse
parameter-free attacks"."""

from typing import NamedTuple

import tensorflow as tf

from tfadv.core.tensors import choose
from tfadv.engine.updates import Step, Update

_CHECKPOINTS = (0.0, 0.22, 0.41, 0.57, 0.7, 0.8, 0.87, 0.93, 0.99)  # These are shares of the run.
_RISING = 0.75  # This share of the steps between two checkpoints must raise the score.
_NEW = 0.75  # The new step has this weight, and the previous one has the rest.


class _Point(NamedTuple):
    x: tf.Tensor
    gradient: tf.Tensor
    score: tf.Tensor


class _State(NamedTuple):
    """What APGD keeps between steps.

    Attributes:
        size: of a step, as a multiple of epsilon.
        rises, tries: how many steps since the last checkpoint raised the score, and how many there were.
        checked_score, halved: the best score at the last checkpoint, and whether the size was halved there.
    """

    size: tf.Tensor
    last_x: tf.Tensor
    last_score: tf.Tensor
    best: _Point
    rises: tf.Tensor
    tries: tf.Tensor
    checked_score: tf.Tensor
    halved: tf.Tensor


def apgd() -> Update:
    """Starts with steps of twice epsilon. Where progress has stalled, halves them and goes back to the best point."""

    def init(x: tf.Tensor) -> _State:
        zero = tf.zeros(tf.shape(x)[:1])
        lowest = zero - float("inf")
        return _State(zero + 2, x, lowest, _Point(x, tf.zeros_like(x), lowest), zero, zero, lowest, zero == 0)

    def apply(gradient: tf.Tensor, state: _State, step: Step) -> tuple[tf.Tensor, _State]:
        here, started = _Point(step.x, gradient, step.score), tf.cast(step.number > 0, tf.float32)
        best = choose(here.score > state.best.score, here, state.best)
        rises, tries = state.rises + started * tf.cast(here.score > state.last_score, tf.float32), state.tries + started

        checkpoints = tf.math.ceil(tf.constant(_CHECKPOINTS[1:]) * tf.cast(step.steps, tf.float32) - 1e-3)
        due = tf.reduce_any(tf.cast(checkpoints, tf.int32) == step.number)
        halve = due & ((rises < _RISING * tries) | (~state.halved & (best.score <= state.checked_score)))
        size, start = tf.where(halve, state.size / 2, state.size), choose(halve, best, here)

        move = step.allowed.step(start.x, start.gradient, size * step.allowed.epsilon)
        new = 1 - (1 - _NEW) * started
        x = start.x + new * (step.allowed.project(start.x + move) - start.x) + (1 - new) * (start.x - state.last_x)
        counts = tf.where(due, 0.0, rises), tf.where(due, 0.0, tries)
        checked = tf.where(due, best.score, state.checked_score), tf.where(due, halve, state.halved)
        return x - step.x, _State(size, start.x, here.score, best, *counts, *checked)

    return Update(init, apply)
