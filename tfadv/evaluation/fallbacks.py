"""The attacks that hidden gradients do not stop. They run once a check has failed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tfadv.attacks.apgd import CoordinateSearch, Square
from tfadv.attacks.restart import Restart
from tfadv.evaluation.effort import Effort
from tfadv.evaluation.findings import Findings, Trial
from tfadv.evaluation.plan import Fallbacks, PlannedAttack
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search import run_search
from tfadv.tasks import Task
from tfadv.victims.victim import Victim

_SMALL_INPUT = 256  # An input with up to this many values is also searched one value at a time.
_GAINING_SHARE = 0.05  # A search without gradients goes on if its short run gains on this share of the examples.


def plan_fallbacks(
    victim: Victim, task: Task, effort: Effort, settings: dict[str, Any], plan: Callable[..., PlannedAttack]
) -> Fallbacks:
    """The attacks that run after a check has failed. `plan` takes a title, a layer and flags of `PlannedAttack`."""
    queries = (5000 if task.is_right_or_wrong else 500) // (1 if effort.is_full else 10)
    return Fallbacks(
        plan("adaptive search", Restart(victim, task, **settings), adaptive=True),
        plan("Square", Square(victim, task, steps=queries, **settings), warm_start=True),
        plan("coordinate search", CoordinateSearch(victim, task, steps=queries // 5, **settings), warm_start=True),
    )


def fallbacks_of(findings: Findings) -> Fallbacks:
    assert findings.model.fallbacks
    return findings.model.fallbacks


def fall_back(findings: Findings, rows: np.ndarray) -> None:
    """Gives each fallback attack those of the rows that survive and have not had it yet."""

    def left(attack: PlannedAttack) -> np.ndarray:
        return rows[findings.worst.survives[rows] & ~findings.attacked_by[attack][rows]]

    adaptive, square, coordinates = fallbacks_of(findings)
    if len(left(adaptive)):
        search_adaptively(findings, left(adaptive))
    is_small = findings.window.inputs[0].size <= _SMALL_INPUT
    # These searches need repeatable scores, so a random model gets only averaged gradients.
    for attack in () if findings.is_random else (square, coordinates) if is_small else (square,):
        if len(left(attack)):
            with findings.on_top():
                findings.attack(attack, left(attack), run=functools.partial(_search_while_it_gains, findings, attack))


def _search_while_it_gains(findings: Findings, attack: PlannedAttack, rows: np.ndarray) -> Trial:
    """A search without gradients, which ends after a tenth of its queries if it adds nothing to sound gradients."""
    epsilon, before = findings.plan.epsilon, findings.worst.take(rows)
    if findings.lacks_adaptive_gradient[rows].any():
        return findings.trial(attack, rows, epsilon)
    short = findings.trial(attack, rows, epsilon, max(attack.layer.steps // 10, 1))
    is_further = short.scores.margin - before.margin > 0.02 * np.abs(before.margin - findings.clean.margin[rows])
    if is_further.mean() < _GAINING_SHARE and not np.any(short.scores.damage > before.damage):
        return short
    best = findings.worst.worst_with(short.scores)
    if not len(left := rows[best.survives[rows]]):
        return short
    full = findings.trial(attack, left, epsilon, starts=best.x)
    return Trial(best.worst_with(full.scores).take(rows), [], short.calls + full.calls)


def search_adaptively(findings: Findings, rows: np.ndarray) -> Scores:
    """The search with straight-through gradients. It gets the effort's calls anew, and so does the curve."""
    attack = fallbacks_of(findings).adaptive
    calls = findings.plan.effort.calls * attack.samples(findings.is_random)
    found = run_search(findings, attack, rows, calls * len(rows))
    findings.allowance = findings.calls + calls * len(findings.window)
    return found
