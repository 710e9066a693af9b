"""Finding out before an evaluation whether the model takes every value that the threat allows."""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.evaluation.tabular.rows import Table
from tfadv.threats.columns import Rule
from tfadv.victims import keras_models
from tfadv.victims.table import MOVING, NamedColumns
from tfadv.victims.victim import Victim

_NONSENSE = ("tfadv 1", "tfadv 2", "tfadv 3")  # No model knows these, and one that hashes its text tells them apart.
_REFUSALS = (ValueError, KeyError, IndexError, tf.errors.InvalidArgumentError)
_ROWS = 4


def check_values(table: Table, victim: Victim, value_range: Any) -> None:
    """Refuses a category that the model lacks, and a value on which it fails. `victim` takes the user's columns."""
    assert table.named
    low, high = value_range
    for rule, (position, *_) in zip(table.rules, (one.keys for one in table.positions), strict=True):
        if rule.kind == "values":
            _check_categories(table.named, victim, rule, position)
        elif rule.kind == "reach":
            column = table.named.inputs[MOVING][:, position]
            ends = np.clip([column.min() - rule.reach, column.max() + rule.reach], low[position], high[position])
            try:
                _answers(table.named, victim, position, ends)
            except _REFUSALS as error:
                advice = f"Keep it within what the model takes: value_range={{{rule.title!r}: (low, high)}}."
                raise ValueError(
                    f"The model fails if {rule.title} moves to {ends[0]:g} or {ends[1]:g}. {advice}"
                ) from error


def _check_categories(named: NamedColumns, victim: Victim, rule: Rule, position: int) -> None:
    known = keras_models.vocabulary(victim.model, rule.keys[0])
    lacking = [value for value in rule.values if known is not None and value not in known]
    if known is None:  # The model's answers must tell: it fails on such a value, or answers as it does to nonsense.
        found = {}
        for place, value in enumerate(rule.values):
            try:
                (found[value],) = _answers(named, victim, position, [place])
            except _REFUSALS:
                lacking.append(value)
        if isinstance(rule.values[0], str):
            with contextlib.suppress(*_REFUSALS):
                first, *rest = _answers(named.listing(rule, _NONSENSE), victim, position, range(len(_NONSENSE)))
                like_nonsense = [value for value, answers in found.items() if np.allclose(answers, first, 1e-6, 0)]
                (own,) = _answers(named, victim, position, [-1])
                has_a_say = len(like_nonsense) < len(found) or not np.allclose(own, first, 1e-6, 0)
                if has_a_say and np.allclose(rest, first, 1e-6, 0) and np.any(first % 1):
                    lacking += [value for value in like_nonsense if not named.holds(rule, value)]
    if lacking:
        raise ValueError(f"The model lacks the category {lacking[0]!r} of {rule.title}. Check its spelling and case.")


def _answers(named: NamedColumns, victim: Victim, position: int, values: Any) -> np.ndarray:
    """The model's outputs on the first rows, with each of these values at that place in the attacked array."""
    rows = {name: np.concatenate([part[:_ROWS]] * len(values)) for name, part in named.inputs.items()}
    moving = rows.pop(MOVING)
    moving[:, position] = np.repeat(values, len(moving) // len(values))
    return named.answers(victim, {MOVING: moving, **rows}).reshape(len(values), -1)
