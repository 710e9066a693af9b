"""The interface of an objective, and ways to wrap any of them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.core.tensors import in_slices, shaped_like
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

    def filling(self, examples: tf.Tensor) -> tf.Tensor | int:
        """How many copies one reading of so many examples adds to fill up a batch."""
        return 0

    @property
    def prepares_without_model(self) -> bool:
        """Whether `prepare` is known to run no network, so that it can take any number of examples at once."""
        return False

    def calls_to_prepare(self, context: Any) -> tf.Tensor | int:
        """How often `prepare` ran the model on each example for this context."""
        return 0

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

    @property
    def prepares_without_model(self) -> bool:
        return self.inner.prepares_without_model

    def calls_to_prepare(self, context: Any) -> tf.Tensor | int:
        return self.inner.calls_to_prepare(context)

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

    def filling(self, examples: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(hardware.current().batches(examples, self.size)) - examples

    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        prepare = self.inner.prepare
        return prepare(clean, data) if self.prepares_without_model else self._map(prepare, clean, data)

    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        return self._map(lambda x, context: self.inner.read(x, context, progress), x, context)

    def judge(self, x: tf.Tensor, context: Any) -> tuple[tf.Tensor, tf.Tensor]:
        return self._map(self.inner.judge, x, context)

    def _map(self, function: Callable[[tf.Tensor, Any], Any], *batch: Any) -> Any:
        device = hardware.current()
        chunks = device.batches(tf.shape(batch[0])[0], self.size)
        return in_slices(
            lambda chunk: hardware.avoid_batch_of_one(function, *chunk), batch, chunks, device.batches_together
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
