"""Facts of the clean scan that the graph for a proof holds fixed, such as the box that it crops to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Range = tuple[np.ndarray, np.ndarray]  # each voxel's least and largest value; one array twice for a single image
Rule = Callable[[np.ndarray, np.ndarray], Range | None]  # interval arithmetic for one step; None if it has no bound


@dataclass(frozen=True, eq=False)
class Held:
    """One fact of the clean scan that a proof's graph takes as fixed, with the means to check it on a set."""

    what: str  # for messages
    rules: tuple[Rule, ...]  # from the scan to the values that the fact is read from
    fact: Callable[[np.ndarray], np.ndarray]
    value: np.ndarray  # for the clean scan

    def is_kept(self, low: np.ndarray, high: np.ndarray) -> bool:
        """Whether every scan between `low` and `high` has the clean one's fact.

        Each fact is monotone in every value: a box or mask only grows, and a quantile only rises. So what is the same
        at both ends of the values' ranges is the same between them.
        """
        ends = through(self.rules, low, high)
        return ends is not None and all(np.array_equal(self.fact(end), self.value) for end in ends)


def values_of(rules: Sequence[Rule], scan: np.ndarray) -> np.ndarray:
    ends = through(rules, scan, scan)
    assert ends, "every rule takes a single image"
    return ends[0]


def through(rules: Sequence[Rule], low: np.ndarray, high: np.ndarray) -> Range | None:
    """Push voxel ranges through the steps' interval rules, and return the bounds; None if a step has none.

    Each step ends in float32, as the frameworks' do, so a value that is exactly on a threshold stays there.
    """
    ends: Range | None = _rounded(low, high)
    for rule in rules:
        ends = ends and (exact := rule(*ends)) and _rounded(*exact)
    return ends


def _rounded(low: np.ndarray, high: np.ndarray) -> Range:
    return monotone(lambda values: values.astype(np.float32, copy=False), low, high)


def monotone(function: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray) -> Range:
    """Bounds on `function` between `low` and `high`, for a function that is monotone in each voxel, in either
    direction."""
    if low is high:
        return (value := function(low)), value
    first, second = function(low), function(high)
    return np.minimum(first, second), np.maximum(first, second)


def only_exactly(function: Callable[[np.ndarray], np.ndarray], low: np.ndarray, high: np.ndarray) -> Range | None:
    return monotone(function, low, low) if np.array_equal(low, high) else None


def magnitude(low: np.ndarray, high: np.ndarray) -> Range:
    return monotone(np.abs, low, high) if low is high else (np.maximum(low, -high).clip(0), np.maximum(high, -low))


def box_above(threshold: float, values: np.ndarray) -> np.ndarray:
    """`[axis, start and stop]` of the voxels at which a channel exceeds the threshold; zeros if there are none."""
    mask: np.ndarray = np.asarray((values > threshold).any(0))
    plane = np.logical_or.reduce(mask)
    hits = [np.flatnonzero(line) for line in (mask.any((1, 2)), plane.any(1), plane.any(0))]
    return np.array([(hit[0], hit[-1] + 1) if len(hit) else (0, 0) for hit in hits])
