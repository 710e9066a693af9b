"""The L-inf and L2 balls."""

import dataclasses
import math
from typing import Any, ClassVar, Self, override

import tensorflow as tf

from tfadv.core import randomness
from tfadv.core.tensors import choose, divide_by, example_axes, expand_like, largest, require, unit_length
from tfadv.threats.base import Threat


class Ball(Threat):
    """A threat that `epsilon=` and `norm=` can name."""

    norm: ClassVar[str]
    title: ClassVar[str]
    explanation: ClassVar[str]  # Epsilon takes the place of its braces.

    @property
    @override
    def name(self) -> str:
        return self.norm if self._is_built_in else super().name

    @override
    def describe(self) -> str:
        return f"{self.title} {self.epsilon:.4g}" if self._is_built_in else super().describe()

    @override
    def explain(self) -> str:
        return self.explanation.format(self.epsilon) if self._is_built_in else super().explain()

    @override
    def as_arguments(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "norm": self.norm} if self._is_built_in else super().as_arguments()

    @property
    def _is_built_in(self) -> bool:
        """A user's subclass allows other changes, so it must not be saved or reported as the plain ball."""
        return type(self).__module__.startswith("tfadv.")


@dataclasses.dataclass(frozen=True)
class Linf(Ball):
    """Each value may change by at most `epsilon`."""

    norm, title = "inf", "L-inf"
    explanation = "change every value by up to {:.4g}"

    @override
    def size(self, change: tf.Tensor) -> tf.Tensor:
        return largest(change)

    @override
    def project(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        epsilon = expand_like(epsilon, change)
        return tf.maximum(tf.minimum(change, epsilon), -epsilon)

    @override
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.sign(gradient)

    @override
    def sample(self, keys: tf.Tensor, free: tf.Tensor) -> tf.Tensor:
        return 2 * randomness.uniform(keys, 0, tf.shape(free)[1:]) - 1

    @override
    def round(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return self.project(tf.round(change), tf.floor(epsilon))

    @override
    def redraw(self, change: tf.Tensor, signs: tf.Tensor, share: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        # If the window has these signs already, the opposite ones are tried, so that no query is wasted.
        signs = choose(largest(tf.nn.relu(-signs * change)) > 0, signs, -signs)
        return tf.where(signs != 0, expand_like(epsilon, signs) * signs, change)

    @override
    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        return 1.1 * tf.tanh(raw)  # With this factor, tanh reaches the edge of the budget while it still has a slope.

    @override
    def for_integers(self) -> Self:
        # The small sum keeps a product such as 8 / 255 * 255 at 8. An epsilon below 1 is refused later.
        return self.with_epsilon(math.floor(self.epsilon + 1e-6) or self.epsilon)

    @override
    def check_epsilon(self, epsilon: tf.Tensor, width: float) -> None:
        most = tf.reduce_max(epsilon)
        require(
            most <= width,
            f"epsilon={{}} exceeds the whole value_range, which is {width:g} wide. It is in the input's own units: if "
            "you counted in 0..255, use {}.",
            most,
            most * width / 255,
        )


@dataclasses.dataclass(frozen=True)
class L2(Ball):
    """An example's whole change may have a length of at most `epsilon`."""

    norm, title = "2", "L2"
    explanation = "add a change whose length is up to {:.4g}"

    @override
    def size(self, change: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(tf.reduce_sum(tf.square(change), example_axes(change)))

    @override
    def project(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return change * expand_like(tf.minimum(divide_by(epsilon, self.size(change)), 1), change)

    @override
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        return unit_length(gradient)

    @override
    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        return unit_length(raw)

    @override
    def sample(self, keys: tf.Tensor, free: tf.Tensor) -> tf.Tensor:
        direction = unit_length(free * randomness.normal(keys, 0, tf.shape(free)[1:]))
        dimensions = tf.reduce_sum(free, example_axes(free))
        return direction * expand_like(randomness.uniform(keys, -1, []) ** (1 / dimensions), direction)
