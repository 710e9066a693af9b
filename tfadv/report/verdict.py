"""What a result means: in sentences, and for a gate."""

from typing import Any

type Results = dict[str, Any]

_METRICS = {"top1": "top-1", "top5": "top-5", "miou": "mIoU", "pckh": "PCKh", "map": "mAP"}
_METRICS |= {name: name.upper() for name in ("wer", "cer", "ap50", "mae", "rmse")} | {
    "dice": "Dice",
    "abs_rel": "AbsRel",
}
_METRICS |= {"within": "share within tolerance", "accepted": "share accepted"}
_NORMS = {"inf": "L-inf", "2": "L2"}
_TRUST = {
    "measured": "No check found a sign of false robustness.",
    "masked": "The first attacks alone would have flattered this model, so the figure includes stronger ones.",
    "upper bound": "No attack used this model's gradients, so the figure is only an upper bound on its robustness.",
    "inconclusive": "The figure therefore says nothing about the model's robustness.",
}
_FEWEST_EXAMPLES = 10


def title(metric: str) -> str:
    """A metric's name as it is printed."""
    return _METRICS.get(metric, metric.replace("_", " "))


def unit(results: Results) -> str:
    return results.get("unit", "%")


def number(results: Results, value: float) -> str:
    """A value of the metric without its unit."""
    if unit(results) == "%":
        return f"{100 * value:.1f}"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def amount(results: Results, value: float) -> str:
    return number(results, value) + unit(results)


def budget(part: Results) -> str:
    """The threat of one attack, or the largest of each kind in a whole result."""
    largest = {}
    for attack in sorted(part.get("attacks", [part]), key=lambda attack: attack["epsilon"]):
        largest[attack["norm"]] = attack.get("threat") or f"{_NORMS[attack['norm']]} {attack['epsilon']:.4g}"
    return " or ".join(largest.values())


def headline(results: Results) -> str:
    """The result in one sentence."""
    clean, worst = _estimate(results, "clean")["value"], _estimate(results, "worst_case")["value"]
    change = (
        "stays at" if clean == worst else f"{'falls' if worst < clean else 'rises'} from {amount(results, clean)} to"
    )
    where = " in the given region" if results["settings"].get("region") else ""
    return f"Within {budget(results)}{where}, {title(results['metric'])} {change} {amount(results, worst)}."


def sentences(results: Results) -> list[str]:
    """The sentences that follow the headline."""
    worst = _estimate(results, "worst_case")
    spread = f"{amount(results, worst['low'])} to {amount(results, worst['high'])}"
    found = [f"That is the worst case over {results['examples']:,} examples; its 95% interval runs from {spread}."]
    if allowed := results.get("allowed"):
        found.append(f"The attacker could {allowed}; the figure says nothing about other threats.")
    if not _no_gradients(results):  # Such a model fails the checks on gradients, which tells nothing new.
        found += [f"{check['text']}." for check in results["checks"] if not check["passed"]]
    found += filter(
        None, [_no_better_than_a_constant(results), _trust(results), _surrogate(results), _queries(results)]
    )
    if results["status"] == "measured" and not results["default_attacks"] and not results.get("exhaustive"):
        found.append("It holds for the attacks that were named; the default set may find more.")
    found += filter(None, [_more_effort(results), _gaps_in_places(results)])
    if results["higher_is_better"] and _estimate(results, "clean")["value"] < 0.15 and beats_a_constant(results):
        found.append("The clean figure is low: check the order of the classes and the preprocessing.")
    found += filter(None, [_unfair_sample(results), _tiny_budget(results), _rounded_budget(results)])
    return found


