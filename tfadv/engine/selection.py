"""Which iterate an attack returns: the most damaging, or the smallest that does a given damage."""

from typing import Any, NamedTuple, Self

import tensorflow as tf

from tfadv.core.tensors import choose
from tfadv.threats.allowed import AllowedSet

# The budget changes by these shares on the first step and on the last.
_FIRST_RATE, _LAST_RATE = 0.3, 0.02


class Best(NamedTuple):
    """Each example's best iterate so far, and the budget within which to look for a better one.

    The budget shrinks while the goal is reached, and grows back while it is not, so it closes in on the smallest change
    that will do. Until it has been too small once, it halves, so that a generous epsilon costs few steps. With an
    infinite goal it never changes.
    """

    x: tf.Tensor
    damage: tf.Tensor
    distance: tf.Tensor
    epsilon: tf.Tensor
    was_too_small: tf.Tensor

    @classmethod
    def start(cls, allowed: AllowedSet) -> Self:
        batch = tf.shape(allowed.epsilon)
        return cls(
            allowed.clean, tf.fill(batch, -float("inf")), allowed.epsilon, allowed.epsilon, tf.fill(batch, False)
        )

    def offer(self, x: tf.Tensor, damage: tf.Tensor, allowed: AllowedSet, goal: Any, progress: Any) -> "Best":
        distance = allowed.distance(x)
        reached = damage >= goal
        better = tf.where(self.damage >= goal, reached & (distance < self.distance), damage >= self.damage)
        rate = _LAST_RATE + (_FIRST_RATE - _LAST_RATE) * (1 - progress) ** 2
        shrunk = tf.minimum(self.epsilon, distance) * tf.where(self.was_too_small, 1 - rate, 0.5)
        epsilon = tf.where(reached, shrunk, self.epsilon * (1 + rate))
        return Best(
            choose(better, x, self.x),
            tf.where(better, damage, self.damage),
            tf.where(better, distance, self.distance),
            tf.minimum(epsilon, allowed.epsilon),
            self.was_too_small | ((self.damage >= goal) & ~reached),
        )
