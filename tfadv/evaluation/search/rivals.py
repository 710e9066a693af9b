"""The search for a metric under which an example is right or wrong.

Many short restarts go to the examples that are likeliest to break. A cold restart opens from a random point along a
random mixture of the rivals' leads, and a warm one redraws a part of the best version so far.

References: Tashiro, Song and Ermon, "Diversity can be Transferred"; Liu et al., "Practical Evaluation of Adversarial
Robustness via Adaptive Auto Attack".
"""

from typing import Any, override

import numpy as np

from tfadv.evaluation.findings import Findings
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.search.base import Search
from tfadv.evaluation.search.recipes import HOUDINI, MARGIN, Recipe

RANKS = 9  # A restart may aim at any of this many rivals.
_RULED_OUT = -1e17  # A rival with a lower lead is the right answer itself, or a class that the model masks.
_FIRST_STEPS, _GROWTH, _MOST_STEPS = 12, 1.3, 40
_FEWEST_IN_A_ROUND = 16


class RivalSearch(Search):
    """Attributes: `tries` counts each example's restarts, and `_leads` holds each rival's best lead so far."""

    def __init__(self, findings: Findings, attack: PlannedAttack, budgets: Any) -> None:
        super().__init__(findings, attack, budgets)
        self.tries = np.zeros(len(findings.window), int)
        self._leads = np.fmax(findings.clean.leads, self.best.leads)
        self._results: list[np.ndarray] = []  # Each round's margins, with NaN for the examples that it left out.

    @override
    def _opening(self) -> Recipe:
        return Recipe(8 if self.findings.plan.effort.is_full else 6, aim=HOUDINI)

    @override
    def _carrying_on(self, calls: float) -> Recipe:
        return Recipe(8, aim=HOUDINI, size=(0.7, 0.05))

    @override
    def _search(self, rows: np.ndarray, limit: float) -> None:
        effort = self.findings.plan.effort
        if effort.is_full:
            self._sweep(self._open(rows), limit)
        expected = breaks = 1.0
        while len(rows := self._open(rows)):
            # The estimates are scaled by how well they have foretold this window's breaks.
            chances = self._chances(rows) * max(breaks / expected, 1)
            steps = self._steps(self.tries[rows[np.argmax(chances)]])
            wanted = np.sum(chances >= max(chances.max() / 4, 0)) if self.tries[rows].all() else len(rows)
            count = min(max(wanted, _FEWEST_IN_A_ROUND), np.sum(chances * effort.patience >= steps))
            count = min(count, self._affordable(Recipe(steps), limit))
            if not count:
                return
            picked = np.sort(np.argsort(-self._nearness(rows) if np.isinf(chances).any() else -chances)[:count])
            if self.tries[chosen := rows[picked]].all():
                expected += self._chances(chosen).sum()
            was_tried = self.tries[chosen].all()
            self._note(self.restart(chosen, self._recipe(chosen, steps)), counts=True)
            breaks += np.sum(~self.best.survives[chosen]) * was_tried

    def _open(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.best.survives[rows]]

    def _sweep(self, rows: np.ndarray, limit: float) -> None:
        """Jumps to the best point for each rival in turn, as if the model were linear. A far rival may move fastest."""
        count = min(np.sum(self._leads > _RULED_OUT, 1).max(), RANKS)
        if count < 2:
            return
        opening = np.broadcast_to(np.eye(count, self._ranks, dtype="f"), (len(rows), count, self._ranks))
        recipe = Recipe(count + 1, opening=opening, opening_size=20.0, softness=0.1)
        if 0 < len(rows) <= self._affordable(recipe, limit):
            self._note(self.restart(rows, recipe), counts=False)

    def _note(self, found: Any, *, counts: bool) -> None:
        self._leads[found.rows] = np.fmax(self._leads[found.rows], found.leads)
        if counts:
            self.tries[found.rows] += 1
            self._results.append(np.full(len(self.tries), np.nan))
            self._results[-1][found.rows] = found.leads.max(1)

    def _nearness(self, rows: np.ndarray) -> np.ndarray:
        best, clean = (scores.leads[rows].max(1) for scores in (self.best, self.findings.clean))
        return best / np.maximum(best - clean, 1e-30)

    def _chances(self, rows: np.ndarray) -> np.ndarray:
        """The estimated chance that one more restart breaks each example."""
        tries = self.tries[rows]
        if not tries.all():
            return np.where(tries, 0.0, np.inf)
        best, clean = (scores.leads[rows].max(1).astype(float) for scores in (self.best, self.findings.clean))
        gain = np.maximum(best - clean, 1e-30)
        shortfalls = (best - np.array(self._results)[:, rows]) / gain
        spread = np.sqrt((np.nansum(np.minimum(shortfalls, 0.3) ** 2, 0) + 0.1**2) / (tries + 1))
        return 0.5 * np.exp(np.minimum(best, 0) / gain / spread * np.sqrt(tries)) / (tries + 1)

    @staticmethod
    def _steps(tries: int) -> int:
        return int(min(_FIRST_STEPS * _GROWTH ** min(tries, 20), _MOST_STEPS))

    @property
    def _ranks(self) -> int:
        return min(self._leads.shape[1], RANKS)

    @override
    def _rivals(self, rows: np.ndarray) -> np.ndarray:
        return np.argsort(-self._leads[rows], 1)[:, :RANKS].astype("int32")

    def _recipe(self, rows: np.ndarray, steps: int) -> Recipe:
        random, count = self.random, len(rows)
        possible = np.take_along_axis(self._leads[rows], self._rivals(rows), 1) > _RULED_OUT
        rank = np.minimum(random.geometric(0.3, count) - 1, np.maximum(possible.sum(1) - 1, 0))
        is_aimed = random.random(count) < 0.6
        is_warm = (random.random(count) < 0.4) & (self.tries[rows] > 1)
        direction = random.uniform(-1, 1, possible.shape) + is_aimed[:, None] * np.eye(self._ranks)[rank]
        return Recipe(
            steps,
            redrawn=np.where(is_warm, random.uniform(0, 0.4, count), 1.0),
            opening=np.repeat((direction * possible)[:, None], 3, 1),
            aim=np.where(is_aimed, rank, MARGIN),
            aim_until=0.6,
            size=(0.7, 0.03),
            softness=0.3 * np.exp(random.uniform(-0.7, 0.7, count)) * (random.random(count) > 0.1),
            skips=random.random(count) < 0.5,
        )
