"""Neural representation distortion: the squared distance between clean and perturbed features."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tfadv.core.tensors import divide_by, example_axes
from tfadv.engine import hardware
from tfadv.engine.gradients import differentiate
from tfadv.engine.objective import Objective, Reading
from tfadv.engine.tracing import Graph
from tfadv.features.base import Features

type Layers = tuple[tf.Tensor, ...]


class _Program(NamedTuple):
    features: Callable[..., Layers]
    read: Callable[..., tuple[tf.Tensor, tf.Tensor]]


class Distortion(Objective):
    """`sum(weights * (features(x) - amplification * features(clean)) ** 2)`, with one weight for each channel.

    Equation 5 of the NRDM paper is the square root of this with all factors 1; its gradient has the same direction.
    Several layers differ in scale, so the score is then the sum of their logarithms, each times its mean weight.

    Args:
        weights: those of each layer in turn.
        weighted_up_to: a view with a longer side than this gets equal weights.
    """

    def __init__(
        self,
        features: Features,
        low: tf.Tensor,
        high: tf.Tensor,
        weights: tuple[float, ...] | None,
        amplification: float = 1.0,
        weighted_up_to: int | None = None,
    ) -> None:
        self._program = _shared_program(features.snapshot()) if features.fusable else _program(features)
        self._range = low, high
        self._weights, self._amplification, self._weighted_up_to = weights, amplification, weighted_up_to

    @property
    def follows_view(self) -> bool:
        return True

    def prepare(self, clean: tf.Tensor, data: Any) -> Layers:
        return tuple(self._amplification * layer for layer in self._program.features(clean, *self._range))

    def read(self, x: tf.Tensor, context: Layers, progress: tf.Tensor) -> Reading:
        channels = [layer.shape[-1] for layer in context]
        if not self._weights or len(self._weights) == 1:
            weights = [tf.ones(1)] * len(context)
        elif len(self._weights) == sum(channels):
            weighted = tf.shape(x)[1] <= self._weighted_up_to if self._weighted_up_to else True
            weights = tf.split(tf.where(weighted, self._weights, 1.0), channels)
        else:
            raise ValueError(f"There are {len(self._weights)} channel_weights for {sum(channels)} channels.")
        return Reading(*self._program.read(x, context, tuple(weights), *self._range))


def _program(features: Features) -> _Program:
    def read(x: tf.Tensor, clean: Layers, weights: Layers, low: tf.Tensor, high: tf.Tensor) -> Any:
        distorted, backward = differentiate(lambda x: features(x, low, high), x)
        slopes, scores = [], []
        for new, old, weight in zip(distorted, clean, weights, strict=True):
            slope, score = 2 * weight * (new - old), tf.reduce_sum(weight * (new - old) ** 2, example_axes(new))
            if len(clean) > 1:
                share = tf.reduce_mean(weight)
                slope, score = share * divide_by(slope, score), share * tf.math.log(score + 1e-30)
            slopes.append(slope)
            scores.append(score)
        return backward(tuple(slopes)), tf.add_n(scores)

    return _Program(lambda x, low, high: features(x, low, high), read)


@functools.lru_cache(maxsize=4)
def _shared_program(features: Features) -> _Program:
    """Compiles once for all layers with equal networks."""
    return _Program(*(Graph(part, any_size=True, xla=hardware.current().xla) for part in _program(features)))