def why_gate_fails(results: Results, level: float) -> str | None:
    """One sentence on why the result does not show a worst case of at least `level`, or `None` if it does."""
    worst = _estimate(results, "worst_case")
    if _is_better(results, level, worst["value"]):
        return f"The worst case, {amount(results, worst['value'])}, misses {amount(results, level)}: harden the model."
    if "effort" not in results:
        return "This result was stored without the checks that a gate needs: evaluate the model again."
    about_attacks = _no_gradients, _weak_attacks, _cut_short, _gaps_in_places, _unresolved_check
    reasons = _no_better_than_a_constant, *about_attacks, _unfair_sample, _tiny_budget
    if reason := next(filter(None, (reason(results) for reason in reasons)), None):
        return reason
    # A copy of an example tells nothing new, so the interval is widened to that of the distinct ones.
    distinct = results["distinct_examples"]
    bound = worst["value"] + (_cautious(results, worst) - worst["value"]) * (results["examples"] / distinct) ** 0.5
    if distinct < _FEWEST_EXAMPLES or _is_better(results, level, bound):
        wanted, reached = amount(results, level), amount(results, max(bound, 0))
        return (
            f"{distinct:,} distinct examples are too few to tell that the worst case meets {wanted}, as its 95% "
            f"interval reaches {reached}: evaluate more, and at least {_FEWEST_EXAMPLES}."
        )
    return None


def beats_a_constant(results: Results) -> bool:
    """Whether the whole interval of the clean metric is better than the best constant answer."""
    constant = results.get("constant_answer")
    return constant is None or _is_better(results, _cautious(results, _estimate(results, "clean")), constant)


def is_near_max_queries(results: Results) -> bool:
    """Whether some example has used most of its queries."""
    limit = results["settings"].get("max_queries")
    return bool(limit and results["most_queries"] >= 0.8 * limit)


def is_like_a_constant(results: Results) -> bool:
    """Whether a constant answer does as well as the model.

    On examples of a single class a constant is perfect, and a model differs from it only if an attack changes it.
    """
    constant, clean = results["constant_answer"], _estimate(results, "clean")["value"]
    if constant is None or _is_better(results, clean, constant):
        return False
    is_perfect = constant == (1 if results["higher_is_better"] else 0)
    return not is_perfect or _estimate(results, "worst_case")["value"] == clean


def _no_better_than_a_constant(results: Results) -> str | None:
    if beats_a_constant(results):
        return None
    clean, constant = _estimate(results, "clean")["value"], results["constant_answer"]
    if better := results["better_value_range"]:
        advice = f"it does better with value_range=({better[0]}, {better[1]}), so give it data in that range"
    elif constant == 1 and results["higher_is_better"]:
        advice = "give it examples of more than one class"
    elif _is_better(results, clean, constant):
        advice = "evaluate more examples"
    else:
        advice = "check the value range, the preprocessing, the order of the classes and the task"
    how = "is not clearly better" if _is_better(results, clean, constant) else "does no better"
    figures = f"{amount(results, clean)} against {amount(results, constant)}"
    return f"On clean data the model {how} than a constant answer ({figures}): {advice}."


def _trust(results: Results) -> str:
    if results.get("exhaustive") and results["status"] == "measured":
        return "Every unbroken row was tried with every allowed change, so the figure is exact for these rows."
    return _TRUST[results["status"]]


def _surrogate(results: Results) -> str | None:
    settings = results["settings"]
    if not settings.get("surrogate"):
        return None
    return f"Gradients came from {settings['surrogate']}, and every score from {settings['model']}."


def _queries(results: Results) -> str | None:
    """The count of queries, where each may cost something."""
    limit = results["settings"].get("max_queries")
    if not limit and results["settings"].get("reveals", "gradients") == "gradients":
        return None
    counts = f"{results['model_calls']:,} queries, and at most {results['most_queries']:,} on any one example"
    return f"That took {counts}" + (f", of {limit:,} allowed." if limit else ".")


def _no_gradients(results: Results) -> str | None:
    if results["status"] != "upper bound" or results["settings"].get("reveals", "gradients") == "gradients":
        return None
    return "The model gives no gradients, so the figure is only an upper bound: give its float model as the surrogate."


