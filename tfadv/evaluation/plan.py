"""What an evaluation will do: its threat, the models that it scores, and the attacks that each of them gets."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.attacks.white_box import Mode, WhiteBox
from tfadv.core.tensors import largest
from tfadv.engine.gradients import NoGradientError
from tfadv.engine.loop import Outcome
from tfadv.evaluation.scoring import Scorer
from tfadv.evaluation.windows import Stack, Window
from tfadv.tasks import Task
from tfadv.threats import Threat
from tfadv.victims.victim import Victim

_SAMPLES = 10  # An adaptive attack on a random model averages this many gradients on each step.


class Found(NamedTuple):
    """Adversarial inputs by row, the rows whose gradient was missing or partly NaN, and the number of model calls."""

    inputs: dict[int, np.ndarray]
    without_gradient: list[int]
    calls: int


@dataclasses.dataclass(eq=False)
class PlannedAttack:
    """An attack layer, and how it is used on the rows of a window.

    Attributes:
        threat: the layer's, with the epsilon that the data's dtype can use.
        victim: the model to attack. It is `None` for a transfer attack, which was built on another model or on none.
        stop_early: drop broken examples, where the attack and the task allow it.
        follows_others: it gets only the survivors of the attacks before it, so its figure includes theirs.
        is_shared: defences and other models are scored on its results too.
        adaptive: pass gradients straight through cuts, and average them over a random model.
        warm_start: go on from each example's worst version so far.
    """

    name: str
    layer: Attack
    threat: Threat
    victim: Victim | None
    batch_size: int
    metrics: Sequence[str] = ()
    stop_early: bool = False
    follows_others: bool = False
    is_shared: bool = False
    adaptive: bool = False
    warm_start: bool = False

    def __post_init__(self) -> None:
        self._copy = functools.cache(self._make_copy)
        self._is_cut = self.access == "gradients" and getattr(self.victim, "reveals", None) != "gradients"

    @property
    def access(self) -> Literal["gradients", "scores", "transfer"]:
        """What the attack gets from the model."""
        if self.victim is None or not isinstance(self.layer, WhiteBox):
            return "transfer"
        return "gradients" if self.layer.uses_gradients else "scores"

    def run(
        self, window: Window, rows: np.ndarray, epsilon: float, steps: int | None, is_random: bool, starts: Any
    ) -> Found:
        """Attacks those rows. `starts` has each row's first iterate; a clean input leaves the attack its own."""
        inputs: dict[int, np.ndarray] = {}
        without_gradient, calls = [], 0
        # An attack that stops early forms its own batches, in which survivors take the places of broken examples.
        stacks = window.stacks(rows, None if self._stops_early(is_random) else self.batch_size)
        try:
            for stack in () if self._is_cut else stacks:
                start = np.stack([starts[row] for row in stack.rows]).astype("f") if self.victim else None
                outcome = self._run_stack(stack, epsilon, steps, is_random, start)
                inputs.update(zip(stack.rows, outcome.x.numpy(), strict=True))
                without_gradient += stack.rows[(outcome.no_gradient | outcome.nan_gradient).numpy()].tolist()
                calls += int(outcome.calls.numpy().sum()) if self.victim else 0
        except NoGradientError:
            if self.victim is None:
                raise
            self._is_cut = not self._overrides_call  # Tracing it again would fail in the same way.
            return Found({row: window.inputs[row] for row in rows}, rows.tolist(), 0)
        if self._is_cut:
            return Found({row: window.inputs[row] for row in rows}, rows.tolist(), 0)
        return Found(inputs, without_gradient if self.victim else [], calls)

    @property
    def _overrides_call(self) -> bool:
        return type(self.layer).call is not Attack.call or type(self.layer).__call__ is not Attack.__call__

    def _stops_early(self, is_random: bool) -> bool:
        return self.stop_early and not is_random and not self._overrides_call

    def _make_copy(self, is_random: bool, *settings: Any) -> Attack:
        """The layer, pointed at the victim. If `settings` are given, they are its epsilon and steps."""
        layer = self.layer
        if self.victim and isinstance(layer, WhiteBox):
            early = Mode(self.batch_size, self.metrics) if self._stops_early(is_random) else Mode()
            samples = _SAMPLES if self.adaptive and is_random else 1
            layer = layer.against(self.victim, early._replace(straight_through=self.adaptive, samples=samples))
        if settings:
            layer = layer.copy()
            layer.epsilon, layer.steps = settings
        return layer

    def _run_stack(self, stack: Stack, epsilon: float, steps: int | None, is_random: bool, start: Any) -> Outcome:
        name = self.layer.victim and self.layer.victim.input
        keywords: dict[str, Any] = {} if stack.region is None else {"region": stack.region}
        if not self._overrides_call:
            keywords |= {"others": stack.others if name else None, "start": start}
            outcome = self._copy(is_random).run(stack.x, stack.labels, epsilon=epsilon, steps=steps, **keywords)
            return outcome if self.victim else outcome._replace(x=outcome.checked())

        # A subclass with its own `call` is called as its author would call it, and its result is checked.
        layer = self._copy(is_random, epsilon, steps or self.layer.steps)
        x = layer({**stack.others, name: stack.x} if name else stack.x, stack.labels, **keywords)
        outcome = Outcome.of(tf.convert_to_tensor(x[name] if name else x))
        allowed = layer.allowed(layer.read_batch(tf.constant(stack.x), **keywords))
        attacked = tf.cast(outcome.x, tf.float32)
        if not tf.reduce_all(
            largest(allowed.project(attacked) - attacked) <= 1e-3 * epsilon + 1e-6 * largest(attacked)
        ):
            raise ValueError(f"The attack {self.name} returns inputs outside its budget, value range or region.")
        return outcome._replace(calls=outcome.calls + layer.steps)


