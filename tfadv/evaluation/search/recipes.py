"""A restart's settings, and the table of steps that follows from them."""

import dataclasses
from typing import Any, Literal

import numpy as np

from tfadv.attacks.restart import Steps

LONGEST = 128  # Tables are padded to this many steps, so that all have one shape.
HOUDINI, MARGIN = -2, -1  # These stand in for a rival's rank as the aim of a restart.


@dataclasses.dataclass(frozen=True)
class Recipe:
    """One restart. Every setting but `steps` and `objective` may have one value for each example.

    Attributes:
        redrawn, shift: the start is the best version so far, with this share of its values drawn anew. A `shift` of 1
            raises all of those by the budget, and -1 lowers them.
        rivals: each example's rivals by rank, in place of those with the best leads.
        opening: the first steps, as weights `(examples, steps, rivals)` of the rivals' leads. They have the size
            `opening_size`, and no momentum. An example whose weights are all 0 has no such steps.
        aim: what the other steps raise: `HOUDINI`, `MARGIN`, or the lead of the rival of this rank.
        aim_until: the progress after which they raise the margin.
        size: the first and the last of those steps, as shares of the budget. They follow a cosine.
        softness, soft_until: the width of softened gradients at first, and the progress at which it reaches 0.
        sigma: Houdini's, on the first step and on the last.
    """

    steps: int
    objective: Literal["rivals", "houdini", "loss"] = "rivals"
    redrawn: Any = 0.0
    shift: Any = 0.0
    rivals: Any = None
    opening: Any = None
    opening_size: float = 1.0
    aim: Any = MARGIN
    aim_until: Any = 1.0
    size: tuple[Any, Any] = (1.0, 0.1)
    momentum: Any = 0.5
    adapts: Any = False
    softness: Any = 0.0
    soft_until: Any = 0.75
    sigma: tuple[Any, Any] = (1.0, 0.3)
    skips: Any = False

    def starts(self, examples: int) -> tuple[np.ndarray, np.ndarray]:
        return np.broadcast_to(self.redrawn, examples), np.broadcast_to(self.shift, examples)

    def table(self, rivals: np.ndarray, enough: np.ndarray) -> Steps:
        """`rivals` has each example's rivals by rank, and `enough` its margin for a safe break."""
        examples, ranks = rivals.shape

        def column(value: Any) -> np.ndarray:
            return np.broadcast_to(value, examples)[:, None]

        opening = np.zeros((examples, 0, ranks)) if self.opening is None else self.opening
        opened, number = column(opening.shape[1] * opening.any((1, 2))), np.arange(LONGEST)
        progress = np.clip((number - opened) / np.maximum(self.steps - opened - 1, 1), 0, 1)
        first, last = map(column, self.size)
        size = np.where(number < opened, self.opening_size, last + (first - last) * (1 + np.cos(np.pi * progress)) / 2)
        momentum = column(self.momentum) * (number > opened)
        softness = column(self.softness) * np.maximum(1 - progress / column(self.soft_until), 0)
        first, last = map(column, self.sigma)
        sigma = first + (last - first) * progress

        aims = np.where(progress <= column(self.aim_until), column(self.aim), MARGIN)
        weights = np.eye(2 + ranks, dtype="f")[aims - HOUDINI]
        opens = opened[:, 0] > 0
        weights[opens, : opening.shape[1]] = np.pad(opening[opens], [(0, 0), (0, 0), (2, 0)])
        numbers = [part.astype("f") for part in (size, momentum, softness, sigma, weights, enough)]
        flags = [np.broadcast_to(flag, examples) for flag in (self.adapts, self.skips)]
        return Steps(self.objective, rivals, *numbers, *flags)
