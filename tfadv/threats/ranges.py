"""The range of valid inputs. Each end is a number, or one number for each channel, and may be infinite."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfadv.core.tensors import require

type Range = tuple[Any, Any]


def read(value_range: Any, *, needed_by: str | None = None) -> Range:
    """Returns `(low, high)` as floats or lists. If `needed_by` names a caller, both ends must be finite."""
    try:
        low, high = np.broadcast_arrays(*(np.asarray(end, float) for end in value_range))
        valid = low.ndim <= 1 and (low <= high).all() and (low < high).any()
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            "value_range must be (low, high) with low < high, such as (0, 255) or (0, 1); each may also be one number "
            f"for each channel. Got {value_range!r}."
        )
    if needed_by and not (np.isfinite([low, high]).all() and (low < high).all()):
        raise ValueError(f"{needed_by} scales its input, so value_range must be finite and have low < high throughout.")
    return low.tolist(), high.tolist()


def width(value_range: Range) -> float:
    """The width of the widest channel."""
    low, high = value_range
    return float(np.max(np.subtract(high, low)))


def for_scaling(value_range: Range, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A range that values can be divided by. The extremes of `x` replace infinite ends, and no channel has width 0."""
    low, high = np.asarray(value_range, float)
    low, high = np.where(np.isfinite(low), low, np.min(x)), np.where(np.isfinite(high), high, np.max(x))
    return low, np.where(high > low, high, low + 1)


def check_inputs(x: tf.Tensor, value_range: Range) -> None:
    """Catches inputs that are not finite, or are in another range than `value_range`."""
    low, high = (np.asarray(end, np.float32) for end in value_range)
    if low.ndim and x.shape[-1] != low.size:
        raise ValueError(f"value_range has {low.size} channels, but the inputs' last axis has {x.shape[-1]}.")
    require(tf.math.is_finite(x), "The inputs hold NaN or infinite values.")
    axes = list(range(x.shape.rank - low.ndim))
    least, most = tf.reduce_min(x, axes), tf.reduce_max(x, axes)
    slack = 1e-5 * np.nan_to_num(high - low, posinf=1)
    require(
        (least >= low - slack) & (most <= high + slack),
        f"The inputs range from {{}} to {{}}, outside value_range={value_range}. Give the range that they are really "
        "in, which is (0, 255) for image files, and pass any normalisation as preprocess=.",
        least,
        most,
    )
    if 255 <= high.min() < np.inf:
        most, least = tf.reduce_max(most), tf.reduce_min(least)
        fractional = tf.reduce_any(tf.reshape(x, [-1])[:65536] % 1 != 0) | (most % 1 != 0)
        require(
            ~((least >= -1) & (least <= most) & (most <= 1) & fractional),
            f"The inputs are fractions from {{}} to {{}}, but value_range={value_range}. You probably need "
            "value_range=(0, 1) or (-1, 1), with epsilon in those units.",
            least,
            most,
        )
