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
from tfadv.evaluation.search.columns import search_columns
from tfadv.evaluation.search.decisions import NORMS, search_decisions
from tfadv.evaluation.search.places import search_places
from tfadv.tasks import Task
from tfadv.victims.victim import Victim

_SMALL_INPUT = 256  # An input with up to this many values is also searched one value at a time.
_FEWEST_ROWS = 128
_GAINING_SHARE = 0.05  # A search without gradients goes on if its short run gains on this share of the examples.


def plan_fallbacks(
    victim: Victim,
    task: Task,
    effort: Effort,
    max_queries: float,
    settings: dict[str, Any],
    plan: Callable[..., PlannedAttack],
) -> Fallbacks:
    """The attacks that run after a check has failed. `plan` takes a title, a layer and flags of `PlannedAttack`."""
    queries = (5000 if task.is_right_or_wrong else 500) // (1 if effort.is_full else 10)
    queries = queries if max_queries == np.inf else int(max_queries)
    return Fallbacks(
        plan("adaptive search", Restart(victim, task, **settings), adaptive=True),
        plan("Square", Square(victim, task, steps=queries, **settings), warm_start=True),
        plan("coordinate search", CoordinateSearch(victim, task, steps=queries // 5, **settings), warm_start=True),
        plan("decision search", Square(victim, task, steps=queries, **settings), search=search_decisions),
        plan("column search", Square(victim, task, steps=effort.combinations, **settings), search=search_columns),
    )


def fallbacks_of(findings: Findings) -> Fallbacks:
    assert findings.model.fallbacks
    return findings.model.fallbacks


def blind_search(findings: Findings) -> PlannedAttack:
    """The search without gradients that tests the gradient attacks on a sample."""
    fallbacks, has_only_labels = fallbacks_of(findings), findings.model.scorer.victim.judged.reveals == "labels"
    return fallbacks.decisions if has_only_labels and _can_search_decisions(findings) else fallbacks.square.for_a_sample


def _can_search_decisions(findings: Findings) -> bool:
    return findings.task.is_right_or_wrong and findings.plan.threat.name in NORMS


def fall_back(findings: Findings, rows: np.ndarray) -> None:
    """Gives each fallback attack those of the rows that survive and have not had it yet."""

    def left(attack: PlannedAttack) -> np.ndarray:
        return rows[findings.worst.survives[rows] & ~findings.attacked_by[attack][rows]]

    fallbacks, reveals = fallbacks_of(findings), findings.model.scorer.victim.judged.reveals
    if len(left(fallbacks.adaptive)):
        search_adaptively(findings, left(fallbacks.adaptive))
    if findings.model.scorer.has_cut or findings.lacks_gradient.any() or findings.is_random:
        search_places(findings, fallbacks.adaptive, rows[findings.worst.survives[rows]])
    if findings.plan.table:  # The column search follows on every table.
        return
    with findings.on_top():
        can_search_decisions = _can_search_decisions(findings)
        if reveals != "gradients" and can_search_decisions and len(left(fallbacks.decisions)):
            _search_where_scores_are_flat(findings, left(fallbacks.decisions), reveals == "labels")
        # The other searches need repeatable scores, so a random model gets only averaged gradients.
        if findings.is_random or (reveals == "labels" and can_search_decisions):
            return
        is_small = findings.window.inputs[0].size <= _SMALL_INPUT
        for attack in (fallbacks.square, fallbacks.coordinates) if is_small else (fallbacks.square,):
            if len(left(attack)):
                findings.attack(attack, left(attack), run=functools.partial(_search_while_it_gains, findings, attack))


def search_table(findings: Findings, has_sound_gradients: bool) -> None:
    """Runs the column search on all survivors.

    Where gradients reach every change, it starts on the rows that are nearest to failing, and ends if none breaks.
    """
    attack, rows, table = fallbacks_of(findings).columns, findings.survivors, findings.plan.table
    assert table
    is_smooth = all(isinstance(rule.reach, float) for rule in table.rules) and findings.plan.grid is None
    with findings.on_top():
        if is_smooth and has_sound_gradients and findings.task.is_right_or_wrong:
            order = rows[np.argsort(-findings.worst.margin[rows])]
            nearest, rows = map(np.sort, np.split(order, [max(len(rows) // 32, _FEWEST_ROWS)]))
            if findings.attack(attack, nearest).survives.all():
                return
        findings.attack(attack, rows)


def _search_where_scores_are_flat(findings: Findings, rows: np.ndarray, has_only_labels: bool) -> None:
    """Runs the decision search where noise moves no score, as when a quantised softmax has rounded to 1."""
    attack, plan = fallbacks_of(findings).decisions, findings.plan
    if not has_only_labels:
        rows = rows[findings.try_attack(plan.noise, rows, plan.epsilon).margin == findings.clean.margin[rows]]
    queries = attack.layer.steps if has_only_labels else attack.layer.steps // 2  # Square gets the other half.
    findings.attack(attack, rows, run=lambda rows: findings.trial(attack, rows, plan.epsilon, queries))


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
