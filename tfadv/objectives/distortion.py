"""Neural representation distortion: how far the features of a perturbed image are from those of the clean one."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import tensorflow as tf

from tfadv.core.tensors import divide_by, example_axes, unit_sum
from tfadv.engine import hardware
from tfadv.engine.gradients import differentiate
from tfadv.engine.objective import Objective, Reading
from tfadv.engine.tracing import Graph
from tfadv.features.base import Features
from tfadv.features.fitted import FittedWeights

type Layers = tuple[tf.Tensor, ...]
# A measure takes the features, a reference made from the clean ones, and weights. It returns its slopes and its value.
type Measure = Callable[[Layers, Layers, Layers], tuple[Layers, tf.Tensor]]


class FeatureObjective(Objective):
    """Runs a feature network on images whose values range from `low` to `high`. A subclass says what to raise."""

    prepares_every_step = False  # Set this if no clean view serves more than one step.

    def __init__(self, features: Features, low: tf.Tensor, high: tf.Tensor) -> None:
        self._features, self._range = features.snapshot() if features.fusable else features, (low, high)

    @staticmethod
    @abc.abstractmethod
    def measure(features: Layers, reference: Layers, weights: Layers) -> tuple[Layers, tf.Tensor]:
        """The score's gradient with respect to each layer, and the score."""

    def reference(self, clean: Layers) -> Layers:
        """What `measure` needs of the clean features. It has their shapes."""
        return clean

    def weights(self, x: tf.Tensor, layers: Layers) -> Layers:
        """What `measure` needs beside the features."""
        return ()

    @property
    @override
    def follows_view(self) -> bool:
        return True

    @override
    def prepare(self, clean: tf.Tensor, data: Any) -> Layers:
        if not self._features.fusable:
            return self.reference(self._features(clean, *self._range))
        programs = _shared_programs(self._features, self.measure)
        if self.prepares_every_step or not hardware.current().xla:
            return self.reference(programs.features(clean, *self._range))
        # Compiling takes most of a first call. One gradient for nothing costs far less than a second program.
        zeros = self._features.zeros(clean)
        return self.reference(programs.read(clean, zeros, self.weights(clean, zeros), *self._range)[0])

    @override
    def read(self, x: tf.Tensor, context: Layers, progress: tf.Tensor) -> Reading:
        programs = (_shared_programs if self._features.fusable else _programs)(self._features, self.measure)
        return Reading(*programs.read(x, context, self.weights(x, context), *self._range)[1:])


class _Programs(NamedTuple):
    """`features` gives the layers. `read` gives the layers, the gradient and the score."""

    features: Callable[..., Layers]
    read: Callable[..., tuple[Layers, tf.Tensor, tf.Tensor]]


def _programs(features: Features, measure: Measure) -> _Programs:
    def read(x: tf.Tensor, reference: Layers, weights: Layers, low: tf.Tensor, high: tf.Tensor) -> Any:
        layers, backward = differentiate(lambda x: features(x, low, high), x)
        slopes, score = measure(layers, reference, weights)
        return layers, backward(slopes), score

    return _Programs(lambda x, low, high: features(x, low, high), read)


@functools.lru_cache(maxsize=6)
def _shared_programs(features: Features, measure: Measure) -> _Programs:
    """Compiles once for all layers with equal networks."""
    return _Programs(*(Graph(part, any_size=True, xla=hardware.current().xla) for part in _programs(features, measure)))


