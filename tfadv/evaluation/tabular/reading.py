"""Fitting a table, its threat and the model to each other. Whatever does not fit is refused here, before any work."""

import difflib
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, override

import numpy as np
import tensorflow as tf

from tfadv.data.arrays import ArrayData
from tfadv.data.columns import as_column, read_columns
from tfadv.data.sources import listed
from tfadv.data.tables import SUFFIXES
from tfadv.evaluation.tabular.rows import Table
from tfadv.threats import Threat
from tfadv.threats.columns import ONE_HOT, Columns, Rule
from tfadv.victims.conventions import convention
from tfadv.victims.keras_models import bin_edges
from tfadv.victims.table import NamedColumns
from tfadv.victims.victim import Victim

_FEWEST_FOR_A_GROUP = 20  # On fewer rows, columns of zeros and ones may add up to 1 by chance.
_OPEN = (-np.inf, np.inf)


class Fitted(NamedTuple):
    """`evaluate`'s arguments of these names, as the rest of it takes them. `table` is `None` for other data."""

    data: Any
    threat: Any
    value_range: Any
    table: Table | None


class _ByPosition(Columns):
    """The rules for the attacked array, under the name and the description of the threat that the user gave."""

    def __init__(self, rules: Sequence[Rule], given: Threat) -> None:
        self.__dict__.update(rules=tuple(rules), epsilon=given.epsilon, given=given)

    @property
    @override
    def name(self) -> str:
        return self.__dict__["given"].name

    @override
    def describe(self) -> str:
        return self.__dict__["given"].with_epsilon(self.epsilon).describe()

    @override
    def get_config(self) -> dict[str, Any]:
        return self.__dict__["given"].get_config()


def fit_table(data: Any, threat: Any, value_range: Any, victim: Victim, class_names: Any) -> Fitted:
    """Returns the arguments as they are, unless the threat is on columns that have names."""
    if not isinstance(threat, Threat) or not threat.columns:
        return Fitted(data, threat, value_range, None)
    specs = convention(victim.model).inputs if victim.preprocess is None else {}
    if isinstance(data, str | os.PathLike) and os.fspath(data).lower().endswith(SUFFIXES):
        data = read_columns(data, classes=class_names, inputs=specs)
    elif isinstance(data, tf.data.Dataset) and isinstance(data.element_spec[0], Mapping) and victim.input is None:
        data = _gathered(data)
    x: Any
    x, y = data if isinstance(data, tuple | list) and len(data) == 2 else (None, None)
    is_frame = hasattr(x, "columns")
    if not (is_frame or (isinstance(x, Mapping) and victim.input is None)):
        x = data.x if isinstance(data, ArrayData) else x
        if hasattr(x, "__array__") and np.ndim(x) == 2 and len(x):
            return Fitted(data, *_for_matrix(np.asarray(x), threat, value_range), None)
        return Fitted(data, threat, value_range, None)

    columns = _columns_for_model({str(name): x[name] for name in (x.columns if is_frame else x)}, specs)
    names = list(map(str, x))
    rules = [_fitted_rule(rule, columns, names) for rule in threat.columns]
    keys = [key for rule in rules for key in rule.keys]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"The threat names the column {twice[0]!r} twice. Keep one rule for it.")
    rules = _with_groups(rules, columns)
    named = NamedColumns(columns, tuple(rules), as_frame=is_frame)
    places = iter(range(sum(len(rule.keys) for rule in rules)))
    positions = [
        rule._replace(keys=tuple(next(places) for _ in rule.keys), values=tuple(range(len(rule.values))))
        for rule in rules
    ]
    value_range = _by_column(value_range, columns, names)
    ends = [_ends(rule, key, columns, value_range) for rule in rules for key in rule.keys]
    table = Table(rules, positions, named, bin_edges(victim.model))
    return Fitted((named.inputs, y), _ByPosition(positions, threat), np.transpose(ends), table)


