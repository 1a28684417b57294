"""A zonotope through the network (DeepZ, Singh et al. 2018), with a box around it for all rounding."""

from collections.abc import Iterator

import numpy as np

from star_check.crossings import Crossings, Rows, Sweep
from star_check.inputs import Start
from star_check.maps import HUGE, TINY, Array, Node, Rejected, Window, gamma, points, scaled

LAYER = 2**40  # a neuron's name is its ReLU's number, from 1, times this, plus its flat position
HELD_BYTES = 2e9  # of generators; any others are worked out again from where they last fitted


class Zonotope:
    """Each tensor lies within `error` of `anchor + generators @ variables`; `size` bounds those terms' magnitudes.

    The `hints` are names of neurons, and two ends for each. They can only widen the ranges that are proved here.
    """

    def __init__(self, nodes: list[Node], start: Start, hints: tuple) -> None:
        self.nodes, (image, doubt, moves), self.hints, self.held = list(nodes), start, hints, 0
        self.last_read = {source: at for at, node in enumerate(nodes) for source, _ in node.terms}
        self.generators = [(0, {0: move}) for move in moves.values()]  # the node that each is at, and its live tensors
        self.net = Crossings(np.array([*moves], int), np.tile([[-1.0], [1], [0], [0], [0]], len(moves)))
        self.sweep = Sweep() if len(moves) == 1 else None
        self.anchor, self.error, self.size = {0: image}, {0: doubt}, {0: abs(image)}
        self.bounds(0, 0)
        for at, node in enumerate(nodes[1:], 1):
            self._relu(at, sum(one.is_relu for one in nodes[: at + 1])) if node.is_relu else self._affine(at)
            for source in {source for source, _ in node.terms if self.last_read[source] == at}:
                del self.anchor[source], self.error[source], self.size[source]

    def bounds(self, tensor: int, at: int) -> tuple[Array, Array, Array]:
        """The lower and upper ends of a tensor that is live at a node, and the generators' part in them."""
        anchor, radius, room = self.anchor[tensor], np.zeros(self.nodes[tensor].shape), gamma(len(self.generators))
        for _, window in self._windows(tensor, at):
            radius[window.box] += abs(window.values)
        self.size[tensor] = (abs(anchor) + radius) * (1 + room)
        reach = (radius + self.error[tensor] + room * self.size[tensor]) * (1 + room)
        return anchor - reach, anchor + reach, radius

    def rows(self, tensor: int, at: int, flat: Array) -> Rows:
        weights, places = np.zeros((len(self.generators), len(flat))), np.unravel_index(flat, self.nodes[tensor].shape)
        for variable, window in self._windows(tensor, at) if len(flat) else ():
            local = places - window.origin[:, None]
            inside = ((local >= 0) & (window.values.shape > local.T).T).all(0)
            weights[variable, inside] = window.values[*local[:, inside]]
        noise = self.error[tensor].flat[flat] + gamma(0) * self.size[tensor].flat[flat]
        return Rows(self.anchor[tensor].flat[flat], weights.T, noise)

    def _affine(self, at: int) -> None:
        node = self.nodes[at]
        room = gamma(max(one.terms for _, one in node.terms) + len(node.terms))
        self.anchor[at] = node.dense(self.anchor) + node.bias
        self.size[at] = (node.dense(self.size, True) + abs(node.bias)) * (1 + 3 * room)
        self.error[at] = (node.dense(self.error, True) + room * self.size[at]) * (1 + 2 * room) + TINY
        if not (self.size[at] + self.error[at]).max() < HUGE:
            raise Rejected("a value in the network is not finite, or too large")

    def _relu(self, at: int, number: int) -> None:
        """On `[l, u]`, `relu(x) - slope * x` lies in `[0, 2 * gap]`. A new variable covers that, or else the error."""
        node, source, net, (names, *stated) = self.nodes[at], self.nodes[at].terms[0][0], self.net, self.hints
        lower, upper, radius = (one.ravel() for one in self.bounds(source, at - 1))
        named, is_moved = names[is_own := names // LAYER == number] % LAYER, radius > self.error[source].ravel()
        flat = np.union1d(np.flatnonzero((lower < 0) & (upper > 0) & is_moved), named)
        least, most = self.ranges(rows := self.rows(source, at - 1, flat))
        lower[flat], upper[flat] = np.fmax(lower[flat], least), np.fmin(upper[flat], most)
        lower[named], upper[named] = np.fmin(lower[named], stated[0][is_own]), np.fmax(upper[named], stated[1][is_own])
        crosses = (lower < 0) & (upper > 0)
        slope = np.divide(upper, upper - lower, out=1.0 * (upper > 0), where=crosses)
        gap = crosses * (np.maximum(-slope * lower, (1 - slope) * upper) * (0.5 + gamma(0)) + TINY)
        self.nodes[at] = Node(node.dims, [(source, scaled(slope.reshape(node.shape)))], gap.reshape(node.shape))
        self._affine(at)
        rows, flat = rows.take(crosses[flat]), flat[crosses[flat]]
        self.size[at] += self.nodes[at].bias
        self.error[at] += np.where(np.isin(np.arange(len(gap)), flat), 0, gap).reshape(node.shape)
        if len(flat):
            columns = [lower[flat], upper[flat], slope[flat], gap[flat], rows.size + upper[flat] - lower[flat]]
            net.layers.append((slice(len(net.names), len(net.names) + len(flat)), rows))
            net.names, net.table = np.append(net.names, LAYER * number + flat), np.hstack([net.table, columns])
            if self.sweep:
                self.sweep.follow(rows, slope[flat], gap[flat])
        self.generators += [(at, {at: window}) for window in points(flat, gap[flat], node.shape)]

    def ranges(self, rows: Rows) -> tuple[Array, Array]:
        if self.sweep:
            x, error = self.sweep.values(rows)
            return x.min(0) - error, x.max(0) + error
        return self.net.ranges(rows, self.net.table[:1], self.net.table[1:2])

    def _windows(self, tensor: int, at: int) -> Iterator[tuple[int, Window]]:
        for variable, (done, before) in enumerate(self.generators):
            live = dict(before)
            for index in range(done + 1, at + 1) if live else ():
                if (window := self.nodes[index].linear(live)).values.any():
                    live[index] = window
                live = {source: one for source, one in live.items() if self.last_read.get(source, index + 1) > index}
            growth = sum(one.values.nbytes for one in live.values()) - sum(one.values.nbytes for one in before.values())
            if self.held + growth < HELD_BYTES:
                self.held, self.generators[variable] = self.held + growth, (max(at, done), live)
            if tensor in live:
                yield variable, live[tensor]
