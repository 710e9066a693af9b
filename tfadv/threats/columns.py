"""The threat on a table: some columns may move a little, and some may take other values."""

import dataclasses
import hashlib
import math
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple, Self, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments, randomness
from tfadv.core.tensors import expand_like, largest
from tfadv.threats.base import Threat
from tfadv.threats.room import Room

ONE_HOT = "one-hot"
_FORMS = 'a number, which is how far it may move, or a list of the values that it may take; a group may be "one-hot"'
_DESCRIBED = 4  # A description names up to this many columns, and this many values of each.
_FORBIDDEN = 1e30  # This is the size of a change to a column that must stay.


class Rule(NamedTuple):
    """What one column, or one one-hot group of them, may do.

    Attributes:
        keys: their names or positions.
        reach: how far the column may move. If it is an `int`, a whole number stays one.
        values: those that the column may take beside its own.
    """

    keys: tuple[Any, ...]
    kind: Literal["reach", "values", "one-hot"]
    reach: float = 0
    values: tuple[Any, ...] = ()

    @property
    def title(self) -> str:
        return ", ".join(key if isinstance(key, str) else f"column {key}" for key in self.keys)

    def describe(self, epsilon: float = 1.0) -> str:
        """What is allowed, in a few characters."""
        if self.kind == "reach":
            return f"±{self.reach * epsilon:g}"
        listed = ", ".join(map(str, self.values[:_DESCRIBED])) + (", ..." if len(self.values) > _DESCRIBED else "")
        return "any one" if self.kind == ONE_HOT else f"in {{{listed}}}"


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True, init=False)
class Columns(Threat):
    """Says how far each column of a table may move, and which values it may take. All other columns stay.

    >>> tfadv.threats.Columns({"amount": 50.0, "visits": 2, "country": ["DE", "FR"], ("red", "blue"): "one-hot"})

    Args:
        columns: maps a column's name, or its position in an array's last axis, to a number or a list. A number is how
            far it may move. Integers stay integers, and so do whole numbers in floats if that number is an `int`. A
            list has the values that it may take beside its own. A tuple of columns with `"one-hot"` keeps a single 1.
        epsilon: multiplies all the numbers. Below 1, as on the curve, lists and groups stay as they are.
    """

    rules: tuple[Rule, ...]

    needs_value_range: ClassVar[bool] = False
    is_discrete: ClassVar[bool] = True

    def __init__(self, columns: Mapping[Any, Any], epsilon: float = 1.0) -> None:
        if not isinstance(columns, Mapping) or not columns:
            raise ValueError(f"Columns needs a dict that gives each column {_FORMS}. Got {columns!r}.")
        rules = tuple(_rule(key, allowed) for key, allowed in columns.items())
        keys = [key for rule in rules for key in rule.keys]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise ValueError(f"Columns names {twice[0]!r} twice.")
        if not any(rule.kind != "reach" or rule.reach for rule in rules):
            raise ValueError("Columns allows no change: every number in it is 0.")
        object.__setattr__(self, "rules", rules)
        object.__setattr__(self, "epsilon", arguments.amount("epsilon", epsilon))

    @property
    @override
    def columns(self) -> tuple[Rule, ...]:
        return self.rules

    @override
    def check_shape(self, shape: tf.TensorShape) -> None:
        for rule in self.rules:
            if names := [key for key in rule.keys if isinstance(key, str)]:
                raise ValueError(
                    f"The inputs are an array, which has no column {names[0]!r}. Give positions in its last axis; or "
                    "give tfadv.evaluate a DataFrame, a dict of columns or a CSV."
                )
            if max(rule.keys) >= (shape[-1] or 0):
                raise ValueError(f"The inputs have {shape[-1]} columns, counted from 0, so no column {max(rule.keys)}.")
            if any(isinstance(value, str) for value in rule.values):
                raise ValueError(f"The inputs are numbers, so {rule.title} cannot take the values {rule.values}.")

    @override
    def size(self, change: tf.Tensor) -> tf.Tensor:
        reach, is_choice = self._layout(change)
        moved = tf.abs(change) * np.where(reach > 0, 1 / np.maximum(reach, 1e-30), _FORBIDDEN).astype("f")
        return largest(tf.where(is_choice, tf.cast(change != 0, tf.float32), moved))

    @override
    def project(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        reach, is_choice = self._layout(change)
        epsilon = expand_like(epsilon, change)
        moved = tf.maximum(tf.minimum(change, epsilon * reach), -epsilon * reach)
        return tf.where(is_choice & (epsilon >= 1), change, moved)

    @override
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        step = tf.sign(gradient) * self._spans(gradient)
        for is_member in self._groups(gradient):
            has_gradient = tf.reduce_any(is_member & (gradient != 0), -1, keepdims=True)
            step = tf.where(is_member & has_gradient, 2 * _largest_of(gradient, is_member) - 1, step)
        return step

    @override
    def confine(self, x: tf.Tensor, clean: tf.Tensor) -> tf.Tensor:
        low, high = np.full((2, x.shape[-1]), [[-np.inf], [np.inf]], "f")
        for rule in (rule for rule in self.rules if rule.kind != "reach"):
            low[[*rule.keys]], high[[*rule.keys]] = min(rule.values or [0]), max(rule.values or [1])
        return tf.maximum(tf.minimum(x, tf.maximum(clean, high)), tf.minimum(clean, low))

    @override
    def discretise(self, x: tf.Tensor, clean: tf.Tensor, epsilon: tf.Tensor, room: Room) -> tf.Tensor:
        counts = np.zeros(x.shape[-1], bool)
        counts[[rule.keys[0] for rule in self.rules if rule.kind == "reach" and isinstance(rule.reach, int)]] = True
        x = tf.where(counts & (clean == tf.round(clean)), clean + self.round(x - clean, epsilon), x)
        for rule in (rule for rule in self.rules if rule.kind == "values"):
            values, (position,) = np.array(rule.values, "f"), rule.keys
            nearest = tf.gather(values, tf.argmin(tf.abs(x[..., position, None] - values), -1))
            x = tf.where((np.arange(x.shape[-1]) == position) & (x != clean), nearest[..., None], x)
        for is_member in self._groups(x):
            has_moved = tf.reduce_any(is_member & (x != clean), -1, keepdims=True)
            x = tf.where(is_member & has_moved, _largest_of(x + 1e-3 * clean, is_member), x)
        return x

    @override
    def round(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        reach, is_choice = self._layout(change)
        most = tf.where(is_choice, np.inf, tf.floor(expand_like(epsilon, change) * reach + 1e-6))
        return tf.maximum(tf.minimum(tf.round(change), most), -most)

    @override
    def sample(self, keys: tf.Tensor, free: tf.Tensor) -> tf.Tensor:
        return (2 * randomness.uniform(keys, 0, tf.shape(free)[1:]) - 1) * self._spans(free)

    @override
    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        return 1.1 * tf.tanh(raw) * self._spans(raw)

    @property
    @override
    def name(self) -> str:
        rules = sorted(
            repr((rule.keys, rule.kind, float(rule.reach), sorted(map(str, rule.values)))) for rule in self.rules
        )
        return f"Columns #{hashlib.sha256(repr(rules).encode()).hexdigest()[:8]}"

    @override
    def describe(self) -> str:
        if len(self.rules) > _DESCRIBED:
            return f"{self.epsilon:g} times " * (self.epsilon != 1) + f"the limits on {len(self.rules)} columns"
        return "; ".join(f"{rule.title} {rule.describe(self.epsilon)}" for rule in self.rules)

    @override
    def explain(self) -> str:
        return "change the named columns as far as their rules allow, and no others"

    @override
    def get_config(self) -> dict[str, Any]:
        allowed = {
            "reach": lambda rule: rule.reach,
            "values": lambda rule: list(rule.values),
            ONE_HOT: lambda _: ONE_HOT,
        }
        return {
            "columns": [[list(rule.keys), allowed[rule.kind](rule)] for rule in self.rules],
            "epsilon": self.epsilon,
        }

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        columns = {tuple(keys) if len(keys) > 1 else keys[0]: allowed for keys, allowed in config["columns"]}
        return cls(columns, config["epsilon"])

    def _layout(self, x: tf.Tensor) -> tuple[np.ndarray, np.ndarray]:
        """For each position, how far it may move, and whether it belongs to a list or a group."""
        reach, is_choice = np.zeros(x.shape[-1], "f"), np.zeros(x.shape[-1], bool)
        for rule in self.rules:
            reach[[*rule.keys]], is_choice[[*rule.keys]] = rule.reach, rule.kind != "reach"
        return reach, is_choice

    def _spans(self, x: tf.Tensor) -> np.ndarray:
        """For each position, a step that gets across all that it may do."""
        spans, is_choice = self._layout(x)
        for rule in (rule for rule in self.rules if is_choice[rule.keys[0]]):
            spans[[*rule.keys]] = np.ptp(np.array(rule.values or [0], "f")) or 1
        return spans

    def _groups(self, x: tf.Tensor) -> list[np.ndarray]:
        return [np.isin(np.arange(x.shape[-1]), rule.keys) for rule in self.rules if rule.kind == ONE_HOT]


def _largest_of(x: tf.Tensor, is_member: np.ndarray) -> tf.Tensor:
    """1 at the member with the largest value, and 0 elsewhere."""
    return tf.one_hot(tf.argmax(tf.where(is_member, x, -np.inf), -1), len(is_member))


def _rule(key: Any, allowed: Any) -> Rule:
    keys = tuple(map(_plain, key if isinstance(key, tuple | range) else [key]))
    if wrong := [key for key in keys if not (isinstance(key, str) or (type(key) is int and key >= 0))]:
        raise ValueError(f"A column is given by its name, or by its position from 0, and not as {wrong[0]!r}.")
    if len(keys) > 1 and isinstance(allowed, str) and allowed.lower().replace("_", "-") == ONE_HOT:
        return Rule(keys, "one-hot")
    if len(keys) == 1 and isinstance(allowed, numbers.Real) and not isinstance(allowed, bool):
        arguments.amount(f"How far {keys[0]!r} may move", allowed)
        return Rule(keys, "reach", _plain(allowed))
    if len(keys) == 1 and isinstance(allowed, list | set | range | np.ndarray) and len(allowed):
        values = [_plain(value) for value in (sorted(allowed) if isinstance(allowed, set) else allowed)]
        if all(
            isinstance(value, str) or (isinstance(value, numbers.Real) and math.isfinite(value)) for value in values
        ):
            return Rule(keys, "values", values=tuple(dict.fromkeys(values)))
    # A pair could be meant as the two ends of a range, so it is not taken for a list.
    raise ValueError(f"For {key!r}, Columns needs {_FORMS}. Got {allowed!r}.")


def _plain(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    return value.decode() if isinstance(value, bytes) else value
