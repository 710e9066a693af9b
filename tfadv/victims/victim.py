"""A user's model or function, held where Keras does not track it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf


class Victim:
    """Calls a model in inference mode, and reads float32 from it.

    An attack holds its model through this plain object. Were the model one of its sublayers, freezing the attack would
    freeze the owner's model.

    Args:
        model: a Keras model or layer, or any function that TensorFlow can differentiate.
        preprocess: applied to the input first, so that epsilon stays in the input's own units.
        output: the name or position of the output to use, if the model has several.
    """

    def __init__(
        self, model: Any, preprocess: Callable[[tf.Tensor], tf.Tensor] | None = None, output: str | int | None = None
    ) -> None:
        self.model, self.preprocess = restore(model), restore(preprocess)
        self.output = output
        if not callable(self.model):
            raise TypeError(f"The model must be a Keras model or a function, not {type(model).__name__}.")

    @property
    def takes_any_length(self) -> bool:
        """False if the model is known to need one size along its first axis after the batch."""
        inputs = getattr(self.preprocess, "inputs", None) or getattr(self.model, "inputs", None)
        return not inputs or inputs[0].shape[1] is None

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        if self.preprocess is not None:
            x = _infer(self.preprocess, x)
        outputs = _infer(self.model, x)
        tensors = list(outputs.values()) if isinstance(outputs, dict) else tf.nest.flatten(outputs)
        names = outputs if isinstance(outputs, dict) else getattr(self.model, "output_names", ())
        offered: dict[Any, tf.Tensor] = {**dict(enumerate(tensors)), **dict(zip(names, tensors, strict=False))}
        chosen = 0 if self.output is None and len(tensors) == 1 else self.output
        if chosen not in offered:
            raise ValueError(f"Choose one of the model's outputs {list(offered)} with output=; got {self.output!r}.")
        return tf.cast(offered[chosen], tf.float32)

    def get_weights(self) -> list[np.ndarray]:
        """The arrays to save."""
        for part in (self.model, self.preprocess):
            if part is not None and not isinstance(part, keras.Layer):
                check_registered(part)
        return [variable.numpy() for variable in self._variables()]

    def set_weights(self, weights: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables(), weights, strict=True):
            variable.assign(value)

    def _variables(self) -> list[keras.Variable]:
        """Every weight, in an order that does not change when layers are frozen."""
        found: dict[int, keras.Variable] = {}
        for part in (self.model, self.preprocess):
            for layer in part._flatten_layers() if isinstance(part, keras.Layer) else ():
                if not isinstance(layer, keras.metrics.Metric):
                    found.update((id(v), v) for v in (*layer._trainable_variables, *layer._non_trainable_variables))
        return list(found.values())


def check_registered(part: Any) -> None:
    """For a function or class that it does not know, Keras would write a file that nobody can load."""
    if part not in keras.saving.get_custom_objects().values():
        raise ValueError(
            f"Cannot save an attack that holds {part!r}. Decorate it with @keras.saving.register_keras_serializable()."
        )


def restore(value: Any) -> Any:
    """Rebuilds an argument that comes from a saved config."""
    return keras.saving.deserialize_keras_object(value) if isinstance(value, dict) else value


def _infer(function: Any, x: tf.Tensor) -> Any:
    return function(x, training=False) if isinstance(function, keras.Layer) else function(x)
