"""A threat says what an attacker may do to an input. `epsilon=` with `norm=` is the short form for a ball."""

from typing import Any

from tfadv.core.arguments import restore
from tfadv.threats.balls import L2, Linf, ball
from tfadv.threats.base import Threat

__all__ = ["L2", "Linf", "Threat"]


def resolve(threat: Any, epsilon: float | None, norm: str | int | None) -> Threat:
    """Reads the arguments `threat`, `epsilon` and `norm`. The threat may be a saved config."""
    if threat is None:
        if epsilon is None:
            raise ValueError("Give epsilon, in the input's own units, or threat=.")
        return ball("inf" if norm is None else norm)(epsilon)
    if epsilon is not None or norm is not None:
        raise ValueError("A threat holds its own budget. Give threat=, or epsilon= with norm=, but not both.")
    if not isinstance(threat := restore(threat), Threat):
        raise TypeError(f"threat must be an instance such as tfadv.threats.Linf(0.03), not {threat!r}.")
    return threat
