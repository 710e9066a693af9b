"""The baseline that every attack must beat."""

from typing import Any, override

import keras
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.batch import Batch
from tfadv.attacks.transforming import random_settings, transformed
from tfadv.core import randomness
from tfadv.engine.loop import Outcome


@keras.saving.register_keras_serializable("tfadv")
class Noise(Attack):
    """Spends the whole budget in a random direction, or on a random transformation. The arguments are `Attack`'s."""

    def __init__(self, *, steps: int = 1, **kwargs: Any) -> None:
        super().__init__(steps=steps, **kwargs)

    @override
    def perturb(self, batch: Batch, steps: tf.Tensor) -> Outcome:
        if threat := self.threat.transformation:
            return Outcome.of(transformed(threat, batch, random_settings(threat, batch, 0), self.value_range))
        allowed = self.allowed(batch)
        return Outcome.of(allowed.snap(allowed.towards(randomness.normal(batch.keys, 0, tf.shape(batch.x)[1:]))))

    @override
    def source(self) -> str:
        return "no model"
