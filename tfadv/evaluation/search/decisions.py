"""The search on a model that tells only its decision. It starts from a large change that breaks, and shrinks that.

In an L-inf ball it flips blocks of signs, after Chen and Gu, "RayS: A Ray Searching Method for Hard-label Adversarial
Attack". In an L2 ball it estimates the boundary's normal and moves on a semicircle towards it, after Reza et al.,
"CGBA: Curvature-aware Geometric Black-box Attack".
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import ndimage

from tfadv.evaluation.findings import Findings, Trial
from tfadv.evaluation.plan import PlannedAttack
from tfadv.evaluation.windows import Stack
from tfadv.threats import ranges

NORMS = {"inf": np.inf, "2": 2}  # These are the names of the threats that it can search.
_NEIGHBOURS = 6  # The first directions lead to so many examples that get another answer.
_PROBES, _PROBE_SIZE = 32, 0.15  # A normal is estimated from so many changes, each of this share of the radius.
_PROBED_VALUES = 2**21  # The probes that are asked about at once hold about this many values.


def search_decisions(findings: Findings, attack: PlannedAttack, rows: np.ndarray, epsilon: float, steps: int) -> Trial:
    """Spends up to `steps` queries on each row. It goes on to the curve's first point, so it runs only at epsilon."""
    if epsilon < findings.plan.epsilon:
        return Trial(findings.clean.take(rows), [], 0)
    before, inputs = findings.calls, dict[int, np.ndarray]()
    for stack in findings.window.stacks(rows):
        boundary = _Boundary(findings, stack, steps)
        _start(boundary)
        (_flip_signs if boundary.order == np.inf else _follow_normals)(boundary)
        inputs.update(zip(stack.rows, boundary.within(epsilon), strict=True))
    calls = findings.calls - before
    return Trial(findings.score(rows, inputs), [], calls)


