"""The search for an error that can grow on either side of the truth, of which a gradient shows only the nearer."""

import dataclasses
from typing import Any, override

import numpy as np

from tfadv.evaluation.findings import Trial
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search.graded import GradedSearch
from tfadv.evaluation.search.recipes import Recipe
from tfadv.objectives.sides import AIMED
from tfadv.tasks.choices import IMPOSSIBLE


class TwoSidedSearch(GradedSearch):
    """Gives half of the first steps at each budget to the other side."""

    @override
    def open(self, rows: np.ndarray, steps: int | None = None) -> Trial:
        half = max((steps or min(self._opening().steps, self.effort.calls // 2)) // 2, 2)
        found = self._with_other_side(super().open(rows, half).scores, half)
        return self._trial(rows)._replace(scores=found)

    @override
    def run(self, rows: np.ndarray, calls: float, origins: Any = None) -> Trial:
        first = self.findings.calls
        if origins is not None:
            recipe = self._carrying_on(calls / len(rows) / self.attack.samples(self.findings.is_random) / 2)
            self._with_other_side(self.restart(rows, recipe, origins), recipe.steps)
        return super().run(rows, calls - (self.findings.calls - first))

    @override
    def _mirror(self, rows: np.ndarray, steps: int, limit: float) -> None:
        """Jumps to the best point for each lead in turn, as if the model were linear."""
        order = self._rivals(rows := rows[self.best.survives[rows]])
        count = int(np.sum(self.findings.clean.leads > IMPOSSIBLE, 1).max())
        if len(rows := rows[: self._affordable(count + 1, limit)]):
            opening = np.broadcast_to(np.eye(count, order.shape[1]), (len(rows), count, order.shape[1]))
            self.restart(rows, Recipe(count + 1, "houdini", opening=opening, opening_size=20.0))

    @override
    def _rivals(self, rows: np.ndarray) -> np.ndarray:
        return _lowest_first(self.best.leads[rows])

    def _with_other_side(self, found: Scores, steps: int) -> Scores:
        """Restarts from the clean input towards the opposite of `found`, and returns the worse of the two."""
        clean, left = self.findings.clean, found.take(found.survives)
        if not len(left.rows):
            return found
        aim: dict[str, Any] = {"rivals": _lowest_first(left.leads), "aim": 0, "aim_until": AIMED}
        recipe = dataclasses.replace(self._opening(), steps=steps, size=(1.0, 0.1), **aim)
        return clean.replacing(found).worst_with(self.restart(left.rows, recipe, clean.x)).take(found.rows)


def _lowest_first(leads: np.ndarray) -> np.ndarray:
    return np.argsort(np.where(leads > IMPOSSIBLE, leads, np.inf), 1).astype("int32")
