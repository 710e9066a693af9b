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
        # For each example, this is a budget that was too small, and the best margin that was found within it.
        self._low, self._low_margin = np.zeros(len(findings.window)), findings.clean.leads.max(1).astype(float)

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
        self._low[rows], self._low_margin[rows] = 0, findings.clean.leads[rows].max(1)
        floor, steps = effort.smallest_share * findings.plan.epsilon, 4 + effort.refinements // 2
        for attempt in range(effort.refinements):
            guess = self._guess()
            # Until a budget has been too small, the secant's zero is far too high for most models.
            guess = np.where(self._low > 0, guess, np.maximum(np.minimum(guess, findings.distance / 2), floor))
            left = self._undecided(rows[findings.distance[rows] > floor], budgets := findings.plan.usable(guess))
            if not 0 < len(left) * (steps + 1) * self._attack.samples(findings.is_random) <= findings.calls_left / 2:
                break
            recipe = Recipe(
                steps, size=(size := max(0.6**attempt, 0.1), size / 5), momentum=0.3, skips=findings.skipping[left]
            )
            origins = findings.scaled(findings.smallest.take(left), budgets)
            self._note(RivalSearch(findings, self._attack, budgets).restart(left, recipe, origins), budgets)

        # Scaling a change down takes no gradient.
        for _ in range(_RESCALINGS if effort.refinements else 0):
            left = self._undecided(rows, budgets := findings.plan.usable(self._guess()))
            if 0 < len(left) <= findings.calls_left:
                scaled = findings.scaled(findings.smallest.take(left), budgets)
                self._note(
                    findings.score(left, self._attack.nearest_allowed(findings.window, scaled, budgets)), budgets
                )

    def _guess(self) -> np.ndarray:
        """A little above the secant's zero, so that the next attempt is likely to succeed."""
        findings, precision = self._findings, self._effort.precision
        high = np.minimum(findings.distance, findings.plan.epsilon)
        rise = np.maximum(findings.smallest.leads.max(1) - self._low_margin, 1e-30)
        zero = self._low + np.clip(-self._low_margin / rise, 0, 1) * (high - self._low)
        # A break that stopped early understates its margin, so the line from the clean input gives a second guess.
        clean = findings.clean.leads.max(1)
        beyond = self._low * -clean / np.maximum(self._low_margin - clean, 1e-30)
        zero = np.where(self._low > 0, np.minimum(zero, np.maximum(beyond, self._low * (1 + precision))), zero)
        return np.minimum(zero * (1 + precision / 4), high * (1 - precision))

    def _undecided(self, rows: np.ndarray, budgets: np.ndarray) -> np.ndarray:
        return rows[(self._low[rows] < budgets[rows]) & (budgets[rows] < self._findings.distance[rows])]

    def _note(self, found: Scores, budgets: np.ndarray) -> None:
        self._findings.keep(found, self._attack, budgets)
        failed = found.take(found.survives)
        self._low[failed.rows], self._low_margin[failed.rows] = budgets[failed.rows], failed.leads.max(1)
