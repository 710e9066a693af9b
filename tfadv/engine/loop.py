"""The loop: view the input, take the objective's gradient, update, and project on the constraint."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.engine.constraints import Ball
from tfadv.engine.updates import Update
from tfadv.engine.views import View


class Objective(abc.ABC):
    """A score for each example, which the loop raises."""

    @abc.abstractmethod
    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        """Computes what stays the same for as long as the view does, from the clean input and the caller's data."""

    @abc.abstractmethod
    def gradient(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> tf.Tensor:
        """Returns the gradient of each example's score, given what `prepare` returned."""


class _State(NamedTuple):
    step: tf.Tensor
    x: tf.Tensor
    update: Any


@dataclasses.dataclass(frozen=True)
class Search:
    """An attack, as the parts that it hands to the loop."""

    objective: Objective
    update: Update
    view: View = dataclasses.field(default_factory=View)
    random_start: bool = False

    def run(self, ball: Ball, keys: tf.Tensor, steps: tf.Tensor, data: Any = ()) -> tf.Tensor:
        """Returns a point of `ball` after `steps` gradients."""
        context = self._contexts(ball.centre, keys, data)

        def advance(state: _State) -> tuple[_State]:
            progress = tf.cast(state.step / tf.maximum(steps - 1, 1), tf.float32)
            seen, backward = differentiate(lambda x: self.view(x, state.step, keys), state.x)
            gradient = backward(self.objective.gradient(seen, context(state.step), progress))
            gradient = ball.restrict(tf.where(tf.math.is_finite(gradient), gradient, 0.0))
            change, update = self.update.apply(gradient, state.update, ball, progress)
            following = _State(state.step + 1, ball.project(state.x + change), update)
            return (tf.nest.map_structure(lambda new, old: tf.ensure_shape(new, old.shape), following, state),)

        x = ball.sample(keys) if self.random_start else ball.centre
        first = _State(tf.constant(0), x, self.update.init(x))
        (last,) = tf.while_loop(lambda state: state.step < steps, advance, (first,), parallel_iterations=1)
        return tf.stop_gradient(ball.snap(last.x))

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
                "leaves TensorFlow. That hides weakness and is not robustness. Attack the model without that step."
            )
        return tf.convert_to_tensor(gradient)

    return outputs, backward
