"""A model of named columns, seen as a function of one array that holds the columns which may change.

A column with a reach is held as its value. One with a list is held as its place in that list, or as -1 if its own value
is not listed. All columns also travel unchanged as the model's other inputs, packed into one array for each kind.
"""

import copy
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.threats.columns import Rule
from tfadv.victims import outputs
from tfadv.victims.conventions import convention
from tfadv.victims.graph.inlining import to_integers
from tfadv.victims.graph.keras_internals import is_layer
from tfadv.victims.victim import Victim

MOVING = "columns that may change"  # This is the name of the attacked input.
_PACKS = {"f": ("floats", np.float64), "i": ("integers", np.int64), "S": ("texts", np.bytes_)}


class _Place(NamedTuple):
    """Where a column lies in its pack, and its own dtype and shape for one row."""

    pack: str
    span: slice
    dtype: np.dtype
    shape: tuple[int, ...]


class NamedColumns:
    """Packs a table's columns for `evaluate`, and unpacks them for the model.

    Args:
        columns: arrays of numbers or of UTF-8 bytes, with one row for each example.
        rules: by the columns' names. Each value in a list has the type of its column.
        as_frame: give a model that runs in Python a pandas DataFrame, and not a dict.
    """

    def __init__(self, columns: Mapping[str, np.ndarray], rules: tuple[Rule, ...], as_frame: bool) -> None:
        self.rules, self._as_frame, self._places = rules, as_frame, {}
        packed: dict[str, list[np.ndarray]] = {}
        for name, values in columns.items():
            pack, dtype = _PACKS["i" if values.dtype.kind in "bu" else values.dtype.kind]
            parts = packed.setdefault(pack, [])
            start = sum(part.shape[1] for part in parts)
            parts.append(values.reshape(len(values), -1).astype(dtype))
            self._places[name] = _Place(pack, slice(start, start + parts[-1].shape[1]), values.dtype, values.shape[1:])
        moving = [_encoded(columns[key].ravel(), rule) for rule in rules for key in rule.keys]
        self.inputs = {
            MOVING: np.stack(moving, 1),
            **{pack: np.concatenate(parts, 1) for pack, parts in packed.items()},
        }

    def unpack(self, inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        """The columns of a batch, in TensorFlow operations. A moved integer is still a float, to keep its gradient."""
        columns = {name: tf.convert_to_tensor(inputs[at.pack])[:, at.span] for name, at in self._places.items()}
        moving = iter(tf.unstack(tf.convert_to_tensor(inputs[MOVING])[:, :, None], axis=1))
        for rule in self.rules:
            for key in rule.keys:
                value, own = next(moving), columns[key]
                if rule.kind == "values":
                    place = tf.cast(tf.clip_by_value(tf.round(value), -1, len(rule.values) - 1), tf.int32)
                    listed = tf.constant(np.array(_stored(rule.values), own.dtype.as_numpy_dtype))
                    columns[key] = tf.where(place < 0, own, tf.gather(listed, tf.maximum(place, 0)))
                else:  # Adding the change keeps the digits that float32 has dropped.
                    columns[key] = tf.cast(own, tf.float64) + tf.cast(value - tf.cast(own, tf.float32), tf.float64)
        return {name: tf.reshape(columns[name], [-1, *at.shape]) for name, at in self._places.items()}

    def _in_own_dtypes(self, columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        typed = {}
        for name, values in columns.items():
            dtype = self._places[name].dtype
            if dtype.kind in "iu" and values.dtype.is_floating:
                values = to_integers(values, tf.as_dtype(dtype))
            typed[name] = values if dtype.kind == "S" else tf.cast(values, dtype)
        return typed

    def as_arrays(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The columns of a batch as a user would hold them, with text as `str`."""
        arrays = {name: values.numpy() for name, values in self._in_own_dtypes(self.unpack(inputs)).items()}
        return {name: np.strings.decode(v.astype("S")) if v.dtype == object else v for name, v in arrays.items()}

    def listing(self, rule: Rule, values: tuple[Any, ...]) -> "NamedColumns":
        """The same table, with other values in the list of that rule."""
        twin = copy.copy(self)
        twin.rules = tuple(one._replace(values=values) if one is rule else one for one in self.rules)
        return twin

    def holds(self, rule: Rule, value: str) -> bool:
        """Whether some row has this text in that rule's column."""
        at = self._places[rule.keys[0]]
        return bool(np.any(self.inputs[at.pack][:, at.span] == value.encode()))

    def answers(self, victim: Victim, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """The outputs of a victim that takes the user's columns, without tracing it."""
        return np.asarray(outputs.read(self._call(victim, inputs), victim.output, victim.output_names))

    def victim(self, victim: Victim) -> Victim:
        """The same victim as a function of `inputs`."""

        def call(inputs: Mapping[str, Any]) -> Any:
            return self._call(victim, inputs)

        call.__name__ = victim.name
        call.__dict__.update(output_names=victim.output_names, is_remote=victim.is_remote)
        return Victim(call, output=victim.output, input=MOVING).snapshot()

    def _call(self, victim: Victim, inputs: Mapping[str, Any]) -> Any:
        model, preprocess, called = victim.model, victim.preprocess, convention(victim.model)
        if called.inputs and preprocess is None:
            values = self._for_inputs(self.unpack(inputs), called.inputs)
            name = next(iter(values))
            return called(values.pop(name), name, values)
        table: Any
        if tf.is_tensor(inputs[MOVING]) or (is_layer(model) and preprocess is None):
            table = self._in_own_dtypes(self.unpack(inputs))
        else:
            table = self.as_arrays(inputs)
            table = sys.modules["pandas"].DataFrame(table) if self._as_frame and not victim.is_remote else table
        table = table if preprocess is None else preprocess(table)
        return model(table, training=False) if is_layer(model) else model(table)

    @staticmethod
    def _for_inputs(columns: dict[str, tf.Tensor], specs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        """Each of the model's inputs gets the column of its name. A single input of another name gets them all."""
        if not set(specs) <= set(columns):
            parts = [tf.reshape(tf.cast(part, tf.float64), [tf.shape(part)[0], -1]) for part in columns.values()]
            columns = {next(iter(specs)): tf.concat(parts, 1)}
        shapes = {name: spec.shape for name, spec in specs.items() if spec is not None and spec.shape.rank}
        return {
            name: tf.reshape(columns[name], [-1, *shapes[name][1:]])
            if name in shapes and shapes[name][1:].is_fully_defined()
            else columns[name]
            for name in specs
        }


def _stored(values: tuple[Any, ...]) -> list[Any]:
    return [value.encode() if isinstance(value, str) else value for value in values]


def _encoded(values: np.ndarray, rule: Rule) -> np.ndarray:
    if rule.kind != "values":
        return values.astype("f")
    places = np.full(len(values), -1, "f")
    for place, value in enumerate(_stored(rule.values)):
        places[values == value] = place
    return places
