"""A threat says what an attacker may do to an input. `epsilon=` with `norm=` is the short form for a ball."""

import math
from typing import Any

from tfadv.core.arguments import restore
from tfadv.threats import ranges
from tfadv.threats.balls import L2, Linf
from tfadv.threats.base import Threat
from tfadv.threats.columns import Columns
from tfadv.threats.corruptions import Corruptions
from tfadv.threats.patch import Patch
from tfadv.threats.sparse import L0, L1
from tfadv.threats.spatial import Spatial

__all__ = ["L0", "L1", "L2", "Columns", "Corruptions", "Linf", "Patch", "Spatial", "Threat"]


def resolve(threat: Any, epsilon: float | None, norm: str | int | None) -> Threat:
    """Reads the arguments `threat`, `epsilon` and `norm`. The threat may be a saved config."""
    if threat is None:
        if epsilon is None:
            raise ValueError("Give epsilon, in the input's own units, or threat=.")
        return _ball("inf" if norm is None else norm)(epsilon)
    if epsilon is not None or norm is not None:
        raise ValueError("A threat holds its own budget. Give threat=, or epsilon= with norm=, but not both.")
    if not isinstance(threat := restore(threat), Threat):
        raise TypeError(f"threat must be an instance such as tfadv.threats.Linf(0.03), not {threat!r}.")
    return threat


def value_range_for(threat: Threat, value_range: Any) -> ranges.Range:
    """Reads the argument `value_range`, which has no ends if it is left out and the threat allows that."""
    if value_range is None and threat.needs_value_range:
        raise TypeError("Give value_range, the range of valid inputs, such as value_range=(0, 255).")
    return ranges.read((-math.inf, math.inf) if value_range is None else value_range)


def _ball(norm: Any) -> type[Threat]:
    """The ball that the argument `norm` names."""
    name = str(norm).lower().removeprefix("l").removesuffix(".0")
    if (found := {"inf": Linf, "2": L2, "1": L1, "0": L0}.get(name)) is None:
        raise ValueError(f'norm must be "inf", 2, 1 or 0, not {norm!r}.')
    return found