class Distortion(FeatureObjective):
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
        super().__init__(features, low, high)
        self._weights, self._amplification, self._weighted_up_to = weights, amplification, weighted_up_to

    @override
    def reference(self, clean: Layers) -> Layers:
        return tuple(self._amplification * layer for layer in clean)

    @override
    def weights(self, x: tf.Tensor, layers: Layers) -> Layers:
        channels = [layer.shape[-1] for layer in layers]
        if not self._weights or len(self._weights) == 1:
            return (tf.ones(1),) * len(layers)
        if len(self._weights) != sum(channels):
            raise ValueError(f"There are {len(self._weights)} channel_weights for {sum(channels)} channels.")
        weighted = tf.shape(x)[1] <= self._weighted_up_to if self._weighted_up_to else True
        return tuple(tf.split(tf.where(weighted, self._weights, 1.0), channels))

    @staticmethod
    @override
    def measure(features: Layers, reference: Layers, weights: Layers) -> tuple[Layers, tf.Tensor]:
        slopes, scores = [], []
        for new, old, weight in zip(features, reference, weights, strict=True):
            slope, score = 2 * weight * (new - old), tf.reduce_sum(weight * (new - old) ** 2, example_axes(new))
            if len(features) > 1:
                share = tf.reduce_mean(weight)
                slope, score = share * divide_by(slope, score), share * tf.math.log(score + 1e-30)
            slopes.append(slope)
            scores.append(score)
        return tuple(slopes), tf.add_n(scores)


class FittedDistortion(FeatureObjective):
    """`Distortion` of one layer, with a weight for each pair of channels.

    At each position, with features `f` and clean features `c`, the slope is twice
    `f @ pairs - (amplification * c @ with_clean + offset)`. If both matrices are the same diagonal one and the offset
    is 0, that is the slope of `Distortion`. It is the score's exact gradient only if `pairs` is symmetric.
    """

    def __init__(
        self, features: Features, low: tf.Tensor, high: tf.Tensor, weights: FittedWeights, amplification: float
    ) -> None:
        super().__init__(features, low, high)
        self._weights, self._amplification = weights, amplification

    @override
    def reference(self, clean: Layers) -> Layers:
        return (self._amplification * _mix_channels(clean[0], self._weights.with_clean) + self._weights.offset,)

    @override
    def weights(self, x: tf.Tensor, layers: Layers) -> Layers:
        return (tf.convert_to_tensor(self._weights.pairs),)

    @staticmethod
    @override
    def measure(features: Layers, reference: Layers, weights: Layers) -> tuple[Layers, tf.Tensor]:
        (new,), (old,) = features, reference
        mixed = _mix_channels(new, weights[0])
        return (2 * (mixed - old),), tf.reduce_sum(new * (mixed - 2 * old), example_axes(new))


class TokenDistortion(FeatureObjective):
    """One less the cosine between each of a transformer's tokens and its clean version, averaged over the tokens."""

    @override
    def reference(self, clean: Layers) -> Layers:
        return (tf.math.l2_normalize(clean[0], -1),)

    @staticmethod
    @override
    def measure(features: Layers, reference: Layers, weights: Layers) -> tuple[Layers, tf.Tensor]:
        def distance(tokens: tf.Tensor) -> tf.Tensor:
            return 1 - tf.reduce_mean(tf.reduce_sum(tf.math.l2_normalize(tokens, -1) * reference[0], -1), 1)

        score, backward = differentiate(distance, features[0])
        return (backward(None),), score


@dataclasses.dataclass(frozen=True)
class Blend(Objective):
    """Adds the gradients of several objectives, each scaled so that its magnitudes sum to its share.

    Their scores have different units, so the score is that of the last one.
    """

    parts: Sequence[Objective]
    shares: Sequence[float]

    @property
    @override
    def follows_view(self) -> bool:
        return True

    @override
    def prepare(self, clean: tf.Tensor, data: Any) -> Any:
        return tuple(part.prepare(clean, data) for part in self.parts)

    @override
    def read(self, x: tf.Tensor, context: Any, progress: tf.Tensor) -> Reading:
        readings = [part.read(x, own, progress) for part, own in zip(self.parts, context, strict=True)]
        gradients = [share * unit_sum(one.gradient) for one, share in zip(readings, self.shares, strict=True)]
        return Reading(tf.add_n(gradients), readings[-1].score)


def _mix_channels(layer: tf.Tensor, matrix: Any) -> tf.Tensor:
    mixed = tf.reshape(tf.reshape(layer, [-1, layer.shape[-1]]) @ matrix, tf.shape(layer))
    return tf.ensure_shape(mixed, layer.shape)
