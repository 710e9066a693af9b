"""How each kind of model is called: its inputs' names, shapes and dtypes, and inference mode."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.victims import keras_cv_hub
from tfadv.victims.array_models import ArrayModel
from tfadv.victims.graph.inlining import to_integers
from tfadv.victims.graph.keras_internals import input_structure, is_layer
from tfadv.victims.graph.saved_models import drop_dead_variables


@dataclasses.dataclass(frozen=True)
class Convention:
    """`call` takes values by name. `inputs` has each one's spec or `None`, and is empty if the names are not known."""

    call: Callable[[dict[Any, Any]], Any]
    inputs: dict[str, tf.TensorSpec | None]

    def attacked(self, name: str | None) -> str | None:
        if name is None and len(self.inputs) <= 1:
            return next(iter(self.inputs), None)
        if self.inputs and name not in self.inputs:
            raise ValueError(f"Choose one of the model's inputs {list(self.inputs)} with input=; got {name!r}.")
        return name

    def __call__(self, x: Any, name: str | None = None, others: Mapping[str, Any] | None = None) -> Any:
        name, others = self.attacked(name), others or {}
        values: dict[Any, Any] = {name: x}
        values.update(others)
        if name in others or (self.inputs and set(values) != set(self.inputs)):
            wanted = [other for other in self.inputs if other != name]
            raise ValueError(f"Beside the attacked input, the model needs values for {wanted}; got {list(others)}.")
        return self.call({key: _convert(value, self.inputs.get(key or "")) for key, value in values.items()})


def convention(model: Any) -> Convention:
    """Finds out how to call a model of any kind."""
    if isinstance(getattr(model, "signatures", None), Mapping) and (model.signatures or not callable(model)):
        model = signature(model)
    if not callable(model):
        raise TypeError(f"The model must be a Keras model, a SavedModel or a function, not {type(model).__name__}.")
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return _concrete(model)
    if isinstance(model, ArrayModel):
        return Convention(lambda values: model(_one_argument(values)), model.input_specs)
    if is_layer(model):
        return _layer(model)
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        return _torch(model)
    return _function(model)


def signature(loaded: Any, name: str | None = None) -> Any:
    """The named signature of a SavedModel, or else the default or only one among those that take numbers."""
    usable = [
        key
        for key, function in loaded.signatures.items()
        if any(spec.dtype != tf.string for spec in tf.nest.flatten(function.structured_input_signature))
    ]
    if name is None and ("serving_default" in usable or len(usable) == 1):
        name = "serving_default" if "serving_default" in usable else usable[0]
    if not usable:
        raise ValueError("The SavedModel has no signature that takes numbers. Export one that takes decoded inputs.")
    if name not in usable:
        raise ValueError(
            f"Choose one of the SavedModel's signatures {usable}: load 'FOLDER:NAME', or pass model.signatures[NAME]."
        )
    return loaded.signatures[name]


def _convert(value: Any, spec: tf.TensorSpec | None) -> Any:
    if spec is None:
        return value
    value = tf.convert_to_tensor(value)
    if spec.dtype.is_integer and value.dtype.is_floating:
        return to_integers(value, spec.dtype)
    return tf.cast(value, spec.dtype)


def _one_argument(values: dict[Any, Any]) -> Any:
    """What a model whose inputs are not known gets: the input itself, or a dict if they are named."""
    if None in values and len(values) > 1:
        raise ValueError("The model takes several inputs. Name the attacked one with input=.")
    return values.get(None, values)


def _concrete(function: Any) -> Convention:
    drop_dead_variables(function)
    structure = function.structured_input_signature
    leaves = tf.nest.flatten(structure)
    keywords = {id(spec): key for key, spec in structure[1].items()}
    names = {
        index: keywords.get(id(spec)) or spec.name or f"input_{index}"
        for index, spec in enumerate(leaves)
        if isinstance(spec, tf.TensorSpec)
    }

    def call(values: dict[Any, Any]) -> Any:
        filled = [values[names[index]] if index in names else leaf for index, leaf in enumerate(leaves)]
        args, kwargs = tf.nest.pack_sequence_as(structure, filled)
        return function(*args, **kwargs)

    return Convention(call, {name: leaves[index] for index, name in names.items()})


def _layer(model: Any) -> Convention:
    tensors = getattr(model, "inputs", None) or []
    structure = input_structure(model)
    named = dict(structure) if isinstance(structure, Mapping) else {tensor.name: tensor for tensor in tensors}
    inputs = {name: tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for name, tensor in named.items()}

    def infer(values: dict[Any, Any]) -> Any:
        if not inputs or isinstance(structure, Mapping):
            return model(_one_argument(values), training=False)
        ordered = [values[name] for name in inputs]
        return model(ordered if isinstance(structure, list | tuple) else ordered[0], training=False)

    if len(inputs) == 1 and keras_cv_hub.needs_more_than_a_call(model):
        ((name, spec),) = inputs.items()
        return Convention(
            lambda values: keras_cv_hub.predict(model, lambda x: infer({name: x}), values[name]),
            {name: keras_cv_hub.input_spec(model, spec)},
        )
    return Convention(infer, inputs)


def _torch(module: Any) -> Convention:
    def call(values: dict[Any, Any]) -> Any:
        torch = sys.modules["torch"]
        if module.training:
            raise ValueError("The PyTorch model is in training mode. Call its eval() first.")
        with torch.no_grad():
            tensors = {name: torch.as_tensor(np.asarray(value)) for name, value in values.items()}
            return module(*([tensors.pop(None)] if None in tensors else []), **tensors)

    return Convention(call, {})


def _function(function: Any) -> Convention:
    try:
        parameters = dict(inspect.signature(function).parameters)
    except ValueError:  # Some built-in functions have no signature.
        parameters = {}
    mode = {"training": False} if parameters.pop("training", None) else {}
    required = [
        name
        for name, one in parameters.items()
        if one.default is one.empty and one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
    ]
    declared = getattr(function, "input_signature", None) or ()
    specs = dict(zip(required, declared, strict=False)) if all(isinstance(s, tf.TensorSpec) for s in declared) else {}

    def call(values: dict[Any, Any]) -> Any:
        if None in values:
            return function(values.pop(None), **values, **mode)
        return function(**values, **mode) if set(values) <= set(parameters) else function(values, **mode)

    return Convention(call, {name: specs.get(name) for name in required} if specs or len(required) > 1 else {})
