"""A threat applied to one batch: the inputs that an attack may return."""

import dataclasses
from typing import Self

import ml_dtypes
import numpy as np
import tensorflow as tf

from tfadv.core.tensors import expand_like, take
from tfadv.threats.base import Threat
from tfadv.threats.ranges import Range
from tfadv.threats.room import Position, Room

# Up to this magnitude, float32 rounds a value by less than 0.00002. Beyond it, rounding can pass a budget noticeably.
_FINE_UP_TO = 256


@dataclasses.dataclass(frozen=True)
class AllowedSet:
    """The threat's changes, cut to the value range, the region and the values that can be stored.

    Attributes:
        clean: the batch, in float32.
        epsilon: one budget for each example.
        region: 1 where the input may change and 0 elsewhere; `None` allows everything.
        grid: changes must be whole multiples of this; `None` allows any.
        dtype: the type that the result is returned in.
    """

    threat: Threat
    clean: tf.Tensor
    epsilon: tf.Tensor
    value_range: Range
    region: tf.Tensor | None = None
    grid: float | None = None
    dtype: tf.DType = tf.float32

    @property
    def limits(self) -> np.ndarray:
        """The low and the high end of the values that are valid and that the dtype holds."""
        ends = np.array(self.value_range, np.float32)
        if not self.dtype.is_integer:
            return ends
        return np.array([np.ceil(ends[0]), np.floor(ends[1])]).clip(float(self.dtype.min), float(self.dtype.max))

    @property
    def room(self) -> Room:
        """How far each clean value can go down and up."""
        ends = (end - self.clean for end in self.limits)
        return Room(*(end if self.region is None else tf.where(self.region > 0, end, 0.0) for end in ends))

    def with_epsilon(self, epsilon: tf.Tensor) -> Self:
        return dataclasses.replace(self, epsilon=epsilon)

    def take(self, rows: tf.Tensor) -> Self:
        clean, epsilon, region = take((self.clean, self.epsilon, self.region), rows)
        return dataclasses.replace(self, clean=clean, epsilon=epsilon, region=region)

    def distance(self, x: tf.Tensor) -> tf.Tensor:
        """The size of each example's change from the clean input."""
        return self.threat.size(x - self.clean)

    def restrict(self, change: tf.Tensor) -> tf.Tensor:
        """Makes a change or a gradient 0 outside the region."""
        return change if self.region is None else change * self.region

    def project(self, x: tf.Tensor) -> tf.Tensor:
        """A point near `x` that is allowed, or that `snap` will make so."""
        x = self.clean + self.threat.keep_within(self.restrict(x - self.clean), self.epsilon, self.room)
        return self._clip(self.threat.confine(x, self.clean))

    def sample(self, keys: tf.Tensor) -> tf.Tensor:
        """A random allowed point."""
        change = self.threat.sample(keys, self.restrict(tf.ones_like(self.clean)))
        return self.shifted(tf.ensure_shape(change, self.clean.shape))

    def towards(self, direction: tf.Tensor, share: float = 1.0) -> tf.Tensor:
        """The point that lies this share of epsilon along `direction`."""
        direction = self.restrict(tf.ensure_shape(direction, self.clean.shape))
        return self.project(self.clean + self.step(self.clean, direction, share * self.epsilon))

    def step(self, x: tf.Tensor, gradient: tf.Tensor, length: tf.Tensor) -> tf.Tensor:
        """The threat's best move from `x` along `gradient`. `length` has one value for each example."""
        return self.threat.step(gradient, length, Position(x - self.clean, self.epsilon, self.room))

    def shifted(self, change: tf.Tensor) -> tf.Tensor:
        """Scales `change` by epsilon, adds it to the clean input, and projects."""
        return self.project(tf.ensure_shape(self.clean + change * expand_like(self.epsilon, change), self.clean.shape))

    def nudged(self, x: tf.Tensor) -> tf.Tensor:
        """Moves values slightly off 0 and off the ends of the range, where roots and powers have no useful gradient."""
        if self.threat.is_discrete:
            return x
        low, high = self.limits
        with np.errstate(invalid="ignore"):
            inside = np.nan_to_num(0.6 * low + 0.4 * high, nan=1, posinf=np.max(low) + 1, neginf=np.min(high) - 1)
        edge = (x == low) | (x == high) | (x == 0)
        return x + self.restrict(1e-5 * (inside - x) * tf.cast(edge, x.dtype))  # `tf.where` is slower.

    def snap(self, x: tf.Tensor) -> tf.Tensor:
        """Moves `x`, a point of the set, to a point of the set that can be stored exactly."""
        if self.threat.is_discrete:
            x = self.threat.discretise(x, self.clean, self.epsilon, self.room)
            x = tf.where(self._clip(x) == x, x, self.clean)
        if self.grid is not None:
            x = self.clean + self.grid * self.threat.round((x - self.clean) / self.grid, self.epsilon / self.grid)
            # Rounding may have crossed an end of the range, by less than one step of the grid.
            low, high = self.limits
            x += self.grid * (tf.cast(x < low, x.dtype) - tf.cast(x > high, x.dtype))
        if self.dtype in (tf.float16, tf.bfloat16):
            change = x - self.clean
            spacing = tf.abs(x) * float(ml_dtypes.finfo(self.dtype.as_numpy_dtype).eps)
            for candidate in (x - tf.sign(change) * spacing, self.clean):
                stored = tf.cast(tf.cast(x, self.dtype), tf.float32)
                x = tf.where(tf.abs(stored - self.clean) <= tf.abs(change), stored, candidate)
        elif self.grid is None and np.abs(self.limits).max() > _FINE_UP_TO:
            change = x - self.clean
            too_far = tf.abs(change) > 1.0001 * tf.abs(self.threat.project(change, self.epsilon))
            x = tf.where(too_far, tf.math.nextafter(x, self.clean), x)
        return x

    def _clip(self, x: tf.Tensor) -> tf.Tensor:
        low, high = self.limits
        return tf.maximum(tf.minimum(x, high), low)
