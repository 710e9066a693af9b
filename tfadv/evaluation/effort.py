"""How hard an evaluation tries."""

from typing import NamedTuple

PROBED = 64  # To resume, this many examples of a window are also scored twice away from their clean inputs.


class Effort(NamedTuple):
    """What each part of an evaluation may spend. Calls are means over a window's examples.

    Attributes:
        calls: the most model calls for each example, with the checks and the curve.
        patience: the search goes on with an example while it expects a break within this many calls.
        restarts: the most that one example gets at one budget.
        rivals_reach: a rival is tried if it seems to need less than this multiple of the budget.
        refinements: the most attempts to break an example with a smaller change.
        precision: those attempts end once the smallest change is known to within this share.
        smallest_share: they also end at this share of epsilon, below which a change is only scaled down.
        searches_for_distance: how often new restarts then look for a still smaller change.
        combinations: the most combinations of a table's values that are all tried.
        places: the most places of a patch along each side of the image. A graded metric gets a quarter of them.
        is_full: false for an effort that leaves out the curve and the costly checks, and so passes no gate.
    """

    name: str
    calls: int
    patience: float
    restarts: int
    rivals_reach: float
    refinements: int
    precision: float
    smallest_share: float
    searches_for_distance: int = 0
    combinations: int = 4096
    places: int = 16
    is_full: bool = True

    def allowance(self, examples: int) -> float:
        """The calls for a window. A few are always left for resuming, so that `out=` changes no result."""
        return float(self.calls * examples - 2 * min(examples, PROBED) - 8)

    def below_epsilon(self) -> "Effort":
        """The effort at a smaller budget than the report's, where a figure need not be as exact."""
        return self._replace(patience=self.patience / 6, restarts=self.restarts // 4)


EFFORTS = {
    effort.name: effort
    for effort in (
        Effort("quick", 30, 2_000, 3, 0.0, 0, 1.0, 1.0, combinations=64, places=0, is_full=False),
        Effort("standard", 150, 30_000, 20, 1.2, 4, 0.03, 1 / 8),
        Effort("thorough", 1000, 3_000_000, 150, 3.0, 12, 0.003, 0.0, 2, combinations=65536, places=32),
    )
}


def read_effort(name: object) -> Effort:
    if not isinstance(name, str) or name.lower() not in EFFORTS:
        raise ValueError(f"effort must be one of {', '.join(EFFORTS)}, not {name!r}.")
    return EFFORTS[name.lower()]
