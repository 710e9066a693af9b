"""Models that give no gradient, such as a TFLite file or an endpoint: a surrogate, and a limit on queries."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.attacks.base import Attack
from tfadv.core.arguments import whole_number
from tfadv.evaluation.scoring import Scorer
from tfadv.evaluation.windows import Window
from tfadv.tasks import Task
from tfadv.tasks.probing import with_known_outputs
from tfadv.threats import ranges
from tfadv.victims.victim import Victim

_COMPARED = 32  # A surrogate is compared with the shipped model on so many examples.
_FEWEST_QUERIES = 20
_AGREEMENT = 0.8
_WIDEST_LABEL = 1024  # A model that returns class indices is taken to have at least so many classes.


def read_max_queries(max_queries: Any, attacks: Iterable[Any], defenses: Any) -> float:
    """The limit, which is infinite if there is none. It refuses what would ask the model without being counted."""
    if max_queries is None:
        return np.inf
    if defenses:
        raise ValueError("max_queries cannot be kept with defenses=. Put the defence into the model.")
    for attack in attacks:
        is_named = isinstance(attack, str) and attack.lower() not in ("default", "square", "noise", "nrdm")
        if is_named or (isinstance(attack, Attack) and type(attack).call is not Attack.call):
            raise ValueError(
                f"max_queries cannot be kept with the attack {attack!r}. Leave it out, or build it on another model."
            )
    return whole_number("max_queries", max_queries, _FEWEST_QUERIES)


def label_width(labels: Sequence[Any]) -> int:
    """The number of scores that stand in for the answer of a model which returns class indices."""
    if np.size(labels[0]) > 1:  # These are one-hot.
        return np.size(labels[0])
    return max(_WIDEST_LABEL, 2 * int(np.nan_to_num(np.max(labels))) + 2)


def check_input_range(model: Any, value_range: Any) -> None:
    """Refuses data that a quantised input would mostly clip, or would hold in a few of its levels."""
    if (held := getattr(model, "input_range", None)) is None or np.isinf(width := ranges.width(value_range)):
        return
    shared = min(held[1], np.max(value_range[1])) - max(held[0], np.min(value_range[0]))
    if shared < width / 4 or shared < (held[1] - held[0]) / 16:
        raise ValueError(
            f"The model's quantised input holds real values from {held[0]:.4g} to {held[1]:.4g}, but value_range is "
            f"{value_range}. Give the data as the float model takes it, or scale it with preprocess=."
        )


def check_surrogate(victim: Victim, task: Task, window: Window) -> np.ndarray:
    """Refuses a surrogate that gives no gradient, or is another model than the shipped one. Returns the rows used."""
    assert victim.shipped
    if victim.reveals != "gradients":
        raise ValueError("The surrogate gives no gradients. Give a Keras model, or a SavedModel of one.")
    rows = _spread(window)
    own, shipped = (
        Scorer(one, task).score(window.stacks(rows, 8)) for one in (victim.without_shipped(), victim.shipped)
    )
    if np.asarray(own.answers[0]).dtype.kind in "iu":
        share = np.mean(
            [
                np.mean(a == b) if np.shape(a) == np.shape(b) else 0
                for a, b in zip(own.answers, shipped.answers, strict=True)
            ]
        )
        agrees, seen = share >= min(_AGREEMENT, 1 - 1 / len(rows)), f"their answers agree on {share:.0%}"
    else:
        first, second = (next(iter(task.pool(scores.statistics).values())) for scores in (own, shipped))
        tolerance = 0.1 if task.unit == "%" else max(abs(first), abs(second)) / 2
        agrees, seen = not abs(first - second) > tolerance, f"they score {first:.3g} and {second:.3g}"
    if not agrees:
        raise ValueError(
            f"The surrogate disagrees with the shipped model: on {len(rows)} clean examples {seen}. Give the float "
            "model that it was made from, with the same preprocessing and the same order of classes."
        )
    return rows


def prepare(victim: Victim, task: Task, window: Window, value_range: Any, is_table: bool) -> tuple[Task, list[int]]:
    """Finds out how the model can be called and what its outputs are, and refuses what does not fit.

    Returns the task, and the calls that this has made on each of the window's first examples.
    """
    first = next(window.stacks([0]))
    sample = first.x.astype(np.float32)
    ranges.check_inputs(tf.constant(sample), value_range)
    if victim.preprocess is None:
        check_input_range(victim.judged.model, value_range)
    if task.picks_one_class:
        for one in (victim, victim.judged):
            one.read_labels_as_scores(label_width([example.label for example in window.examples]))
    victim.prepare(sample, first.others)
    judged, calls = victim.judged, np.zeros(len(window), int)
    if judged.reveals == "labels" and getattr(task, "metric", None) == "top5":
        raise ValueError("The model returns only its first choice, so top5 cannot be measured.")
    calls[0] = judged.python_calls
    if victim.shipped or is_table or judged.reveals == "scores":
        task = _with_known_outputs(victim, task, window, calls)
    if victim.shipped:
        calls[check_surrogate(victim, task, window)] += 1
    return task, calls.tolist()


def _with_known_outputs(victim: Victim, task: Task, window: Window, calls: np.ndarray) -> Task:
    """Finds out whether yes-or-no outputs are probabilities, and adds the queries that this takes to `calls`."""
    stack, judged = next(window.stacks(_spread(window))), victim.judged
    x, before = tf.constant(stack.x.astype("f")), judged.python_calls
    found = [
        with_known_outputs(task, one.bind(stack.others), x)
        for one in ([victim, judged] if victim.shipped else [victim])
        if one.reveals != "labels"
    ]
    if asked := judged.python_calls - before:
        calls[stack.rows] += 1
        calls[0] += asked - len(stack.rows)
    kinds = {getattr(one, "from_logits", None) for one in found}
    if kinds >= {True, False}:
        raise ValueError(
            "One of the surrogate and the shipped model returns probabilities, and the other logits. Give a surrogate "
            "that ends in a sigmoid if the shipped model does, and only then."
        )
    return found[-1] if found else task


def _spread(window: Window) -> np.ndarray:
    """A few rows from all over the window, since data may be sorted by class."""
    return window.rows[:: -(-len(window) // _COMPARED)]
