"""The L1 and L0 balls, in which few values change, and those by much. Their best step depends on the value range.

References: Croce and Hein, "Mind the Box: l1-APGD for Sparse Adversarial Attacks on Image Classifiers"; Cinà et al.,
"sigma-zero: Gradient-based Optimization of l0-norm Adversarial Examples".
"""

import dataclasses
import math
from typing import ClassVar, override

import numpy as np
import tensorflow as tf

from tfadv.core import randomness
from tfadv.core.tensors import divide_by, example_axes, expand_like, largest, unit_length
from tfadv.threats.balls import Ball
from tfadv.threats.images import by_pixel
from tfadv.threats.room import FAR, Position, Room, check_finite, jump_or_step

_L1_STEP = 0.3  # A step of one budget has this share of epsilon as its L2 length.
# On a step of one budget, a pixel's claim fades by this share, and the strongest pull adds this share of the range.
_CLAIM_RATE = 0.5
_HALVINGS = 22  # The threshold of a projection on the L1 ball is bisected so often.


@dataclasses.dataclass(frozen=True)
class L1(Ball):
    """The changes to all of an example's values may add up to at most `epsilon`."""

    norm, title = "1", "L1"
    explanation = "change any values, by {:.4g} in all"

    @override
    def size(self, change: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.abs(change), example_axes(change))

    @override
    def project(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return self.keep_within(change, epsilon, Room(tf.constant(-np.inf), tf.constant(np.inf)))

    @override
    def keep_within(self, change: tf.Tensor, epsilon: tf.Tensor, room: Room) -> tf.Tensor:
        """Shrinks all values by one threshold. What the range clips away is not charged to the budget."""
        wanted, most = _flat(tf.abs(change)), _flat(tf.abs(room.towards(change)))

        def shrunk(threshold: tf.Tensor) -> tf.Tensor:
            return tf.minimum(tf.nn.relu(wanted - threshold[:, None]), most)

        def halve(low: tf.Tensor, width: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            is_too_large = tf.reduce_sum(shrunk(low + width / 2), 1) > epsilon
            return tf.where(is_too_large, low + width / 2, low), width / 2

        zeros = tf.zeros_like(epsilon)
        low, _ = tf.while_loop(lambda *_: True, halve, (zeros, largest(wanted)), maximum_iterations=_HALVINGS)
        sizes = shrunk(low)  # These add up to slightly more than epsilon, if the threshold is above 0.
        sizes *= tf.minimum(tf.math.divide_no_nan(epsilon, tf.reduce_sum(sizes, 1)), 1)[:, None]
        return tf.sign(change) * tf.reshape(sizes, tf.shape(change))

    @override
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        is_best = _top(_flat(tf.abs(gradient)), tf.ones(tf.shape(gradient)[:1]))
        return tf.sign(gradient) * tf.reshape(is_best, tf.shape(gradient))

    @override
    def step(self, gradient: tf.Tensor, length: tf.Tensor, at: Position) -> tf.Tensor:
        def best() -> tf.Tensor:
            # The budget goes to the values with the largest gradients, each up to the end of its range.
            most = tf.minimum(_flat(tf.abs(at.room.towards(gradient))), at.epsilon[:, None])
            order = tf.argsort(_flat(tf.abs(gradient)), direction="DESCENDING")
            in_order = tf.gather(most, order, batch_dims=1)
            spent = tf.minimum(tf.nn.relu(at.epsilon[:, None] - tf.cumsum(in_order, 1, exclusive=True)), in_order)
            return tf.sign(gradient) * tf.reshape(tf.gather(spent, tf.argsort(order), batch_dims=1), tf.shape(gradient))

        can_move = tf.cast(at.room.towards(gradient) != at.change, tf.float32)
        small = expand_like(_L1_STEP * length, gradient) * unit_length(gradient * can_move)
        return jump_or_step(best, small, length, at)

    @override
    def spread(self, shape: tuple[int, ...], width: float) -> np.ndarray:
        return np.full(shape, min(width / (self.epsilon or 1), 1), "f")

    @override
    def redraw(self, change: tf.Tensor, signs: tf.Tensor, share: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return change + expand_like(epsilon / 4, signs) * divide_by(signs, self.size(signs))


@dataclasses.dataclass(frozen=True)
class L0(Ball):
    """At most `epsilon` pixels may change, each in all its channels and by any amount within the value range.

    In an input without a channel axis, such as a row of a table, each value counts as a pixel.
    """

    norm, title = "0", "L0"
    explanation = "give any {:g} pixels any colour"
    is_discrete: ClassVar[bool] = True
    is_in_input_units: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epsilon % 1:
            raise ValueError(f"With norm=0, epsilon counts pixels, so it must be a whole number, not {self.epsilon:g}.")

    @override
    def size(self, change: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.cast(_flat(by_pixel(tf.abs(change))) > 0, tf.float32), 1)

    @override
    def project(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return change * _best_pixels(tf.square(change), epsilon)

    @override
    def keep_within(self, change: tf.Tensor, epsilon: tf.Tensor, room: Room) -> tf.Tensor:
        """Between steps, every pixel keeps a change, which is its claim to a place."""
        return change

    @override
    def discretise(self, x: tf.Tensor, clean: tf.Tensor, epsilon: tf.Tensor, room: Room) -> tf.Tensor:
        """The pixels with the largest claims change by twice those, so that they reach the ends of the range sooner."""
        # Rounding must not carry a sum past an end, so this stops a little short of them.
        return clean + _best_pixels(tf.abs(x - clean), epsilon) * room.clip(2 * (x - clean)) * (1 - 2**-22)

    @override
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        return tf.sign(gradient) * _best_pixels(tf.abs(gradient), tf.ones(tf.shape(gradient)[:1]))

    @override
    def step(self, gradient: tf.Tensor, length: tf.Tensor, at: Position) -> tf.Tensor:
        def best() -> tf.Tensor:
            ends = at.room.towards(gradient)
            return ends * _best_pixels(gradient * ends, at.epsilon)

        rate = expand_like(tf.minimum(_CLAIM_RATE * tf.math.divide_no_nan(length, at.epsilon), 1), gradient)
        gains = tf.abs(gradient * at.room.towards(gradient))
        pull = tf.sign(gradient) * tf.sqrt(divide_by(gains, largest(gains))) * (at.room.up - at.room.down)
        return jump_or_step(best, rate * (pull - at.change), length, at)

    @override
    def spread(self, shape: tuple[int, ...], width: float) -> np.ndarray:
        return np.full(shape, width / (self.epsilon or 1), "f")

    @override
    def sample(self, keys: tf.Tensor, free: tf.Tensor) -> tf.Tensor:
        noise = free * (2 * randomness.uniform(keys, 0, tf.shape(free)[1:]) - 1)
        return FAR * self.project(noise, tf.fill(tf.shape(free)[:1], self.epsilon))

    @override
    def round(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        return tf.round(change)

    @override
    def redraw(self, change: tf.Tensor, signs: tf.Tensor, share: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """Gives up some random pixels for others, as Sparse-RS does (Croce et al.)."""
        keys = randomness.example_keys(change + signs, tf.zeros(tf.shape(epsilon), tf.int64))
        draws = tf.reshape(randomness.few(keys, 0, tf.reduce_prod(tf.shape(change)[1:])), tf.shape(change)) - 0.5
        swapped = tf.minimum(tf.maximum(tf.floor(epsilon * share), 1), epsilon)
        is_used = _best_pixels(tf.abs(change), epsilon)
        stays = _best_pixels(is_used * (1 - tf.abs(draws)), epsilon - swapped)
        return stays * change + FAR * tf.sign(draws) * _best_pixels((1 - is_used) * tf.abs(draws), swapped)

    @override
    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        raise ValueError("A generator cannot learn under norm=0, since the choice of pixels has no gradient.")

    @override
    def usable(self, epsilon: float) -> float:
        return math.floor(epsilon + 1e-6)

    @override
    def check_epsilon(self, epsilon: tf.Tensor, width: float) -> None:
        check_finite(width, "norm=0")


def _flat(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [tf.shape(x)[0], tf.reduce_prod(tf.shape(x)[1:])])


def _best_pixels(values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """1 at so many of each example's pixels with the largest sums, and 0 elsewhere. It broadcasts over channels."""
    shape = tf.shape(values) if values.shape.rank <= 3 else tf.concat([tf.shape(values)[:-1], [1]], 0)
    chosen = tf.reshape(_top(_flat(by_pixel(values)), counts), shape)
    return tf.ensure_shape(chosen, values.shape if values.shape.rank <= 3 else [*values.shape[:-1], 1])


def _top(scores: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """1 at so many of each row's largest scores, and 0 elsewhere."""
    rows, width = tf.unstack(tf.shape(scores))
    counts = tf.minimum(tf.cast(counts + 1e-6, tf.int32), width)
    places = tf.math.top_k(scores, tf.maximum(tf.reduce_max(counts), 0)).indices
    is_taken = tf.sequence_mask(counts, tf.shape(places)[1], tf.float32)
    marks = tf.math.unsorted_segment_sum(is_taken, places + tf.range(rows)[:, None] * width, rows * width)
    return tf.reshape(marks, [rows, width])
