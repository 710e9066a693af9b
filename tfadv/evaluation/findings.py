"""What is found about one model on one window: each attack's result, and each example's worst version so far."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.evaluation import repeatability
from tfadv.evaluation.changes import measure_changes
from tfadv.evaluation.plan import Plan, PlannedAttack, ScoredModel
from tfadv.evaluation.scoring import Scores, Verdicts
from tfadv.evaluation.windows import Stack, Window
from tfadv.report.example_table import COLUMNS
from tfadv.threats import ranges

_DRAWS = 8  # A random model runs this often on each version of an example, to choose among them.


class Trial(NamedTuple):
    """An attack's results, the rows whose gradient was missing or partly NaN, and the attack's own model calls."""

    scores: Scores
    without_gradient: list[int]
    calls: int


class Findings:
    """Gathers what the report needs in `arrays`, whose keys are `(section, name, field)`.

    Attributes:
        is_random, depends_on_batch: whether the model's answers depend on luck, or on the other examples in a batch.
        worst_at: for each budget, the worst version so far of every example.
        worst_by: the same at the full budget, for the attacks with each kind of access to the model.
        worst_in: the same at the full budget, for each reported metric beside the attacked one.
        smallest, distance: each example's broken version with the smallest change, and the size of that change.
        attacked_by: the rows that each attack has had.
        lacks_gradient, lacks_adaptive_gradient: whether each example lacked a gradient, or a part of one, in a plain
            attack and in an adaptive one.
        skipping: whether each example's best restart skipped misleading gradients, as `Steps.skips` describes.
        queries: the model calls so far on each example.
        allowance: the most calls that the effort allows on all examples together.
    """

    def __init__(self, window: Window, model: ScoredModel, plan: Plan, parent: "Findings | None" = None) -> None:
        """`parent` holds the findings on the same model under the attacked metric, whose count of calls goes on."""
        self.window, self.model, self.plan, self.task = window, model, plan, model.scorer.task
        self.arrays: dict[tuple[str, str, str], Any] = collections.defaultdict(list)
        self.random = np.random.default_rng([plan.seed, window.start])
        self.queries: np.ndarray = parent.queries if parent else np.zeros(len(window), int)
        if not (parent or window.start) and model.role == "model":
            self.queries[: len(plan.first_queries)] = plan.first_queries
        self.allowance = plan.effort.allowance(len(window))
        self.is_random: bool = bool(parent and parent.is_random)
        self.depends_on_batch = False
        self.clean = self.score(window.rows)
        if parent is None:
            self.ask_again(self.clean)
            self.clean = self.score(window.rows) if self.is_random else self.clean
        self.worst_at = dict.fromkeys(plan.budgets, self.clean)
        self.worst_by = collections.defaultdict[str, Scores](lambda: self.clean)
        self.worst_in = dict.fromkeys(plan.reported(model.scorer.metrics)[1:], self.clean)
        self.smallest, self.distance = self.clean, np.where(self.is_broken(self.clean), 0.0, np.inf)
        self.found_by = np.full(len(window), "", object)
        self.attacked_by = collections.defaultdict[PlannedAttack, np.ndarray](lambda: np.zeros(len(window), bool))
        self.lacks_gradient, self.lacks_adaptive_gradient, self.skipping = np.zeros((3, len(window)), bool)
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

    @property
    def used_fallbacks(self) -> list[PlannedAttack]:
        return [attack for attack in self.model.fallbacks or () if self.attacked_by[attack].any()]

    @property
    def calls(self) -> int:
        return int(self.queries.sum())

    @property
    def queries_left(self) -> np.ndarray:
        return self.plan.max_queries - self.queries

    @property
    def draws(self) -> int:
        """The calls that it takes to score one version."""
        return 1 + _DRAWS if self.is_random else 1

    @property
    def calls_left(self) -> float:
        return self.allowance - self.calls

    @contextlib.contextmanager
    def on_top(self) -> Iterator[None]:
        """The calls in the block are counted, but are not taken from the effort's allowance."""
        left = self.calls_left
        yield
        self.allowance = self.calls + left

    def is_broken(self, scores: Scores) -> np.ndarray:
        """Whether each version has gone half of the way from its clean metric to a total failure."""
        is_at_worst = ~scores.survives & ~np.isnan(scores.damage)
        if (failure := self.task.total_failure) is None:
            return is_at_worst
        halfway = (self.metric(self.clean.damage[scores.rows]) + failure) / 2
        return is_at_worst | (scores.damage >= self.metric(halfway))

    def can_worsen(self, name: str) -> bool:
        """Whether some example is not yet at its worst in this metric of `worst_in`."""
        return bool(self._survives_in(name).any())

    def survives_within(self, budget: float) -> np.ndarray:
        """Whether each example can still get worse within this budget. At the full one, any reported metric counts."""
        others = map(self._survives_in, self.worst_in if budget == self.plan.epsilon else ())
        return np.any([self.worst_at[budget].survives, *others], 0)

    def scaled(self, scores: Scores, budget: Any) -> dict[int, np.ndarray]:
        """Those versions by row, with their changes scaled to the budget, which may have one value for each row."""
        shares = np.broadcast_to(budget, len(self.window))[scores.rows] / np.maximum(self._sizes(scores), 1e-30)
        shares = shares if self.plan.threat.is_in_input_units else np.ones_like(shares)
        pairs = zip(scores.rows, scores.x, shares.astype("f"), strict=True)
        return {
            row: (clean := self.window.inputs[row].astype("f")) + share * (x.astype("f") - clean)
            for row, x, share in pairs
        }

    def count(self, section: str, name: str, field: str, amount: float) -> None:
        self.arrays[section, name, field].append(float(amount))

    def score(self, rows: np.ndarray, inputs: Any = None, how: Any = None) -> Scores:
        """For a random model, versions are ranked by the mean of eight draws, and reported by a ninth.

        `inputs` and `how` are the fields `x` and `how` of the versions, by row.
        """
        if not (can_pay := self.queries_left[rows] >= self.draws).all():  # The others count as unchanged.
            return (
                self.clean.replacing(self.score(rows[can_pay], inputs, how)).take(rows)
                if can_pay.any()
                else self.clean.take(rows)
            )
        scores = self._score_once(rows, inputs, how)
        if not self.is_random:
            return scores
        draws = [self._score_once(rows, inputs, how) for _ in range(_DRAWS)]
        names = "damage", "margin", "damages", "leads"
        means = {name: np.mean([getattr(one, name) for one in draws], 0) for name in names}
        return scores._replace(**means, survives=np.any([one.survives for one in draws], 0))

    def ask(self, stack: Stack, at: np.ndarray, x: np.ndarray) -> Verdicts:
        """Asks about versions of the examples at those places in the stack. The caller keeps to `queries_left`."""
        np.add.at(self.queries, stack.rows[at], 1)
        return self.model.scorer.judge(stack, at, x)

    def ask_again(self, known: Scores) -> None:
        """Scores these versions in other batches, and sets `is_random` or `depends_on_batch` if the answers differ."""
        if not len((known := known.take(self.queries_left[known.rows] > repeatability.CALLS)).rows):
            return
        inputs, how = _by_row(known)
        cause = repeatability.cause_of_differences(
            known, lambda rows, size: self._score_once(rows, inputs, how, size), self.model.scorer.batch_size
        )
        self.is_random |= cause == "luck"
        self.depends_on_batch |= cause == "batch"

    def trial(
        self,
        attack: PlannedAttack,
        rows: np.ndarray,
        epsilon: Any,
        steps: Any = None,
        starts: Any = None,
        table: Any = None,
    ) -> Trial:
        """Runs an attack on those rows at any budget. Its results count only if they are then passed to `keep`."""
        if attack.search:
            return attack.search(self, attack, rows, epsilon, steps or attack.layer.steps)
        if attack.victim and self.plan.max_queries < np.inf:
            return self._metered_trial(attack, rows, epsilon, steps, starts, table)
        return self._trial(attack, rows, epsilon, steps, starts, table)

    def _metered_trial(
        self, attack: PlannedAttack, rows: np.ndarray, epsilon: Any, steps: Any, starts: Any, table: Any
    ) -> Trial:
        """Shortens the run to what most of the rows can pay for, and leaves out those that cannot."""
        restarts = getattr(attack.layer, "restarts", 1) * attack.samples(self.is_random)
        # Beside its steps, a restart may run the model twice on the clean input and twice on its result.
        most = (self.queries_left[rows] - self.draws) // restarts - 4
        steps = steps or attack.layer.steps
        if table is None:
            steps = int(min(steps, max(np.median(most) * 0.9, most.min(), 1)))
        self.count("cost", "", "cut_short", bool(np.any(most < steps)))
        if not (can_pay := most >= steps).any():
            return Trial(self.clean.take(rows), [], 0)
        table = table and table.of(can_pay)
        trial = self._trial(attack, rows[can_pay], epsilon, steps, starts, table)
        return trial._replace(scores=self.clean.replacing(trial.scores).take(rows))

    def _trial(
        self, attack: PlannedAttack, rows: np.ndarray, epsilon: Any, steps: Any, starts: Any, table: Any
    ) -> Trial:
        if starts is None:
            starts = (self.worst_at.get(epsilon, self.clean) if attack.warm_start else self.clean).x
        found = attack.run(self.window, rows, epsilon, steps, self.is_random, starts, table)
        self.queries += found.calls
        trial = Trial(self.score(rows, found.inputs), found.without_gradient, int(found.calls.sum()))
        # An example that stopped just over the boundary may flip back in another batch. It then gets all its steps.
        flipped = rows[trial.scores.survives & np.isin(rows, found.seemed_broken)]
        if not len(flipped) or table is not None:  # The search, which has tables, restarts such an example itself.
            return trial
        again = self.trial(attack.for_a_sample, flipped, epsilon, steps, starts)
        scores = self.clean.replacing(trial.scores).worst_with(again.scores).take(rows)
        return trial._replace(scores=scores, calls=trial.calls + again.calls)

    def try_attack(self, attack: PlannedAttack, rows: np.ndarray, epsilon: float, steps: int | None = None) -> Scores:
        """The scores of a `trial`."""
        return self.trial(attack, rows, epsilon, steps).scores

    def keep(self, scores: Scores, attack: PlannedAttack | str, budget: Any) -> None:
        """Takes each version that is the worst or the smallest so far. `budget` may have one value for each row."""
        rows, sizes = scores.rows, self._sizes(scores)
        self.found_by[rows[scores.worse_than(self.worst.take(rows))]] = getattr(attack, "name", attack)
        # Rounding can make a change seem slightly larger than its budget. One in another norm may be much larger.
        budgets = np.broadcast_to(budget, len(self.window))[rows]
        sizes = np.where(np.isclose(sizes, budgets, rtol=1e-3, atol=0), np.minimum(sizes, budgets), sizes)
        is_own_threat = isinstance(attack, str) or attack.threat.name == self.plan.threat.name
        needed = np.minimum(sizes, budgets) if is_own_threat else budgets
        for point in self.worst_at:
            self.worst_at[point] = self.worst_at[point].worst_with(scores.take(needed <= point))
        for name, worst in self.worst_in.items():
            column = self.model.scorer.metrics.index(name)
            self.worst_in[name] = worst.replacing(scores.take(scores.damages[:, column] > worst.damages[rows, column]))
        is_smaller = self.is_broken(scores) & (sizes < self.distance[rows])
        self.smallest = self.smallest.replacing(scores.take(is_smaller))
        self.distance[rows[is_smaller]] = sizes[is_smaller]

    def attack(
        self,
        attack: PlannedAttack,
        rows: np.ndarray,
        others: Sequence["Findings"] = (),
        run: Callable[[np.ndarray], Trial] | None = None,
    ) -> Scores:
        """Runs an attack at its own budget, as a row of the report, and has `others` score its results too.

        `run` takes the rows, and replaces a single run of the attack.
        """
        before = self.worst if attack.follows_others else self.clean
        self.arrays["attack", attack.name, "statistics"] = before.statistics
        if not len(rows):
            return self.clean.take(rows)
        started = time.perf_counter()
        scores, without_gradient, calls = run(rows) if run else self.trial(attack, rows, attack.threat.epsilon)
        counts = {"seconds": time.perf_counter() - started, "calls": calls, "examples": len(rows)}
        counts["harmed"] = np.sum(scores.damage > self.clean.damage[rows])
        counts["no_gradient"] = 0 if attack.adaptive else before.survives[without_gradient].sum()
        for field, amount in counts.items():
            self.count("attack", attack.name, field, amount)
        have_ssim = len(self.arrays.get(("attack", attack.name, "ssim"), ()))
        for field, values in measure_changes(self.window, self.plan, scores, have_ssim).items():
            self.arrays["attack", attack.name, field] += values

        after = before.worst_with(scores) if attack.follows_others else before.replacing(scores)
        self.arrays["attack", attack.name, "statistics"] = after.statistics
        self.attacked_by[attack][rows] = True
        (self.lacks_adaptive_gradient if attack.adaptive else self.lacks_gradient)[without_gradient] = True
        self.worst_by[attack.access] = self.worst_by[attack.access].worst_with(scores)
        self.keep(scores, attack, self.plan.budget(attack))
        for other in others:
            other._receive(attack, scores)
        return scores

    def replace_worst(self, scores: Scores) -> None:
        """Puts in versions that do as much damage as the worst ones, and that a report should show instead."""
        self.worst_at[self.plan.epsilon] = self.worst.replacing(scores)

    def for_other_metric(self, model: ScoredModel) -> "Findings":
        """Findings for the same model under another metric. They start from the versions that are worst in it."""
        other = Findings(self.window, model, self.plan, self)
        worst = self.worst_in[model.scorer.metrics[0]]
        worst = worst.replacing(self.worst.take(np.all(worst.damages == self.worst.damages, 1)))
        other.keep(other.score(self.window.rows, worst.x), "", self.plan.epsilon)
        return other

    def take_over(self, other: "Findings", name: str) -> None:
        """Keeps what attacks have found in the findings of `for_other_metric`."""
        if len(rows := np.flatnonzero(other.found_by != "")):
            self.keep(self.score(rows, other.worst.x), name, self.plan.epsilon)

    def score_constant_answer(self) -> None:
        """Scores every label against the model's answer to one fixed input of noise."""
        if self.plan.table:  # A row of noise is no valid input.
            return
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
        for name, worst in self.worst_in.items():
            self.arrays["worst in", name, "statistics"] = worst.statistics
        self.count("cost", "", "calls", self.calls)
        self.count("cost", "", "most_queries", self.queries.max())
        clean, worst_case = self.metric(self.clean.damage), self.metric(self.worst.damage)
        if self.plan.table and len(harmed := self.harmed):
            versions = (np.stack(list(scores.x[harmed])) for scores in (self.clean, self.worst))
            self.arrays["columns", "", "used"] = self.plan.table.used(*versions).sum(0, keepdims=True)
        self.count("columns", "", "harmed", len(self.harmed))
        names = [example.name for example in self.window.examples]
        for field, column in zip(COLUMNS, (names, clean, worst_case, self.distance), strict=True):
            self.arrays["examples", "", field] = column
        return {key: np.asarray(values) for key, values in self.arrays.items()}

    def metric(self, damage: Any) -> Any:
        """Turns damage back into the metric's value."""
        return (-damage if self.task.higher_is_better else damage) + 0.0  # The sum makes -0.0 print as 0.0.

    def _survives_in(self, name: str) -> np.ndarray:
        damage = self.worst_in[name].damages[:, self.model.scorer.metrics.index(name)]
        return damage < (0 if self.task.higher_is_better else np.inf)

    def _score_once(self, rows: np.ndarray, inputs: Any, how: Any = None, batch_size: int | None = None) -> Scores:
        self.queries[rows] += 1
        scorer, examples = self.model.scorer, self.window.examples
        labels = how and {row: (how[row] or examples[row]).label for row in rows}
        scores = scorer.score(self.window.stacks(rows, batch_size or scorer.batch_size, inputs, labels))
        return scores._replace(how=np.fromiter(map(how.get, scores.rows), object, len(rows))) if how else scores

    def _sizes(self, scores: Scores) -> np.ndarray:
        """The size of each version's change, as the report's threat measures it."""
        if threat := self.plan.threat.transformation:
            return np.array([float(threat.strength(how.settings)) if how else 0.0 for how in scores.how])
        sizes = np.zeros(len(self.window))
        for stack in self.window.stacks(scores.rows):
            change = np.subtract(scores.stacked(stack.rows), stack.x, dtype=np.float64).astype("f")
            sizes[stack.rows] = self.plan.threat.size(tf.constant(change))
        return sizes[scores.rows]

    def _receive(self, attack: PlannedAttack, made: Scores) -> None:
        """Scores inputs that were made for the evaluated model."""
        scores = self.score(made.rows, *_by_row(made))
        self.keep(scores, attack, self.plan.budget(attack))
        self.worst_by["transfer"] = self.worst
        self.arrays["received", attack.name, "statistics"] = self.clean.replacing(scores).statistics
        self.arrays["received_worst", "", "statistics"] = self.worst.statistics


def _by_row(scores: Scores) -> tuple[dict[int, Any], ...]:
    return tuple(dict(zip(scores.rows, part, strict=True)) for part in (scores.x, scores.how))
