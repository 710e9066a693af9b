"""Several source models as one."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfadv.victims.graph.logits import binary_logits, class_logits
from tfadv.victims.victim import Victim


@keras.saving.register_keras_serializable("tfadv")
class Ensemble(keras.layers.Layer):
    """The weighted mean of the models' logits. What fools several models transfers better to another.

    >>> attack = tfadv.MIFGSM(tfadv.Ensemble([vgg16, resnet18]), epsilon=16, value_range=(0, 255))

    Args:
        models: they take the same inputs, and give outputs of one shape; some may give probabilities.
        shares: one weight for each model. By default all count alike.
    """

    def __init__(self, models: Sequence[Any], shares: Sequence[float] | None = None, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self._members = tuple(Victim.of(model) for model in models)
        self._tracked = [member.model for member in self._members]  # Keras saves the weights of what it tracks.
        weights = np.ones(len(models)) if shares is None else np.asarray(shares, float)
        if weights.shape != (len(models),) or not (weights >= 0).all() or not weights.sum() > 0:
            raise ValueError("An ensemble needs at least one model, and one share of at least 0 for each.")
        self._shares = weights / weights.sum()
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        logits = []
        for member in self._members:
            outputs: Any = member(inputs)
            binary = outputs.shape.rank == 1 or outputs.shape[-1] == 1
            logits.append(binary_logits(outputs, None, member, inputs) if binary else class_logits(outputs, None))
        if not all(part.shape.is_compatible_with(logits[0].shape) for part in logits):
            raise ValueError(f"An ensemble's outputs must have one shape, not {[part.shape for part in logits]}.")
        return tf.add_n([share * part for share, part in zip(self._shares.tolist(), logits, strict=True)])

    def get_config(self) -> dict[str, Any]:
        models = [keras.saving.serialize_keras_object(member.model) for member in self._members]
        return {**super().get_config(), "models": models, "shares": self._shares.tolist()}
