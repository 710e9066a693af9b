"""The interface of an objective, and ways to wrap any of them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.core.tensors import in_chunks, shaped_like
from tfadv.engine import hardware


class Reading(NamedTuple):
    """What an objective finds at one point.

    Attributes:
        gradient: of each example's score.
        damage: the real metric, signed so that the attacker wants it high.
        survives: whether the metric can still get worse. It cannot for a broken example or a wholly ignored mask.
    """

    gradient: tf.Tensor
    score: tf.Tensor | None = None
    damage: tf.Tensor | None = None
    survives: tf.Tensor | bool = True


class Objective(abc.ABC):
    """A score for each example, which the loop raises."""

    @property
    def follows_view(self) -> bool:
        """Whether `prepare` must see the clean input through each step's view."""
        return False

    @property
    def has_gradient(self) -> bool:
        """False if the update is meant to work from scores alone."""
        return True

    @property
    def calls(self) -> int:
        """How often one reading runs the model."""
        return 1

    @abc.abstractmethod
    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        """Computes the context: what stays the same from step to step."""

    @abc.abstractmethod
    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        """Measures `x`. `progress` runs from 0 on the first step to 1 on the last."""

    def judge(self, x: tf.Tensor, context: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """The `damage` and `survives` of a reading, without its gradient. Only a search with a goal asks for them."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Wrapper(Objective):
    """Passes every call on to `inner`. A subclass overrides what it changes."""

    inner: Objective

    @property
    def follows_view(self) -> bool:
        return self.inner.follows_view

    @property
    def has_gradient(self) -> bool:
        return self.inner.has_gradient

    @property
    def calls(self) -> int:
        return self.inner.calls

    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        return self.inner.prepare(clean, data)

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        return self.inner.read(x, context, progress)

    def judge(self, x: tf.Tensor, context: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return self.inner.judge(x, context)


@dataclasses.dataclass(frozen=True)
class Chunked(Wrapper):
    """Shows the network at most `size` examples at a time. As a search drops examples, later ones take their places."""

    size: int

    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        return self._map(self.inner.prepare, clean, data)

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        return self._map(lambda x, context: self.inner.read(x, context, progress), x, context)

    def judge(self, x: tf.Tensor, context: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return self._map(self.inner.judge, x, context)

    def _map(self, function: Callable[[tf.Tensor, Any], Any], *batch: Any) -> Any:
        together = hardware.current().batches_together
        return in_chunks(
            lambda chunk: hardware.avoid_batch_of_one(function, *chunk), batch, self.size, together=together
        )


@dataclasses.dataclass(frozen=True)
class Averaged(Wrapper):
    """The mean of several readings of an objective that is random."""

    samples: int

    @property
    def calls(self) -> int:
        return self.samples * self.inner.calls

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        return mean_reading(lambda sample: self.inner.read(x, context, progress), x, self.samples)

    def judge(self, x: tf.Tensor, context: Any) -> tuple[tf.Tensor, tf.Tensor]:
        damages, survives = tf.map_fn(
            lambda _: self.inner.judge(x, context),
            tf.zeros(self.samples),
            fn_output_signature=(tf.float32, tf.bool),
            parallel_iterations=1,
        )
        return tf.reduce_mean(damages, 0), tf.reduce_any(survives, 0)


def mean_reading(read: Callable[[tf.Tensor], Reading], x: tf.Tensor, samples: int) -> Reading:
    """Averages `read(sample)`. An example survives if it does in any sample."""

    def add(sample: tf.Tensor, total: Reading) -> tuple[tf.Tensor, Reading]:
        one = read(sample)
        gradient, score, damage = tf.nest.map_structure(lambda old, new: old + new / samples, total[:3], one[:3])
        following = Reading(gradient, score, damage, total.survives | one.survives)
        return sample + 1, shaped_like(following, total)

    zeros = tf.zeros(tf.shape(x)[:1])
    first = Reading(tf.zeros_like(x), zeros, zeros, zeros > 0)
    return tf.while_loop(lambda sample, _: sample < samples, add, (0, first), parallel_iterations=1)[1]
