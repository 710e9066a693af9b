"""What an evaluation will do: its threat, the models that it scores, and the attacks that each of them gets."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.batch import in_dtype_of
from tfadv.attacks.restart import Restart, Steps
from tfadv.attacks.white_box import Mode, WhiteBox
from tfadv.core.tensors import largest
from tfadv.engine.gradients import NoGradientError
from tfadv.engine.loop import Outcome
from tfadv.engine.tracing import Graph
from tfadv.evaluation.effort import Effort
from tfadv.evaluation.scoring import Scorer
from tfadv.evaluation.tabular.rows import Table
from tfadv.evaluation.windows import Stack, Window
from tfadv.tasks import Task
from tfadv.threats import Threat
from tfadv.victims.victim import Victim

_SAMPLES = 10  # An adaptive attack on a random model averages this many gradients on each step.


class Found(NamedTuple):
    """Adversarial inputs by row, the rows whose gradient was missing or partly NaN, and the calls on every row.

    `seemed_broken` has the rows on which the attack stopped early.
    """

    inputs: dict[int, np.ndarray]
    without_gradient: list[int]
    calls: np.ndarray
    seemed_broken: Sequence[int] = ()


@dataclasses.dataclass(eq=False)
class PlannedAttack:
    """An attack layer, and how it is used on the rows of a window.

    Attributes:
        threat: the layer's, with the epsilon that the data's dtype can use.
        victim: the model to attack. It is `None` for a transfer attack, which was built on another model or on none.
        scorer: the model's, whose batch size the attack shares.
        stop_early: drop broken examples, where the attack and the task allow it.
        follows_others: it gets only the survivors of the attacks before it, so its figure includes theirs.
        is_shared: defences and other models are scored on its results too.
        adaptive: pass gradients straight through cuts, and average them over a random model.
        warm_start: go on from each example's worst version so far.
        search: if set, this searches in NumPy in place of the layer, which then gives only the threat and the steps.
        is_cut: whether the attack needs gradients, and the model is known to give it none.
    """

    name: str
    layer: Attack
    threat: Threat
    victim: Victim | None
    scorer: Scorer
    metrics: Sequence[str] = ()
    stop_early: bool = False
    follows_others: bool = False
    is_shared: bool = False
    adaptive: bool = False
    warm_start: bool = False
    search: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        self.trace: Graph | None = None  # A `search` keeps its graph here, from one window to the next.
        self._copy = functools.cache(self._make_copy)
        self.is_cut = self.access == "gradients" and getattr(self.victim, "reveals", None) != "gradients"

    @property
    def access(self) -> Literal["gradients", "scores", "transfer"]:
        """What the attack gets from the model."""
        if self.victim is None or not isinstance(self.layer, WhiteBox):
            return "transfer"
        return "gradients" if self.layer.uses_gradients else "scores"

    @property
    def follows_tables(self) -> bool:
        """Whether this is a restart of the search, which tells it what to do on each step."""
        return isinstance(self.layer, Restart)

    def renamed(self, name: str) -> "PlannedAttack":
        """Another row of the report for this attack, which shares its traces."""
        twin = copy.copy(self)
        twin.name = name
        return twin

    @property
    def for_places(self) -> "PlannedAttack":
        """The row of the report that follows this search under a patch."""
        return self.renamed("adaptive place search" if self.adaptive else "place search")

    @functools.cached_property
    def for_a_sample(self) -> "PlannedAttack":
        """The same attack without early stopping, which is traced in half the time."""
        return dataclasses.replace(self, stop_early=False)

    def samples(self, is_random: bool) -> int:
        """The gradients that each step averages."""
        return _SAMPLES if self.adaptive and is_random else 1

    def run(
        self,
        window: Window,
        rows: np.ndarray,
        epsilon: Any,
        steps: int | None,
        is_random: bool,
        starts: Any,
        table: Steps | None = None,
    ) -> Found:
        """Attacks those rows, which are sorted.

        Args:
            epsilon: one budget, or one for each row of the window.
            starts: each row's first iterate. A clean input leaves the attack its own.
            table: what each of `rows` does, if the attack follows tables.
        """
        inputs: dict[int, np.ndarray] = {}
        without_gradient, seemed_broken, calls = [], [], np.zeros(len(window), int)
        # An attack that stops early forms its own batches, in which survivors take the places of broken examples.
        stacks = window.stacks(rows, None if self._stops_early(is_random) else self.scorer.batch_size)
        try:
            for stack in () if self.is_cut else stacks:
                start = np.stack([starts[row] for row in stack.rows]).astype("f") if self.victim else None
                given = {} if table is None else {"table": table.of(np.searchsorted(rows, stack.rows)).as_tensors()}
                budget = epsilon[stack.rows] if np.ndim(epsilon) else epsilon
                outcome = self._run_stack(stack, budget, steps, is_random, start=start, **given)
                inputs.update(zip(stack.rows, outcome.x.numpy(), strict=True))
                without_gradient += stack.rows[(outcome.no_gradient | outcome.nan_gradient).numpy()].tolist()
                seemed_broken += stack.rows[outcome.seemed_broken.numpy()].tolist()
                calls[stack.rows] += outcome.calls.numpy() if self.victim else 0
        except NoGradientError:
            if self.victim is None:
                raise
            self.is_cut = not self._overrides_call  # Tracing it again would fail in the same way.
            return Found({row: window.inputs[row] for row in rows}, rows.tolist(), calls)
        if self.is_cut:
            return Found({row: window.inputs[row] for row in rows}, rows.tolist(), calls)
        return Found(inputs, without_gradient if self.victim else [], calls, seemed_broken)

    def nearest_allowed(self, window: Window, inputs: Mapping[int, np.ndarray], budgets: np.ndarray) -> dict[int, Any]:
        """Moves inputs, which go by row, to points within each row's budget that can be stored."""
        moved: dict[int, Any] = {}
        for stack in window.stacks(inputs):
            clean = tf.constant(stack.x)
            allowed = self.layer.allowed(self.layer.read_batch(clean, epsilon=budgets[stack.rows], region=stack.region))
            x = allowed.snap(allowed.project(np.stack([inputs[row] for row in stack.rows])))
            moved.update(zip(stack.rows, in_dtype_of(clean, x, self.layer.value_range).numpy(), strict=True))
        return moved

    @property
    def _overrides_call(self) -> bool:
        return type(self.layer).call is not Attack.call or type(self.layer).__call__ is not Attack.__call__

    def _stops_early(self, is_random: bool) -> bool:
        return self.stop_early and not is_random and not self._overrides_call

    def _make_copy(self, is_random: bool, *settings: Any) -> Attack:
        """The layer, pointed at the victim. If `settings` are given, they are its epsilon and steps."""
        layer = self.layer
        if self.victim and isinstance(layer, WhiteBox):
            early = Mode(self.scorer.batch_size, self.metrics) if self._stops_early(is_random) else Mode()
            mode = early._replace(straight_through=self.adaptive, samples=self.samples(is_random))
            shape = self.scorer.output_shape if layer.task == self.scorer.task else None
            layer = layer.against(self.victim, mode._replace(output_shape=shape))
        if settings:
            layer = layer.copy()
            layer.epsilon, layer.steps = settings
        return layer

    def _run_stack(self, stack: Stack, epsilon: Any, steps: int | None, is_random: bool, **given: Any) -> Outcome:
        name = self.layer.victim and self.layer.victim.input
        keywords: dict[str, Any] = {} if stack.region is None else {"region": stack.region}
        if not self._overrides_call:
            keywords |= {"others": stack.others if name else None, **given}
            outcome = self._copy(is_random).run(stack.x, stack.labels, epsilon=epsilon, steps=steps, **keywords)
            return outcome if self.victim else outcome._replace(x=outcome.checked())

        # A subclass with its own `call` is called as its author would call it, and its result is checked.
        layer = self._copy(is_random, epsilon, steps or self.layer.steps)
        x = layer({**stack.others, name: stack.x} if name else stack.x, stack.labels, **keywords)
        outcome = Outcome.of(tf.convert_to_tensor(x[name] if name else x))
        allowed = layer.allowed(layer.read_batch(tf.constant(stack.x), **keywords))
        attacked = tf.cast(outcome.x, tf.float32)
        # Between steps, an attack's own projection may leave more than the threat allows, so the threat's comes first.
        nearest = allowed.project(allowed.clean + layer.threat.project(attacked - allowed.clean, allowed.epsilon))
        nearest = allowed.snap(nearest) if layer.threat.columns else nearest
        if not tf.reduce_all(largest(nearest - attacked) <= 1e-3 * epsilon + 1e-6 * largest(attacked)):
            raise ValueError(f"The attack {self.name} returns inputs outside its budget, value range or region.")
        return outcome._replace(calls=outcome.calls + layer.steps)


