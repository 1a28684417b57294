"""Walks a tree of splits from the root down. The checker makes each split itself, so the leaves cover the box."""

import numpy as np
from numpy import ndarray as Array

from star_check.crossings import Crossings, Envelope, Rows

Record = dict[str, Array]
PLAIN, TIGHTENING, CORNERS = range(3)  # the kinds of tree


def refutes(net: Crossings, rows: Rows, tree: Record) -> bool:
    """Whether some row is positive at every point of the box."""
    (kind,), names, children, splits = tree["kind"], tree["variables"], tree["children"], tree["splits"]
    if not np.isin(named := np.append(names, splits[children > 0]), net.names).all():
        return False
    net, rows = net.restricted(rows, named)
    columns, count = np.searchsorted(net.names, names), net.parameters
    shares = tree["shares"].reshape(-1, len(rows.anchor)).clip(0).astype(float)

    def spread(field: str, leaves: Array, default: Array) -> Array:
        values = np.tile(default, (len(leaves), 1))
        values[:, columns] = tree[field].reshape(len(shares), len(names))[leaves]
        return values

    if kind == CORNERS:
        envelope = Envelope(
            net, rows.mixed(-shares[:1]), 1.0 * (spread("slopes", np.zeros(1, int), net.table[2]) > 0.5)[0]
        )
    stack, visits = [(np.zeros(1, int), net.table[:1].copy(), net.table[1:2].copy())], 0
    while stack:
        nodes, lower, upper = stack.pop()
        if (visits := visits + len(nodes)) > len(children):
            return False
        if kind == TIGHTENING:
            _tighten(net, lower, upper)
        is_open = (
            ~(envelope.most(lower[:, :count], upper[:, :count]) < 0) if kind == CORNERS else (lower <= upper).all(1)
        )
        if (is_leaf := is_open & (children[nodes] <= 0)).any():
            leaves = -children[nodes[is_leaf]]
            hints = spread("slopes", leaves, net.table[2]), spread("pushes", leaves, 0 * net.table[2])
            if (
                not (net.least(rows.mixed(shares[leaves]), lower[is_leaf], upper[is_leaf], *hints) > 0).all()
                or kind == CORNERS
            ):
                return False
        nodes, lower, upper = (one[is_open & ~is_leaf].repeat(2, 0) for one in (nodes, lower, upper))
        column, pairs = np.searchsorted(net.names, splits[nodes[::2]]), np.arange(0, len(nodes), 2)
        at = tree["places"][nodes[::2]].clip(lower[pairs, column], upper[pairs, column])
        if kind == CORNERS and (column >= count).any():
            return False
        upper[pairs, column], lower[pairs + 1, column] = (-1, 1) if kind == CORNERS else (at, at)
        nodes = children[nodes] + np.arange(len(nodes)) % 2
        stack += [(nodes[i : i + 32], lower[i : i + 32], upper[i : i + 32]) for i in range(0, len(nodes), 32)]
    return True


def _tighten(net: Crossings, lower: Array, upper: Array) -> None:
    for span, layer in net.layers:
        domain, neuron = np.nonzero((lower[:, span] < 0) & (upper[:, span] > 0))
        least, most = net.ranges(layer.take(neuron), lower[domain, : span.start], upper[domain, : span.start])
        at = domain, span.start + neuron
        lower[at], upper[at] = np.fmax(lower[at], least), np.fmin(upper[at], most)
