"""Fast Feature Fool: one perturbation for all inputs."""

from collections.abc import Callable, Sequence
from typing import Any, Self, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.batch import Batch
from tfadv.attacks.stepping import Stepping
from tfadv.core import randomness
from tfadv.engine import hardware
from tfadv.engine.loop import Outcome, Search
from tfadv.engine.tracing import Graph
from tfadv.objectives.activations import Excitement
from tfadv.threats import ranges
from tfadv.threats.allowed import AllowedSet
from tfadv.victims.graph.operations import eager_mode
from tfadv.victims.victim import Victim

_STEPPING = Stepping(relative_step=(0.25, 0.02), momentum=0.9)


@keras.saving.register_keras_serializable("tfadv")
class FFF(Attack):
    """Adds a universal perturbation, which is fitted once, without data, to excite all the model's hidden layers.

    >>> fff = tfadv.FFF(tfadv.zoo.load("vgg16"), epsilon=16, value_range=(0, 255)).fit((224, 224, 3))

    The first call fits it if `fit` has not. It is tiled or cut to other sizes. A saved layer holds the perturbation,
    and not the model.

    Reference: Mopuri, Garg and Babu, "Fast Feature Fool: A data independent approach to universal adversarial
    perturbations".

    Args:
        model, preprocess, output: as for `WhiteBox`.
        steps: the number of gradients that fitting takes.
        **kwargs: the arguments of `Attack`.
    """

    def __init__(
        self,
        model: Any,
        *,
        steps: int = 200,
        preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None,
        output: str | int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(steps=steps, **kwargs)
        self._source = None if model is None else Victim.of(model, preprocess, output)
        ranges.read(self.value_range, needed_by="FFF")
        self._pattern: np.ndarray | None = None

    @property
    def perturbation(self) -> np.ndarray:
        """The fitted change, in the input's units."""
        if self._pattern is None:
            raise ValueError("This FFF has not been fitted. Call it once, or call fit with the shape of one input.")
        return self.epsilon * self._pattern

    def fit(self, shape: Sequence[int | None] | None = None) -> Self:
        """Fits the perturbation for inputs of this shape, without the batch axis. By default it is the model's own."""
        if self._source is None:
            raise ValueError("A loaded FFF holds its perturbation alone. Make a new one from the model to fit again.")
        shape = self._source.likely_input_shape if shape is None else shape
        if shape is None or None in tuple(shape):
            raise ValueError(f"FFF needs the whole shape of one input, such as fit((224, 224, 3)); it has {shape}.")
        search = Search(Excitement(self._source), _STEPPING.update(), start=AllowedSet.sample)

        def run(batch: Batch, steps: tf.Tensor) -> tf.Tensor:
            return search.run(self.allowed(batch), batch.keys, steps).checked()

        with eager_mode():
            middle = tf.zeros([1, *shape]) + np.mean(self.value_range, 0)
            keys = randomness.example_keys(middle, tf.constant([self.seed], tf.int64))
            batch = Batch(middle, tf.float32, tf.constant([self.epsilon]), keys, {})
            fitted = Graph(lambda batch, steps: hardware.avoid_batch_of_one(lambda one: run(one, steps), batch))
            change = fitted(batch, tf.constant(self.steps)) - middle
        self._pattern = change.numpy()[0] / (self.epsilon or 1)
        self.forget_traces()
        return self

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "model": None}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        self._ready(None)
        store["pattern"] = self._pattern

    def load_own_variables(self, store: Any) -> None:
        self._pattern = np.asarray(store["pattern"])
        self.forget_traces()

    def _ready(self, shape: Sequence[int | None] | None) -> None:
        if self._pattern is None:
            self.fit(None if shape is None or None in shape else shape)

    @override
    def check_shape(self, inputs: tf.Tensor) -> None:
        self._ready(tuple(inputs.shape[1:]))
        fitted = self.perturbation.shape
        if inputs.shape.rank != len(fitted) + 1 or (len(fitted) > 1 and fitted[-1] not in (1, inputs.shape[-1])):
            raise ValueError(f"This FFF was fitted for inputs like {fitted}, not {inputs.shape[1:]}.")

    @override
    def input_shape(self) -> Sequence[int | None]:
        self._ready(None)
        return *[None] * (self.perturbation.ndim - 1), self.perturbation.shape[-1]

    @override
    def perturb(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        pattern, allowed = tf.constant(self._pattern), self.allowed(batch)
        for axis, size in enumerate(pattern.shape):
            pattern = tf.gather(pattern, tf.range(tf.shape(batch.x)[axis + 1]) % size, axis=axis)
        return Outcome.of(allowed.snap(allowed.shifted(pattern[None])))
