"""The ReLUs that may cross zero, as a small exact network over variables in `[-1, 1]`, and bounds on it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from star_check.maps import TINY, Array, gamma

Record = dict[str, Array]
PLAIN, TIGHTENING, CORNERS = range(3)  # the kinds of tree
SHARPNESSES = 1, 8  # of the lines under crossings, where ranges are tightened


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

    names: Array  # ascending
    table: Array  # [5, variables]: the range of a parameter or of `x`, the slope, the gap, and the size of `x`
    layers: list[tuple[slice, Rows]] = field(default_factory=list)

    @property
    def parameters(self) -> int:
        return self.layers[0][0].start if self.layers else len(self.names)

    def restricted(self, rows: Rows, names: Array) -> tuple["Crossings", Rows]:
        """Without the crossings that neither the rows nor the named variables depend on."""
        kept = rows.weights.any(0) | np.isin(self.names, names) | (np.arange(len(self.names)) < self.parameters)
        for span, layer in reversed(self.layers):
            kept[: span.start] |= layer.weights[kept[span]].any(0)
        net = Crossings(self.names[kept], self.table[:, kept])
        for span, layer in self.layers:
            own, start = layer.take(kept[span]), int(kept[: span.start].sum())
            own = own._replace(weights=own.weights[:, kept[: span.start]])
            net.layers += [(slice(start, start + len(own.anchor)), own)] * bool(len(own.anchor))
        return net, rows._replace(weights=rows.weights[:, kept])

    def least(self, rows: Rows, lower: Array, upper: Array, slopes: Any, pushes: Array | None = None) -> Array:
        """A lower bound on each row, where the variables' ranges are `[rows or 1, variables]`: CROWN, with α and β.

        For any `pull`, `cost * v` is `pull * x` plus a function of `x` that is least at an end of its range or at 0.
        So `slopes` (an array, or a sharpness) and `pushes` only choose the pull, and none can make the bound wrong.
        """
        cost, total, size = rows.weights.copy(), rows.anchor - rows.noise, rows.size
        for span, layer in (one for one in reversed(self.layers) if one[0].stop <= cost.shape[1]):
            (slope, gap, extent), low, high = self.table[2:, span], lower[:, span], upper[:, span]
            chord, weight = high.clip(0) / (high.clip(0) - low.clip(None, 0) + TINY), cost[:, span] / gap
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
        signed = rows, Rows(-rows.anchor, -rows.weights, rows.noise)
        least, most = (np.max([self.least(one, lower, upper, k) for k in SHARPNESSES], 0) for one in signed)
        return least, -most

    def tighten(self, lower: Array, upper: Array) -> None:
        for span, layer in self.layers:
            domain, neuron = np.nonzero((lower[:, span] < 0) & (upper[:, span] > 0))
            least, most = self.ranges(layer.take(neuron), lower[domain, : span.start], upper[domain, : span.start])
            at = domain, span.start + neuron
            lower[at], upper[at] = np.fmax(lower[at], least), np.fmin(upper[at], most)


class Sweep:
    """With one parameter, each variable lies within `error` of the polygon through its column of `table`."""

    def __init__(self) -> None:
        self.table, self.error = np.array([[-1.0], [1.0]]), np.zeros(1)

    def values(self, rows: Rows) -> tuple[Array, Array]:
        """Polygons `[corners, rows]`, and how far the rows can be from them, also after a `refined`."""
        room = gamma(len(self.error)) * (rows.size + abs(rows.weights) @ self.error)
        return self.table @ rows.weights.T + rows.anchor, rows.noise + abs(rows.weights) @ self.error + 4 * room

    def follow(self, rows: Rows, slope: Array, gap: Array) -> None:
        """A ReLU strays from its polygon only on a piece with a change of sign, and by less than at its nearer end."""
        x, error = self.values(rows)
        x, earlier = (refined(table, zeros_of(x)) for table in (x, self.table))
        stray = (np.minimum(abs(x[:-1]), abs(x[1:])) * ((x[:-1] > 0) != (x[1:] > 0))).max(0)
        self.table = np.hstack([earlier, (x.clip(0) - slope * x) / gap - 1])
        self.error = np.append(self.error, (error + stray + gamma(0) * abs(x).max(0)) / gap)
        self.error += gamma(0) * (1 + 2 * self.error)

    def refutes(self, rows: Rows) -> bool:
        """Whether on each piece some row is positive throughout. Pieces are cut between the rows' zeros."""
        x, error = self.values(rows)
        zeros = np.sort(zeros_of(x := x - error))
        is_positive = refined(x, (zeros[:-1] + zeros[1:]) / 2) > 0
        return bool((is_positive[:-1] & is_positive[1:]).any(1).all())


def zeros_of(x: Array) -> Array:
    piece, column = np.nonzero((x[:-1] > 0) != (x[1:] > 0))
    return piece + x[piece, column] / (x[piece, column] - x[piece + 1, column])


def refined(table: Array, places: Array) -> Array:
    """The same polygons with more corners, whose places count in pieces."""
    places = np.union1d(places, np.arange(len(table)))
    piece = places.astype(int).clip(0, len(table) - 2)
    return table[piece] + (places - piece)[:, None] * (table[piece + 1] - table[piece])


