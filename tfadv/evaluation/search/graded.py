"""The search for a graded metric, such as mIoU, which an attack lowers bit by bit.

Each kind of restart is tried on a sample. The one that has gained most for its calls then goes on to the others.
"""

from collections.abc import Callable
from typing import Any, override

import numpy as np

from tfadv.evaluation.search.base import WindowSearch
from tfadv.evaluation.search.recipes import LONGEST, Recipe

_SAMPLE_SHARE, _SMALLEST_SAMPLE = 8, 2  # A kind of restart is first tried on an eighth of the examples, or on two.


class GradedSearch(WindowSearch):
    """Lowers each example's own metric."""

    @override
    def _opening(self) -> Recipe:
        steps = min(self.effort.calls * 2 // 3, 40)
        return Recipe(steps, "houdini", size=(0.8, 0.08), softness=0.2, sigma=self.findings.task.relative_sigma)

    @override
    def _carrying_on(self, calls: float) -> Recipe:
        steps = int(np.clip(0.9 * calls - 2, 4, 30))
        return Recipe(steps, "houdini", size=(0.6, 0.08), sigma=self.findings.task.relative_sigma)

    @override
    def _search(self, rows: np.ndarray, limit: float) -> None:
        kinds: list[Callable[[int, int], Recipe]] = [self._refine, self._from_a_corner, self._by_loss, self._anew]
        steps = int(np.clip((limit - self.findings.calls) / max(len(rows), 1) / 4, 6, LONGEST))
        self._mirror(rows, steps, limit)
        gains = np.full(len(kinds), np.inf)  # This is each kind's latest gain for a call.
        turns = np.zeros((len(kinds), len(self.budgets)), int)
        while len(rows := rows[self.best.survives[rows]]):
            kind = int(np.argmax(gains))
            if gains[kind] * self.effort.patience <= self._scale(rows):
                # A sample can miss a rare weakness, so the calls that are left go to the examples that were not in it.
                if not len(unfinished := np.flatnonzero(~turns[:, rows].all(1))):
                    return
                kind = unfinished[-1]
            waiting = rows[turns[kind, rows] == turns[kind, rows].min()]
            count = max(len(rows) // _SAMPLE_SHARE, _SMALLEST_SAMPLE) if np.isinf(gains[kind]) else len(waiting)
            if not (count := min(count, len(waiting), self._affordable(steps, limit))):
                return
            chosen = np.sort(self.random.choice(waiting, count, replace=False))
            before = self.best.damage[chosen]
            self.restart(chosen, kinds[kind](count, steps))
            gains[kind] = np.nan_to_num(self.best.damage[chosen] - before).mean() / steps
            turns[kind, chosen] += 1

    def _mirror(self, rows: np.ndarray, steps: int, limit: float) -> None:
        """Restarts from the opposite of the best change wherever that also harms, as an error of either sign does."""
        clean, rows = self.findings.clean, rows[self.best.survives[rows]]
        if 0 < len(rows) < limit - self.findings.calls:
            opposite = self._look_at({row: 2 * clean.x[row].astype("f") - self.best.x[row] for row in rows})
            rows = rows[opposite.margin > clean.margin[rows]][: self._affordable(steps, limit)]
            if len(rows):
                self.restart(rows, self._carrying_on(steps + 3), clean.replacing(opposite).x)

    def _scale(self, rows: np.ndarray) -> float:
        """The damage that counts as much as breaking one example."""
        has_end = self.findings.task.total_failure is not None
        return 1.0 if has_end else float(np.abs(np.nan_to_num(self.best.damage[rows])).mean())

    def _refine(self, count: int, steps: int) -> Recipe:
        """Goes on from the best version with smaller steps, and a narrower view of which units are near."""
        sigma = self.findings.task.relative_sigma[1]
        settings: dict[str, Any] = {"size": (0.25, 0.03), "momentum": 0.7, "sigma": (1.5 * sigma, sigma / 2)}
        return Recipe(steps, "houdini", skips=self._coin(count), **settings)

    def _anew(self, count: int, steps: int) -> Recipe:
        """Starts at a random point, with softened gradients and any sigma."""
        sigma = np.exp(self.random.uniform(np.log(0.1), np.log(1.5), count))
        return Recipe(steps, "houdini", redrawn=1.0, softness=0.1, sigma=(sigma, sigma / 4), skips=self._coin(count))

    def _by_loss(self, count: int, steps: int) -> Recipe:
        """Raises the training loss with steps that adapt, which suits rough models."""
        return Recipe(steps, "loss", redrawn=self._coin(count), adapts=True, skips=self._coin(count))

    def _from_a_corner(self, count: int, steps: int) -> Recipe:
        """A threshold can hide the gradient of a whole dark background, and a random start seldom gets past it."""
        return Recipe(
            steps, "houdini", redrawn=1.0, shift=np.resize([1, -1], count), sigma=self.findings.task.relative_sigma
        )

    def _coin(self, count: int) -> np.ndarray:
        return np.resize(self.random.permutation([True, False]), count)
