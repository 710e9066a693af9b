"""Attacks that ascend the task's training loss."""

from typing import Any

import keras
import tensorflow as tf

from tfadv.attacks import arguments
from tfadv.attacks.white_box import WhiteBox
from tfadv.engine.loop import Objective
from tfadv.objectives.metric import MetricObjective
from tfadv.objectives.probit import NoisyWeights
from tfadv.tasks import Task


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
        if not isinstance(self._victim.model, keras.Layer):
            raise TypeError("Probit adds noise to weights, so it needs a Keras model and not a function.")
        self._samples, self._noise = arguments.whole_number("samples", samples, 1), arguments.amount("noise", noise)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "samples": self._samples, "noise": self._noise}

    def _objective(self, metric: MetricObjective) -> Objective:
        # Kernels alone: biases and normalisation statistics have no meaningful spread to scale the noise by.
        kernels = [v for v in self._victim.model.weights if len(v.shape) > 1 and keras.backend.is_float_dtype(v.dtype)]
        return NoisyWeights(metric, kernels, self._samples, self._noise)
