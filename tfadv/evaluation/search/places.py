"""The search for a patch's place. A gradient at the clean input says little about it, so many places are tried.

Each place gets a few steps, the best ones get more, and the winner is then moved by a few pixels at a time.
"""

import itertools

import numpy as np

from tfadv.evaluation.findings import Findings, Trial
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search import search_for
from tfadv.evaluation.search.recipes import MARGIN, Recipe
from tfadv.threats import ranges

_FIRST_STEPS, _MORE_STEPS, _NEAR_STEPS = 5, 24, 10
_RIVALS = 5  # The best place is tried for so many rivals, the next for one fewer, and so on.
_NEIGHBOURS = [shift for shift in itertools.product((-1, 0, 1), repeat=2) if any(shift)]


def search_places(findings: Findings, attack: PlannedAttack, rows: np.ndarray) -> None:
    """Goes on from the search of that attack, as a row of the report, if the threat is a patch."""
    plan = findings.plan
    if plan.effort.places and min(plan.threat.rectangle(plan.epsilon) or [0]) and len(rows) and not attack.is_cut:
        with findings.on_top():
            findings.attack(attack.for_places, rows, run=lambda rows: _PlaceSearch(findings, attack, rows).run())


class _PlaceSearch:
    """A place is the top and the left of the patch. A `share` gives it as parts of the way that the patch can go."""

    def __init__(self, findings: Findings, attack: PlannedAttack, rows: np.ndarray) -> None:
        plan = findings.plan
        self._findings, self._search, self._rows = findings, search_for(findings, attack), rows
        self._inputs, self._has_rivals = findings.window.inputs, findings.task.is_right_or_wrong
        self._sides = np.array(plan.threat.rectangle(plan.epsilon))
        self._spare = {row: np.array(self._inputs[row].shape[:2]) - self._sides for row in rows}
        self._widest = max(int(one.max()) for one in self._spare.values())
        # Neighbouring places overlap by half or more, unless that would make them too many.
        most = plan.effort.places if self._has_rivals else plan.effort.places // 4
        self._count = min(most, max(-(-2 * self._widest // self._sides.min()) + 1, most // 2), self._widest + 1)

    def run(self) -> Trial:
        findings, rows, before = self._findings, self._rows, self._findings.calls
        self._deepen(self._try_grid())
        self._move_winners()
        has_gaps = [np.any(self._spare[row] > (self._count - 1) * self._sides) for row in self._survivors(rows)]
        findings.count("search", "", "has_gaps", any(has_gaps))
        return Trial(self._search.best.take(rows), [], findings.calls - before)

    def _try_grid(self) -> list[Scores]:
        """Tries every place of the grid, and returns each row's best results, from the first to the last."""
        findings, search, beam = self._findings, self._search, list[Scores]()
        for share in findings.random.permutation([*itertools.product(np.linspace(0, 1, self._count), repeat=2)]):
            starts = {row: self._grey(row, share) for row in self._survivors(self._rows)}
            found = self._attack(starts, _FIRST_STEPS, (1, 0.4))
            for index, kept in enumerate(beam):  # This inserts each row's result into its own ranking.
                beam[index], found = kept.worst_with(found), found.replacing(kept.take(found.worse_than(kept)))
            beam = [*beam, found][: self._count]
            # A weakness behind a dead unit has no gradient from grey, so black and white are tried too.
            for end in (0, 1):
                if len(rows := self._survivors(self._rows)):
                    seen = findings.score(rows, {row: self._plain(row, share, end) for row in rows})
                    search.best = search.best.worst_with(seen.take(seen.damage > search.best.damage[rows]))
        return beam

    def _deepen(self, beam: list[Scores]) -> None:
        for kept in beam:
            self._attack({row: kept.x[row] for row in self._rows}, _MORE_STEPS, (0.6, 0.05))
        # A patch has many local optima, so the best places are also started anew, towards each of the nearest rivals.
        for index, kept in enumerate(beam if self._has_rivals else ()):
            for rank in range(max(_RIVALS - index, 1)):
                starts = {row: self._scrambled(row, kept.x[row]) for row in self._rows}
                self._attack(starts, _MORE_STEPS, (1, 0.05), rank)

    def _move_winners(self) -> None:
        """Moves each row's best patch by ever smaller distances. A graded metric gets only the first distance."""
        distance, rows = max(self._widest // (2 * self._count), 1), self._rows
        for _ in range(self._count if self._has_rivals else 1):
            earlier = self._search.best
            for shift in distance * np.array(_NEIGHBOURS):
                starts = {row: self._shifted(row, shift) for row in self._survivors(rows)}
                self._attack(starts, _NEAR_STEPS, (0.7, 0.1))
            if distance == 1:
                rows = rows[self._search.best.worse_than(earlier)[rows]]
            distance = max(distance // 2, 1)

    def _attack(
        self, starts: dict[int, np.ndarray], steps: int, size: tuple[float, float], rank: int = MARGIN
    ) -> Scores:
        """Attacks the survivors among those rows. The others count as they are."""
        findings, search = self._findings, self._search
        if not len(rows := self._survivors(np.array(list(starts), int))):
            return search.best
        if self._has_rivals:
            aim = min(rank, findings.clean.leads.shape[1] - 2)
            recipe = Recipe(steps, "rivals", size=size, softness=0.1, aim=aim, aim_until=0.6)
        else:
            recipe = Recipe(steps, "houdini", size=size, softness=0.1, sigma=findings.task.relative_sigma)
        return search.best.replacing(search.restart(rows, recipe, starts))

    def _survivors(self, rows: np.ndarray) -> np.ndarray:
        return rows[self._search.best.survives[rows]]

    def _grey(self, row: int, share: np.ndarray) -> np.ndarray:
        x, (low, high) = self._inputs[row].astype("f"), self._range(row)
        x[self._rectangle(self._spare[row] * share)] = 0.501 * low + 0.499 * high
        return x

    def _plain(self, row: int, share: np.ndarray, end: int) -> np.ndarray:
        """The patch at that end of the value range, in the input's own dtype."""
        example, value = self._findings.window.examples[row], self._range(row)[end]
        x = example.x.copy()
        if x.dtype.kind in "iu":
            value = np.clip((np.ceil, np.floor)[end](value), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        x[self._rectangle(self._spare[row] * share)] = value
        return x if example.region is None else np.where(example.region, x, example.x)

    def _scrambled(self, row: int, version: np.ndarray) -> np.ndarray:
        noise = self._findings.random.uniform(*self._range(row), version.shape).astype("f")
        return np.where(version != self._inputs[row], noise, self._inputs[row].astype("f"))

    def _shifted(self, row: int, shift: np.ndarray) -> np.ndarray:
        x, best, spare = self._inputs[row].astype("f"), self._search.best.x[row], self._spare[row]
        is_changed = np.atleast_3d(best != self._inputs[row]).any(2)
        place = np.minimum([is_changed.any(1).argmax(), is_changed.any(0).argmax()], spare)
        x[self._rectangle(np.clip(place + shift, 0, spare))] = best[self._rectangle(place)]
        return x

    def _rectangle(self, place: np.ndarray) -> tuple[slice, slice]:
        top, left = np.rint(place).astype(int)
        return np.s_[top : top + self._sides[0], left : left + self._sides[1]]

    def _range(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        return ranges.for_scaling(self._findings.plan.value_range, self._inputs[row])
