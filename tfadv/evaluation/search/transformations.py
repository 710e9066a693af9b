"""The search under a threat that transforms the image. It needs no gradient.

If the threat lists its settings, every example gets each. Otherwise they are the points of a box: its corners come
first, then its edges and faces, and then, in turn, points spread over it and points near an example's worst ones.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy.stats import qmc

from tfadv.attacks.transforming import moved_labels, transformed
from tfadv.engine.tracing import Graph
from tfadv.evaluation.findings import Findings, Trial
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.scoring import Scores, Transformed
from tfadv.threats.transformation import Transformation

_FOR_ALL = 40  # All survivors get so many points. Later rounds favour those that are near to failing.
_MOST_TURNS = 4  # No example gets more than this multiple of the mean calls.
_PEAKS = 4  # A point is drawn near one of so many of an example's worst.


def search_transformations(
    findings: Findings, attack: PlannedAttack, rows: np.ndarray, epsilon: float, steps: int
) -> Trial:
    """Spends `steps` calls for each row on average. All that it tries is kept, for the curve and the other metrics."""
    threat, before = attack.threat.transformation, findings.calls
    assert threat
    attack.trace = attack.trace or _graph(attack, threat)
    score = functools.partial(_score, findings, attack, attack.trace)
    # A setting that was left out would show in the table as harmless.
    needed = findings.draws * sum(map(len, threat.listed().values()))
    if needed and (lacking := needed - findings.queries_left.min()) > 0:
        raise ValueError(
            f"Trying all {threat.describe()} takes {lacking:.0f} more queries for each example than max_queries "
            "leaves. Raise it, or give fewer kinds or a lower severity."
        )
    for kind, listed in threat.listed().items():
        for settings in listed:
            scores = score(findings.window.rows, np.tile(settings, (len(findings.window), 1)))
            findings.arrays["listed", f"{kind} {threat.strength(settings):g}", "statistics"] = scores.statistics
    if not threat.listed():
        _search_box(findings, threat, score, rows, epsilon, steps)
    return Trial(findings.worst_at[epsilon].take(rows), [], findings.calls - before)


def _search_box(
    findings: Findings,
    threat: Transformation,
    score: Callable[..., Scores],
    rows: np.ndarray,
    epsilon: float,
    steps: int,
) -> None:
    limit, random, count = findings.calls + steps * len(rows) * findings.draws, findings.random, threat.dimensions
    lattice = sorted(itertools.product((0, 0.5, 1), repeat=count), key=lambda point: point.count(0.5))[:-1]
    lattice = lattice[: max(2**count, steps // 4)]
    most = len(lattice) + _MOST_TURNS * steps
    # Stretched so, some of the spread points land on the faces, where most breaks lie.
    spread = np.clip(1.3 * qmc.Halton(count, seed=random).random(most) - 0.15, 0, 1)
    fixed = np.concatenate([lattice, spread])
    points, margins = np.zeros((len(findings.window), most, count)), np.full((len(findings.window), most), -np.inf)
    turns, fixed_turns = np.zeros((2, len(findings.window)), int)
    while len(rows := rows[findings.survives_within(epsilon)[rows] & (turns[rows] < most)]):
        chosen = rows if turns[rows].min() < _FOR_ALL else _likeliest(findings, rows, margins[rows], turns[rows])
        if (
            findings.calls + len(chosen) * findings.draws > limit
            or findings.queries_left[chosen].max() < findings.draws
        ):
            return
        ranks = np.minimum(random.geometric(0.5, len(chosen)), _PEAKS) - 1
        peaks = points[chosen, np.argsort(-margins[chosen], 1)[np.arange(len(chosen)), ranks]]
        radii = np.exp(random.uniform(np.log(0.03), np.log(0.3), (len(chosen), 1)))
        near = np.clip(peaks + radii * random.normal(size=peaks.shape) * (random.random(peaks.shape) < 0.7), 0, 1)
        is_near = (turns[chosen] >= len(lattice)) & (turns[chosen] % 2 == 1)
        draws = np.where(is_near[:, None], near, fixed[fixed_turns[chosen]])
        found = score(chosen, threat.settings(tf.constant(draws, tf.float32), tf.fill([len(chosen)], float(epsilon))))
        rank = found.margin if findings.task.is_right_or_wrong else found.damage
        points[chosen, turns[chosen]], margins[chosen, turns[chosen]] = draws, np.nan_to_num(rank, nan=-np.inf)
        turns[chosen] += 1
        fixed_turns[chosen] += ~is_near


def _likeliest(findings: Findings, rows: np.ndarray, margins: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The half of the rows whose gap is smallest beside the scatter of their margins and the turns that they had."""
    if not findings.task.is_right_or_wrong:
        return rows
    known = np.ma.masked_invalid(margins)
    gaps = (-known.max(1) / (known.std(1) + 1e-30)).filled(np.inf)
    return np.sort(rows[np.argsort((gaps + 0.3) * turns**2)[: max(len(rows) // 2, 16)]])


def _score(findings: Findings, attack: PlannedAttack, transform: Graph, rows: np.ndarray, settings: object) -> Scores:
    """Scores one version of each row against its moved labels, and keeps the worst."""
    inputs, how = dict[int, np.ndarray](), dict[int, Transformed]()
    by_row = dict(zip(rows, np.asarray(settings), strict=True))
    for stack in findings.window.stacks(rows, attack.scorer.batch_size):
        own = np.stack([by_row[row] for row in stack.rows])
        x, labels = transform(tf.constant(stack.x), stack.labels, tf.constant(own))
        inputs.update(zip(stack.rows, x.numpy(), strict=True))
        how.update(zip(stack.rows, map(Transformed, labels.numpy(), own), strict=True))
    findings.keep(scores := findings.score(rows, inputs, how), attack, attack.threat.epsilon)
    return scores


def _graph(attack: PlannedAttack, threat: Transformation) -> Graph:
    """A traced function from a batch, its labels and settings to the transformed batch and its labels."""
    layer = attack.layer

    def transform(x: tf.Tensor, labels: tf.Tensor, settings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        batch = layer.read_batch(x)
        images = tf.cast(transformed(threat, batch, settings, layer.value_range), x.dtype)
        return images, moved_labels(threat, attack.scorer.task, labels, batch.x, settings)

    return Graph(transform)
