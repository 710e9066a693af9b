"""From the records of all windows to the content of `results.json`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfadv.attacks.sticker import Sticker
from tfadv.evaluation.checks import CHECKS, CHECKS_AFTER_FALLBACK
from tfadv.evaluation.plan import Plan, PlannedAttack
from tfadv.evaluation.resume import Record
from tfadv.evaluation.windows import Window
from tfadv.report import verdict
from tfadv.report.example_table import COLUMNS
from tfadv.tasks import drawing
from tfadv.threats import ranges

_SIZES: dict[str, Any] = {"linf": np.max, "l2": np.mean, "rms": np.mean, "ssim": np.mean, "snr": np.mean}
_USUAL_RANGES = ((0, 255), (0, 1), (-1, 1))

# Estimates map each metric to its "value", and to the "low" and "high" ends of its interval.
type Estimates = dict[str, dict[str, Any]]


def summarise(record: Record, plan: Plan, first_window: Window, class_names: Sequence[str] | None) -> dict[str, Any]:
    """The findings of a report."""
    model, *others = models = [_ModelSummary(record, plan, index) for index in range(len(plan.models))]
    metric, reveals = model.metrics[0], plan.models[0].scorer.victim.judged.reveals
    results = {
        "status": model.status(),
        "metric": metric,
        "unit": plan.task.unit,
        "higher_is_better": plan.task.higher_is_better,
        "epsilon": plan.epsilon,
        "norm": plan.threat.name,
        "examples": len(model.statistics("clean", "")),
        "clean": model.estimate("clean", ""),
        "constant_answer": model.constant_answer(),
        "worst_case": model.worst(plan.epsilon),
        "default_attacks": plan.has_default_set,
        "attacks": [model.attack(attack) for attack in model.attacks()],
        "checks": model.checks(),
        "curve": [{"epsilon": 0.0, **model.estimate("clean", "")[metric]}]
        + [{"epsilon": budget, **model.worst(budget)[metric]} for budget in plan.budgets if budget],
        "curve_steps": None,
        "effort": plan.effort.name if plan.has_default_set else None,
        "late_gain": model.late_gain(),
        "still_finding_breaks": model.was_still_finding_breaks(),
        "classes": model.classes(class_names),
        "class_count": None if reveals == "labels" else plan.task.class_count(model.statistics("clean", "")),
        "columns": model.columns(),
        "allowed": _allowed(plan),
        "places_have_gaps": bool(model.total("search", "", "has_gaps")),
        "corruptions": model.listed(),
        "exhaustive": model.was_exhaustive(),
        "grey_level": _grey_level(plan, first_window.inputs[0]),
        "defenses": [other.as_defense() for other in others if other.model.role == "defense"],
        "victims": [other.as_other_model() for other in others if other.model.role == "other"],
        "model_calls": sum(one.total("cost", "", "calls") for one in models),
        "most_queries": int(record.joined((0, "cost", "", "most_queries")).max()),
        "cut_short": bool(model.total("cost", "", "cut_short")),
    }
    if verdict.is_like_a_constant(results):
        results["status"] = "inconclusive"
    results["better_value_range"] = None if verdict.beats_a_constant(results) else _better_range(plan, first_window)
    return results


def examples(record: Record) -> dict[str, np.ndarray]:
    """The table of the evaluated model's examples."""
    return {column: record.joined((0, "examples", "", column)) for column in COLUMNS}


def _allowed(plan: Plan) -> str:
    """What the attacker could do. A sticker can do far less than the patch that holds it."""
    layers = [attack.layer for attack in plan.models[0].attacks]
    if len(stickers := [layer for layer in layers if isinstance(layer, Sticker)]) < len(layers):
        return plan.threat.explain()
    sizes = " or ".join(dict.fromkeys("{}x{}".format(*sticker.picture.shape) for sticker in stickers))
    return f"paste a fixed picture of {sizes} pixels once, at a random place"


def _grey_level(plan: Plan, x: np.ndarray) -> float | None:
    """One level of an 8-bit image in the input's units, if the inputs are images."""
    if plan.table:
        return None
    if plan.value_range != (0, 255) and not (x.ndim == 3 and x.shape[-1] in (1, 3) and min(x.shape[:2]) > 3):
        return None
    return ranges.width(ranges.for_scaling(plan.value_range, x)) / 255


