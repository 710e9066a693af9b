"""What happens to one window, in order, and how its model calls are shared out."""

import contextlib
from collections.abc import Sequence

import numpy as np

from tfadv.evaluation import checks
from tfadv.evaluation.findings import Findings
from tfadv.evaluation.plan import PlannedAttack, ScoredModel
from tfadv.evaluation.search import run_search, search_for
from tfadv.evaluation.search.columns import drop_needless_changes
from tfadv.evaluation.search.distances import Distances
from tfadv.evaluation.search.places import search_places

# Of an effort's calls, the search leaves these shares for the checks, and for each example that the curve will need.
_CHECKS_SHARE, _CURVE_SHARE = 0.08, 0.45
_OTHER_METRIC_SHARE = 0.06  # Another graded metric starts from this one's results, and needs only this share.
_QUERIES_ON_THE_CURVE = 500


def attack_window(evaluated: Findings, others: Sequence[Findings]) -> None:
    """All that is done to one window. It depends on no other, which makes resuming and distributing exact."""
    if evaluated.task.tries_noise_as_constant:
        evaluated.score_constant_answer()
    for findings in (evaluated, *others):
        _run_attacks(findings, others if findings is evaluated else ())
        checks.run_checks(findings)
        _attack_other_metrics(findings)
    _trace_curve(evaluated)
    if evaluated.plan.table:
        drop_needless_changes(evaluated)


def _run_attacks(findings: Findings, others: Sequence[Findings]) -> None:
    """Runs a model's attacks at their own budgets. `others` are scored on the results of those that are shared."""
    for attack in findings.model.attacks:
        if attack is findings.model.search:
            _run_default_search(findings, attack)
            search_places(findings, attack, findings.survivors)
        elif attack.follows_tables:
            findings.attack(attack, findings.survivors, run=search_for(findings, attack).open)
        else:
            needs_all = attack.is_shared or attack.access == "transfer" or findings.plan.asked_metrics or attack.search
            rows = findings.window.rows if needs_all else np.flatnonzero(findings.clean.survives)
            with findings.on_top():
                findings.attack(attack, rows, others if attack.is_shared else ())


def _run_default_search(findings: Findings, attack: PlannedAttack) -> None:
    effort, count, rows = findings.plan.effort, len(findings.window), findings.survivors
    if findings.is_random or findings.lacks_gradient[rows].all():
        rows = rows[:0]  # Plain gradients are of no use here, and the fallback attacks will run.
    calls = findings.calls_left - _CHECKS_SHARE * effort.calls * count
    # This is held back even if no curve is wanted, so that the worst case does not depend on that.
    for_the_curve = _CURVE_SHARE * effort.calls if effort.is_full else 0
    if findings.task.is_right_or_wrong:
        run_search(findings, attack, rows, calls - for_the_curve * len(findings.harmed), for_the_curve)
    else:
        for_other_metrics = _OTHER_METRIC_SHARE * effort.calls * len(findings.worst_in)
        run_search(findings, attack, rows, calls - (for_the_curve + for_other_metrics) * count)


def _searching_attack(model: ScoredModel, findings: Findings) -> PlannedAttack | None:
    """The model's search, which must be the adaptive one if that was needed at the full budget."""
    was_needed = any(attack.adaptive and not attack.is_cut for attack in findings.used_fallbacks)
    attack = model.fallbacks.adaptive if model.fallbacks and was_needed else model.search
    return None if attack is None or attack.is_cut else attack


def _attack_other_metrics(findings: Findings) -> None:
    """An attack on top-1 may leave top-5 whole, so each reported metric gets a search of its own."""
    for name in findings.worst_in if findings.model.search else ():
        if not findings.can_worsen(name) or not (model := findings.model.for_metric(name)):
            continue
        left, own = findings.calls_left, findings.for_other_metric(model)
        calls = findings.plan.effort.calls * (0.5 if own.task.is_right_or_wrong else _OTHER_METRIC_SHARE)
        if (attack := _searching_attack(model, findings)) and len(rows := own.survivors):
            calls *= len(rows) * attack.samples(own.is_random)
            own.keep(search_for(own, attack).run(rows, calls, own.worst.x).scores, attack, own.plan.epsilon)
        for used, fallback in zip(findings.model.fallbacks or (), model.fallbacks or (), strict=True):
            if used in findings.used_fallbacks and not used.follows_tables:
                own.attack(fallback, own.survivors)
        findings.take_over(own, f"search on {name}")
        if own.task.is_right_or_wrong:  # Such a search is not held to the effort's calls.
            findings.allowance = findings.calls + left


def _trace_curve(findings: Findings) -> None:
    """Goes from large budgets to small. An example that one budget has not harmed is not tried with a smaller one."""
    plan, search = findings.plan, _searching_attack(findings.model, findings)
    distances = Distances(findings, search) if search and findings.task.is_right_or_wrong else None
    if distances:
        distances.find()
    larger, points = findings.worst, sorted(plan.curve, reverse=True)
    for index, budget in enumerate(points):
        harmed = (larger.damage > findings.clean.damage) | (larger.survives != findings.clean.survives)
        if search and len(rows := np.flatnonzero(harmed & findings.worst_at[budget].survives)):
            # A broken example's search ends at the first point that it survives. A graded one goes through all.
            turns = (
                np.sum(harmed & findings.worst_at[points[-1]].survives)
                if distances
                else len(rows) * (len(points) - index)
            )
            calls = plan.effort.calls if plan.has_own_curve else findings.calls_left / turns
            origins = findings.scaled((findings.smallest if distances else larger).take(rows), budget)
            with findings.on_top() if plan.has_own_curve else contextlib.nullcontext():
                found = search_for(findings, search, budget).run(rows, calls * len(rows), origins)
                findings.keep(found.scores, search, budget)
            if distances:
                distances.shrink(rows[~found.scores.survives])
        _other_attacks_within(findings, harmed, budget)
        larger = findings.worst_at[budget]


def _other_attacks_within(findings: Findings, harmed: np.ndarray, budget: float) -> None:
    """The user's attacks run on the user's curve, and a search without gradients runs wherever it was needed."""
    plan, used = findings.plan, findings.used_fallbacks
    if threat := plan.threat.transformation:
        (attack,) = findings.model.attacks
        calls = attack.layer.steps if plan.has_own_curve else plan.effort.calls // 12
        if not threat.listed():  # Listed settings have all been tried.
            findings.trial(attack, np.flatnonzero(harmed), budget, calls)
        return
    own = [one for one in findings.model.attacks if one.threat.name == plan.threat.name and one.threat.epsilon > budget]
    for attack in (*own, *used) if plan.has_own_curve else used:
        if not attack.follows_tables and len(rows := np.flatnonzero(harmed & findings.worst_at[budget].survives)):
            steps = None if plan.has_own_curve else min(attack.layer.steps, _QUERIES_ON_THE_CURVE)
            with findings.on_top():
                findings.keep(findings.try_attack(attack, rows, budget, steps), attack, budget)