def _for_matrix(x: np.ndarray, threat: Threat, value_range: Any) -> tuple[Threat, Any]:
    """The threat and the value range for an array, whose columns get the checks that named ones do."""
    threat.check_shape(tf.TensorShape(x.shape))
    columns = {str(position): values for position, values in enumerate(x.T)}
    rules = [
        _fitted_rule(rule, columns, list(columns))._replace(keys=rule.keys) if rule.kind == "reach" else rule
        for rule in threat.columns
    ]
    if isinstance(value_range, Mapping):
        given = _by_column(value_range, columns, list(columns))
        value_range = np.transpose([_ends(Rule((key,), "reach"), key, columns, given) for key in columns])
    elif isinstance(value_range, tuple | list) and len(value_range) == 2:
        value_range = [open_end if end is None else end for end, open_end in zip(value_range, _OPEN, strict=True)]
    return _ByPosition(_with_groups(rules, dict(enumerate(x.T))), threat), value_range


def _by_column(value_range: Any, columns: Mapping[str, np.ndarray], all_names: Sequence[str]) -> Any:
    """A dict of ranges under the model's names for its columns. Anything else is returned as it is."""
    if not isinstance(value_range, Mapping):
        return value_range
    return {_column_name(key, columns, all_names, "value_range"): ends for key, ends in value_range.items()}


def _gathered(data: tf.data.Dataset) -> tuple[dict[str, np.ndarray], np.ndarray]:
    if data.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The table has no end. Give one pass over it, without repeat().")
    is_batched = all(spec.shape.rank and spec.shape[0] != 1 for spec in tf.nest.flatten(data.element_spec))
    batches = list((data if is_batched else data.batch(4096)).as_numpy_iterator())
    if not batches:
        raise ValueError("There are no examples to evaluate.")
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)


