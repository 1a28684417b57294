"""The ReLUs that may cross zero, as a small exact network over variables in `[-1, 1]`, and bounds on it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from star_check.maps import TINY, Array, gamma

Record = dict[str, Array]  # a unit or a tree of a certificate
PLAIN, TIGHTENING, CORNERS = range(3)  # the kinds of tree
SHARPNESSES = 1, 8  # of the lines under crossings, where ranges are tightened
LOWER, UPPER, SLOPE, GAP, EXTENT = range(5)  # the rows of `Crossings.table`


class Rows(NamedTuple):
    """Quantities within `noise` of `anchor + weights @ variables`. The noise has room for one rounded sum of these."""

    anchor: Array
    weights: Array
    noise: Array

    def take(self, which: Any) -> "Rows":
        return Rows(self.anchor[which], self.weights[which], self.noise[which])

    def mixed(self, shares: Array) -> "Rows":
        room = gamma(len(self.anchor)) * self.size
        return Rows(shares @ self.anchor, shares @ self.weights, abs(shares) @ (self.noise + room))

    @property
    def size(self) -> Array:
        return abs(self.anchor) + abs(self.weights).sum(1) + self.noise


@dataclass
class Crossings:
    """Parameters come first. Each other variable is `v = (relu(x) - slope * x) / gap - 1` for a row `x` of a layer."""

    names: Array  # each variable's name, ascending
    table: Array  # [5, variables]: the range of a parameter or of `x`, the slope, the gap, and the most that `x` sums
    layers: list[tuple[slice, Rows]] = field(default_factory=list)  # each has some variables, and their `x`

    @property
    def parameters(self) -> int:
        return self.layers[0][0].start if self.layers else len(self.names)

    def restricted(self, rows: Rows, names: Array) -> tuple["Crossings", Rows]:
        """Without the crossings that neither the rows nor the named variables depend on."""
        kept = rows.weights.any(0) | np.isin(self.names, names) | (np.arange(len(self.names)) < self.parameters)
        for span, layer in reversed(self.layers):
            kept[: span.start] |= layer.weights[kept[span]].any(0)
        net = Crossings(self.names[kept], self.table[:, kept])
        for span, layer in (entry for entry in self.layers if kept[entry[0]].any()):
            own = layer.take(kept[span])
            own = own._replace(weights=own.weights[:, kept[: span.start]])
            net.layers.append((slice(int(kept[: span.start].sum()), int(kept[: span.stop].sum())), own))
        return net, rows._replace(weights=rows.weights[:, kept])

    def least(self, rows: Rows, lower: Array, upper: Array, slopes: Any, pushes: Array | None = None) -> Array:
        """A lower bound on each row, where the variables' ranges are `[rows or 1, variables]`: CROWN, with α and β.

        For any `pull`, `cost * v` is `pull * x` plus a function of `x` that is least at an end of its range or at 0.
        So `slopes` (an array, or a sharpness) and `pushes` only choose the pull, and none can make the bound wrong.
        """
        cost = rows.weights.copy()
        total = rows.anchor - rows.noise
        size = rows.size  # the magnitude of all terms that were summed, for their rounding
        for span, layer in (entry for entry in reversed(self.layers) if entry[0].stop <= cost.shape[1]):
            slope, gap, extent = self.table[SLOPE:, span]
            low, high = lower[:, span], upper[:, span]
            weight = cost[:, span] / gap
            chord = high.clip(0) / (high.clip(0) - low.clip(None, 0) + TINY)
            under = slopes[:, span] if np.ndim(slopes) else (0.5 + slopes * (chord - 0.5)).clip(0, 1)
            pull = weight * (np.where(weight > 0, under, chord) - slope) - (0 if pushes is None else pushes[:, span])
            x = np.array([low, high, high.clip(None, low.clip(0))])
            total += (weight * (x.clip(0) - slope * x - gap) - pull * x).min(0).sum(1)
            total += pull @ layer.anchor - abs(pull) @ layer.noise
            size += (3 * abs(weight) + 2 * abs(pull)) @ extent
            cost[:, : span.start] += pull @ layer.weights
        total += np.minimum(*(cost[:, : self.parameters] * end[:, : self.parameters] for end in (lower, upper))).sum(1)
        total -= gamma(2 * len(self.names) + 4 * len(self.layers)) * size + TINY
        return np.where(np.isfinite(total), total, -np.inf)

    def ranges(self, rows: Rows, lower: Array, upper: Array) -> tuple[Array, Array]:
        """The best lower and upper bounds on each row that the fixed sharpnesses give."""
        signed = rows, Rows(-rows.anchor, -rows.weights, rows.noise)
        least, most = (np.max([self.least(side, lower, upper, k) for k in SHARPNESSES], 0) for side in signed)
        return least, -most

    def tighten(self, lower: Array, upper: Array) -> None:
        """Narrow in place the ranges `[domains, variables]` of the ReLUs that still cross, from the first layer on."""
        for span, layer in self.layers:
            domain, neuron = np.nonzero((lower[:, span] < 0) & (upper[:, span] > 0))
            least, most = self.ranges(layer.take(neuron), lower[domain, : span.start], upper[domain, : span.start])
            at = domain, span.start + neuron
            lower[at], upper[at] = np.fmax(lower[at], least), np.fmin(upper[at], most)


class Sweep:
    """Exact along one parameter: each variable lies within `error` of the polygon through its column of `table`."""

    def __init__(self) -> None:
        self.table = np.array([[-1.0], [1.0]])
        self.error = np.zeros(1)

    def values(self, rows: Rows) -> tuple[Array, Array]:
        """Polygons `[corners, rows]`, and how far the rows can be from them, also after a `_refined`."""
        room = gamma(len(self.error)) * (rows.size + abs(rows.weights) @ self.error)
        return self.table @ rows.weights.T + rows.anchor, rows.noise + abs(rows.weights) @ self.error + 4 * room

    def follow(self, rows: Rows, slope: Array, gap: Array) -> None:
        """Add a layer. A ReLU leaves its polygon only where a piece changes sign, by less than at its nearer end."""
        x, error = self.values(rows)
        x, earlier = (_refined(table, _zeros(x)) for table in (x, self.table))
        missed = (np.minimum(abs(x[:-1]), abs(x[1:])) * ((x[:-1] > 0) != (x[1:] > 0))).max(0)
        self.table = np.hstack([earlier, (x.clip(0) - slope * x) / gap - 1])
        self.error = np.append(self.error, (error + missed + gamma(0) * abs(x).max(0)) / gap)
        self.error += gamma(0) * (1 + 2 * self.error)

    def refutes(self, rows: Rows) -> bool:
        """Whether on each piece some row is positive throughout. Pieces are cut between the rows' zeros."""
        x, error = self.values(rows)
        zeros = np.sort(_zeros(x - error))
        is_positive = _refined(x - error, (zeros[:-1] + zeros[1:]) / 2) > 0
        return bool((is_positive[:-1] & is_positive[1:]).any(1).all())


def _zeros(x: Array) -> Array:
    """The places where polygons change sign, counted in pieces."""
    piece, column = np.nonzero((x[:-1] > 0) != (x[1:] > 0))
    return piece + x[piece, column] / (x[piece, column] - x[piece + 1, column])


def _refined(table: Array, places: Array) -> Array:
    """The same polygons, with more corners at these places."""
    places = np.union1d(places, np.arange(len(table)))
    piece = places.astype(int).clip(0, len(table) - 2)
    return table[piece] + (places - piece)[:, None] * (table[piece + 1] - table[piece])
