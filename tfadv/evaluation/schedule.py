"""Which attacks run, in which order, and on which examples. A better search belongs here."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfadv.attacks.apgd import APGD, Square
from tfadv.attacks.base import Attack
from tfadv.attacks.houdini import Houdini
from tfadv.attacks.pgd import PGD
from tfadv.evaluation.findings import Findings
from tfadv.evaluation.plan import Fallbacks, PlannedAttack
from tfadv.tasks import Task
from tfadv.victims.victim import Victim

CURVE_SHARES = (1 / 8, 1 / 4, 1 / 2)  # The default curve is taken at these shares of epsilon.
_CORNER_STEPS = 20
_QUERIES_FOR_A_STEP = 25  # On the curve, a search without gradients gets this many queries in place of each step.


def default_set(victim: Victim, task: Any, metrics: Sequence[str], settings: dict[str, Any]) -> dict[str, Attack]:
    """The attacks that run unless others are named, by their titles."""
    attacks: dict[str, Attack] = {
        "Houdini": Houdini(victim, task, steps=20 if task.picks_one_class else 40, **settings),
        "APGD": APGD(victim, task, steps=100 if task.picks_one_class else 30, **settings),
    }
    if task.picks_one_class:
        attacks["targeted APGD"] = APGD(victim, task, loss="targeted-dlr", steps=40, restarts=3, **settings)
    # An attack on top-1 may leave top-5 whole, so each metric that is asked for gets an attack of its own.
    for name in (name for name in metrics if getattr(task, "metric", name) != name):
        with contextlib.suppress(ValueError):  # The task reports this metric, but cannot attack it.
            attacks[f"Houdini on {name}"] = Houdini(
                victim, dataclasses.replace(task, metric=name), steps=40, **settings
            )
    return attacks


def fallbacks(victim: Victim, task: Task, settings: dict[str, Any], plan: Callable[..., PlannedAttack]) -> Fallbacks:
    """The attacks that run after a check has failed. `plan` takes a title, a layer and flags of `PlannedAttack`."""
    default = default_set(victim, task, (), settings)
    # Random answers mislead APGD's choice of steps. A fixed schedule with momentum averages them out.
    steady = PGD(victim, task, steps=default["APGD"].steps, relative_step=(0.5, 0.02), momentum=0.75, **settings)
    targeted = "targeted APGD" if task.picks_one_class else "Houdini"
    return Fallbacks(
        plan("adaptive APGD", default["APGD"], adaptive=True),
        plan(f"adaptive {targeted}", default[targeted], adaptive=True),
        plan("adaptive PGD", steady, adaptive=True),
        plan("Square", Square(victim, task, steps=5000 if task.picks_one_class else 500, **settings), warm_start=True),
    )


def curve_steps(task: Task) -> int:
    """The steps that the first attack gets at each point of the default curve."""
    return 20 if task.picks_one_class else 10


def run_attacks(findings: Findings, others: Sequence[Findings]) -> None:
    """Runs a model's attacks at their own budgets. `others` are scored on the results of those that are shared."""
    for index, attack in enumerate(findings.model.attacks):
        if attack.is_shared or attack.access == "transfer":
            rows = findings.window.rows
        elif not attack.follows_others:
            rows = np.flatnonzero(findings.clean.survives)
        elif index and (findings.is_random or findings.lacks_gradient[findings.survivors].all()):
            rows = findings.window.rows[:0]  # Another plain attack would fail too, and the fallbacks will run.
        else:
            rows = findings.survivors
        findings.attack(attack, rows, others if attack.is_shared else ())
    if findings.plan.has_default_set and len(findings.survivors) and not findings.is_random:
        _restart_from_corners(findings)


def _restart_from_corners(findings: Findings) -> None:
    """Runs the first attack again from all values raised, and from all lowered, if that gains on a sample.

    A threshold such as a ReLU hides the gradient of a whole dark background, and random starts seldom get past it.
    """
    attack, epsilon = findings.model.attacks[0], findings.plan.epsilon

    def gains(rows: np.ndarray, sign: int) -> bool:
        before, clean = findings.worst.take(rows), findings.clean.take(rows)
        starts = {row: findings.window.inputs[row].astype("f") + sign * epsilon for row in rows}
        found = findings.try_attack(attack, rows, epsilon, _CORNER_STEPS, starts)
        findings.keep(found, attack, epsilon)
        findings.worst_by["gradients"] = findings.worst_by["gradients"].worst_with(found)
        further = found.margin - before.margin > 0.01 * np.abs(before.margin - clean.margin)
        return bool(further.mean() >= 0.25 or np.any(before.survives & ~found.survives))

    for sign in (1, -1):
        sample = findings.survivors[: np.clip(len(findings.window) // 8, 2, 16)]
        if len(sample) and gains(sample, sign) and len(rest := np.setdiff1d(findings.survivors, sample)):
            gains(rest, sign)


def trace_curve(findings: Findings) -> None:
    """Goes from large budgets to small. An example that one budget has not harmed is not tried with a smaller one."""
    plan, model, larger = findings.plan, findings.model, findings.worst
    used_fallbacks = [attack for attack in model.fallbacks or () if findings.attacked_by[attack].any()]
    for budget in reversed(plan.budgets[:-1]):
        attacks = model.attacks[: 1 if plan.curve_steps else None] if budget in plan.curve else []
        attacks = [one for one in attacks if one.threat.name == plan.threat.name and one.threat.epsilon > budget]
        harmed = (larger.damage > findings.clean.damage) | (larger.survives != findings.clean.survives)
        for attack in (*attacks, *used_fallbacks):
            steps = plan.curve_steps and plan.curve_steps * (_QUERIES_FOR_A_STEP if attack.access == "scores" else 1)
            if len(rows := np.flatnonzero(harmed & findings.worst_at[budget].survives)):
                findings.keep(findings.try_attack(attack, rows, budget, steps), attack, budget)
        larger = findings.worst_at[budget]
