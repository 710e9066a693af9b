"""The fast gradient sign method and its descendants, with the settings of the NRDM paper's section 5.1.3."""

import dataclasses
from typing import Any, override

import keras
import tensorflow as tf

from tfadv.attacks.pgd import PGD
from tfadv.core import arguments, randomness
from tfadv.engine import views
from tfadv.engine.loop import Search
from tfadv.objectives.activations import Transferable
from tfadv.objectives.metric import MetricObjective
from tfadv.tasks import Task
from tfadv.threats import ranges
from tfadv.threats.allowed import AllowedSet

_RANDOM_SHARE = 1 / 3  # R-FGSM spends this share of its budget on random signs.


@keras.saving.register_keras_serializable("tfadv")
class IFGSM(PGD):
    """I-FGSM: ten steps of a tenth of epsilon, from the input itself. Equation 2 of the NRDM paper."""

    def __init__(self, model: Any, task: Task | None = None, **kwargs: Any) -> None:
        super().__init__(model, task, **{"steps": 10, "random_start": False, **kwargs})

    @staticmethod
    @override
    def default_stepping(steps: int) -> dict[str, Any]:
        return {"relative_step": (1 / steps, 1 / steps)}


@keras.saving.register_keras_serializable("tfadv")
class FGSM(IFGSM):
    """One step of epsilon along the gradient's sign. Equation 1 of the NRDM paper."""

    def __init__(self, model: Any, task: Task | None = None, **kwargs: Any) -> None:
        super().__init__(model, task, **{"steps": 1, **kwargs})


@keras.saving.register_keras_serializable("tfadv")
class RFGSM(FGSM):
    """R-FGSM: a third of epsilon along random signs, and then the rest along the gradient's."""

    @staticmethod
    @override
    def default_stepping(steps: int) -> dict[str, Any]:
        return {"relative_step": ((1 - _RANDOM_SHARE) / steps,) * 2}

    @override
    def reach(self) -> float:
        return _RANDOM_SHARE + super().reach()

    @override
    def search(self, objective: MetricObjective) -> Search:
        def start(allowed: AllowedSet, keys: tf.Tensor) -> tf.Tensor:
            return allowed.towards(randomness.normal(keys, 0, tf.shape(allowed.clean)[1:]), _RANDOM_SHARE)

        return dataclasses.replace(super().search(objective), start=start)


@keras.saving.register_keras_serializable("tfadv")
class MIFGSM(IFGSM):
    """MI-FGSM: I-FGSM along the sum of all past gradients. Equation 3 of the NRDM paper."""

    @staticmethod
    @override
    def default_stepping(steps: int) -> dict[str, Any]:
        return {**IFGSM.default_stepping(steps), "momentum": 1}


@keras.saving.register_keras_serializable("tfadv")
class DIM(MIFGSM):
    """The diverse input method: MI-FGSM on images that are shrunk and shifted with this `probability` on each step."""

    scores_iterate = False

    def __init__(self, model: Any, task: Task | None = None, *, probability: float = 0.7, **kwargs: Any) -> None:
        super().__init__(model, task, **kwargs)
        if self.task.spatial_labels:
            raise ValueError("DIM moves the image under its labels, so it is for classification only. Use MIFGSM.")
        self._probability = arguments.amount("probability", probability, 1)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "probability": self._probability}

    @override
    def search(self, objective: MetricObjective) -> Search:
        return dataclasses.replace(super().search(objective), view=views.Diverse(self._probability))


@keras.saving.register_keras_serializable("tfadv")
class TAP(IFGSM):
    """Transferable adversarial perturbations: I-FGSM that also moves every hidden layer, with a smoothness penalty.

    Raises `loss + feature_weight * sum(mean((root(layer') - root(layer)) ** 2)) - smoothness * mean(|blur(x' - x)|)`
    over the model's rectified layers, where `root` is the signed square root and `blur` a 3x3 mean.

    Reference: Zhou et al., "Transferable Adversarial Perturbations".
    """

    def __init__(
        self,
        model: Any,
        task: Task | None = None,
        *,
        feature_weight: float = 30.0,
        smoothness: float = 1.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, task, **kwargs)
        weights = {"feature_weight": feature_weight, "smoothness": smoothness}
        self._terms = tuple(arguments.amount(name, value) for name, value in weights.items())

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "feature_weight": self._terms[0], "smoothness": self._terms[1]}

    @override
    def objective(self, targeted: bool, restart: tf.Tensor | int) -> MetricObjective:
        features, smoothness = self._terms
        parts = self.victim, self.task, self.score, targeted
        return Transferable(
            *parts, feature_weight=features, smoothness=smoothness, width=ranges.width(self.value_range)
        )
