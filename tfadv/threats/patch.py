"""The threat of a patch: any content in one rectangle, anywhere in the image."""

import dataclasses
from typing import Any, ClassVar, override

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments, randomness
from tfadv.core.tensors import choose, expand_like, require
from tfadv.threats import images
from tfadv.threats.base import Threat
from tfadv.threats.room import FAR, Position, check_finite, jump_or_step

_STEP = 0.5  # A step of one budget moves a value by this share of its range.
_MOVES = 0.3  # This share of Square's proposals moves the patch, and the rest paint in it.


@keras.saving.register_keras_serializable("tfadv")
@dataclasses.dataclass(frozen=True, init=False)
class Patch(Threat):
    """One rectangle may get any content within the value range. Its place is searched too.

    Args:
        size: `(height, width)` in pixels, or one number for a square.
        epsilon: multiplies both sides, as on the curve.
    """

    sides: tuple[int, int]

    is_in_input_units: ClassVar[bool] = False
    curve_shares: ClassVar[tuple[float, ...]] = (1 / 3, 2 / 3)

    def __init__(self, size: Any, epsilon: float = 1.0) -> None:
        object.__setattr__(self, "sides", images.read_sides(size))
        object.__setattr__(self, "epsilon", arguments.amount("epsilon", epsilon))

    @override
    def size(self, change: tf.Tensor) -> tf.Tensor:
        is_changed = images.by_pixel(tf.abs(change)) > 0
        rows, columns = (_extent(tf.reduce_any(is_changed, axis)) for axis in (2, 1))
        return tf.maximum(rows / self.sides[0], columns / self.sides[1])

    @override
    def project(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return change * self._best_rectangle(tf.abs(change), epsilon)

    @override
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.sign(gradient) * self._best_rectangle(tf.abs(gradient), tf.ones(tf.shape(gradient)[:1]))

    @override
    def step(self, gradient: tf.Tensor, length: tf.Tensor, at: Position) -> tf.Tensor:
        def best() -> tf.Tensor:
            ends = at.room.towards(gradient)
            return ends * self._best_rectangle(gradient * ends, at.epsilon)

        share = expand_like(_STEP * tf.math.divide_no_nan(length, at.epsilon), gradient)
        inside = self._best_rectangle(tf.abs(at.change), at.epsilon)
        return jump_or_step(best, share * inside * tf.sign(gradient) * (at.room.up - at.room.down), length, at)

    @override
    def spread(self, shape: tuple[int, ...], width: float) -> np.ndarray:
        return np.full(shape, width / (self.epsilon or 1), "f")

    @override
    def sample(self, keys: tf.Tensor, free: tf.Tensor) -> tf.Tensor:
        return FAR * free * (2 * randomness.uniform(keys, 0, tf.shape(free)[1:]) - 1)

    @override
    def round(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return tf.round(change)

    @override
    def redraw(self, change: tf.Tensor, signs: tf.Tensor, share: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """Paints Square's window, scaled down to the patch, or else takes the patch to a random place."""
        draws = randomness.few(randomness.example_keys(change + signs, tf.zeros(tf.shape(epsilon), tf.int64)), 0, 3)
        sides, corners = self._sides(epsilon, change), self._best_corners(tf.abs(change), epsilon)
        whole = tf.shape(change)[1:3]
        targets = tf.cast(draws[:, 1:] * tf.cast(whole - sides + 1, tf.float32), tf.int32)
        moved = tf.sign(change)
        for axis in (0, 1):
            places = tf.range(whole[axis]) - corners[:, axis, None]
            in_window = tf.clip_by_value(
                places * whole[axis] // tf.maximum(sides[:, axis, None], 1), 0, whole[axis] - 1
            )
            signs = tf.gather(signs, in_window, axis=axis + 1, batch_dims=1)
            sources = (tf.range(whole[axis]) + (corners - targets)[:, axis, None]) % whole[axis]
            moved = tf.gather(moved, sources, axis=axis + 1, batch_dims=1)
        painted = tf.where(signs * _rectangles(corners, sides, change) != 0, FAR * signs, change)
        return tf.ensure_shape(choose(draws[:, 0] < _MOVES, FAR * moved, painted), change.shape)

    @override
    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        raise ValueError("A generator cannot learn a patch, since its place has no gradient. Use train_sticker.")

    @override
    def rectangle(self, epsilon: float) -> tuple[int, int]:
        height, width = (int(side * epsilon + 1e-3) for side in self.sides)
        return height, width

    @override
    def usable(self, epsilon: float) -> float:
        return max(np.divide(sides, self.sides).tolist()) if min(sides := self.rectangle(epsilon)) else 0.0

    @override
    def check_epsilon(self, epsilon: tf.Tensor, width: float) -> None:
        check_finite(width, "a patch")

    @override
    def check_shape(self, shape: tf.TensorShape) -> None:
        images.check_images(shape, "A patch")
        if any(whole is not None and side > whole for side, whole in zip(self.sides, shape[1:3], strict=True)):
            raise ValueError(
                "A patch of {}x{} is larger than the image, which is {}x{}.".format(*self.sides, *shape[1:3])
            )

    @property
    @override
    def name(self) -> str:
        return "Patch({}x{})".format(*self.sides)

    @override
    def describe(self) -> str:
        return "a {}x{} patch".format(*self.rectangle(self.epsilon))

    @override
    def explain(self) -> str:
        return "cover {}x{} pixels, anywhere in the image, with any picture".format(*self.rectangle(self.epsilon))

    @override
    def get_config(self) -> dict[str, Any]:
        return {"size": list(self.sides), "epsilon": self.epsilon}

    def _sides(self, epsilon: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """Each example's height and width."""
        whole = tf.shape(x)[1:3]
        require(whole >= self.sides, "A patch of {}x{} is larger than the image.".format(*self.sides))
        return tf.minimum(tf.cast(epsilon[:, None] * np.array(self.sides, "f") + 1e-3, tf.int32), whole)

    def _best_corners(self, values: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """The top and the left of each example's rectangle with the largest sum."""
        sums, sides = tf.cast(images.by_pixel(values), tf.float64), self._sides(epsilon, values)
        for axis in (0, 1):
            # Both passes work along the first axis of the image, for which gathering is fast.
            length = tf.shape(sums)[1]
            totals = tf.pad(tf.cumsum(sums, 1), [(0, 0), (1, 0), (0, 0)])
            starts = tf.minimum(tf.range(length), length - sides[:, axis, None])
            ends, firsts = (tf.gather(totals, at, batch_dims=1) for at in (starts + sides[:, axis, None], starts))
            sums = tf.transpose(ends - firsts, [0, 2, 1])
        whole = tf.shape(sums)[1:]
        place = tf.argmax(tf.reshape(sums, [-1, whole[0] * whole[1]]), 1, tf.int32)
        return tf.minimum(tf.stack([place // whole[1], place % whole[1]], 1), whole - sides)

    def _best_rectangle(self, values: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return _rectangles(self._best_corners(values, epsilon), self._sides(epsilon, values), values)


def _rectangles(corners: tf.Tensor, sides: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """1 inside each example's rectangle and 0 outside, in a shape that broadcasts to `x`."""
    offsets = [tf.range(tf.shape(x)[axis + 1]) - corners[:, axis, None] for axis in (0, 1)]
    rows, columns = (tf.cast((at >= 0) & (at < sides[:, axis, None]), tf.float32) for axis, at in enumerate(offsets))
    return expand_like(tf.ensure_shape(rows[:, :, None] * columns[:, None], x.shape[:3]), x)


def _extent(flags: tf.Tensor) -> tf.Tensor:
    """The length from each row's first true flag to its last."""
    marks = tf.cast(flags, tf.int32)
    is_between = (tf.cumsum(marks, 1) > 0) & (tf.cumsum(marks, 1, reverse=True) > 0)
    return tf.reduce_sum(tf.cast(is_between, tf.float32), 1)
