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
_SCANNED = 32  # Where steps may hide between those points, a column is also tried at this many more.
_RIVALS = 12
_ROUNDING = 4e-7  # A float32 is off by less than this share.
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
        climb.scan()
        is_exhaustive = climb.try_combinations(steps)
        if epsilon == findings.plan.epsilon:
            findings.count("search", "", "exhaustive", is_exhaustive)
            findings.count("cost", "", "cut_short", climb.was_cut_short)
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
        self.was_cut_short = False

    def combine_best_options(self) -> None:
        """Tries each option alone, and then combines each rival's best ones. That is exact if the columns add up."""
        clean, at = self._stack.x, self._survivors()
        leads, choices, gains = self._findings.clean.leads[self._stack.rows[at]], [], 0.0
        all_options = [self._options(rule) for rule in self._rules]
        if not len(at) or not all_options:
            return
        if (self._left(at) < sum(one.values.shape[1] for one in all_options)).any():
            self.was_cut_short = True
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

    def scan(self) -> None:
        """Tries each moving column in every bin that it reaches, and on a fine grid if the model may have steps."""
        findings, before = self._findings, self.best.copy()
        assert findings.plan.table
        scorer, edges = findings.model.scorer, np.array(findings.plan.table.bin_edges)
        has_steps = scorer.has_cut or scorer.victim.reveals != "gradients" or findings.lacks_gradient.any()
        for rule in self._rules:
            if self._options(rule).is_complete:
                continue
            own, reach = self._stack.x[:, None, list(rule.keys)], rule.reach * self._epsilon
            if has_steps and len(at := self._survivors()):
                grid = self._moved(rule, reach * np.linspace(-1, 1, _SCANNED)[:, None], is_complete=False)
                self._offer(at, _with_options(self.best[at], grid, at))
            # A bin that is within reach holds an edge that is within reach too, or the value just under one.
            if len(nearest := edges[(edges >= own.min() - reach) & (edges <= own.max() + reach)]):
                for part in np.array_split(nearest, -(-len(nearest) // _SCANNED)):
                    self._try_edges(rule, part, reach)
        if np.any(self.best != before):
            self.ascend()

    def _try_edges(self, rule: Rule, edges: np.ndarray, reach: float) -> None:
        own, at = self._stack.x[:, None, list(rule.keys)].astype(float), self._survivors()
        # Rounding must not carry a value back over its edge, so each keeps a little away from it.
        gap = np.where(self._is_whole(rule), 0.5, _ROUNDING * np.maximum(np.abs(own), np.abs(edges[:, None])))
        ends = np.where(self._is_whole(rule), np.ceil(edges[:, None]) - 0.5, edges[:, None])
        moves = np.clip(np.concatenate([ends + gap, ends - gap], 1) - own, -reach, reach)
        at = at[(np.abs(edges[:, None] - own[at]) <= reach).any((1, 2))]
        if len(at):
            self._offer(at, _with_options(self.best[at], self._moved(rule, moves, is_complete=False), at))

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
        return is_all and len(complete) == len(self._rules) and not self.was_cut_short

    def _survivors(self) -> np.ndarray:
        return np.flatnonzero(self._survives)

    def _left(self, at: np.ndarray) -> np.ndarray:
        return self._findings.queries_left[self._stack.rows[at]] - self._findings.draws

    def _offer(self, at: np.ndarray, versions: np.ndarray) -> Any:
        """Asks about versions `(examples, versions, columns)`, keeps each example's best, and returns the verdicts."""
        can_pay = self._left(at) >= versions.shape[1]
        self.was_cut_short |= not can_pay.all()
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
        own, count = self._stack.x[:, None, list(rule.keys)], len(rule.keys)
        if rule.kind == "one-hot":
            return self._in_region(rule, np.broadcast_to(np.eye(count), (len(own), count, count)), is_complete=True)
        if rule.kind == "values":
            values = np.broadcast_to(np.array(rule.values, float)[:, None], (len(own), len(rule.values), 1))
            values = values if np.isin(own, rule.values).all() else np.concatenate([values, own], 1)
            return self._in_region(rule, values, is_complete=True)
        reach, shares = rule.reach * self._epsilon, np.linspace(-1, 1, _POINTS)
        shares[1:-1] = self._findings.random.uniform(-1, 1, _POINTS - 2) if shuffled else shares[1:-1]
        steps = int(reach + 1e-6)
        if not reach or (self._is_whole(rule).all() and 2 * steps < (self._most_options if whole else _POINTS)):
            return self._moved(rule, np.arange(-steps, steps + 1)[:, None], is_complete=True)
        return self._moved(rule, shares[:, None] * reach, is_complete=False)

    def _is_whole(self, rule: Rule) -> np.ndarray:
        """Whether each example's value in a moving column must stay a whole number."""
        own = self._stack.x[:, None, list(rule.keys)]
        return (own.dtype.kind in "iu") | (isinstance(rule.reach, int) & (own % 1 == 0))

    def _moved(self, rule: Rule, moves: np.ndarray, *, is_complete: bool) -> _Options:
        """A column's values after these moves, whole where they must be and within the value range."""
        x, positions, is_whole = self._stack.x, list(rule.keys), self._is_whole(rule)
        steps = int(rule.reach * self._epsilon + 1e-6)
        moves = np.where(is_whole, np.round(moves).clip(-steps, steps), moves)
        low, high = (np.broadcast_to(end, x.shape[1:])[positions] for end in self._findings.plan.value_range)
        limits = np.iinfo(x.dtype) if x.dtype.kind in "iu" else np.finfo(x.dtype)
        low, high = np.maximum(low, limits.min), np.minimum(high, limits.max)
        ends = np.where(is_whole, np.ceil(low), low), np.where(is_whole, np.floor(high), high)
        return self._in_region(rule, np.clip(x[:, None, positions] + moves, *ends), is_complete=is_complete)

    def _in_region(self, rule: Rule, values: np.ndarray, *, is_complete: bool) -> _Options:
        stack, positions = self._stack, list(rule.keys)
        if stack.region is not None:
            may_change = stack.region[:, None, positions].all(2, keepdims=True)
            values = np.where(may_change, values, stack.x[:, None, positions])
        return _Options(positions, values.astype(stack.x.dtype), is_complete)


def _with_options(x: np.ndarray, options: _Options, at: np.ndarray) -> np.ndarray:
    """Copies `(examples, options, columns)` of these rows, each with another option put in."""
    versions = np.repeat(x[:, None], options.values.shape[1], 1)
    versions[..., options.positions] = options.values[at]
    return versions
