"""The interface of a threat."""

import abc
import copy
import dataclasses
import hashlib
from typing import TYPE_CHECKING, Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from tfadv.core import arguments, randomness
from tfadv.core.tensors import divide_by, expand_like
from tfadv.threats.room import Position, Room

if TYPE_CHECKING:
    from tfadv.threats.transformation import Transformation


@dataclasses.dataclass(frozen=True)
class Threat(abc.ABC):
    """The changes that an attacker may add to an input. Subclass this as a frozen dataclass, in TensorFlow operations.

    A `change` has the shape of the batch. Methods get `epsilon` as a tensor with one budget for each example, since a
    call or the curve may use another than the threat's own. The value range, the region and padding are applied for
    you: a change is 0 where the input must stay, and is clipped to the range afterwards. Moving any value of an allowed
    change towards 0 must therefore leave it allowed.

    Args:
        epsilon: the largest size of a change, in the input's own units.
    """

    epsilon: float

    # This is false for a threat that bounds its changes by itself, so that `value_range` may be left out.
    needs_value_range: ClassVar[bool] = True
    # This is true if `discretise` changes some values, which must then not be nudged when a gradient is taken.
    is_discrete: ClassVar[bool] = False
    # This is false if epsilon counts something else, such as pixels. A smaller change is then no fainter one.
    is_in_input_units: ClassVar[bool] = True
    # This is true if places in the image move, so that masks, keypoints and boxes must move too.
    moves_labels: ClassVar[bool] = False
    # The default curve is taken at these shares of epsilon.
    curve_shares: ClassVar[tuple[float, ...]] = (1 / 8, 1 / 4, 1 / 2)

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", arguments.amount("epsilon", self.epsilon))

    @abc.abstractmethod
    def size(self, change: tf.Tensor) -> tf.Tensor:
        """The size of each example's change, in the units of epsilon."""

    @abc.abstractmethod
    def project(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """The nearest change that is allowed."""

    @abc.abstractmethod
    def steepest(self, gradient: tf.Tensor) -> tf.Tensor:
        """The change of size 1 that gains most along `gradient`. A gradient of zeros gives zeros."""

    def sample(self, keys: tf.Tensor, free: tf.Tensor) -> tf.Tensor:
        """A random change of size at most 1. `free` is 1 for each value that may change, and 0 for the others."""
        noise = free * (2 * randomness.uniform(keys, 0, tf.shape(free)[1:]) - 1)
        return divide_by(noise, self.size(noise))

    def step(self, gradient: tf.Tensor, length: tf.Tensor, at: Position) -> tf.Tensor:
        """What one step adds to the change. `length` has one value for each example, in the units of epsilon."""
        return expand_like(length, gradient) * self.steepest(gradient)

    def keep_within(self, change: tf.Tensor, epsilon: tf.Tensor, room: Room) -> tf.Tensor:
        """The change that an attack goes on from. By default it is the projection, which needs no `room`."""
        return self.project(change, epsilon)

    def spread(self, shape: tuple[int, ...], width: float) -> np.ndarray:
        """How far each value moves in a random start, for each unit of epsilon. `width` is the value range's."""
        return np.abs(self.steepest(tf.ones((1, *shape)))[0])

    def confine(self, x: tf.Tensor, clean: tf.Tensor) -> tf.Tensor:
        """Applies the limits that are on the values themselves, and not on their change. It follows `project`."""
        return x

    def discretise(self, x: tf.Tensor, clean: tf.Tensor, epsilon: tf.Tensor, room: Room) -> tf.Tensor:
        """Moves a projected point to the nearest one that may be scored, where only some values are allowed."""
        return x

    def round(self, change: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """An allowed change of whole numbers near `change`, for inputs that are stored as integers."""

        def rounded(offset: tf.Tensor) -> tf.Tensor:
            return tf.sign(change) * tf.floor(tf.abs(change) + expand_like(offset, change))

        # Plain rounding can pass the budget, and truncation erases changes below 1. Bisection finds the offset between
        # the two that spends the most of the budget.
        offset = tf.zeros_like(epsilon)
        for bit in range(1, 11):
            offset += tf.where(self.size(rounded(offset + 0.5**bit)) <= epsilon, 0.5**bit, 0.0)
        return rounded(offset)

    def redraw(self, change: tf.Tensor, signs: tf.Tensor, share: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
        """Proposes Square's next change. `signs` is 0 outside a window, which covers `share` of the input."""
        # The fourth root makes the step shrink slowly as the windows get smaller.
        return change + expand_like(epsilon * share**0.25, signs) * self.steepest(signs)

    def squash(self, raw: tf.Tensor) -> tf.Tensor:
        """Turns a generator's output into a change of size about 1, in a way that has a gradient."""
        return divide_by(raw, self.size(raw))

    def for_integers(self) -> Self:
        """The same threat with the epsilon that integer inputs can really use, which a report then states."""
        return self

    def usable(self, epsilon: float) -> float:
        """The part of a budget that can be used, where that is not in the input's units: 2 of 2.5 pixels."""
        return epsilon

    def check_epsilon(self, epsilon: tf.Tensor, width: float) -> None:  # noqa: B027 (most threats check nothing)
        """Refuses budgets that cannot be meant for a value range of this width."""

    def check_shape(self, shape: tf.TensorShape) -> None:  # noqa: B027
        """Refuses a batch of this shape if the threat does not fit it."""

    @property
    def columns(self) -> tuple[Any, ...]:
        """The rule for each column, if this is a threat on a table."""
        return ()

    @property
    def transformation(self) -> "Transformation | None":
        """The threat itself, if it transforms the image and adds no change to it."""
        return None

    def rectangle(self, epsilon: float) -> tuple[int, int] | None:
        """The height and the width within which a change must lie, if there are such. Many places are then tried."""
        return None

    @property
    def name(self) -> str:
        """What `results.json` stores as the `norm`. Only results with the same name and epsilon can be compared."""
        settings = ", ".join(f"{key}={_short(value)}" for key, value in self.get_config().items() if key != "epsilon")
        return type(self).__name__ + (f"({settings})" if settings else "")

    def describe(self) -> str:
        """The threat and its budget in a few words, which follow "Within" in a report."""
        return f"{self.name} {self.epsilon:.4g}"

    def explain(self) -> str:
        """The same in plain words, which follow "The attacker could" in a report."""
        return f"make any change within {self.describe()}"

    def with_epsilon(self, epsilon: float) -> Self:
        if self.__dataclass_params__.init:  # type: ignore[attr-defined]
            return dataclasses.replace(self, epsilon=epsilon)
        twin = copy.copy(self)  # A constructor of its own may take other arguments than the fields.
        object.__setattr__(twin, "epsilon", arguments.amount("epsilon", epsilon))
        return twin

    def as_arguments(self) -> dict[str, Any]:
        """The arguments that give an attack this threat, as its config stores them."""
        return {"threat": self}

    def get_config(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{key: keras.saving.deserialize_keras_object(value) for key, value in config.items()})


def _short(value: Any) -> str:
    """A setting as text that is the same for a tuple, a list and an array. A long one is replaced by its digest."""
    text = str(np.asarray(value, object).tolist())
    return text if len(text) <= 40 else "#" + hashlib.sha256(text.encode()).hexdigest()[:8]
