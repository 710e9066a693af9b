"""Making each broken example's change as small as possible.

The best margin within a budget rises about linearly with that budget, so its zero is found by the secant method.
"""

import numpy as np

from tfadv.evaluation.findings import Findings
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search.recipes import Recipe
from tfadv.evaluation.search.rivals import RivalSearch

_RESCALINGS = 2
_BELOW = 0.985  # New restarts look for a break within this share of the smallest change so far.


class Distances:
    """Lowers `findings.distance`, within the calls that the window has left."""

    def __init__(self, findings: Findings, attack: PlannedAttack) -> None:
        self._findings, self._attack, self._effort = findings, attack, findings.plan.effort
        # For each example, these are the last two budgets that were too small, and the best margins within them.
        self._lows, self._margins = np.zeros((2, 2, len(findings.window)))
        self._failed = findings.clean  # This is the best version within the larger of those.

    def find(self) -> None:
        """Shrinks each change. A thorough effort then looks for other changes that are smaller still."""
        findings = self._findings
        self.shrink(findings.harmed)
        for _ in range(self._effort.searches_for_distance):
            budgets = findings.plan.usable(np.minimum(findings.distance, findings.plan.epsilon) * _BELOW)
            if len(rows := np.intersect1d(findings.harmed, np.flatnonzero(budgets))):
                search, origins = (
                    RivalSearch(findings, self._attack, budgets),
                    findings.scaled(findings.smallest, budgets),
                )
                found = search.run(rows, min(findings.calls_left / 4, 0.15 * self._effort.calls * len(rows)), origins)
                findings.keep(found.scores, self._attack, budgets)
                self.shrink(rows[~found.scores.survives])

    def shrink(self, rows: np.ndarray) -> None:
        """Attacks those broken rows within ever better guesses of their distance."""
        findings, effort = self._findings, self._effort
        self._lows[:, rows], self._margins[:, rows] = 0, findings.clean.leads[rows].max(1)
        floor, steps = effort.smallest_share * findings.plan.epsilon, 4 + effort.refinements // 2
        for attempt in range(effort.refinements):
            # Until a budget has been too small, the secant's zero is far too high for most models.
            halved = np.maximum(np.minimum(guess := self._guess(), findings.distance / 2), floor)
            budgets = findings.plan.usable(np.where(self._lows[-1] > 0, guess, halved))
            left = self._undecided(rows[findings.distance[rows] > floor], budgets)
            if not 0 < len(left) * (steps + 1) * self._attack.samples(findings.is_random) <= findings.calls_left / 2:
                break
            size = max(0.75**attempt, 0.2)
            recipe = Recipe(steps, size=(size, size / 5), momentum=0.3, skips=findings.skipping[left])
            search = RivalSearch(findings, self._attack, budgets)
            self._note(search.restart(left, recipe, self._nearest(left, budgets)), budgets)

        # Scaling a change takes no gradient.
        for _ in range(_RESCALINGS if effort.refinements else 0):
            left = self._undecided(rows, budgets := findings.plan.usable(self._guess()))
            if 0 < len(left) <= findings.calls_left:
                inputs = self._attack.nearest_allowed(findings.window, self._nearest(left, budgets), budgets)
                self._note(findings.score(left, inputs), budgets)

    def _guess(self) -> np.ndarray:
        """A little above the secant's zero, so that the next attempt is likely to succeed."""
        findings, precision = self._findings, self._effort.precision
        (lower, low), (lower_margin, margin) = self._lows, self._margins
        high = np.minimum(findings.distance, findings.plan.epsilon)
        between = low + (high - low) * -margin / np.maximum(findings.smallest.leads.max(1) - margin, 1e-30)
        # A break that stopped early understates its margin, so the last two failures give a second guess.
        beyond = low + (low - lower) * -margin / np.maximum(margin - lower_margin, 1e-30)
        zero = np.maximum(np.where(low > 0, np.minimum(between, beyond), between), low)
        return np.minimum(zero * (1 + precision / 2), high * (1 - precision))

    def _nearest(self, rows: np.ndarray, budgets: np.ndarray) -> dict[int, np.ndarray]:
        """The smallest break, or else the last failure if that is nearer in size, scaled to the budgets."""
        findings = self._findings
        is_nearer = budgets[rows] ** 2 < self._lows[-1, rows] * np.minimum(
            findings.distance[rows], findings.plan.epsilon
        )
        return findings.scaled(findings.smallest.replacing(self._failed.take(rows[is_nearer])).take(rows), budgets)

    def _undecided(self, rows: np.ndarray, budgets: np.ndarray) -> np.ndarray:
        return rows[(self._lows[-1, rows] < budgets[rows]) & (budgets[rows] < self._findings.distance[rows])]

    def _note(self, found: Scores, budgets: np.ndarray) -> None:
        self._findings.keep(found, self._attack, budgets)
        failed = found.take(found.survives)
        self._failed, rows = self._failed.replacing(failed), failed.rows
        self._lows[:, rows] = self._lows[-1, rows], budgets[rows]
        self._margins[:, rows] = self._margins[-1, rows], failed.leads.max(1)
