"""Regression: numbers, vectors, forecasts and dense maps such as depth."""

import dataclasses
import math
import numbers
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments
from tfadv.core.tensors import axis_size, count, divide_by, require
from tfadv.tasks import constants, drawing
from tfadv.tasks.base import NARROW_SIGMA, Task, Terms, attacked_first, check_metric, resized_like
from tfadv.tasks.choices import IMPOSSIBLE
from tfadv.tasks.intervals import bootstrap, wilson
from tfadv.threats.images import Warp
from tfadv.victims.graph.logits import Model

_ERRORS, _SHARES = ("mae", "rmse", "abs_rel"), ("delta1", "within")
_RELATIVE = ("abs_rel", "delta1")
_LONGEST_VECTOR = 4  # Labels with an axis this short are taken for a list of points or boxes, and not for a map.
_RATIO = 1.25  # delta1 counts the answers that are off by less than this factor.
_LARGEST = 1e15  # An infinite output would make scores NaN. The squares of a large map of these are still finite.
_BLOCKS = 4  # An example's values are split into this many runs, each of which may be pushed up or down.
_SUMS, _PLACES = 7, 16  # A row of statistics holds so many sums, and then the labels at so many places.
_SMALLEST_MAP = 8  # An answer is drawn if it has one channel, and is at least this high and wide.


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """Outputs are numbers in any shape, and labels have that shape, with or without axes of length 1.

    A label that is NaN or infinite does not count. Maps `(batch, height, width, channels)` of another size are resized
    to the labels bilinearly.

    Args:
        metric: the errors `"mae"`, `"rmse"` and `"abs_rel"`, or the shares of right values `"delta1"` and `"within"`.
        tolerance: the largest error that `"within"` counts as right.
        unit: that of the labels, such as `"m"`. A report shows it after MAE and RMSE.
        invalid: another label that does not count, such as the 0 of a depth sensor.
    """

    metric: str = "mae"
    tolerance: float | None = None
    unit: str = ""
    invalid: float | None = None

    stops_early: ClassVar[bool] = True
    on_request: ClassVar[tuple[str, ...]] = (*_ERRORS, *_SHARES)
    kind: ClassVar[str] = "regression"
    two_sided: ClassVar[bool] = True
    softness: ClassVar[float] = 0.1

    def __post_init__(self) -> None:
        check_metric(self.metric, (*_ERRORS, *_SHARES))
        if self.tolerance is not None:
            object.__setattr__(self, "tolerance", arguments.amount("tolerance", self.tolerance))
        if (self.metric == "within" and not self.tolerance) or (self.metric in _ERRORS and self.tolerance is not None):
            raise ValueError('metric="within" and a tolerance above 0, in the labels\' units, go together.')
        if not isinstance(self.invalid, numbers.Real | None):
            raise ValueError(f"invalid must be the one number that marks a missing label, not {self.invalid!r}.")
        if not isinstance(self.unit, str):
            raise ValueError(f'unit must be text, such as "m", not {self.unit!r}.')
        is_marker = self.invalid is not None and math.isfinite(self.invalid)
        object.__setattr__(self, "invalid", float(self.invalid or 0) if is_marker else None)
        # The space also keeps an error in percentage points from being taken for a fraction.
        own = "" if self.metric == "abs_rel" else f" {self.unit.strip()}".rstrip()
        object.__setattr__(self, "unit", "%" if self.higher_is_better else own)

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.metric in _SHARES

    @property
    def relative_sigma(self) -> tuple[float, float]:
        return NARROW_SIGMA

    def for_metric(self, name: str) -> Self | None:
        return dataclasses.replace(self, metric=name) if name in self._offered else None

    @property
    def _offered(self) -> tuple[str, ...]:
        """The metrics that share the attacked one's direction and unit, as those of one report must."""
        if self.higher_is_better:
            return _SHARES if self.tolerance else ("delta1",)
        return ("mae", "rmse") if self.unit else _ERRORS

    def run(self, model: Model, x: tf.Tensor | None) -> tf.Tensor:
        outputs = model(x)
        if isinstance(outputs, dict):
            raise ValueError("The model returns boxes. Give task=tfadv.tasks.Detection().")
        return tf.maximum(tf.minimum(outputs, _LARGEST), -_LARGEST)

    def read_labels(self, labels: tf.Tensor, outputs: tf.Tensor) -> tf.Tensor:
        """Labels that do not count become NaN."""
        labels = tf.cast(labels, tf.float32)
        given, wanted = tf.shape(labels)[1:], tf.shape(outputs)[1:]
        message = "Each label has the shape {}, but the model's answer has {}."
        if outputs.shape.rank == 4 and labels.shape.rank in (3, 4):
            labels = labels if labels.shape.rank == 4 else labels[..., None]
            require(tf.shape(labels)[-1] == wanted[-1], message, given, wanted)
        else:
            require(_long_axes(given) == _long_axes(wanted), message, given, wanted)
            labels = tf.reshape(labels, tf.shape(outputs))
        counts = tf.math.is_finite(labels) & (True if self.invalid is None else labels != self.invalid)
        return tf.where(counts, labels, np.nan)

    def move_labels(self, labels: tf.Tensor, warp: Warp) -> tf.Tensor:
        """A map moves, and what comes from outside the image does not count. Numbers and vectors stay."""
        if labels.shape.rank < 3:
            return labels
        if labels.shape.rank == 3:
            require(
                tf.reduce_min(tf.shape(labels)[1:]) > _LONGEST_VECTOR,
                "Labels of the shape {} look like points or boxes, which Regression cannot move with the image. Define "
                "move_labels in a subclass; or flatten them if they stay, or add a channel axis if they are maps.",
                tf.shape(labels)[1:],
            )
        if self.invalid is None and not labels.dtype.is_floating:
            raise ValueError("Maps of integers need Regression(invalid=) to mark what comes from outside the image.")
        outside = np.nan if self.invalid is None else self.invalid
        return tf.cast(warp.images(tf.cast(labels, tf.float32), outside, nearest=True), labels.dtype)

    def predict(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs

    def label_spec(self, answers: tf.Tensor) -> tf.TensorSpec:
        shape = answers.shape
        return tf.TensorSpec([None, None, None, shape[-1]] if shape.rank == 4 else shape, answers.dtype)

    def statistics(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The sums behind each metric, and then some labels, from which the best constant answer follows."""
        (error, counts), (relative, nonzero) = (_errors(outputs, labels, is_relative) for is_relative in (False, True))
        near = counts & (tf.abs(error) <= (self.tolerance or 0))
        in_ratio = nonzero & (relative < _RATIO - 1) & (relative > 1 / _RATIO - 1)
        sums = [tf.reduce_sum(part, 1) for part in (tf.abs(error), error**2, tf.abs(relative))]
        sums += [count(flags, 1) for flags in (near, in_ratio, counts, nonzero)]
        return tf.concat([tf.stack(sums, 1), _some_of(_rows(labels))], 1)

    def metrics(self, statistics: tf.Tensor) -> dict[str, tf.Tensor]:
        error, square, relative, near, in_ratio, counted, nonzero = tf.unstack(statistics[..., :_SUMS], _SUMS, -1)
        values = {"mae": error / counted, "rmse": tf.sqrt(square / counted), "abs_rel": relative / nonzero}
        values |= {"within": near / counted, "delta1": in_ratio / nonzero}
        return attacked_first({name: values[name] for name in self._offered}, self.metric)

    def intervals(self, statistics: np.ndarray) -> dict[str, tuple[float, float]]:
        sums = statistics[:, :_SUMS]
        counted, nonzero = sums[:, -2:].T
        sizes = {name: np.count_nonzero(nonzero if name in _RELATIVE else counted) for name in self._offered}
        if self.higher_is_better and counted.max() == 1:
            return {name: wilson(share, int(sizes[name])) for name, share in self.pool(sums).items()}
        return bootstrap(self, sums, adds_up=True, sizes=sizes)

    def constant_answer(self, statistics: np.ndarray) -> float | None:
        """That of the best constant for each of the sampled places, such as the labels' median for MAE."""
        total, counted = 0.0, 0
        for column in statistics[:, _SUMS:].T.astype(float):
            labels = column[~np.isnan(column) & ((column != 0) | (self.metric not in _RELATIVE))]
            if len(labels):
                total, counted = total + self._constant_sum(labels), counted + len(labels)
        return (total / counted) ** (0.5 if self.metric == "rmse" else 1) if counted else None

    def _constant_sum(self, labels: np.ndarray) -> float:
        if self.metric == "rmse":
            return float(labels.var() * len(labels))
        if self.metric == "within":
            return constants.most_covered(labels - self.tolerance, labels + self.tolerance)
        if self.metric == "delta1":
            return constants.most_covered(*np.sort([labels / _RATIO, labels * _RATIO], 0))
        return constants.least_distance(labels, 1 / np.abs(labels) if self.metric == "abs_rel" else 1.0)

    def draw(self, image: np.ndarray, answer: Any, names: drawing.Names = None) -> np.ndarray:
        values = np.squeeze(self._shown(answer))
        is_map = values.ndim == 2 and min(values.shape) >= _SMALLEST_MAP
        return drawing.heat_map(values, image) if is_map else image

    def caption(self, answer: Any, names: drawing.Names = None) -> str:
        values, unit = np.ravel(self._shown(answer)), "" if self.higher_is_better else self.unit
        if np.isnan(values).all():
            return "no label"
        if len(values) <= drawing.LISTED:
            return ", ".join(f"{value:.4g}" for value in values) + unit
        return f"{np.nanmin(values):.4g} to {np.nanmax(values):.4g}{unit}, mean {np.nanmean(values):.4g}{unit}"

    def _shown(self, answer: Any) -> np.ndarray:
        values = np.asarray(answer, np.float32)
        return np.where(np.isfinite(values) & (values != self.invalid), values, np.nan)

    def loss(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        error, counts = _errors(outputs, labels, is_relative=False)
        return _mean(error**2, counts)

    def margin(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The size of the error, plus a hundredth of the labels' size.

        Margins are compared by their ratio, so without that offset the rounding of a perfect model would pass for luck.
        """
        error, counts = self._deviations(outputs, labels)
        size = 1.0 if self.metric in _RELATIVE else _mean(tf.where(counts, tf.abs(_rows(labels)), 0.0), counts)
        return self._size(error, counts) + size / 100

    def leads(self, outputs: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """The signed error under each choice of up or down for four runs of values. With fewer values, that is all."""
        error, _ = self._deviations(outputs, labels)
        units = tf.shape(error)[1]
        blocks, choice = tf.minimum(units, _BLOCKS), tf.range(2**_BLOCKS)
        is_down = tf.bitwise.right_shift(choice, (tf.range(units) * blocks // units)[:, None]) % 2
        return tf.where(choice < 2**blocks, error @ tf.cast(1 - 2 * is_down, tf.float32), IMPOSSIBLE)

    def terms(self, outputs: tf.Tensor, labels: tf.Tensor, targeted: bool) -> Terms:
        """A share has a term for each value. An error has no threshold, so the error itself is the only gap."""
        error, counts = self._deviations(outputs, labels)
        if not self.higher_is_better:
            return Terms(self._size(error, counts)[:, None], tf.minimum(count(counts, 1), 1)[:, None])
        reach = self.tolerance if self.metric == "within" else (_RATIO - 1 / _RATIO) / 2
        return Terms(_magnitude(error) - reach, tf.cast(counts, tf.float32))

    def _deviations(self, outputs: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Errors as the attacked metric measures them, from the middle of the range that it counts as right."""
        error, counts = _errors(outputs, labels, self.metric in _RELATIVE)
        middle = (_RATIO + 1 / _RATIO) / 2 - 1
        return tf.where(counts, error - middle, 0.0) if self.metric == "delta1" else error, counts

    def _size(self, error: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        if self.metric != "rmse":
            return _mean(_magnitude(error), counts)
        square = _mean(error**2, counts)
        # The root has no gradient at 0, where the mean magnitude has the same value.
        return tf.where(square > 0, tf.sqrt(tf.where(square > 0, square, 1.0)), _mean(_magnitude(error), counts))


def _errors(outputs: tf.Tensor, labels: tf.Tensor, is_relative: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Signed errors `(batch, values)`, which are 0 where a value does not count, and whether each one counts."""
    outputs, labels = _rows(resized_like(outputs, labels) if outputs.shape.rank == 4 else outputs), _rows(labels)
    counts = ~tf.math.is_nan(labels) & (labels != 0 if is_relative else True)
    labels = tf.where(counts, labels, 1.0)  # A NaN would reach the gradient even from a value that is left out.
    return tf.where(counts, (outputs - labels) / (labels if is_relative else 1), 0.0), counts


def _rows(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(values, [-1, math.prod(axis_size(values, axis) for axis in range(1, values.shape.rank))])


def _mean(values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    return divide_by(tf.reduce_sum(values, 1), count(counts, 1))


def _magnitude(error: tf.Tensor) -> tf.Tensor:
    return tf.maximum(error, -error)  # `tf.abs` has no gradient at 0.


def _long_axes(shape: tf.Tensor) -> tf.Tensor:
    """The lengths other than 1, filled up with zeros so that shapes of any two ranks can be compared."""
    return tf.pad(shape[shape != 1], [[0, 8]])[:8]


def _some_of(labels: tf.Tensor) -> tf.Tensor:
    """All of a few labels, followed by NaN. Of many, those at places that line up with no row or column of a map."""
    units, first = tf.shape(labels)[1], tf.range(_PLACES)
    spread = tf.cast((np.arange(_PLACES) + 0.5) * drawing.GOLDEN % 1 * tf.cast(units, tf.float64), tf.int32)
    places = tf.where(units > _PLACES, spread, tf.minimum(first, units - 1))
    return tf.where(first < units, tf.gather(labels, places, axis=1), np.nan)
