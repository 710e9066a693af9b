"""What both kinds of search share: running a restart, its starting point, and the best version so far."""

import abc
import dataclasses
import functools
from typing import Any

import numpy as np

from tfadv.evaluation.findings import Findings, Trial
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search.recipes import Recipe
from tfadv.threats import ranges

# A break must lead by this share of the clean margin, so that it is still one in another batch or on another device.
_SAFE_LEAD = 1e-3


class WindowSearch(abc.ABC):
    """Restarts on the examples of one window, each within its own budget.

    Attributes:
        best: each example's worst version that this search knows.
        calls_for_a_break: what `run` holds back from its calls for each example that it breaks.
        late_gain: the damage that was found in the last third of the calls that `run` spent.
    """

    def __init__(self, findings: Findings, attack: PlannedAttack, budgets: Any) -> None:
        self.findings, self.attack, self.random = findings, attack, findings.random
        self.budgets = np.broadcast_to(np.asarray(budgets, float), len(findings.window))
        self.best = findings.worst if np.all(self.budgets >= findings.plan.epsilon) else findings.clean
        is_brief = np.any(self.budgets < findings.plan.epsilon) and not findings.plan.has_own_curve
        self.effort = findings.plan.effort.below_epsilon() if is_brief else findings.plan.effort
        self.calls_for_a_break = self.late_gain = 0.0
        self._was_tried, self._has_gradient = np.zeros((2, len(findings.window)), bool)
        self._attack_calls = 0
        width = ranges.width(findings.plan.value_range)
        self._reach = functools.cache(lambda shape: findings.plan.threat.spread(shape, width))
        self._history: list[tuple[int, float]] = []  # These are the calls so far and the gain, for each restart.

    def open(self, rows: np.ndarray, steps: int | None = None) -> Trial:
        """The first restart: Houdini from the clean input. A weak model needs no more."""
        recipe = self._opening()
        found = self.restart(rows, dataclasses.replace(recipe, steps=steps or recipe.steps), self.findings.clean.x)
        return self._trial(rows)._replace(scores=found)

    def run(self, rows: np.ndarray, calls: float, origins: Any = None) -> Trial:
        """Restarts on those rows until more would gain little, or `calls` are spent in all.

        `origins` are versions, by row, that were found for another budget or metric. The search then starts there.
        """
        first = self.findings.calls
        if origins is not None:
            for_each = calls / len(rows) / self.attack.samples(self.findings.is_random)
            self.restart(rows, self._carrying_on(for_each), origins)
        self._search(rows, first + calls)
        late = first + 2 / 3 * (self.findings.calls - first)
        self.late_gain = sum(gain for at, gain in self._history if at > late)
        return self._trial(rows)

    def restart(self, rows: np.ndarray, recipe: Recipe, origins: Any = None) -> Scores:
        """Runs one restart on each of those rows, and returns its results. It starts from `origins`, or the best."""
        findings = self.findings
        starts = {
            row: self._start(row, (self.best.x if origins is None else origins)[row], redrawn, shift)
            for row, redrawn, shift in zip(rows, *recipe.starts(len(rows)), strict=True)
        }
        enough = _SAFE_LEAD * np.abs(findings.clean.margin[rows])
        table = recipe.table(self._rivals(rows) if recipe.rivals is None else recipe.rivals, enough)
        trial = findings.trial(self.attack, rows, self.budgets, recipe.steps, starts, table)
        findings.skipping[rows] = np.where(
            trial.scores.worse_than(self.best.take(rows)), table.skips, findings.skipping[rows]
        )
        before, self.best = self.best, self.best.worst_with(trial.scores)
        self._was_tried[rows] = True
        self._has_gradient[np.setdiff1d(rows, trial.without_gradient)] = True
        self._attack_calls += trial.calls
        self._history.append((findings.calls, float(np.nansum(self.best.damage - before.damage))))
        return trial.scores

    @abc.abstractmethod
    def _opening(self) -> Recipe: ...

    @abc.abstractmethod
    def _carrying_on(self, calls: float) -> Recipe:
        """The restart from a version that was found elsewhere, if each example has this many calls in all."""

    @abc.abstractmethod
    def _search(self, rows: np.ndarray, limit: float) -> None:
        """Runs restarts while the window's calls stay under `limit`."""

    def _rivals(self, rows: np.ndarray) -> np.ndarray:
        """The rivals that a recipe's ranks refer to."""
        return np.zeros((len(rows), 0), "int32")

    def _affordable(self, steps: int, limit: float) -> int:
        """How many examples can take a restart of so many steps."""
        samples = self.attack.samples(self.findings.is_random)
        left = limit - self.findings.calls - self.calls_for_a_break * sum(gain for _, gain in self._history)
        count = max(int(left // (samples * (steps + 2))), 0)
        # The copies that fill up a batch are calls too, so this is a count that needs none.
        return count - count % 8 if count >= 8 else 2 ** count.bit_length() // 2

    def _start(self, row: int, origin: np.ndarray, redrawn: float, shift: float) -> np.ndarray:
        """`origin` with this share of its values drawn anew. A `shift` of 1 or -1 raises or lowers all of those."""
        example, start = self.findings.window.examples[row], origin.astype("f")
        if not redrawn:
            return start
        direction = shift + (1 - abs(shift)) * self.random.uniform(-1, 1, start.shape).astype("f")
        direction *= 1 if example.region is None else example.region
        drawn = example.x + self.budgets[row] * direction * self._reach(start.shape)
        return np.where(self.random.random(start.shape) < redrawn, drawn, start)

    def _look_at(self, inputs: dict[int, np.ndarray]) -> Scores:
        """Scores the allowed points nearest to these inputs, which go by row. That takes no gradient."""
        findings = self.findings
        found = findings.score(
            np.array(sorted(inputs)), self.attack.nearest_allowed(findings.window, inputs, self.budgets)
        )
        self.best = self.best.worst_with(found)
        return found

    def _trial(self, rows: np.ndarray) -> Trial:
        lacking = rows[self._was_tried[rows] & ~self._has_gradient[rows]]
        return Trial(self.best.take(rows), lacking.tolist(), self._attack_calls)
