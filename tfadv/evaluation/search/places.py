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
            findings.attack(attack.for_places, rows, run=lambda rows: _search(findings, attack, rows))


def _search(findings: Findings, attack: PlannedAttack, rows: np.ndarray) -> Trial:
    plan, window, before = findings.plan, findings.window, findings.calls
    search, sides = search_for(findings, attack), np.array(plan.threat.rectangle(plan.epsilon))
    spare = {row: np.array(window.inputs[row].shape[:2]) - sides for row in rows}
    widest = max(int(one.max()) for one in spare.values())
    # Neighbouring places overlap by half or more, unless that would make them too many.
    most = plan.effort.places if findings.task.is_right_or_wrong else plan.effort.places // 4
    count = min(most, max(-(-2 * widest // sides.min()) + 1, most // 2), widest + 1)

    def run(starts: dict[int, np.ndarray], steps: int, size: tuple[float, float], rank: int = MARGIN) -> Scores:
        """Attacks the survivors among those rows. The others count as they are."""
        if not len(left := np.array([row for row in starts if search.best.survives[row]], int)):
            return search.best
        aims = (
            {"aim": min(rank, findings.clean.leads.shape[1] - 2), "aim_until": 0.6}
            if findings.task.is_right_or_wrong
            else {"sigma": findings.task.relative_sigma}
        )
        recipe = Recipe(
            steps, "rivals" if findings.task.is_right_or_wrong else "houdini", size=size, softness=0.1, **aims
        )
        return search.best.replacing(search.restart(left, recipe, starts))

    def grey(row: int, share: tuple[float, float]) -> np.ndarray:
        x, (top, left) = window.inputs[row].astype("f"), np.rint(spare[row] * share).astype(int)
        low, high = ranges.for_scaling(plan.value_range, x)
        x[top : top + sides[0], left : left + sides[1]] = 0.501 * np.asarray(low) + 0.499 * np.asarray(high)
        return x

    def plain(row: int, share: tuple[float, float], end: int) -> np.ndarray:
        """The patch at that end of the value range, in the input's own dtype."""
        example, (top, left) = window.examples[row], np.rint(spare[row] * share).astype(int)
        x, value = example.x.copy(), ranges.for_scaling(plan.value_range, example.x)[end]
        if x.dtype.kind in "iu":
            value = np.clip((np.ceil, np.floor)[end](value), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        x[top : top + sides[0], left : left + sides[1]] = value
        return x if example.region is None else np.where(example.region, x, example.x)

    def scrambled(row: int, version: np.ndarray) -> np.ndarray:
        x = window.inputs[row].astype("f")
        low, high = ranges.for_scaling(plan.value_range, x)
        return np.where(version != window.inputs[row], findings.random.uniform(low, high, x.shape).astype("f"), x)

    def shifted(row: int, shift: np.ndarray) -> np.ndarray:
        x, best = window.inputs[row].astype("f"), search.best.x[row]
        is_changed = np.atleast_3d(best != window.inputs[row]).any(2)
        corner = np.minimum([is_changed.any(1).argmax(), is_changed.any(0).argmax()], spare[row])
        (top, left), (new_top, new_left) = corner, np.clip(corner + shift, 0, spare[row])
        content = best[top : top + sides[0], left : left + sides[1]]
        x[new_top : new_top + sides[0], new_left : new_left + sides[1]] = content
        return x

    beam: list[Scores] = []
    for share in findings.random.permutation([*itertools.product(np.linspace(0, 1, count), repeat=2)]):
        found = run({row: grey(row, share) for row in rows if search.best.survives[row]}, _FIRST_STEPS, (1, 0.4))
        for index, kept in enumerate(beam):  # This inserts each row's result into its own ranking.
            beam[index], found = kept.worst_with(found), found.replacing(kept.take(found.worse_than(kept)))
        beam = [*beam, found][:count]
        # A weakness behind a dead unit has no gradient from grey, so black and white are tried too.
        for end in (0, 1):
            if len(alive := rows[search.best.survives[rows]]):
                seen = findings.score(alive, {row: plain(row, share, end) for row in alive})
                search.best = search.best.worst_with(seen.take(seen.damage > search.best.damage[alive]))
    for kept in beam:
        run({row: kept.x[row] for row in rows}, _MORE_STEPS, (0.6, 0.05))
    # A patch has many local optima, so the best places are also started anew, towards each of the nearest rivals.
    for index, kept in enumerate(beam if findings.task.is_right_or_wrong else ()):
        for rank in range(max(_RIVALS - index, 1)):
            run({row: scrambled(row, kept.x[row]) for row in rows}, _MORE_STEPS, (1, 0.05), rank)

    distance, left = max(widest // (2 * count), 1), rows
    for _ in range(count):
        earlier = search.best
        for shift in distance * np.array(_NEIGHBOURS):
            run({row: shifted(row, shift) for row in left if search.best.survives[row]}, _NEAR_STEPS, (0.7, 0.1))
        if distance == 1 or not findings.task.is_right_or_wrong:
            left = left[search.best.worse_than(earlier)[left] & findings.task.is_right_or_wrong]
        distance = max(distance // 2, 1)
    has_gaps = [np.any(spare[row] > (count - 1) * sides) for row in rows if search.best.survives[row]]
    findings.count("search", "", "has_gaps", any(has_gaps))
    return Trial(search.best.take(rows), [], findings.calls - before)