class Fallbacks(NamedTuple):
    """The attacks that hidden gradients do not stop. `coordinates` is for small inputs, and `columns` for tables."""

    adaptive: PlannedAttack
    square: PlannedAttack
    coordinates: PlannedAttack
    decisions: PlannedAttack
    columns: PlannedAttack


@dataclasses.dataclass(frozen=True)
class ScoredModel:
    """The evaluated model, the same behind a defence, or another one that is scored on the same adversarial inputs.

    Attributes:
        fallbacks: `None` if no attack uses this model's gradients.
        search: the one of `attacks` that is the default search, if that is to run.
        for_metric: gives the same model with a search on another metric, if the task can attack that one.
    """

    role: Literal["model", "defense", "other"]
    name: str
    scorer: Scorer
    attacks: Sequence[PlannedAttack] = ()
    fallbacks: Fallbacks | None = None
    search: PlannedAttack | None = None
    for_metric: Callable[[str], "ScoredModel | None"] = lambda name: None


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is the same for every window.

    Attributes:
        asked_metrics: those that the user named.
        models: the evaluated one comes first.
        budgets: the points of the curve, from small to large. The last is the threat's epsilon.
        curve: the budgets at which attacks run for the curve's sake.
        has_own_curve: whether the user chose those, in which case all attacks run there in full.
        max_queries: the most calls that any one example may get.
        first_queries: the calls that planning has made on each of the first examples.
        table: the names and values of the columns, if the examples are rows of a table.
        grid: the smallest change that the inputs can store, if there is one.
    """

    task: Task
    asked_metrics: Sequence[str]
    threat: Threat
    value_range: tuple[Any, Any]
    models: Sequence[ScoredModel]
    noise: PlannedAttack
    has_default_set: bool
    budgets: Sequence[float]
    curve: Sequence[float]
    has_own_curve: bool
    grid: float | None
    effort: Effort
    seed: int
    max_queries: float
    first_queries: Sequence[int]
    table: Table | None

    @property
    def epsilon(self) -> float:
        return self.threat.epsilon

    def budget(self, attack: PlannedAttack) -> float:
        """The smallest point of the curve for which this attack's results count."""
        return attack.threat.epsilon if attack.threat.name == self.threat.name else self.epsilon

    def usable(self, budgets: np.ndarray) -> np.ndarray:
        """The part of each budget that stored inputs can use."""
        if not self.threat.is_in_input_units:
            return np.array([self.threat.usable(budget) for budget in budgets.tolist()], float)
        if self.grid is None:
            return budgets
        whole = [self.threat.with_epsilon(budget / self.grid).for_integers().epsilon for budget in budgets.tolist()]
        return np.where(budgets >= self.grid, np.multiply(whole, self.grid), 0.0)

    def reported(self, metrics: Sequence[str]) -> list[str]:
        """Those of the task's metrics that a report holds. The first is the attacked one."""
        attacked, *others = metrics
        if unknown := [name for name in self.asked_metrics if name not in metrics]:
            raise ValueError(f"The task has no metric {unknown[0]!r}. Choose from: {', '.join(metrics)}.")
        wanted = self.asked_metrics or [name for name in others if name not in self.task.on_request]
        return [attacked, *(name for name in others if name in wanted)]

    def is_waveform(self, x: np.ndarray) -> bool:
        """Whether a sound file can hold this example."""
        return self.task.grid(x.ndim + 1, self.value_range) is not None


def unused(name: str, taken: Iterable[str] | Mapping[str, Any]) -> str:
    """The name, with a number if it is taken."""
    taken = list(taken)
    names = [name, *(f"{name} ({number})" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)
