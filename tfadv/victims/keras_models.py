"""What a Keras model's layers tell about it, and the saving of its weights."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfadv.core.arguments import restore
from tfadv.victims.graph.keras_internals import all_layers, all_weights, input_structure

_HOLD_OTHER_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer")
_REGRESSION_LOSSES = ("mse", "mae", "mape", "msle", "mean_squared", "mean_absolute", "huber", "log_cosh")


def is_stock(model: Any) -> bool:
    """Whether this is a built model of Keras's own layers. It can be traced, and hides nothing in a function call."""
    if not isinstance(model, keras.Layer) or not model.built:
        return False
    layers = all_layers(model)
    parts = [*map(type, layers), *filter(None, (getattr(layer, "activation", None) for layer in layers))]
    own = all(getattr(part, "__module__", "").startswith("keras.src.") for part in parts)
    return own and not any(type(layer).__name__ in _HOLD_OTHER_CODE for layer in layers)


def refuse_stateful(model: Any) -> None:
    """An attack calls a model many times, and each call of a stateful RNN would change the next one's answer."""
    for layer in all_layers(model):
        if hasattr(layer, "return_sequences") and getattr(layer, "stateful", False):
            raise ValueError(
                f"The layer {layer.name!r} is stateful, so its answers depend on earlier calls. Build the same model "
                "with stateful=False, give it this one's weights with set_weights, and pass it whole sequences."
            )


def apparent_purpose(model: Any) -> str | None:
    """Says so if the model's last layer or its compiled loss shows that it is no classifier."""
    last = (getattr(model, "layers", None) or [None])[-1]
    if type(last).__name__ == "UnitNormalization":
        return "an embedding"
    loss = getattr(model, "loss", None)
    name = loss if isinstance(loss, str) else getattr(loss, "__name__", None) or getattr(loss, "name", "")
    activation = getattr(getattr(last, "activation", None), "__name__", type(last).__name__.lower())
    is_regressor = str(name).lower().startswith(_REGRESSION_LOSSES) and activation not in ("softmax", "sigmoid")
    return "a regressor" if is_regressor else None


def padding_rule(model: Any, name: str | None) -> Callable[[tf.Tensor], tf.Tensor] | None:
    """The function that marks padding, if the input `name` goes straight into a layer that masks it."""
    for layer in _first_layers(model, name):
        if type(layer).__name__ == "Masking":
            return lambda x, value=layer.mask_value: tf.reduce_all(x == value, -1, keepdims=True)  # type: ignore[misc]
        if getattr(layer, "mask_zero", False):
            return lambda x: x == 0
        if rule := padding_rule(layer, None):
            return rule
    return None


def vocabulary(model: Any, name: str) -> set[Any] | None:
    """The values that a lookup layer knows, if the input `name` goes straight into one."""
    lookups = [layer for layer in _first_layers(model, name) if type(layer).__name__.endswith("Lookup")]
    return {value for layer in lookups for value in layer.get_vocabulary()} if lookups else None


def bin_edges(model: Any) -> list[float]:
    """The boundaries of all the model's `Discretization` layers."""
    layers = [layer for layer in all_layers(model) if type(layer).__name__ == "Discretization"]
    return sorted(
        {float(edge) for layer in layers if layer.bin_boundaries is not None for edge in layer.bin_boundaries}
    )


def _first_layers(model: Any, name: str | None) -> list[Any]:
    layers = [layer for layer in getattr(model, "layers", ()) if type(layer).__name__ != "InputLayer"]
    if type(model).__name__ == "Sequential":
        return layers[:1]
    structure = input_structure(model)
    named = (
        structure if isinstance(structure, dict) else {one.name: one for one in getattr(model, "inputs", None) or ()}
    )
    tensor = named.get(name) if name else next(iter(named.values()), None)
    return [layer for layer in layers if tensor is not None and getattr(layer, "input", None) is tensor]


def get_weights(*parts: Any) -> list[np.ndarray]:
    """The arrays to save for these models and functions. A part that is `None` is passed over."""
    for part in parts:
        if part is not None and not isinstance(part, keras.Layer):
            check_registered(part)
    return [variable.numpy() for variable in _variables(parts)]


def set_weights(weights: list[np.ndarray], *parts: Any) -> None:
    for variable, value in zip(_variables(parts), weights, strict=True):
        variable.assign(value)
    for layer in (layer for part in parts for layer in all_layers(part)):
        if isinstance(layer, keras.layers.Normalization):  # It computes with copies of its weights, made by this call.
            layer.finalize_state()


def _variables(parts: Any) -> list[keras.Variable]:
    return list({id(weight): weight for part in parts for weight in all_weights(part)}.values())


def check_registered(part: Any) -> None:
    """For a function or class that it does not know, Keras would write a file that nobody can load."""
    if getattr(part, "__module__", "").startswith("keras.src."):
        with contextlib.suppress(TypeError, ValueError):  # Which of its own functions it finds depends on the version.
            if restore(keras.saving.serialize_keras_object(part)) is part:
                return
    if part not in keras.saving.get_custom_objects().values():
        raise ValueError(
            f"Cannot save an attack that holds {part!r}. Decorate it with @keras.saving.register_keras_serializable()."
        )
