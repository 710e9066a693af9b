"""Whether a model answers the same when it is asked again, in other batches."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from tfadv.evaluation.scoring import Scores

CALLS = 16  # Asking again takes up to seven calls, and scoring a model that proves random nine more.
_MOST_VALUES = 2**20  # The model is asked again about examples that hold up to this many values.
# Two margins count as equal within this share of the mean margin. Another batch size may round far more coarsely.
_SAME_BATCH_TOLERANCE, _OTHER_BATCH_TOLERANCE = 1e-3, 0.05


def cause_of_differences(
    known: Scores, score: Callable[[np.ndarray, int], Scores], usual_batch_size: int
) -> Literal["luck", "batch"] | None:
    """What else the answers depend on, if anything. `score` scores some of the `known` rows again, at a batch size."""
    size = known.x[0].size
    known = known.take(np.s_[: max(_MOST_VALUES // size, 4)])
    # Batches of examples with similar margins have statistics that differ from those of a mixed batch.
    rows, batch_size = known.rows[np.argsort(known.margin)], min(usual_batch_size, len(known.rows))
    batch_size = max(batch_size // 8, 1) if batch_size > 1 else 2
    # A few small examples are asked about several times, so that rare luck shows too.
    passes = np.clip(min(128 // len(rows), _MOST_VALUES // (64 * size * len(rows))), 1, 4)
    again = [score(rows, batch_size) for _ in range(passes)]
    if all(_same(known, one, _SAME_BATCH_TOLERANCE) for one in again):
        return None
    again.append(score(rows, batch_size))
    usual = [score(known.rows, usual_batch_size) for _ in range(2)]
    if not all(_same(first, one, _SAME_BATCH_TOLERANCE) for first, *rest in (again, usual) for one in rest):
        return "luck"
    return None if _same(known, again[0], _OTHER_BATCH_TOLERANCE) else "batch"


def _same(first: Scores, second: Scores, tolerance: float) -> bool:
    scale = np.median(np.abs(np.nan_to_num(first.margin)))
    return np.allclose(first.margin, second.margin, rtol=tolerance, atol=tolerance * scale + 1e-6, equal_nan=True)