def _columns_for_model(given: Mapping[str, Any], specs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """The columns that the model takes, under its names for them, and as text or numbers as it needs."""
    matches = {name: _match(name, given) for name in specs}
    if not specs:
        columns = {name: as_column(name, values) for name, values in given.items()}
    elif len(specs) == 1 and None in matches.values():  # The model takes all columns as one array.
        columns = {name: as_column(name, values, is_text=False) for name, values in given.items()}
        (spec,) = specs.values()
        width = sum(values[0].size for values in columns.values()) if len(next(iter(columns.values()))) else None
        if spec is not None and width and spec.shape[1:].num_elements() not in (None, width):
            raise ValueError(
                f"The model takes {spec.shape[1:].num_elements()} values, but the table has {width}: "
                f"{listed(columns)}. Keep only the model's columns, in its order."
            )
    elif missing := [name for name, match in matches.items() if match is None]:
        raise ValueError(f"The model needs the column {missing[0]!r}, but the table has {listed(given)}.")
    else:
        is_text = {name: None if spec is None else spec.dtype == tf.string for name, spec in specs.items()}
        columns = {name: as_column(name, given[str(match)], is_text[name]) for name, match in matches.items()}
    lengths = {len(values): name for name, values in columns.items()}
    if len(lengths) > 1 or 0 in lengths:
        raise ValueError(
            "All columns need the same number of rows, and at least one, but "
            + listed(f"{name} has {n}" for n, name in lengths.items())
            + "."
        )
    return columns


def _match(name: str, names: Iterable[str]) -> str | None:
    """That name, or else the only one that differs from it in nothing but case and spaces."""

    def plain(text: str) -> str:
        return text.strip().casefold().replace(" ", "_")

    alike = [other for other in names if plain(other) == plain(name)]
    return name if name in alike else alike[0] if len(alike) == 1 else None


def _fitted_rule(rule: Rule, columns: Mapping[str, np.ndarray], all_names: Sequence[str]) -> Rule:
    """The rule with the model's names for its columns, and with its numbers and values in their types."""
    keys = tuple(_column_name(key, columns, all_names) for key in rule.keys)
    for key in keys:
        if columns[key][0].size != 1:
            raise ValueError(
                f"The column {key!r} has {columns[key][0].size} values in a row. Split it, or give input=."
            )
    rule, values = rule._replace(keys=keys), columns[keys[0]].ravel()
    if rule.kind == "values":
        typed = as_column(f"the list for {keys[0]}", list(rule.values), is_text=values.dtype.kind == "S")
        if values.dtype.kind in "biu" and not np.array_equal(typed.astype(values.dtype), typed):
            raise ValueError(f"The column {keys[0]!r} holds {values.dtype}, so it cannot take all of {rule.values}.")
        return rule._replace(
            values=tuple((np.strings.decode(typed) if typed.dtype.kind == "S" else typed.astype(values.dtype)).tolist())
        )
    if rule.kind == ONE_HOT:
        return rule
    if values.dtype.kind in "Sb":
        raise ValueError(f"The column {keys[0]!r} holds no numbers, so give it a list of the values that it may take.")
    if not np.isfinite(values).all():
        raise ValueError(f"The column {keys[0]!r} may move, but has no number in row {np.argmin(np.isfinite(values))}.")
    if 0 < rule.reach < 10 * np.spacing(np.abs(values).max().astype("f")):
        raise ValueError(
            f"Attacks compute in float32, in which {keys[0]!r} is too large to move by only {rule.reach:g}."
        )
    if values.dtype.kind == "f":
        return rule if np.all(values % 1 == 0) else rule._replace(reach=float(rule.reach))
    if 0 < rule.reach < 1:
        raise ValueError(f"The column {keys[0]!r} holds integers, which cannot move by {rule.reach:g}. Make it floats.")
    return rule._replace(reach=int(rule.reach))


def _column_name(key: Any, columns: Mapping[str, np.ndarray], all_names: Sequence[str], by: str = "The threat") -> str:
    is_position = isinstance(key, int) and str(key) not in all_names and key < len(all_names)
    name = all_names[key] if is_position else str(key)
    if match := _match(name, columns):
        return match
    if _match(name, all_names):
        raise ValueError(f"{by} names the column {name!r}, which the model does not take.")
    near = "".join(f" Did you mean {other!r}?" for other in difflib.get_close_matches(name, all_names, 1))
    raise ValueError(f"{by} names the column {name!r}, but the table has {listed(all_names)}.{near}")


def _with_groups(rules: Sequence[Rule], columns: Mapping[Any, np.ndarray]) -> list[Rule]:
    """Checks the one-hot groups. Neighbours that may each be 0 or 1, with a single 1 in every row, become one too."""

    def total(keys: Iterable[Any]) -> np.ndarray:
        parts = [columns[key].ravel() for key in keys]
        return np.sum([np.where(np.isin(part, (0, 1)), part == 1, np.inf) for part in parts], 0)

    for rule in (rule for rule in rules if rule.kind == ONE_HOT):
        if not (is_right := total(rule.keys) == 1).all():
            raise ValueError(
                f"The group {rule.title} is not one-hot in row {np.argmin(is_right)}: it needs a single 1."
            )
    binary = {rule.keys[0] for rule in rules if rule.kind == "values" and set(rule.values) == {0, 1}}
    groups, run = list[Rule](), list[Any]()
    for key in columns:
        run = [*run, key] if key in binary else []
        while run and total(run).max() > 1:
            run = run[1:]
        if len(run) > 1 and len(sums := total(run)) >= _FEWEST_FOR_A_GROUP and np.all(sums == 1):
            groups, run = [*groups, Rule(tuple(run), "one-hot")], []
    grouped = {key for group in groups for key in group.keys}
    return [*(rule for rule in rules if rule.keys[0] not in grouped), *groups]


def _ends(rule: Rule, key: str, columns: Mapping[str, np.ndarray], value_range: Any) -> tuple[float, float]:
    """The range of one place in the attacked array."""
    if rule.kind != "reach":
        return (-1, len(rule.values)) if rule.kind == "values" else (0, 1)
    values = columns[key]
    given = value_range.get(key) if isinstance(value_range, Mapping) else value_range
    try:
        low, high = (
            float(infinite if end is None else end) for end, infinite in zip(given or (None, None), _OPEN, strict=True)
        )
    except (TypeError, ValueError):
        raise ValueError(
            f"For a table, value_range is (low, high), or a dict of such pairs by column. Got {given!r}."
        ) from None
    if not low <= values.min() <= values.max() <= high:
        raise ValueError(f"The column {key!r} runs from {values.min()} to {values.max()}, outside value_range={given}.")
    limits = np.iinfo(values.dtype) if values.dtype.kind in "iu" else None
    return (low, high) if limits is None else (max(np.ceil(low), limits.min), min(np.floor(high), limits.max))
