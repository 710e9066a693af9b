"""Updates turn a gradient into a step. Each is a pure pair of functions with explicit state, and they chain."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.core.tensors import unit_sum
from tfadv.threats.allowed import AllowedSet


class Step(NamedTuple):
    """One step of a search: the iterate, what constrains it, the step's number among all, and the iterate's score."""

    x: tf.Tensor
    allowed: AllowedSet
    keys: tf.Tensor
    number: tf.Tensor
    steps: tf.Tensor
    score: tf.Tensor = None

    @property
    def progress(self) -> tf.Tensor:
        """Runs from 0 on the first step to 1 on the last."""
        return tf.cast(self.number / tf.maximum(self.steps - 1, 1), tf.float32)


class Update(NamedTuple):
    """`init(x)` gives the first state, and `apply(direction, state, step)` gives `(direction, state)`.

    `finish(x, state)` gives the point to end on. Every tensor of a state has one row for each example.
    """

    init: Callable[[tf.Tensor], Any]
    apply: Callable[[tf.Tensor, Any, Step], tuple[tf.Tensor, Any]]
    finish: Callable[[tf.Tensor, Any], tf.Tensor] = lambda x, state: x


def chain(*updates: Update) -> Update:
    """Applies `updates` in order. MI-FGSM's rule is `chain(momentum(1), fixed_step(size))`."""

    def apply(direction: tf.Tensor, states: Any, step: Step) -> tuple[tf.Tensor, Any]:
        new_states = []
        for update, state in zip(updates, states, strict=True):
            direction, state = update.apply(direction, state, step)
            new_states.append(state)
        return direction, tuple(new_states)

    return Update(lambda x: tuple(update.init(x) for update in updates), apply)


def _stateless(function: Callable[[tf.Tensor, Step], tf.Tensor]) -> Update:
    return Update(lambda x: (), lambda direction, state, step: (function(direction, step), state))


def with_momentum(gradient: tf.Tensor, past: tf.Tensor, decay: tf.Tensor | float) -> tf.Tensor:
    """`decay * past + g / sum(|g|)`, equation 3 of the NRDM paper."""
    return decay * past + unit_sum(gradient)


def momentum(decay: float) -> Update:
    """Replaces the gradient by `with_momentum`. A decay of 0 keeps no state."""

    def apply(gradient: tf.Tensor, past: tf.Tensor, step: Step) -> tuple[tf.Tensor, tf.Tensor]:
        total = with_momentum(gradient, past, decay)
        return total, total

    return Update(tf.zeros_like, apply) if decay else chain()


def desaturate(amount: float) -> Update:
    """Moves the direction this share of the way to its mean over the colour channels."""

    def apply(direction: tf.Tensor, step: Step) -> tf.Tensor:
        return (1 - amount) * direction + amount * tf.reduce_mean(direction, -1, keepdims=True)

    return _stateless(apply) if amount else chain()


def fixed_step(size: float) -> Update:
    """The threat's best step of this size: along the sign in an L-inf ball, and along the direction in an L2 ball."""
    return _stateless(
        lambda direction, step: step.allowed.step(step.x, direction, tf.zeros_like(step.allowed.epsilon) + size)
    )


def relative_step(first: float, last: float) -> Update:
    """The same, with a size that is a share of each example's epsilon, and moves in a line from `first` to `last`."""

    def apply(direction: tf.Tensor, step: Step) -> tf.Tensor:
        return step.allowed.step(step.x, direction, step.allowed.epsilon * (first + (last - first) * step.progress))

    return _stateless(apply)
