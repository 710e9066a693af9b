"""What is found about one model on one window: each attack's result, and each example's worst version so far."""

import collections
import contextlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfadv.evaluation.plan import Plan, PlannedAttack, ScoredModel
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.windows import Window
from tfadv.report import perceptibility
from tfadv.threats import ranges

_DRAWS = 8  # A random model runs this often on each version of an example, to choose among them.
# SSIM is slow, so it is taken on a window's first examples: at most this many, and no more once they hold these values.
_MEASURED, _MEASURED_VALUES = 8, 2**18
# The model is asked again about examples that hold up to this many values, to see whether it answers the same.
_ASKED_AGAIN_VALUES = 2**20
# Two margins count as equal within this share of the mean margin. Another batch size may round far more coarsely.
_SAME_BATCH_TOLERANCE, _OTHER_BATCH_TOLERANCE = 1e-3, 0.05


class Findings:
    """Gathers what the report needs in `arrays`, whose keys are `(section, name, field)`.

    Attributes:
        is_random, depends_on_batch: whether the model's answers depend on luck, or on the other examples in a batch.
        worst_at: for each budget, the worst version so far of every example.
        worst_by: the same at the full budget, for the attacks with each kind of access to the model.
        attacked_by: the rows that each attack has had.
        lacks_gradient, lacks_adaptive_gradient: whether each example lacked a gradient, or a part of one, in a plain
            attack and in an adaptive one.
    """

    def __init__(self, window: Window, model: ScoredModel, plan: Plan) -> None:
        self.window, self.model, self.plan = window, model, plan
        self.arrays: dict[tuple[str, str, str], Any] = collections.defaultdict(list)
        self.is_random = self.depends_on_batch = False
        self.clean = self.score(window.rows)
        self.ask_again(self.clean)
        if self.is_random:
            self.clean = self.score(window.rows)
        self.worst_at = dict.fromkeys(plan.budgets, self.clean)
        self.worst_by = collections.defaultdict[str, Scores](lambda: self.clean)
        self.found_by = np.full(len(window), "", object)
        self.attacked_by = collections.defaultdict[PlannedAttack, np.ndarray](lambda: np.zeros(len(window), bool))
        self.lacks_gradient, self.lacks_adaptive_gradient = np.zeros((2, len(window)), bool)
        self.arrays["clean", "", "statistics"] = self.clean.statistics

    @property
    def worst(self) -> Scores:
        """Each example's worst version at the full budget."""
        return self.worst_at[self.plan.epsilon]

    @property
    def survivors(self) -> np.ndarray:
        return np.flatnonzero(self.worst.survives)

    @property
    def harmed(self) -> np.ndarray:
        """The rows whose metric an attack has made worse."""
        return np.flatnonzero(self.worst.damage > self.clean.damage)

    def count(self, section: str, name: str, field: str, amount: float) -> None:
        self.arrays[section, name, field].append(float(amount))

    def score(self, rows: np.ndarray, inputs: Any = None) -> Scores:
        """For a random model, versions are ranked by the mean of eight draws, and reported by a ninth."""
        scores = self._score_once(rows, inputs)
        if not self.is_random:
            return scores
        draws = [self._score_once(rows, inputs) for _ in range(_DRAWS)]
        damage, margin = (np.mean([getattr(one, name) for one in draws], 0) for name in ("damage", "margin"))
        return scores._replace(damage=damage, margin=margin, survives=np.any([one.survives for one in draws], 0))

    def ask_again(self, known: Scores) -> None:
        """Scores these versions in other batches, and sets `is_random` or `depends_on_batch` if the answers differ."""
        size = known.x[0].size
        known = known.take(np.s_[: max(_ASKED_AGAIN_VALUES // size, 4)])
        inputs = dict(zip(known.rows, known.x, strict=True))
        # Batches of examples with similar margins have statistics that differ from those of a mixed batch.
        rows, batch_size = known.rows[np.argsort(known.margin)], min(self.model.scorer.batch_size, len(known.rows))
        batch_size = max(batch_size // 8, 1) if batch_size > 1 else 2
        # A few small examples are asked about several times, so that rare luck shows too.
        passes = np.clip(min(128 // len(rows), _ASKED_AGAIN_VALUES // (64 * size * len(rows))), 1, 4)
        again = [self._score_once(rows, inputs, batch_size) for _ in range(passes)]
        if all(_same(known, one, _SAME_BATCH_TOLERANCE) for one in again):
            return
        again.append(self._score_once(rows, inputs, batch_size))
        usual = [self._score_once(known.rows, inputs) for _ in range(2)]
        if all(_same(first, one, _SAME_BATCH_TOLERANCE) for first, *rest in (again, usual) for one in rest):
            self.depends_on_batch |= not _same(known, again[0], _OTHER_BATCH_TOLERANCE)
        else:
            self.is_random = True

    def try_attack(
        self, attack: PlannedAttack, rows: np.ndarray, epsilon: float, steps: int | None = None, starts: Any = None
    ) -> Scores:
        """Runs an attack on those rows at any budget. Its results count only if they are then passed to `keep`."""
        return self._try_attack(attack, rows, epsilon, steps, starts)[0]

    def keep(self, scores: Scores, attack: PlannedAttack, budget: float) -> None:
        """Takes each version that is worse than the example's worst so far, at this budget and all larger ones."""
        self.found_by[scores.rows[scores.worse_than(self.worst.take(scores.rows))]] = attack.name
        for point in (point for point in self.worst_at if point >= budget):
            self.worst_at[point] = self.worst_at[point].worst_with(scores)

    def attack(self, attack: PlannedAttack, rows: np.ndarray, others: Sequence["Findings"] = ()) -> Scores:
        """Runs an attack at its own budget, as a row of the report, and has `others` score its results too."""
        before = self.worst if attack.follows_others else self.clean
        self.arrays["attack", attack.name, "statistics"] = before.statistics
        if not len(rows):
            return self.clean.take(rows)
        started = time.perf_counter()
        scores, without_gradient, calls = self._try_attack(attack, rows, attack.threat.epsilon, None, None)
        counts = {"seconds": time.perf_counter() - started, "calls": calls, "examples": len(rows)}
        counts["harmed"] = np.sum(scores.damage > self.clean.damage[rows])
        counts["no_gradient"] = 0 if attack.adaptive else before.survives[without_gradient].sum()
        for field, amount in counts.items():
            self.count("attack", attack.name, field, amount)
        self._measure_change(attack.name, scores)

        after = before.worst_with(scores) if attack.follows_others else before.replacing(scores)
        self.arrays["attack", attack.name, "statistics"] = after.statistics
        self.attacked_by[attack][rows] = True
        (self.lacks_adaptive_gradient if attack.adaptive else self.lacks_gradient)[without_gradient] = True
        self.worst_by[attack.access] = self.worst_by[attack.access].worst_with(scores)
        self.keep(scores, attack, self.plan.budget(attack))
        for other in others:
            other._receive(attack, scores)
        return scores

    def score_constant_answer(self) -> None:
        """Scores every label against the model's answer to one fixed input of noise."""
        noise = {}
        for x in {x.shape: x for x in self.window.inputs}.values():
            low, high = ranges.for_scaling(self.plan.value_range, x)
            noise[x.shape] = (low + (high - low) * np.random.default_rng(0).random(x.shape)).astype(x.dtype)
        with contextlib.suppress(ValueError):  # A model may refuse noise, or answer it with NaN.
            inputs = [noise[x.shape] for x in self.window.inputs]
            self.arrays["constant", "", "statistics"] = self._score_once(self.window.rows, inputs).statistics

    def finish(self) -> dict[tuple[str, str, str], np.ndarray]:
        for budget, worst in self.worst_at.items():
            self.arrays["worst", repr(budget), "statistics"] = worst.statistics
        return {key: np.asarray(values) for key, values in self.arrays.items()}

    def metric(self, damage: Any) -> Any:
        """Turns damage back into the metric's value."""
        return (-damage if self.plan.task.higher_is_better else damage) + 0.0  # The sum makes -0.0 print as 0.0.

    def _score_once(self, rows: np.ndarray, inputs: Any, batch_size: int | None = None) -> Scores:
        self.count("cost", "", "calls", len(rows))
        stacks = self.window.stacks(rows, batch_size or self.model.scorer.batch_size, inputs)
        return self.model.scorer.score(stacks, self.plan.asked_metrics)

    def _try_attack(
        self, attack: PlannedAttack, rows: np.ndarray, epsilon: float, steps: Any, starts: Any
    ) -> tuple[Any, ...]:
        if starts is None:
            starts = (self.worst_at.get(epsilon, self.clean) if attack.warm_start else self.clean).x
        inputs, without_gradient, calls = attack.run(self.window, rows, epsilon, steps, self.is_random, starts)
        self.count("cost", "", "calls", calls)
        return self.score(rows, inputs), without_gradient, calls

    def _receive(self, attack: PlannedAttack, made: Scores) -> None:
        """Scores inputs that were made for the evaluated model."""
        scores = self.score(made.rows, dict(zip(made.rows, made.x, strict=True)))
        self.keep(scores, attack, self.plan.budget(attack))
        self.worst_by["transfer"] = self.worst
        self.arrays["received", attack.name, "statistics"] = self.clean.replacing(scores).statistics
        self.arrays["received_worst", "", "statistics"] = self.worst.statistics

    def _measure_change(self, name: str, scores: Scores) -> None:
        for stack in self.window.stacks(scores.rows):
            attacked = np.stack(list(scores.x[np.searchsorted(scores.rows, stack.rows)]))
            value_range = ranges.for_scaling(self.plan.value_range, stack.x)
            change = np.subtract(attacked, stack.x, dtype=np.float64).reshape(len(attacked), -1)
            sizes = {"linf": np.abs(change).max(1), "l2": np.linalg.norm(change, axis=1)}
            sizes["rms"] = perceptibility.rms(stack.x, attacked, value_range=value_range)
            if self.plan.task.audio:
                sizes["snr"] = perceptibility.snr(stack.x, attacked)
            elif attacked.ndim == 4 and min(attacked.shape[1:3]) >= 7:
                most = min(_MEASURED, -(-_MEASURED_VALUES // change.shape[1]))
                few = np.s_[: max(most - len(self.arrays.get(("attack", name, "ssim"), ())), 0)]
                sizes["ssim"] = perceptibility.ssim(stack.x[few], attacked[few], value_range=value_range)
            for field, values in sizes.items():
                self.arrays["attack", name, field] += values.tolist()


def _same(first: Scores, second: Scores, tolerance: float) -> bool:
    scale = np.median(np.abs(np.nan_to_num(first.margin)))
    return np.allclose(first.margin, second.margin, rtol=tolerance, atol=tolerance * scale + 1e-6, equal_nan=True)