class _Boundary:
    """For each example of a stack, a `direction` of size 1 and the least `radius` at which it is known to break.

    `at` always holds places in the stack.
    """

    def __init__(self, findings: Findings, stack: Stack, queries: int) -> None:
        plan = findings.plan
        self.findings, self.stack, self.clean = findings, stack, stack.x.astype("f")
        self.order, self._enough = NORMS[plan.threat.name], plan.budgets[0]
        self._last_query = findings.queries[stack.rows] + queries
        low, high = ranges.for_scaling(plan.value_range, self.clean)
        self._widest = max(self.size(np.broadcast_to(high - low, self.clean[:1].shape))[0], plan.epsilon)
        self.direction = self.unit(np.arange(len(self.clean)), np.ones_like(self.clean))
        self.radius = np.full(len(self.clean), np.inf)

    @property
    def open(self) -> np.ndarray:
        """The examples that have queries left, and whose change is not yet small enough."""
        return np.flatnonzero((self.radius > self._enough) & (self.queries_left > 0))

    @property
    def queries_left(self) -> np.ndarray:
        findings, rows = self.findings, self.stack.rows
        return np.minimum(self._last_query - findings.queries[rows], findings.queries_left[rows] - findings.draws)

    def size(self, change: np.ndarray) -> np.ndarray:
        return np.linalg.norm(change.reshape(len(change), -1), self.order, 1)

    def unit(self, at: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The direction of size 1 that goes furthest along `change`, within the region."""
        change = change if self.stack.region is None else change * self.stack.region[at]
        return np.sign(change) if self.order == np.inf else _times(1 / np.maximum(self.size(change), 1e-30), change)

    def breaks(self, at: np.ndarray, change: np.ndarray, copies: int = 1) -> np.ndarray:
        """Asks the model about `copies` changes in a row for each example. One past its queries counts as unbroken."""
        asked = (np.arange(copies) < self.queries_left[at, None]).ravel()
        result, at = np.zeros(len(asked), bool), at.repeat(copies)[asked]
        if len(at):
            result[asked] = ~self.findings.ask(self.stack, at, self.stored(at, change[asked])).survives
        return result

    def stored(self, at: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The changed inputs, within the value range and as their dtype holds them."""
        plan, dtype = self.findings.plan, self.stack.x.dtype
        change = change if plan.grid is None else np.round(change / plan.grid) * plan.grid
        limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
        return np.clip(self.clean[at] + change, *plan.value_range).clip(limits.min, limits.max).astype(dtype)

    def offer(self, at: np.ndarray, direction: np.ndarray, halvings: int, gain: float = 0.0) -> np.ndarray:
        """Takes each direction that breaks within the radius less this share of it, and returns which ones did."""
        radius = np.minimum(self.radius[at] * (1 - gain), self._widest)
        is_better = self.breaks(at, _times(radius, direction))
        at = at[is_better]
        self.direction[at], self.radius[at] = direction[is_better], radius[is_better]
        self.shorten(at, halvings)
        return is_better

    def shorten(self, at: np.ndarray, halvings: int, first_share: float = 0.02) -> None:
        """Shortens the radius by ever larger shares until that fails, and then bisects so many times."""
        low, share, left = np.zeros(len(self.radius)), first_share, at
        while len(left := left[self.radius[left] > self._enough]):
            left, share = self._try(left, self.radius[left] * (1 - share), low), min(3 * share, 0.5)
        for _ in range(halvings):
            at = at[
                (self.radius[at] - low[at] > 1.5 * first_share * self.radius[at]) & (self.radius[at] > self._enough)
            ]
            self._try(at, (low[at] + self.radius[at]) / 2, low)

    def within(self, epsilon: float) -> np.ndarray:
        """The smallest break of each example. One that is too large is scaled to epsilon."""
        at = np.arange(len(self.clean))
        found = self.stored(at, _times(np.minimum(self.radius, epsilon), self.direction))
        return np.where(
            _times(self.size(found - self.clean) <= epsilon * 1.0001, np.ones(found.shape, bool)), found, self.stack.x
        )

    def _try(self, at: np.ndarray, radius: np.ndarray, low: np.ndarray) -> np.ndarray:
        """Moves the radius or `low` to these radii, and returns the examples that broke."""
        # A radius just under the one that is enough would waste a chance, and that one can be told exactly.
        radius = np.where((radius < self._enough) & (low[at] < self._enough), self._enough, radius)
        is_broken = self.breaks(at, _times(radius, self.direction[at]))
        self.radius[at[is_broken]], low[at[~is_broken]] = radius[is_broken], radius[~is_broken]
        return at[is_broken]


def _start(boundary: _Boundary) -> None:
    """Tries the directions towards the nearest examples that get another answer, and then random ones."""
    findings, clean = boundary.findings, boundary.clean
    alike = [row for row, x in enumerate(findings.window.inputs) if x.shape == clean.shape[1:]]
    others = np.stack([findings.window.inputs[row] for row in alike]).astype("f")
    flat, own = others.reshape(len(others), -1), clean.reshape(len(clean), -1)
    gaps = np.square(flat).sum(1) - 2 * own @ flat.T
    answers = np.array([str(answer) for answer in findings.clean.answers])
    gaps[answers[boundary.stack.rows, None] == answers[alike]] = np.inf
    for nearest in np.argsort(gaps, 1).T[:_NEIGHBOURS]:
        at = boundary.open
        # Values that are equal in both get a sign too, so that the whole budget is used.
        change = others[nearest[at]] - clean[at] + 1e-6 * _noise(boundary, at)
        boundary.offer(at, boundary.unit(at, change), 3, gain=0.02)
    for _ in range(200):
        if len(at := np.intersect1d(boundary.open, np.flatnonzero(np.isinf(boundary.radius)))):
            boundary.offer(at, boundary.unit(at, _noise(boundary, at)), 3)


def _flip_signs(boundary: _Boundary) -> None:
    """Reverses each block of the direction in turn. It ends after a whole pass over all blocks has gained nothing."""
    is_stuck = np.zeros(len(boundary.clean), bool)
    for gain in itertools.chain([0.01, 0.003], itertools.repeat(0.001)):
        has_gained = np.zeros_like(is_stuck)
        for block in _blocks(boundary.clean.shape[1:], boundary.findings.random):
            if not len(at := np.setdiff1d(boundary.open, np.flatnonzero(is_stuck))):
                return
            direction = boundary.direction[at]
            direction[:, *block] *= -1
            has_gained[at] |= boundary.offer(at, direction, 2 if gain > 0.005 else 4, gain)
        is_stuck = ~has_gained & (gain <= 0.001)


def _blocks(shape: tuple[int, ...], random: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    """Tiles of each channel, from large ones down to single values."""
    sides, channels = (shape[:-1], shape[-1]) if len(shape) > 2 else (shape, None)
    for level in range((max(sides) - 1).bit_length() + 1):
        edges = [np.unique(np.linspace(0, side, 2**level + 1).round().astype(int)).tolist() for side in sides]
        spans = [list(itertools.starmap(slice, itertools.pairwise(one))) for one in edges]
        spans += [] if channels is None else [[np.s_[channel : channel + 1] for channel in range(channels)]]
        counts = [len(one) for one in spans]
        for index in random.permutation(np.prod(counts)):
            yield tuple(one[place] for one, place in zip(spans, np.unravel_index(index, counts), strict=True))


def _follow_normals(boundary: _Boundary) -> None:
    """Turns each direction towards the boundary's normal. The estimate of that remembers the earlier ones."""
    normal = np.zeros_like(boundary.clean)
    while len(at := np.intersect1d(boundary.open, np.flatnonzero(np.isfinite(boundary.radius)))):
        # What the value range clips away costs nothing, and probes tell something only very near the boundary.
        change = boundary.stored(at, _times(boundary.radius[at], boundary.direction[at])) - boundary.clean[at]
        boundary.radius[at] = np.minimum(boundary.size(change), boundary.radius[at])
        boundary.direction[at] = boundary.unit(at, change)
        boundary.shorten(at, 3, first_share=_PROBE_SIZE / np.sqrt(normal[0].size) / 2)
        radius, direction = boundary.radius[at], boundary.direction[at]
        normal[at] = 0.5 * normal[at] + _probe(boundary, at)

        # Every point on this semicircle is nearer than the last, so the largest angle that still breaks is the best.
        sideways, low, high = _sideways(boundary, at, normal[at], direction), np.zeros(len(at)), np.full(len(at), 0.8)
        for _ in range(4):
            angle = np.where(low > 0, (low + high) / 2, high / 3)
            turned = _times(np.cos(angle), direction) + _times(np.sin(angle), sideways)
            is_broken = boundary.breaks(at, _times(radius * np.cos(angle), turned))
            low, high = np.where(is_broken, angle, low), np.where(is_broken, high, angle)
        boundary.direction[at] = _times(np.cos(low), direction) + _times(np.sin(low), sideways)
        boundary.radius[at] = radius * np.cos(low)


def _probe(boundary: _Boundary, at: np.ndarray) -> np.ndarray:
    """Estimates the boundary's normal, from which random steps along the boundary cross it."""
    direction = boundary.direction[at]
    # Steps are larger where the change is large already, since the model has proved sensitive there.
    weights = np.abs(direction)
    if direction.ndim == 4:
        weights = ndimage.uniform_filter(weights, 3 * _tile(direction.shape[1:]), axes=(1, 2))
    weights = 1 + _times(1 / np.maximum(weights.reshape(len(at), -1).mean(1), 1e-30), weights)
    copies = int(np.clip(_PROBED_VALUES // direction.size, 1, _PROBES))
    each, rounds = np.arange(len(at)).repeat(copies), _PROBES // copies
    crossing, total, share = np.zeros_like(direction), np.zeros_like(direction), np.zeros(len(at), "f")
    for _ in range(rounds):
        steps = _sideways(boundary, at[each], weights[each] * _noise(boundary, each), direction[each])
        votes = boundary.breaks(at, _times(boundary.radius[at[each]], direction[each] + _PROBE_SIZE * steps), copies)
        votes, steps = votes.reshape(-1, copies).astype("f"), steps.reshape(len(at), copies, *steps.shape[1:])
        crossing, total = crossing + np.einsum("nc,nc...->n...", votes, steps), total + steps.sum(1)
        share += votes.mean(1) / rounds
    return crossing - _times(share, total)


def _sideways(boundary: _Boundary, at: np.ndarray, change: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """The part of `change` at right angles to `direction`, with a size of 1."""
    along = np.sum((change * direction).reshape(len(at), -1), 1)
    return boundary.unit(at, change - _times(along, direction))


def _noise(boundary: _Boundary, at: np.ndarray) -> np.ndarray:
    """Random changes. In an image they are smooth, since networks answer little to finer ones."""
    random, shape = boundary.findings.random, boundary.clean.shape[1:]
    if len(shape) != 3:
        return random.standard_normal((len(at), *shape), "f")
    tile = _tile(shape)
    noise = random.standard_normal((len(at), shape[0] // tile + 4, shape[1] // tile + 4, shape[2]), "f")
    noise = 4 * noise[:, 1:-1] + noise[:, 2:] + noise[:, :-2]
    noise = 4 * noise[:, :, 1:-1] + noise[:, :, 2:] + noise[:, :, :-2]
    top, left = random.integers(tile, size=2)
    return noise.repeat(tile, 1).repeat(tile, 2)[:, top : top + shape[0], left : left + shape[1]]


def _tile(shape: tuple[int, ...]) -> int:
    """The side of the squares on which an image's noise is constant."""
    return max(min(shape[:2]) // 28, 1)


def _times(factors: np.ndarray, batch: np.ndarray) -> np.ndarray:
    """Multiplies each example by its own factor."""
    return factors.astype(batch.dtype).reshape(-1, *[1] * (batch.ndim - 1)) * batch