def _better_range(plan: Plan, window: Window) -> tuple[int, int] | None:
    """The usual value range in which the model does clearly better on this window, if there is one."""
    is_free_to_ask = plan.max_queries == np.inf and not plan.models[0].scorer.victim.is_remote
    if plan.table or not is_free_to_ask or plan.value_range not in _USUAL_RANGES:
        return None
    (low, high), scorer, scores = plan.value_range, plan.models[0].scorer, {}
    for other in _USUAL_RANGES:
        inputs = [other[0] + (x.astype(np.float32) - low) / (high - low) * (other[1] - other[0]) for x in window.inputs]
        with contextlib.suppress(Exception):  # A model may fail in any way on inputs that it was not made for.
            statistics = scorer.score(window.stacks(window.rows, scorer.batch_size, inputs)).statistics
            scores[other] = next(iter(plan.task.pool(statistics).values())) * (1 if plan.task.higher_is_better else -1)
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] > scores[plan.value_range] + 0.05 else None


class _ModelSummary:
    """What all windows have found about one of the plan's models."""

    def __init__(self, record: Record, plan: Plan, index: int) -> None:
        self._record, self._plan, self._index = record, plan, index
        self.model = plan.models[index]
        self.estimate = functools.cache(self._estimate)
        self.metrics = plan.reported(list(plan.task.pool(self.statistics("clean", "")[:1])))

    def statistics(self, section: str, name: str) -> np.ndarray:
        """A window in which an attack was not needed counts as the other attacks left it."""
        worst = self._index, "worst", repr(self._plan.epsilon), "statistics"
        return self._record.joined((self._index, section, name, "statistics"), worst)

    def total(self, section: str, name: str, field: str) -> int:
        return round(self._values(section, name, field).sum())

    def attacks(self) -> list[PlannedAttack]:
        later = [self.model.search.for_places] if self.model.search else []
        if fallbacks := self.model.fallbacks:
            later += [fallbacks.adaptive, fallbacks.adaptive.for_places, *fallbacks[1:]]
        used = [attack for attack in later if self.total("attack", attack.name, "examples")]
        return [*self.model.attacks, *used]

    def worst(self, budget: float) -> Estimates:
        """Each example's worst version, pooled. A single attack, or a smaller budget, stands if it is worse still."""
        plan = self._plan
        columns = [("worst", repr(point)) for point in reversed(plan.budgets) if point <= budget] + [("clean", "")]
        columns += [("attack", attack.name) for attack in self.attacks() if plan.budget(attack) <= budget]
        columns += [("worst in", name) for name in self.metrics[1:] if budget == plan.epsilon]
        columns += [("received", name) for name in self._received()]
        listed = [one["metrics"] for one in self.listed() if one["severity"] <= budget]
        return self._worst_of([*(self.estimate(*column) for column in columns), *listed])

    def late_gain(self) -> float | None:
        """By how much the last third of the search's calls changed the examples' mean metric."""
        gains = self._values("search", "", "late_gain")
        return float(gains.sum()) / len(self.statistics("clean", "")) if len(gains) else None

    def was_still_finding_breaks(self) -> bool | None:
        """A late gain counts if it is a break, a tenth of a point, or a thousandth of an error in its own units."""
        if (gain := self.late_gain()) is None:
            return None
        task, worst = self._plan.task, self.worst(self._plan.epsilon)[self.metrics[0]]["value"]
        return gain > (0 if task.is_right_or_wrong else 1e-3 * (1 if task.unit == "%" else abs(worst)))

    def constant_answer(self) -> float | None:
        """The attacked metric of the best answer that is known to ignore the input."""
        task, measured = self._plan.task, self._values("constant", "", "statistics")
        values = [task.constant_answer(self.statistics("clean", ""))]
        values += [task.pool(measured)[self.metrics[0]]] if len(measured) else []
        known = [value for value in values if value is not None and np.isfinite(value)]
        return (max if task.higher_is_better else min)(known, default=None)

    def attack(self, attack: PlannedAttack) -> dict[str, Any]:
        fields = "examples", "no_gradient", "calls", "harmed"
        examples, no_gradient, calls, harmed = (self.total("attack", attack.name, field) for field in fields)
        sizes = {name: self._values("attack", attack.name, name) for name in _SIZES}
        sizes = {name: values[np.isfinite(values)] for name, values in sizes.items()}
        had_no_gradient = (examples and not calls and attack.victim) or (no_gradient >= examples and not harmed)
        return {
            "name": attack.name,
            "access": attack.access,
            "source": attack.layer.source() if attack.access == "transfer" else None,
            "epsilon": attack.threat.epsilon,
            "norm": attack.threat.name,
            "threat": attack.threat.describe(),
            "cumulative": attack.follows_others,
            "metrics": None if had_no_gradient else self.estimate("attack", attack.name),
            "examples": examples,
            "no_gradient": no_gradient if calls or not attack.victim else examples,
            "model_calls": calls,
            "seconds": float(self._values("attack", attack.name, "seconds").sum()),
            "perceptibility": {name: float(_SIZES[name](values)) for name, values in sizes.items() if len(values)},
        }

    def checks(self) -> list[dict[str, Any]]:
        """A failed check is `resolved` if the fallback attacks made up for it and passed their own checks."""
        outcomes = {check: self._values("check", check.name, "failed") for check in (*CHECKS, *CHECKS_AFTER_FALLBACK)}
        resolved = not any(check.remedy for check, failed in outcomes.items() if failed.any())
        return [
            {"name": check.name, "passed": False, "resolved": resolved, "text": check.failed, "remedy": check.remedy}
            if failed.any()
            else {"name": check.name, "passed": True, "resolved": True, "text": check.passed, "remedy": None}
            for check, failed in outcomes.items()
            if len(failed)
        ]

    def status(self) -> str:
        failed = {check["name"] for check in self.checks() if not check["passed"]}
        if failed & {"fallback", "batch"}:
            return "inconclusive"
        if self.was_exhaustive() and not failed:
            return "measured"
        if threat := self._plan.threat.transformation:  # Gradients are not needed here, but a search needs scores.
            is_blind = self.model.scorer.victim.judged.reveals == "labels" and not threat.listed()
            return "upper bound" if is_blind or failed else "measured"
        with_gradients = [self.attack(attack) for attack in self.attacks() if attack.access == "gradients"]
        got_gradients = any(attack["metrics"] for attack in with_gradients)
        worst = self.worst(self._plan.epsilon)[self.metrics[0]]["value"]
        is_broken = worst == 0 and self._plan.task.higher_is_better
        if not with_gradients or self.model.scorer.victim.reveals != "gradients":
            return "upper bound"
        if (failed or self._plan.table) and not is_broken and not got_gradients:
            return "upper bound"
        return "masked" if failed else "measured"

    def was_exhaustive(self) -> bool:
        """Whether every unbroken row of a table was tried with every change that is allowed."""
        flags = self._values("search", "", "exhaustive")
        return bool(len(flags) and flags.all())

    def columns(self) -> list[dict[str, Any]]:
        """For each column that may change, the number of harmed rows in whose worst version it has changed."""
        if (table := self._plan.table) is None:
            return []
        used, harmed = (
            self._values("columns", "", "used").reshape(-1, len(table.rules)),
            self.total("columns", "", "harmed"),
        )
        return [
            {"name": rule.title, "allowed": rule.describe(self._plan.epsilon), "used": int(count), "harmed": harmed}
            for rule, count in zip(table.rules, used.sum(0), strict=True)
        ]

    def listed(self) -> list[dict[str, Any]]:
        """The metrics under each of the threat's settings, if it lists them."""
        if (threat := self._plan.threat.transformation) is None:
            return []
        return [
            {"kind": kind, "severity": strength, "metrics": self.estimate("listed", f"{kind} {strength:g}")}
            for kind, settings in threat.listed().items()
            for strength in threat.strength(settings).tolist()
        ]

    def classes(self, names: Sequence[str] | None) -> list[dict[str, Any]]:
        clean = self._plan.task.per_class(self.statistics("clean", ""))
        worst = self._plan.task.per_class(self.statistics("worst", repr(self._plan.epsilon)))
        return [
            {"index": index, "name": drawing.name(index, names), "clean": value, "worst_case": worst.get(index, 0.0)}
            for index, value in clean.items()
        ]

    def as_other_model(self) -> dict[str, Any]:
        attacks = {name: self.estimate("received", name) for name in self._received()}
        return {"name": self.model.name, "clean": self.estimate("clean", ""), "attacks": attacks}

    def as_defense(self) -> dict[str, Any]:
        received = self.as_other_model()
        unaware = self._worst_of([self.estimate("received_worst", ""), *received["attacks"].values()])
        aware = self.worst(self._plan.epsilon) if self.model.attacks else None
        return {**received, "unaware": unaware, "aware": aware, "status": self.status(), "checks": self.checks()}

    def _received(self) -> list[str]:
        """The names of the attacks whose results this model was scored on."""
        return [attack.name for attack in self._plan.models[0].attacks if self._index and attack.is_shared]

    def _values(self, section: str, name: str, field: str) -> np.ndarray:
        return self._record.joined((self._index, section, name, field))

    def _estimate(self, section: str, name: str) -> Estimates:
        task, statistics = self._plan.task, self.statistics(section, name)
        values = task.pool(statistics)
        if any(np.isnan(values[metric]) for metric in self.metrics):
            raise ValueError("The labels hold nothing to score: all are ignored or missing, or none is positive.")
        estimates = {}
        for metric, (low, high) in task.intervals(statistics).items():
            value = values[metric]
            estimates[metric] = {"value": value, "low": min(float(low), value), "high": max(float(high), value)}
        return {metric: estimates[metric] for metric in self.metrics}

    def _worst_of(self, candidates: Sequence[Estimates]) -> Estimates:
        pick = min if self._plan.task.higher_is_better else max
        return {name: pick((one[name] for one in candidates), key=lambda e: e["value"]) for name in self.metrics}
