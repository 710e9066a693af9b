"""The settings that decide an attack's steps."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from tfadv.core import arguments
from tfadv.engine import updates


@dataclasses.dataclass(frozen=True)
class Stepping:
    """How a gradient becomes a step.

    Attributes:
        step_size: a constant step, in the input's units. It takes the place of `relative_step`.
        relative_step: the first and the last step, as shares of epsilon.
        momentum: the decay of the sum of past gradients.
    """

    step_size: float | None = None
    relative_step: tuple[float, ...] = (1.0, 1.0)
    momentum: float = 0.0

    def __post_init__(self) -> None:
        self._check("step_size", arguments.amount)
        self._check("momentum", arguments.amount)
        self._check("relative_step", arguments.amount, many=True)
        if self.step_size == 0 or not (
            self.step_size or (len(self.relative_step or ()) == 2 and any(self.relative_step))
        ):
            raise ValueError("step_size must be above 0, and relative_step a pair (first, last) that is not all 0.")

    @classmethod
    def take(cls, kwargs: dict[str, Any], defaults: dict[str, Any]) -> Self:
        """Removes this class's fields from `kwargs`, and builds it from them and `defaults`."""
        given = {field.name: kwargs.pop(field.name) for field in dataclasses.fields(cls) if field.name in kwargs}
        if "relative_step" in given:
            given.setdefault("step_size", None)
        return cls(**{**defaults, **given})

    def update(self) -> updates.Update:
        """The rule that these settings describe."""
        step = updates.fixed_step(self.step_size) if self.step_size else updates.relative_step(*self.relative_step)
        return updates.chain(updates.momentum(self.momentum), step)

    def relative_to(self, epsilon: float) -> Self:
        """The same steps at this epsilon, in a form that scales with other budgets."""
        if not (self.step_size and epsilon):
            return self
        return dataclasses.replace(self, step_size=None, relative_step=(self.step_size / epsilon,) * 2)

    def _check(self, name: str, read: Callable[[str, Any], Any], many: bool = False) -> None:
        if (value := getattr(self, name)) is not None:
            value = tuple(read(name, item) for item in np.ravel(value).tolist()) if many else read(name, value)
            object.__setattr__(self, name, value)
