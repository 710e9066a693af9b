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
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search.base import WindowSearch
from tfadv.evaluation.search.recipes import HOUDINI, MARGIN, Recipe

_RANKS = 9  # A restart may aim at any of this many rivals.
_PROBES = 4  # With more rivals than that, so many random changes show which of them move fastest.
_RULED_OUT = -1e17  # A rival with a lower lead is the right answer itself, or a class that the model masks.
_FIRST_STEPS, _GROWTH, _MOST_STEPS = 14, 1.25, 36  # An example's restarts grow longer by this factor.
_FEWEST_IN_A_ROUND = 16
_SCOUTED_ROUNDS, _SCOUTED_SHARE = 3, 16  # So many rounds also take one in 16 of the examples that seem out of reach.


class RivalSearch(WindowSearch):
    """Breaks as many examples as it can."""

    def __init__(self, findings: Findings, attack: PlannedAttack, budgets: Any) -> None:
        super().__init__(findings, attack, budgets)
        self._tries = np.zeros(len(findings.window), int)
        self._leads = np.fmax(findings.clean.leads, self.best.leads)  # This is each rival's best lead so far.
        self._awaits_warm_restart = np.zeros(len(findings.window), bool)
        self._progress_if_careful = {False: [0.005], True: [0.005]}  # These are the gains of past restarts.
        self._margins: list[np.ndarray] = []  # These are each round's results, with NaN for the rows that it left out.

    @override
    def _opening(self) -> Recipe:
        return Recipe(8 if self.effort.is_full else 5, aim=HOUDINI, momentum=0.3)

    @override
    def _carrying_on(self, calls: float) -> Recipe:
        return Recipe(8, aim=HOUDINI, size=(0.7, 0.05), momentum=0.3)

    @override
    def _search(self, rows: np.ndarray, limit: float) -> None:
        effort = self.effort
        if effort.is_full:
            self._sweep(self._survivors(rows), limit)
        self._round(self._nearest_first(self._survivors(rows)), limit)
        expected, breaks, scouted = 1.0, 1, 0
        while len(rows := self._survivors(rows[(self._tries[rows] > 0) & (self._tries[rows] < effort.restarts)])):
            # Where restarts have broken more than was expected, the search expects more.
            chances = self._chances(rows) * max(breaks / expected, 1)
            is_worth_it = chances * effort.patience >= self._steps(rows)
            fewest = max(_FEWEST_IN_A_ROUND, len(self._tries) // 32)  # A table's large windows take larger rounds.
            count = min(max(np.sum(chances >= chances.max() / 4), fewest), is_worth_it.sum())
            chosen, scouts = rows[np.argsort(-chances)[:count]], rows[:0]
            if effort.is_full and scouted < _SCOUTED_ROUNDS:
                scouts, scouted = rows[~is_worth_it & ~np.isin(rows, chosen)], scouted + 1
                scouts = self.random.permutation(scouts)[: max(len(self._tries) // _SCOUTED_SHARE, 2)]
            gaps, foretold = self._gaps(scouts), self._chances(chosen).sum()
            if not self._round(np.concatenate([chosen, scouts]), limit):
                return
            expected, breaks = expected + foretold, breaks + np.sum(~self.best.survives[chosen])
            # If a scout has closed half of its gap, the chances are wrong for this model, and all get another turn.
            if np.any(self._gaps(scouts) < gaps / 2):
                self._round(self._nearest_first(self._survivors(rows)), limit)
                scouted = 0

    def _round(self, rows: np.ndarray, limit: float) -> bool:
        """Gives a restart to as many of the first rows as the limit allows, and returns whether that was any."""
        if not len(rows):
            return False
        steps = int(np.median(self._steps(rows)))
        if not len(rows := np.sort(rows[: self._affordable(steps, limit)])):
            return False
        is_repeated = self._tries[rows] > 0
        is_careful = is_repeated & (self.random.random(len(rows)) < self._careful_share())
        recipe, before = self._recipe(rows, steps, is_careful), self.best.take(rows)
        found = self._restart_and_note(rows, recipe)
        gains = (found.leads.max(1) - before.leads.max(1)) / self._margin_gained(rows)
        for kind, gain in zip(
            is_careful[is_repeated], np.clip(np.nan_to_num(gains[is_repeated]), 0, 0.05), strict=True
        ):
            self._progress_if_careful[bool(kind)].append(gain)
        self._awaits_warm_restart[rows] = found.worse_than(before) & (recipe.redrawn == 1)
        self._tries[rows] += 1
        self._margins.append(np.full(len(self._tries), np.nan))
        self._margins[-1][rows] = found.leads.max(1)
        return True

    def _careful_share(self) -> float:
        """The share of careful restarts, which rises if they have gained more than the others in this search."""
        others, careful = (np.mean(self._progress_if_careful[kind]) ** 3 for kind in (False, True))
        return float(np.clip(careful / (others + careful) if len(self._margins) > 1 else 0.3, 0.12, 0.8))

    def _sweep(self, rows: np.ndarray, limit: float) -> None:
        """Jumps to the best point for each rival in turn, as if the model were linear. A far rival may move fastest.

        Many rivals are taken nine at a time, by their gap over their slope, for as long as the next may be in reach.
        """
        clean, rivals = self.findings.clean.leads, np.sum(self._leads > _RULED_OUT, 1).max()
        if rivals < 2 or not 0 < len(rows) <= self._affordable(min(rivals, _RANKS) + _PROBES, limit):
            return
        slopes = self._slopes(rows) if rivals > _RANKS else np.ones_like(clean)
        needed = -(clean if rivals > _RANKS else self._leads) / slopes
        order, count = np.argsort(needed, 1).astype("int32"), min(rivals, _RANKS)
        for first in range(0, rivals, _RANKS):
            if first:
                reach = np.max((self._leads - clean) / slopes, 1) * self.effort.rivals_reach
                rows = self._survivors(rows[needed[rows, order[rows, first]] < reach[rows]])
            if not len(rows := rows[: self._affordable(count + 1, limit)]):
                return
            chosen = order[rows, min(first, order.shape[1] - self._ranks) :][:, : self._ranks]
            opening = np.broadcast_to(np.eye(count, self._ranks), (len(rows), count, self._ranks))
            recipe = Recipe(count + 1, rivals=chosen, opening=opening, opening_size=20.0, softness=0.1)
            self._restart_and_note(rows, recipe)

    def _slopes(self, rows: np.ndarray) -> np.ndarray:
        """How far each rival's lead moves under random changes. Each example's own draws are few, so all count too."""
        clean, squares = self.findings.clean, []
        for _ in range(_PROBES):
            found = self._look_at({row: self._start(row, clean.x[row], 1.0, 0.0) for row in rows})
            squares.append(
                np.square(np.where(found.leads > _RULED_OUT, found.leads - clean.leads[rows], 0), dtype=float)
            )
        own = np.nan_to_num(np.mean(squares, 0))
        own /= np.maximum(own.mean(1, keepdims=True), 1e-300)
        slopes = np.ones(clean.leads.shape)
        slopes[rows] = np.sqrt(own / 3 + 2 / 3 * own.mean(0)) + 1e-6
        return slopes

    def _restart_and_note(self, rows: np.ndarray, recipe: Recipe) -> Scores:
        found = self.restart(rows, recipe)
        self._leads[rows] = np.fmax(self._leads[rows], found.leads)
        return found

    def _chances(self, rows: np.ndarray) -> np.ndarray:
        """The chance that more restarts soon break each example.

        It falls with the gap that is left, and rises with the scatter of the example's own restarts. Both count as
        shares of the way that the margin has come. The constants are a fit to searches on four hardened MNIST nets.
        """
        tries, gaps, gains = self._tries[rows], self._gaps(rows), self._margin_gained(rows)
        shortfalls = np.clip((-gaps - np.array(self._margins)[:, rows]) / gains, 0, 0.5)
        spread = (0.02 + 0.17 * np.sqrt(np.nansum(shortfalls**2, 0) / tries)) * tries**-0.7
        return 0.85 * tries**-0.85 * (1 + gaps / gains / (3 * spread)) ** -3

    def _gaps(self, rows: np.ndarray) -> np.ndarray:
        return np.maximum(-self.best.leads[rows].max(1), 0.0, dtype=float)

    def _margin_gained(self, rows: np.ndarray) -> np.ndarray:
        return np.maximum(self.best.leads[rows].max(1) - self.findings.clean.leads[rows].max(1), 1e-30, dtype=float)

    def _nearest_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(self._gaps(rows) / self._margin_gained(rows))]

    def _survivors(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.best.survives[rows]]

    def _steps(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(_FIRST_STEPS * _GROWTH ** np.minimum(self._tries[rows], 20), _MOST_STEPS)

    @property
    def _ranks(self) -> int:
        return min(self._leads.shape[1], _RANKS)

    @override
    def _rivals(self, rows: np.ndarray) -> np.ndarray:
        return np.argsort(-self._leads[rows], 1)[:, :_RANKS].astype("int32")

    def _recipe(self, rows: np.ndarray, steps: int, is_careful: np.ndarray) -> Recipe:
        """Draws each example's next restart. A cold one that has just gained is always followed by a warm one.

        A careful restart is for rough models: it has exact gradients, a long memory, and steps that shrink as need be.
        """
        random, count, tries = self.random, len(rows), self._tries[rows]

        def chance(probability: Any) -> np.ndarray:
            return random.random(count) < probability

        is_warm = (tries > 0) & (self._awaits_warm_restart[rows] | chance(np.where(is_careful, 0.8, 0.35)))
        possible = np.take_along_axis(self._leads[rows], self._rivals(rows), 1) > _RULED_OUT
        rank = np.minimum(random.geometric(0.4, count) - 1, np.maximum(possible.sum(1) - 1, 0))
        is_aimed = ~is_warm & (tries > 0) & chance(0.6)
        direction = random.uniform(-1, 1, possible.shape) + 2 * is_aimed[:, None] * np.eye(self._ranks)[rank]
        direction *= possible & (~is_warm & chance(0.6))[:, None]
        return Recipe(
            steps,
            redrawn=np.where(is_warm, random.uniform(0, 0.2, count) * chance(0.3), 1.0),
            shift=random.choice([-1, 1], count) * (~is_warm & (tries > 0) & chance(0.15)),
            opening=np.repeat(direction[:, None], 2, 1),
            aim=np.where(is_aimed, rank, np.where(chance(0.3), HOUDINI, MARGIN)),
            aim_until=random.uniform(0.1, 0.7, count),
            size=(np.where(is_warm, np.where(is_careful, 0.25, 0.4), 0.75), np.where(is_careful, 0.02, 0.045)),
            momentum=np.where(is_careful, 0.85, 0.17),
            adapts=is_careful & chance(0.5),
            softness=np.where(is_warm, 0.17, 0.25) * np.exp(random.uniform(-0.45, 0.45, count)) * ~is_careful,
            soft_until=0.65,
            skips=np.where(is_warm, self.findings.skipping[rows], chance(0.5) | (tries == 0)),
        )
