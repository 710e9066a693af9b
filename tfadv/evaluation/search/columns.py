"""The search over a table's columns. It needs no gradient, and tries every combination if there are few enough."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from tfadv.evaluation.findings import Findings, Trial
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.windows import Stack
from tfadv.threats.columns import Rule

_POINTS = 5  # A column that may move is tried at this many points of its reach, in each pass.
_PASSES = 3
_RIVALS = 12
_ASKED_AT_ONCE = 2**16


class _Options(NamedTuple):
    """The values `(examples, options, positions)` to try in a rule's columns, and whether there are no others."""

    positions: list[int]
    values: np.ndarray
    is_complete: bool


def search_columns(findings: Findings, attack: PlannedAttack, rows: np.ndarray, epsilon: float, steps: int) -> Trial:
    """Searches from the worst versions so far. It tries up to `steps` combinations of columns with few values."""
    before, inputs = findings.calls, dict[int, np.ndarray]()
    for stack in findings.window.stacks(rows):
        climb = _Climb(findings, stack, epsilon, most_options=steps)
        climb.combine_best_options()
        climb.ascend()
        is_exhaustive = climb.try_combinations(steps)
        if epsilon == findings.plan.epsilon:
            findings.count("search", "", "exhaustive", is_exhaustive)
        inputs.update(zip(stack.rows, climb.best, strict=True))
    calls, budgets = findings.calls - before, np.full(len(findings.window), epsilon)
    return Trial(findings.score(rows, attack.nearest_allowed(findings.window, inputs, budgets)), [], calls)


def drop_needless_changes(findings: Findings) -> None:
    """Gives back to each broken row the columns that its break does not need, so that a report shows those that do."""
    assert findings.plan.table
    for stack in findings.window.stacks(findings.harmed[~findings.worst.survives[findings.harmed]]):
        x = np.stack(list(findings.worst.x[stack.rows]))
        for positions in (list(rule.keys) for rule in findings.plan.table.positions):
            can_pay = findings.queries_left[stack.rows] > findings.draws
            if len(at := np.flatnonzero((x != stack.x)[:, positions].any(1) & can_pay)):
                restored = x[at]
                restored[:, positions] = stack.x[at][:, positions]
                is_broken = ~findings.ask(stack, at, restored).survives
                x[at[is_broken]] = restored[is_broken]
        simpler = findings.score(stack.rows, dict(zip(stack.rows, x, strict=True)))
        findings.replace_worst(simpler.take(~simpler.survives))


