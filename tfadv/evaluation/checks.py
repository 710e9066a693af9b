"""Checks for false robustness. A failed one starts the attacks of `fallbacks.py`.

Each check returns True if it fails, False if it passes, and None if it does not apply. Some run attacks of their own,
whose results count towards the worst case, so the cheap and certain checks come first.

Reference: Athalye, Carlini and Wagner, "Obfuscated Gradients Give a False Sense of Security".
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfadv.evaluation.fallbacks import blind_search, fall_back, fallbacks_of, search_adaptively, search_table
from tfadv.evaluation.findings import Findings
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.search import try_briefly
from tfadv.threats import ranges

_BEATEN = 0.25  # Another method beats the gradient attacks if it does better on more than this share of a sample,
_BROKEN = 0.1  # or if it breaks this share of it.
_BROKEN_AFTER_FALLBACK = 0.02  # The adaptive attack must leave the search less than this share to break.
_CLEARLY_MORE = 0.25  # A sound attack on another loss can fall this far short of the best margin.
_CLEAR_LEAD = 4  # A sound attack moves the margin at least this many times as far as noise does.
_FEW = 0.05  # This share of a window may lack a signal, as examples in a saturated corner do.
_HUGE_STEPS, _SEARCH_STEPS = 20, 200
_SEARCH_SHARE = 0.04  # Where nothing raises a doubt, the check by Square gets this share of the effort's calls.


def answers_depend_on_luck(findings: Findings) -> bool:
    """Some models are random only away from clean inputs, so the attacked survivors are asked about too."""
    if not findings.is_random and len(findings.survivors):
        findings.ask_again(findings.worst.take(findings.survivors[:32]))
    return findings.is_random


def answers_depend_on_batch(findings: Findings) -> bool:
    return findings.depends_on_batch


def gradients_are_missing(findings: Findings) -> bool:
    return bool(findings.lacks_gradient[findings.survivors].any())


def transfer_is_stronger(findings: Findings) -> bool | None:
    if "transfer" not in findings.worst_by:
        return None
    rows = np.flatnonzero(findings.clean.survives)
    return _beats(findings, findings.worst_by["transfer"].take(rows), findings.worst_by["gradients"], by_margin=False)


def steps_fall_short(findings: Findings) -> bool | None:
    """No gradient attack can get from the input to the edge of the budget."""
    plan = findings.plan
    if plan.has_default_set or not len(findings.survivors):
        return None
    attacks: list[Any] = [attack for attack in findings.model.attacks if attack.access == "gradients"]
    return all(attack.layer.reach() * plan.budget(attack) < 0.99 * plan.epsilon for attack in attacks)


def a_cut_hides_gradients(findings: Findings) -> bool | None:
    if not (findings.model.scorer.has_cut and len(findings.survivors)):
        return None
    before = findings.worst_by["gradients"]
    return _beats(findings, search_adaptively(findings, findings.survivors), before)


def unlimited_budget_fails(findings: Findings) -> bool | None:
    """An unlimited budget leaves most examples unbroken, and either their margins do not rise or Square does better.

    Without the second part, this would fail a model in which the attacked input has too little say to break it.
    """
    if not len(rows := _sample(findings, fewest=2, most=4)):
        return None
    attack = next(attack for attack in findings.model.attacks if attack.access == "gradients")
    square = fallbacks_of(findings).square.for_a_sample
    with contextlib.suppress(ValueError):  # A model may answer NaN, or refuse, far outside the user's budget.
        attacked = try_briefly(findings, attack, rows, _unlimited(findings, attack.threat, rows), _HUGE_STEPS)
        if not np.mean(left := ~findings.is_broken(attacked)) > 0.5:
            return False
        if np.all(attacked.margin <= findings.clean.margin[rows]):
            return True
        if findings.plan.task.total_failure is None:  # Such an error must only grow beyond that of the real budget.
            return _beats(findings, findings.worst.take(rows), findings.clean.replacing(attacked))
        searched = findings.try_attack(square, rows[left], _unlimited(findings, square.threat, rows), _SEARCH_STEPS)
        return _beats(findings, searched, findings.clean.replacing(attacked))
    return None


def noise_is_stronger(findings: Findings) -> bool | None:
    if not len(rows := _sample(findings, fewest=4, most=32)):
        return None
    return _beats(findings, _try_noise(findings, rows), findings.worst_by["gradients"])


def search_is_stronger(findings: Findings) -> bool | None:
    """A short search on a sample raises the suspicion. A sample can mislead, so the whole window then decides."""
    rows, plan, before = _sample(findings, fewest=4, most=32), findings.plan, findings.worst_by["gradients"]
    if not len(rows):
        return None
    square, steps = blind_search(findings), _SEARCH_STEPS
    if not (is_doubtful := _is_doubtful(findings, rows)):
        if not (plan.has_default_set and plan.effort.is_full):
            return None
        rows = _sample(findings, fewest=2, most=16)
        steps = int(np.clip(_SEARCH_SHARE * plan.effort.calls * len(findings.window) / len(rows), 1, steps))
    with findings.on_top() if is_doubtful else contextlib.nullcontext():
        findings.keep(searched := findings.try_attack(square, rows, plan.epsilon, steps), square, plan.epsilon)
    # Under a graded metric, the margin is a loss that a sound attack need not have raised.
    if not _beats(findings, searched, before, by_margin=is_doubtful or findings.task.is_right_or_wrong):
        return False
    fall_back(findings, findings.survivors)
    return _beats(findings, findings.worst.take(before.survives), before, by_margin=False)


def fallbacks_get_no_signal(findings: Findings) -> bool:
    rows = _unexplained(findings)
    rows = rows[~findings.attacked_by[fallbacks_of(findings).decisions][rows]]  # That search needs no scores.
    margin = findings.worst.margin[rows]
    flat = (margin == findings.clean.margin[rows]) | ~np.isfinite(margin)
    return bool(flat.sum() > _few(findings))


def adaptive_gradients_fail(findings: Findings) -> bool:
    """The adaptive attacks lack gradients, or Square, which is weak on large inputs, breaks their survivors."""
    if findings.lacks_adaptive_gradient[_unexplained(findings)].sum() > _few(findings):
        return True
    by_gradients = findings.worst_by["gradients"]
    searched = findings.worst.take(by_gradients.survives)
    return _beats(findings, searched, by_gradients, by_margin=False, broken=_BROKEN_AFTER_FALLBACK)


def _few(findings: Findings) -> float:
    """A small share of the examples that have something to score. For recall, those may be few themselves."""
    return _FEW * np.sum(~np.isnan(findings.clean.damage))


def _all_survivors(findings: Findings) -> np.ndarray:
    return findings.survivors


def _survivors_without_gradient(findings: Findings) -> np.ndarray:
    """If most survivors lack a gradient, the gradients of the others are not trusted either."""
    lacking = findings.lacks_gradient[findings.survivors]
    return findings.survivors if lacking.mean() > 0.5 else findings.survivors[lacking]


class Check(NamedTuple):
    """A check, and what a report says if it passes and if it fails.

    Attributes:
        remedy: what the user must do about a failure, if the fallback attacks cannot make up for it.
        suspects: the rows that get those attacks after a failure.
    """

    name: str
    fails: Callable[[Findings], bool | None]
    passed: str
    failed: str
    remedy: str | None = None
    suspects: Callable[[Findings], np.ndarray] = _all_survivors


CHECKS = (
    Check(
        "determinism",
        answers_depend_on_luck,
        "The model answers the same twice",
        "The model's outputs are random",
        "turn off its dropout or noise",
    ),
    Check(
        "batch",
        answers_depend_on_batch,
        "An answer does not depend on the rest of its batch",
        "The model's answers depend on the rest of the batch, as with BatchNorm in training mode",
        "call its layers with training=False",
    ),
    Check(
        "gradients",
        gradients_are_missing,
        "Gradients reach the input",
        "Gradients are missing, zero or NaN",
        suspects=_survivors_without_gradient,
    ),
    Check(
        "transfer",
        transfer_is_stronger,
        "The attack beats transfer attacks",
        "A transfer attack beats the gradient attack",
    ),
    Check(
        "reach",
        steps_fall_short,
        "The attack's steps can use the whole budget",
        "The attack's steps add up to less than the budget",
    ),
    Check(
        "cuts",
        a_cut_hides_gradients,
        "Passing gradients through rounding gains nothing",
        "A part of the model hides its gradient",
    ),
    Check(
        "huge_budget",
        unlimited_budget_fails,
        "With an unlimited budget, the attack does what can be done",
        "The attack fails even with an unlimited budget",
    ),
    Check("noise", noise_is_stronger, "The attack beats random noise", "Random noise beats the gradient attack"),
    Check(
        "search",
        search_is_stronger,
        "A gradient-free search adds little",
        "A gradient-free search improves on the gradient attack",
    ),
)
# Tables and transformations always get a search without gradients, so only what none makes up for is checked there.
CHECKS_WITHOUT_GRADIENTS = tuple(check for check in CHECKS if check.remedy)
CHECKS_AFTER_FALLBACK = (
    Check(
        "fallback",
        fallbacks_get_no_signal,
        "The fallback attacks get a signal",
        "The fallback attacks get no signal from the model either",
        "evaluate it without the step that hides its scores",
    ),
    Check(
        "adaptive",
        adaptive_gradients_fail,
        "The fallback attacks' gradients are sound",
        "The fallback attacks get no sound gradient either",
        "evaluate a version that TensorFlow can differentiate, without the step that hides its gradient",
    ),
)


def run_checks(findings: Findings) -> None:
    """Runs the checks in turn. A failure starts the fallback attacks, and ends the list if all survivors get them."""
    if findings.model.fallbacks is None:
        for check in CHECKS_WITHOUT_GRADIENTS if findings.plan.threat.transformation else ():
            _note(findings, check)
        return
    needed_fallbacks = False
    for check in CHECKS_WITHOUT_GRADIENTS if findings.plan.table else CHECKS:
        if _note(findings, check):
            needed_fallbacks, suspects = True, check.suspects(findings)
            covers_all = len(suspects) == len(findings.survivors)
            fall_back(findings, suspects)
            if covers_all:
                break
    if findings.plan.table:
        search_table(findings, not (needed_fallbacks or findings.model.scorer.has_cut))
    for check in CHECKS_AFTER_FALLBACK if needed_fallbacks and not findings.plan.table else ():
        _note(findings, check)


def _note(findings: Findings, check: Check) -> bool:
    if (failed := check.fails(findings)) is not None:
        findings.count("check", check.name, "failed", failed)
    return bool(failed)


def _unexplained(findings: Findings) -> np.ndarray:
    """The rows that may change and are not broken. Their robustness is what the checks test."""
    can_change = [example.region is None or example.region.any() for example in findings.window.examples]
    return np.flatnonzero(
        findings.worst.survives & ~findings.is_broken(findings.worst) & can_change & (findings.plan.epsilon > 0)
    )


def _sample(findings: Findings, *, fewest: int, most: int) -> np.ndarray:
    """Some of those rows, evenly spread, and few enough to cost little beside the attacks."""
    rows = _unexplained(findings)
    size = min(len(rows), most, max(len(findings.window) // 16, fewest))
    return rows[np.arange(size) * len(rows) // max(size, 1)]


def _unlimited(findings: Findings, threat: Any, rows: np.ndarray) -> float:
    """The budget at which every value can cross its whole range, or 100 times epsilon if that range has no end."""
    width = ranges.width(findings.plan.value_range)
    if np.isinf(width) or threat.columns:
        return 100 * threat.epsilon
    return max(
        threat.epsilon,
        *(float(threat.size(tf.fill((1, *findings.window.inputs[row].shape), width))[0]) for row in rows),
    )


def _try_noise(findings: Findings, rows: np.ndarray) -> Scores:
    plan = findings.plan
    findings.keep(noisy := findings.try_attack(plan.noise, rows, plan.epsilon), plan.noise, plan.epsilon)
    return noisy


def _is_doubtful(findings: Findings, rows: np.ndarray) -> bool:
    """Whether the model has a cut or borrows its gradients, or those do little more than noise does."""
    if findings.model.scorer.has_cut or findings.model.scorer.victim.shipped or findings.lacks_gradient.any():
        return True
    clean, attacked = findings.clean.margin[rows], findings.worst_by["gradients"].margin[rows]
    # A gradient can lead noise by about the root of the input's size, so less is asked of it on small inputs.
    lead = min(_CLEAR_LEAD, findings.window.inputs[rows[0]].size ** 0.5 / 3)
    return bool(np.median(attacked - clean - lead * np.abs(_try_noise(findings, rows).margin - clean)) <= 0)


def _beats(
    findings: Findings, rival: Scores, attacked: Scores, *, by_margin: bool = True, broken: float = _BROKEN
) -> bool:
    """Whether `rival` does clearly more than `attacked` on its rows. The latter covers the whole window."""
    if not len(rival.rows):
        return False
    attacked, clean = attacked.take(rival.rows), findings.clean.take(rival.rows)
    # A metric that is a fraction must move by a point. An error in its own units has no such scale.
    least = 0 if findings.plan.task.total_failure is None else 0.01
    more_damage = rival.damage - attacked.damage > 0.05 * np.abs(attacked.damage - clean.damage) + least
    more_margin = rival.margin - attacked.margin > _CLEARLY_MORE * np.abs(attacked.margin - clean.margin)
    beaten = more_damage | (by_margin & more_margin & (rival.damage >= attacked.damage))
    return bool(beaten.mean() > _BEATEN or (more_damage & ~rival.survives).mean() >= broken)