class Fallbacks(NamedTuple):
    """The attacks that hidden gradients do not stop.

    `adaptive` ascends the training loss, and `adaptive_targeted` aims at classes or at the metric. A random model gets
    `averaging` in place of the latter and of `square`.
    """

    adaptive: PlannedAttack
    adaptive_targeted: PlannedAttack
    averaging: PlannedAttack
    square: PlannedAttack


@dataclasses.dataclass(frozen=True)
class ScoredModel:
    """The evaluated model, the same behind a defence, or another one that is scored on the same adversarial inputs.

    `fallbacks` is `None` if no attack uses this model's gradients.
    """

    role: Literal["model", "defense", "other"]
    name: str
    scorer: Scorer
    attacks: Sequence[PlannedAttack] = ()
    fallbacks: Fallbacks | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is the same for every window.

    Attributes:
        asked_metrics: those that the user named. An example survives until all of them are at their worst.
        models: the evaluated one comes first.
        budgets: the points of the curve, from small to large. The last is the threat's epsilon.
        curve: the budgets at which attacks run for the curve's sake.
        curve_steps: run only the first attack there, with this many steps. `None` runs all in full.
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
    curve_steps: int | None

    @property
    def epsilon(self) -> float:
        return self.threat.epsilon

    def budget(self, attack: PlannedAttack) -> float:
        """The smallest point of the curve for which this attack's results count."""
        return attack.threat.epsilon if attack.threat.name == self.threat.name else self.epsilon

    def is_waveform(self, x: np.ndarray) -> bool:
        """Whether a sound file can hold this example."""
        return self.task.grid(x.ndim + 1, self.value_range) is not None


def unused(name: str, taken: Iterable[str] | Mapping[str, Any]) -> str:
    """The name, with a number if it is taken."""
    taken = list(taken)
    names = [name, *(f"{name} ({number})" for number in range(2, len(taken) + 2))]
    return next(name for name in names if name not in taken)