def _cut_short(results: Results) -> str | None:
    limit = results["settings"].get("max_queries")
    if not limit or not (results.get("cut_short") or is_near_max_queries(results)) or results["exhaustive"]:
        return None
    return f"The limit of {limit:,} queries may have cut the search short: raise max_queries, or leave it out."


def _gaps_in_places(results: Results) -> str | None:
    if not results.get("places_have_gaps"):
        return None
    return (
        "The grid of the patch's places has gaps, so a weakness at one small place may have been missed: "
        "a thorough effort, or a larger patch, leaves fewer."
    )


def _more_effort(results: Results) -> str | None:
    if results.get("exhaustive") or results["status"] in ("inconclusive", "upper bound"):
        return None
    gain, worst = results.get("late_gain"), _estimate(results, "worst_case")["value"]
    if not results.get("effort") or gain is None or not results["epsilon"]:
        return None
    if results["effort"] == "quick":
        return "The effort was quick, so a standard one may find more."
    if not results["still_finding_breaks"]:
        return (
            None if worst == 0 and results["higher_is_better"] else "The last third of the search found no more breaks."
        )
    size = f"{100 * gain:.2g} points" if unit(results) == "%" else f"{gain:.2g}{unit(results)}"
    advice = ", so a thorough effort may find more" if results["effort"] == "standard" else ""
    return f"More effort was still finding breaks: the last third of the search gained {size}{advice}."


def _weak_attacks(results: Results) -> str | None:
    if results.get("effort") == "quick":
        return "A quick effort may miss breaks: use the standard effort, or a thorough one."
    if results["default_attacks"]:
        return None
    return 'The named attacks may be weaker than the default set: leave them out, or name "default" beside them.'


def _unresolved_check(results: Results) -> str | None:
    for check in results["checks"]:
        if check["remedy"]:
            return f"{check['text']}, so the figure may be too high: {check['remedy']}."
    return None if results["status"] in ("measured", "masked") else f"The result's status is: {results['status']}."


def _unfair_sample(results: Results) -> str | None:
    total, seen = results.get("class_count"), len(results["classes"])
    classes = f"hold {seen} of the model's {total} classes"
    if not results.get("fair_sample", True):
        return (
            f"The examples are the first of a stream of unknown length{f', and {classes}' if total else ''}, so they "
            "may be unlike the rest: give arrays or data of known length, or leave out limit."
        )
    # A sample of evenly spread classes would hold this many. Real classes are uneven, so fewer are accepted.
    if total and seen < 0.7 * total * (1 - (1 - 1 / total) ** results["examples"]):
        return f"The examples {classes}: add the others, or keep only these classes' scores in the model's output."
    return None


def _tiny_budget(results: Results) -> str | None:
    epsilon = results["epsilon"]
    if not epsilon:
        return "Epsilon is 0, so nothing was attacked: give a budget."
    level = results.get("grey_level", 1 if results["settings"]["value_range"] == [0, 255] else None)
    changes = [attack["perceptibility"]["linf"] for attack in results["attacks"] if attack["metrics"]]
    if level and 0 < max(changes, default=0) < 0.45 * level:
        advice = f"such as {255 * epsilon:.3g} if you counted in 0..1"
        return f"No pixel changed by half a grey level: give epsilon in the input's own units, {advice}."
    return None


def _rounded_budget(results: Results) -> str | None:
    asked = results["settings"].get("threat", results).get("epsilon", results["epsilon"])
    if abs(asked - results["epsilon"]) < 1e-5:
        return None
    return f"Integers change by whole numbers, so the epsilon of {asked:g} allows {results['epsilon']:g}."


def _estimate(results: Results, part: str) -> Results:
    return results[part][results["metric"]]


def _cautious(results: Results, estimate: Results) -> float:
    """The end of the interval that is worse for the model."""
    return estimate["low" if results["higher_is_better"] else "high"]


def _is_better(results: Results, first: float, second: float) -> bool:
    return first > second + 1e-9 if results["higher_is_better"] else first < second - 1e-9
