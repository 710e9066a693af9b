"""How large, and how easy to perceive, an attack's changes are."""

import collections

import numpy as np

from tfadv.evaluation.plan import Plan
from tfadv.evaluation.scoring import Scores
from tfadv.evaluation.windows import Window
from tfadv.report import perceptibility
from tfadv.threats import ranges

# SSIM is slow, so it is taken on a window's first examples: at most this many, and no more once they hold these values.
_MEASURED, _MEASURED_VALUES = 8, 2**18


def measure_changes(window: Window, plan: Plan, scores: Scores, have_ssim: int) -> dict[str, list[float]]:
    """Each measure's values for these versions. `have_ssim` counts the window's examples that have an SSIM already."""
    found: dict[str, list[float]] = collections.defaultdict(list)
    for stack in window.stacks(scores.rows):
        attacked = scores.stacked(stack.rows)
        value_range = ranges.for_scaling(plan.value_range, stack.x)
        change = np.subtract(attacked, stack.x, dtype=np.float64).reshape(len(attacked), -1)
        sizes = {"linf": np.abs(change).max(1), "l2": np.linalg.norm(change, axis=1)}
        sizes["rms"] = perceptibility.rms(stack.x, attacked, value_range=value_range)
        if plan.task.audio:
            sizes["snr"] = perceptibility.snr(stack.x, attacked)
        elif attacked.ndim == 4 and min(attacked.shape[1:3]) >= 7:
            most = min(_MEASURED, -(-_MEASURED_VALUES // change.shape[1]))
            few = np.s_[: max(most - have_ssim - len(found["ssim"]), 0)]
            sizes["ssim"] = perceptibility.ssim(stack.x[few], attacked[few], value_range=value_range)
        for field, values in sizes.items():
            found[field] += values.tolist()
    return found
