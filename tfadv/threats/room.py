"""How far each value can go within its range. Threats that allow few and large changes need that for a step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tfadv.core.tensors import choose, largest

FAR = 1e6  # A change of this size takes a value to the end of its range.
_JUMP = 4  # A step of so many budgets goes straight to the best point.


class Room(NamedTuple):
    """The least and the greatest change of each value. Both are 0 outside the region."""

    down: tf.Tensor
    up: tf.Tensor

    def towards(self, direction: tf.Tensor) -> tf.Tensor:
        """The change that takes each value to the end of its range on that side, or 0 where there is no side."""
        return tf.where(direction > 0, self.up, tf.where(direction < 0, self.down, 0.0))

    def clip(self, change: tf.Tensor) -> tf.Tensor:
        return tf.maximum(tf.minimum(change, self.up), self.down)


class Position(NamedTuple):
    """Where a step starts: each example's change so far, its budget, and the room of its clean values."""

    change: tf.Tensor
    epsilon: tf.Tensor
    room: Room


def jump_or_step(best: Callable[[], tf.Tensor], step: tf.Tensor, length: tf.Tensor, at: Position) -> tf.Tensor:
    """The first step from a clean input, and any very long one, goes to the `best` change for a linear model."""
    jumps = (largest(at.change) == 0) | (length >= _JUMP * at.epsilon)
    moved = tf.cond(tf.reduce_any(jumps), lambda: choose(jumps, best() - at.change, step), lambda: step)
    return tf.ensure_shape(moved, at.change.shape)


def check_finite(width: float, name: str) -> None:
    if math.isinf(width):
        raise ValueError(f"Under {name}, a pixel may take any value, so value_range must have two finite ends.")