class _Climb:
    """The best version so far of each example in a stack. `at` always holds places in the stack."""

    def __init__(self, findings: Findings, stack: Stack, epsilon: float, most_options: int) -> None:
        assert findings.plan.table
        self._findings, self._stack, self._epsilon, self._most_options = findings, stack, epsilon, most_options
        self._rules = [rule for rule in findings.plan.table.positions if rule.kind == "reach" or epsilon >= 1]
        start = findings.worst_at[epsilon].take(stack.rows)
        self.best, self._survives = np.stack(list(start.x)), start.survives.copy()
        self._damage, self._margin = start.damage.copy(), np.nan_to_num(start.margin, nan=-np.inf)
        self._was_cut_short = False

    def combine_best_options(self) -> None:
        """Tries each option alone, and then combines each rival's best ones. That is exact if the columns add up."""
        clean, at = self._stack.x, self._survivors()
        leads, choices, gains = self._findings.clean.leads[self._stack.rows[at]], [], 0.0
        all_options = [self._options(rule) for rule in self._rules]
        if not len(at) or not all_options or (self._left(at) < sum(one.values.shape[1] for one in all_options)).any():
            return
        for options in all_options:
            found = self._offer(at, _with_options(clean[at], options, at)).leads.reshape(len(at), -1, leads.shape[1])
            choices.append((found.argmax(1), found.argmin(1)))
            gains += found.max(1) - leads
        rivals = np.argsort(-(leads + gains), 1)[:, :_RIVALS]
        # An error may have either sign, so a graded metric also gets the opposite of the best options.
        for side in (0,) if self._findings.task.is_right_or_wrong else (0, 1):
            combined = np.repeat(clean[at, None], rivals.shape[1], 1)
            for options, chosen in zip(all_options, choices, strict=True):
                combined[..., options.positions] = options.values[
                    at[:, None], np.take_along_axis(chosen[side], rivals, 1)
                ]
            self._offer(at, combined)

    def ascend(self) -> None:
        """Gives one rule's columns after another their best option, for as long as that gains."""
        at = self._survivors()
        for number in range(_PASSES):
            before = self.best.copy()
            for rule in self._rules:
                if len(at := at[self._survives[at]]):
                    self._offer(at, _with_options(self.best[at], self._options(rule, shuffled=number > 0), at))
            at = at[(self.best[at] != before[at]).any(1)]

    def try_combinations(self, most: int) -> bool:
        """Tries all combinations of the complete options, or some if they are more than `most`. True means all."""
        complete = [options for rule in self._rules if (options := self._options(rule, whole=True)).is_complete]
        counts, at = [options.values.shape[1] for options in complete], self._survivors()
        is_all = math.prod(counts) <= most
        if complete and len(at):
            random = self._findings.random
            choices = (
                np.array([*itertools.product(*map(range, counts))])
                if is_all
                else random.integers(counts, size=(most // 8, len(counts)))
            )
            before = self.best.copy()
            for part in np.array_split(choices, -(-len(choices) * len(at) // _ASKED_AT_ONCE)):
                if len(part) and len(left := at[self._survives[at]]):
                    versions = np.repeat(before[left, None], len(part), 1)
                    for options, chosen in zip(complete, part.T, strict=True):
                        versions[..., options.positions] = options.values[left][:, chosen]
                    self._offer(left, versions)
            if not (is_all and len(complete) == len(self._rules)) and np.any(self.best != before):
                self.ascend()
        return is_all and len(complete) == len(self._rules) and not self._was_cut_short

    def _survivors(self) -> np.ndarray:
        return np.flatnonzero(self._survives)

    def _left(self, at: np.ndarray) -> np.ndarray:
        return self._findings.queries_left[self._stack.rows[at]] - self._findings.draws

    def _offer(self, at: np.ndarray, versions: np.ndarray) -> Any:
        """Asks about versions `(examples, versions, columns)`, keeps each example's best, and returns the verdicts."""
        can_pay = self._left(at) >= versions.shape[1]
        self._was_cut_short |= not can_pay.all()
        at, versions = at[can_pay], versions[can_pay]
        if not len(at):
            return None
        verdicts = self._findings.ask(
            self._stack, at.repeat(versions.shape[1]), versions.reshape(-1, versions.shape[2])
        )
        damage, survives, margin = (part.reshape(len(at), -1) for part in verdicts[:3])
        best = np.arange(len(at)), np.where(damage == damage.max(1, keepdims=True), margin, -np.inf).argmax(1)
        is_better = np.where(
            damage[best] == self._damage[at], margin[best] > self._margin[at], damage[best] > self._damage[at]
        )
        for kept, found in (
            (self.best, versions),
            (self._damage, damage),
            (self._margin, margin),
            (self._survives, survives),
        ):
            kept[at[is_better]] = found[best][is_better]
        return verdicts

    def _options(self, rule: Rule, *, shuffled: bool = False, whole: bool = False) -> _Options:
        """`shuffled` draws the inner points anew. `whole` gives every step of an integer, however many those are."""
        stack, positions = self._stack, list(rule.keys)
        own = stack.x[:, None, positions]
        is_complete = rule.kind != "reach"
        if rule.kind == "one-hot":
            values = np.broadcast_to(np.eye(len(positions)), (len(own), len(positions), len(positions)))
        elif rule.kind == "values":
            values = np.broadcast_to(np.array(rule.values, float)[:, None], (len(own), len(rule.values), 1))
            values = values if np.isin(own, rule.values).all() else np.concatenate([values, own], 1)
        else:
            reach, shares = rule.reach * self._epsilon, np.linspace(-1, 1, _POINTS)
            shares[1:-1] = self._findings.random.uniform(-1, 1, _POINTS - 2) if shuffled else shares[1:-1]
            steps = int(reach + 1e-6)
            is_whole = (stack.x.dtype.kind in "iu") | (isinstance(rule.reach, int) & (own % 1 == 0))
            is_complete = not reach or (is_whole.all() and 2 * steps < (self._most_options if whole else _POINTS))
            moves = (
                np.arange(-steps, steps + 1)[:, None]
                if is_complete
                else np.where(is_whole, np.round(shares[:, None] * steps), shares[:, None] * reach)
            )
            low, high = (np.broadcast_to(end, stack.x.shape[1:])[positions] for end in self._findings.plan.value_range)
            limits = np.iinfo(stack.x.dtype) if stack.x.dtype.kind in "iu" else np.finfo(stack.x.dtype)
            low, high = np.maximum(low, limits.min), np.minimum(high, limits.max)
            values = np.clip(
                own + moves, np.where(is_whole, np.ceil(low), low), np.where(is_whole, np.floor(high), high)
            )
        if stack.region is not None:
            values = np.where(stack.region[:, None, positions].all(2, keepdims=True), values, own)
        return _Options(positions, values.astype(stack.x.dtype), bool(is_complete))


def _with_options(x: np.ndarray, options: _Options, at: np.ndarray) -> np.ndarray:
    """Copies `(examples, options, columns)` of these rows, each with another option put in."""
    versions = np.repeat(x[:, None], options.values.shape[1], 1)
    versions[..., options.positions] = options.values[at]
    return versions
