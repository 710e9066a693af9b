"""Random search, from Andriushchenko, Croce, Flammarion and Hein, "Square Attack: a query-efficient black-box
adversarial attack via random search"."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfadv.core import randomness
from tfadv.core.tensors import axis_size, choose, expand_like
from tfadv.engine.updates import Step, Update
from tfadv.threats.allowed import AllowedSet

# The window halves after each of these shares of the run.
_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)


class _Kept(NamedTuple):
    x: tf.Tensor
    score: tf.Tensor


def stripes(allowed: AllowedSet, keys: tf.Tensor) -> tf.Tensor:
    """Vertical stripes on images, and random signs on other inputs."""
    shape = tf.shape(allowed.clean)[1:]
    shape = tf.concat([[1], shape[1:]], 0) if allowed.clean.shape.rank > 3 else shape
    return allowed.towards(tf.zeros_like(allowed.clean) + tf.sign(randomness.uniform(keys, 0, shape) - 0.5))


def square(first_share: float) -> Update:
    """Redraws one window of the best point so far. The first window covers `first_share` of the input."""

    def propose(best: tf.Tensor, step: Step) -> tf.Tensor:
        share = first_share / 2 ** tf.reduce_sum(tf.cast(step.progress > _HALVINGS, tf.float32))
        allowed = step.allowed
        return allowed.clean + allowed.threat.redraw(best - allowed.clean, _window(step, share), share, allowed.epsilon)

    return _hill_climbing(propose)


def _window(step: Step, share: tf.Tensor) -> tf.Tensor:
    """One random sign for each channel inside a random window, and 0 outside."""
    rank = step.x.shape.rank
    axes, channels = (rank - 2, axis_size(step.x, -1)) if rank > 3 else (rank - 1, 1)
    draws = randomness.few(step.keys, step.number, axes + channels)
    pattern = tf.where(draws[:, axes:] < 0.5, -1.0, 1.0)[(slice(None), *[None] * (rank - 2))]
    for axis in range(1, axes + 1):
        length = tf.cast(tf.shape(step.x)[axis], tf.float32)
        side = tf.clip_by_value(tf.round(length * share ** (1 / axes)), 1, length)
        offsets = tf.range(length) - tf.floor(draws[:, axis - 1, None] * (length - side + 1))
        inside = tf.cast((offsets >= 0) & (offsets < side), tf.float32)
        pattern *= expand_like(inside[(slice(None), *[None] * (axis - 1))], step.x)
    return pattern


def coordinates() -> Update:
    """Gives one value of the best point so far any change within the budget, and not only the largest."""

    def propose(best: tf.Tensor, step: Step) -> tf.Tensor:
        allowed, values = step.allowed, tf.reduce_prod(tf.shape(best)[1:])
        place, amount = tf.unstack(randomness.few(step.keys, step.number, 2), 2, axis=1)
        chosen = tf.reshape(tf.one_hot(tf.cast(place * tf.cast(values, tf.float32), tf.int32), values), tf.shape(best))
        # A draw beyond the budget is projected onto its edge, so the corners are tried as well.
        drawn = allowed.clean + expand_like(1.25 * (2 * amount - 1) * allowed.epsilon, best)
        return best + chosen * (drawn - best)

    return _hill_climbing(propose)


def _hill_climbing(propose: Callable[[tf.Tensor, Step], tf.Tensor]) -> Update:
    """Keeps the best point so far, and moves to the one that `propose` makes from it."""

    def init(x: tf.Tensor) -> _Kept:
        return _Kept(x, tf.fill(tf.shape(x)[:1], -float("inf")))

    def apply(_: tf.Tensor, kept: _Kept, step: Step) -> tuple[tf.Tensor, _Kept]:
        # Accepting ties lets the search cross a plateau.
        kept = choose(step.score >= kept.score, _Kept(step.x, step.score), kept)
        return propose(kept.x, step) - step.x, kept

    return Update(init, apply, finish=lambda x, kept: kept.x)
