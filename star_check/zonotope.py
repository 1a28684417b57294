"""A zonotope through the network (DeepZ, Singh et al. 2018), with a box around it for all rounding."""

from collections.abc import Iterator

import numpy as np

from star_check.crossings import LOWER, UPPER, Crossings, Record, Rows, Sweep
from star_check.maps import HUGE, TINY, Array, Node, Start, Window, gamma, points, require, scaled

LAYER = 2**40  # a neuron's name is its ReLU's number, from 1, times this, plus its flat position
HELD_BYTES = 2e9  # for generators; those that do not fit are worked out again from where they last did
NO_HINTS = dict.fromkeys(["neurons", "lower", "upper"], np.zeros(0, int))


class Zonotope:
    """Each tensor lies within `error` of `anchor + generators @ variables`; `size` bounds those terms' magnitudes.

    The `hints` are names of neurons, and two ends for each. They can only widen the ranges that are proved here.
    """

    def __init__(self, nodes: list[Node], start: Start, hints: Record = NO_HINTS) -> None:
        image, error, moves = start
        self.nodes = list(nodes)  # each ReLU is replaced by its linear part as it is passed
        self.end = len(nodes) - 1
        self.hints = hints
        self.last_read = {source: at for at, node in enumerate(nodes) for source, _ in node.terms}
        self.generators = [(0, {0: move}) for move in moves.values()]  # the node that each is at, and its live tensors
        self.held = 0  # bytes
        self.net = Crossings(np.array([*moves], int), np.tile([[-1.0], [1], [0], [0], [0]], len(moves)))
        self.sweep = Sweep() if len(moves) == 1 else None
        self.anchor, self.error, self.size = {0: image}, {0: error}, {0: abs(image)}  # by live tensor
        self.bounds(0, 0)
        for at, node in enumerate(nodes[1:], 1):
            (self._relu if node.is_relu else self._affine)(at)
            for source in {source for source, _ in node.terms if self.last_read[source] == at}:
                del self.anchor[source], self.error[source], self.size[source]

    def bounds(self, tensor: int, at: int) -> tuple[Array, Array, Array]:
        """The lower and upper ends of a tensor that is live at a node, and the generators' part in them."""
        radius = np.zeros(self.nodes[tensor].shape)
        for _, window in self._windows(tensor, at):
            radius[window.box] += abs(window.values)
        room = gamma(len(self.generators))
        self.size[tensor] = (abs(self.anchor[tensor]) + radius) * (1 + room)
        reach = (radius + self.error[tensor] + room * self.size[tensor]) * (1 + room)
        return self.anchor[tensor] - reach, self.anchor[tensor] + reach, radius

    def rows(self, tensor: int, at: int, flat: Array) -> Rows:
        """Some entries of a tensor that is live at a node, in terms of the variables."""
        weights = np.zeros((len(self.generators), len(flat)))
        places = np.unravel_index(flat, self.nodes[tensor].shape)
        for variable, window in self._windows(tensor, at) if len(flat) else ():
            local = places - window.origin[:, None]
            inside = ((local >= 0) & (window.values.shape > local.T).T).all(0)
            weights[variable, inside] = window.values[*local[:, inside]]
        noise = self.error[tensor].flat[flat] + gamma(0) * self.size[tensor].flat[flat]
        return Rows(self.anchor[tensor].flat[flat], weights.T, noise)

    def differences(self, plus: Array, minus: Array, limit: Array) -> Rows:
        """The rows `y[plus] - y[minus] - limit` of the output, where `y[-1]` is 0."""
        flat, places = np.unique([plus, minus], return_inverse=True)
        outputs = self.rows(self.end, self.end, flat.clip(0))
        for part in outputs:
            part[flat < 0] = 0
        a, b = map(outputs.take, places)
        return Rows(a.anchor - b.anchor - limit, a.weights - b.weights, a.noise + b.noise + gamma(0) * abs(limit))

    def ranges(self, rows: Rows) -> tuple[Array, Array]:
        if self.sweep:
            x, error = self.sweep.values(rows)
            return x.min(0) - error, x.max(0) + error
        return self.net.ranges(rows, self.net.table[[LOWER]], self.net.table[[UPPER]])

    def _affine(self, at: int) -> None:
        node = self.nodes[at]
        room = gamma(max(step.terms for _, step in node.terms) + len(node.terms))
        self.anchor[at] = node.dense(self.anchor) + node.bias
        self.size[at] = (node.dense(self.size, absolute=True) + abs(node.bias)) * (1 + 3 * room)
        self.error[at] = (node.dense(self.error, absolute=True) + room * self.size[at]) * (1 + 2 * room) + TINY
        require((self.size[at] + self.error[at]).max() < HUGE, "a value in the network is not finite, or too large")

    def _relu(self, at: int) -> None:
        """On `[l, u]`, `relu(x) - slope * x` lies in `[0, 2 * gap]`. A new variable covers that, or else the error."""
        node, net = self.nodes[at], self.net
        number = sum(other.is_relu for other in self.nodes[: at + 1])
        lower, upper, flat, rows = self._input_ranges(at, number)
        crosses = (lower < 0) & (upper > 0)
        slope = np.divide(upper, upper - lower, out=1.0 * (upper > 0), where=crosses)
        gap = crosses * (np.maximum(-slope * lower, (1 - slope) * upper) * (0.5 + gamma(0)) + TINY)
        terms = [(node.terms[0][0], scaled(slope.reshape(node.shape)))]
        self.nodes[at] = node._replace(terms=terms, bias=gap.reshape(node.shape))
        self._affine(at)
        rows, flat = rows.take(crosses[flat]), flat[crosses[flat]]
        self.size[at] += gap.reshape(node.shape)
        self.error[at] += np.where(np.isin(np.arange(len(gap)), flat), 0, gap).reshape(node.shape)
        self.generators += [(at, {at: window}) for window in points(flat, gap[flat], node.shape)]
        if len(flat):
            columns = [lower[flat], upper[flat], slope[flat], gap[flat], rows.size + upper[flat] - lower[flat]]
            net.layers.append((slice(len(net.names), len(net.names) + len(flat)), rows))
            net.names = np.append(net.names, LAYER * number + flat)
            net.table = np.hstack([net.table, columns])
            if self.sweep:
                self.sweep.follow(rows, slope[flat], gap[flat])

    def _input_ranges(self, at: int, number: int) -> tuple[Array, Array, Array, Rows]:
        """The flat range of a ReLU's input; and the neurons that may get a variable, with their rows."""
        source = self.nodes[at].terms[0][0]
        lower, upper, radius = (bound.ravel() for bound in self.bounds(source, at - 1))
        is_own = self.hints["neurons"] // LAYER == number
        named = self.hints["neurons"][is_own] % LAYER
        flat = np.union1d(np.flatnonzero((lower < 0) & (upper > 0) & (radius > self.error[source].ravel())), named)
        rows = self.rows(source, at - 1, flat)
        least, most = self.ranges(rows)
        lower[flat], upper[flat] = np.fmax(lower[flat], least), np.fmin(upper[flat], most)
        lower[named] = np.fmin(lower[named], self.hints["lower"][is_own])
        upper[named] = np.fmax(upper[named], self.hints["upper"][is_own])
        return lower, upper, flat, rows

    def _windows(self, tensor: int, at: int) -> Iterator[tuple[int, Window]]:
        """Take each generator on to a node, and give its part in a tensor that is live there."""
        for variable, (done, before) in enumerate(self.generators):
            live = dict(before)
            for index in range(done + 1, at + 1) if live else ():
                if (window := self.nodes[index].linear(live)).values.any():
                    live[index] = window
                live = {source: part for source, part in live.items() if self.last_read.get(source, index + 1) > index}
            growth = sum(one.values.nbytes for one in live.values()) - sum(one.values.nbytes for one in before.values())
            if self.held + growth < HELD_BYTES:
                self.held += growth
                self.generators[variable] = max(at, done), live
            if tensor in live:
                yield variable, live[tensor]