class Envelope:
    """A convex function of the parameters above one row, which is therefore largest at a corner of their box.

    With a side chosen for each ReLU, all is linear in 1, the parameters and the residuals `relu(±x)`. No residual is
    negative, so leaving out their negative weights only raises each sum; and rising convex functions compose.
    """

    def __init__(self, net: Crossings, row: Rows, is_active: Array) -> None:
        (lower, upper, slope, gap, _), count, self.parameters = net.table, len(net.names), net.parameters
        self.room, self.matrices, most = gamma(count), list[Array](), np.append(1, np.maximum(-lower, upper))
        terms, error = np.eye(count, 1 + count, 1), np.full(count, self.room)  # each variable, in the new terms
        for span, rows in [*net.layers, (slice(count, count), row)]:
            x = rows.weights @ terms[: span.start, : 1 + span.start]
            x[:, 0] += rows.anchor
            doubt = rows.noise + abs(rows.weights) @ error[: span.start] + self.room * abs(x) @ most[: 1 + span.start]
            matrix = x * (1 if rows is row else 1 - 2 * is_active[span, None])
            matrix[:, 0] += 2 * doubt
            matrix[:, 1 + net.parameters :].clip(0, out=matrix[:, 1 + net.parameters :])
            self.matrices.append(matrix)
            if rows is not row:
                terms[span, : 1 + span.start] = x * (is_active[span] - slope[span])[:, None]
                terms[span] /= gap[span, None]
                terms[span, 0] -= 1
                error[span] = doubt / gap[span] + 2 * self.room * (abs(terms[span]) @ most + 1)

    def most(self, lower: Array, upper: Array) -> Array:
        """An upper bound on each of some faces of the box, from a plane above each residual in turn."""
        count, lower, upper = self.parameters, lower[:, : self.parameters], upper[:, : self.parameters]
        planes = np.zeros((self.matrices[-1].shape[1] + 1, len(lower), 1 + count))
        planes[0, :, 0], planes[1 : 1 + count, :, 0] = 1, (lower + upper).T / 2
        planes[1 + np.arange(count), :, 1 + np.arange(count)] = (upper - lower).T / 2
        sizes = abs(planes).sum(2)
        for matrix in self.matrices:
            start, x = matrix.shape[1], np.tensordot(matrix, planes[: matrix.shape[1]], 1)
            x[..., 0] += 2 * self.room * abs(matrix) @ sizes[:start]
            radius, room = abs(x[..., 1:]).sum(2), 2 * self.room * abs(x).sum(2) + TINY
            top, bottom = x[..., 0] + radius + room, (x[..., 0] - radius - room).clip(None, 0)
            x[..., 0] += room - bottom
            planes[start : start + len(x)] = x = x * (top.clip(0) / (top.clip(0) - bottom + TINY))[..., None]
            sizes[start : start + len(x)] = abs(x).sum(2)
        return top[0]


def tree_refutes(net: Crossings, rows: Rows, tree: Record) -> bool:
    """Whether some row is positive at each point. The splits are made here, so the leaves cover the box."""
    (kind,), children, splits = tree["kind"], tree["children"], tree["splits"]
    net, rows = net.restricted(rows, np.append(tree["variables"], splits[children > 0]))
    shares, column_of = tree["shares"].reshape(-1, len(rows.anchor)).clip(0), {n: i for i, n in enumerate(net.names)}
    slopes, pushes = np.tile(net.table[2], (len(shares), 1)), np.zeros((len(shares), len(net.names)))
    for table, name in (slopes, "slopes"), (pushes, "pushes"):
        table[:, [column_of[one] for one in tree["variables"]]] = tree[name].reshape(len(shares), -1)
    envelope = Envelope(net, rows.mixed(-shares[:1]), 1.0 * (slopes[0] > 0.5)) if kind == CORNERS else None
    stack, visits = [(np.zeros(1, int), net.table[:1].copy(), net.table[1:2].copy())], 0
    while stack and (visits := visits + len(stack[-1][0])) <= len(children):
        nodes, lower, upper = stack.pop()
        if kind == TIGHTENING:
            net.tighten(lower, upper)
        is_open = ~(envelope.most(lower, upper) < 0) if envelope else ~(lower > upper).any(1)
        leaves = -children[nodes[is_leaf := is_open & (children[nodes] <= 0)]]
        least = net.least(rows.mixed(shares[leaves]), lower[is_leaf], upper[is_leaf], slopes[leaves], pushes[leaves])
        nodes, lower, upper = (one[is_open & ~is_leaf].repeat(2, 0) for one in (nodes, lower, upper))
        column, first = np.array([column_of[one] for one in splits[nodes[::2]]], int), np.arange(0, len(nodes), 2)
        if not (least > 0).all() or (envelope and (len(leaves) or (column >= net.parameters).any())):
            return False
        at = tree["places"][nodes[::2]].clip(lower[first, column], upper[first, column])
        upper[first, column], lower[first + 1, column] = (-1, 1) if envelope else (at, at)
        nodes = children[nodes] + np.arange(len(nodes)) % 2
        stack += [(nodes[i : i + 32], lower[i : i + 32], upper[i : i + 32]) for i in range(0, len(nodes), 32)]
    return not stack
