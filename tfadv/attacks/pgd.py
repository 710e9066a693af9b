"""Attacks that ascend the task's training loss."""

import dataclasses
import functools
from typing import Any, override

import keras
import tensorflow as tf

from tfadv.attacks.white_box import WhiteBox
from tfadv.core import arguments
from tfadv.engine.loop import Search
from tfadv.engine.objective import Averaged
from tfadv.objectives.metric import MetricObjective
from tfadv.objectives.probit import NoisyWeights
from tfadv.tasks import Task
from tfadv.victims.victim import Victim


@keras.saving.register_keras_serializable("tfadv")
class PGD(WhiteBox):
    """Projected gradient descent on the training loss: cross-entropy, heatmap MSE or CTC.

    `x = project(x + step * sign(gradient))`, or the normalised gradient in an L2 ball. The arguments are `WhiteBox`'s.

    >>> adversarial = tfadv.PGD(model, epsilon=0.3, value_range=(0, 1))(images, labels)
    """

    def __init__(
        self,
        model: Any,
        task: Task | None = None,
        *,
        steps: int = 40,
        random_start: bool = True,
        keep_best: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, task, steps=steps, random_start=random_start, keep_best=keep_best, **kwargs)

    @override
    def score(self, outputs: Any, labels: Any, targeted: bool, progress: tf.Tensor) -> tf.Tensor:
        return (-1 if targeted else 1) * self.task.loss(outputs, labels)


@keras.saving.register_keras_serializable("tfadv")
class Probit(PGD):
    """The Houdini paper's Probit baseline: PGD with each gradient averaged over copies of the model with noisy weights.

    Args:
        model: a Keras model. Its weights are read, never written.
        samples: the number of copies, and so of gradients, on each step.
        noise: the noise's standard deviation, as a share of each weight tensor's own. All examples share the noise,
            so it depends on the step alone, and not on any seed.
    """

    def __init__(
        self, model: Any, task: Task | None = None, *, samples: int = 20, noise: float = 0.02, **kwargs: Any
    ) -> None:
        super().__init__(model, task, **kwargs)
        if not isinstance(self.victim.model, keras.Layer):
            raise TypeError("Probit adds noise to weights, so it needs a Keras model and not a function.")
        self._samples, self._noise = arguments.whole_number("samples", samples, 1), arguments.amount("noise", noise)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "samples": self._samples, "noise": self._noise}

    @override
    def search(self, objective: MetricObjective) -> Search:
        # Only kernels get noise, since biases and normalisation statistics have no meaningful spread to scale it by.
        kernels = [v for v in self.victim.model.weights if len(v.shape) > 1 and keras.backend.is_float_dtype(v.dtype)]
        noisy = NoisyWeights(objective, kernels, self._samples, self._noise)
        return dataclasses.replace(super().search(objective), objective=noisy)


@keras.saving.register_keras_serializable("tfadv")
class EOT(PGD):
    """Expectation over transforms: PGD with each gradient averaged over random transforms of the input.

    >>> tfadv.EOT(model, transform=keras.layers.RandomRotation(0.05), epsilon=8, value_range=(0, 255))

    Reference: Athalye, Engstrom, Ilyas and Kwok, "Synthesizing Robust Adversarial Examples".

    Args:
        transform: a differentiable random function of a batch, or a Keras layer, which runs with `training=True`. It
            draws its own random numbers. Leave it out for a model that is random itself.
        samples: the number of draws, and so of gradients, on each step.
    """

    scores_iterate = False

    def __init__(
        self, model: Any, task: Task | None = None, *, transform: Any = None, samples: int = 10, **kwargs: Any
    ) -> None:
        super().__init__(model, task, **kwargs)
        # Inside a `Victim`, the transform's weights do not become this layer's.
        self._transform = None if transform is None else Victim(transform)
        self._samples = arguments.whole_number("samples", samples, 1)

    def get_config(self) -> dict[str, Any]:
        transform = self._transform and self._transform.model
        return {**super().get_config(), "transform": transform, "samples": self._samples}

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        for index, array in enumerate(self._transform.get_weights() if self._transform else ()):
            store[f"transform_{index}"] = array

    def load_own_variables(self, store: Any) -> None:
        own = [f"transform_{index}" for index in range(len(store.keys())) if f"transform_{index}" in store]
        super().load_own_variables({key: store[key] for key in list(store.keys()) if key not in own})
        if self._transform and own:
            self._transform.set_weights([store[key][()] for key in own])

    @override
    def search(self, objective: MetricObjective) -> Search:
        if self._transform:
            transform = self._transform.model
            transform = functools.partial(transform, training=True) if isinstance(transform, keras.Layer) else transform
            objective = dataclasses.replace(objective, transform=transform)
        return dataclasses.replace(super().search(objective), objective=Averaged(objective, self._samples))
