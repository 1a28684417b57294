"""A certificate's boxes and trees, and which goals they refute. docs/certificates.md has the format."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from star_check.crossings import CORNERS, EXTENT, LOWER, SLOPE, TIGHTENING, UPPER, Crossings, Record, Rows
from star_check.maps import TINY, Array, Node, Start, gamma, require
from star_check.zonotope import Zonotope

FORMAT = 1
MOST_BYTES = 1e9
BATCH = 32  # the nodes of a tree that are bounded together
UNIT = {"low": "f", "high": "f", "neurons": "i", "lower": "f", "upper": "f"}  # fields, and NumPy's kind of each
TREE = dict.fromkeys(["unit", "kind", "plus", "minus", "variables", "children", "splits"], "i")
TREE |= dict.fromkeys(["places", "slopes", "pushes", "shares"], "f")


class Goals(NamedTuple):
    """A goal is met where all its rows `y[plus] - y[minus] <= limit` are. `y[-1]` is 0."""

    total: int
    owner: Array  # the goal of each row, ascending
    plus: Array
    minus: Array
    limit: Array


class Certificate:
    def __init__(self, folder: Path, nodes: list[Node], enclose: Callable[[Array, Array], Start], goals: Goals) -> None:
        with np.load(folder / "certificate.npz") as stored:
            fits = sum(entry.file_size for entry in stored.zip.infolist()) <= MOST_BYTES and stored["format"] == FORMAT
            require(fits, f"the certificate is not of format {FORMAT}, or is larger than {MOST_BYTES / 1e9:g} GB")
            self.units = _records(stored, UNIT)
            self.trees: dict[tuple, list[Record]] = {}  # by their unit and first row
            for tree in _records(stored, TREE):
                self.trees.setdefault((tree["unit"][0], tree["plus"][0], tree["minus"][0]), []).append(tree)
        self.nodes, self.enclose, self.goals = nodes, enclose, goals
        self.boxes = np.array([(unit["low"], unit["high"]) for unit in self.units])
        self.left: dict[int, Array] = {}  # by unit: the goals that it does not refute

    def unrefuted(self, goals: Array, low: Array, high: Array, near: Array | None = None) -> Array:
        """Some of these goals that are not refuted on all of a box, if there are any. Only `near` units are tried.

        What the units around the box leave goes to its two halves, cut at a face of a unit. So no gap is overlooked.
        """
        near = np.arange(len(self.units)) if near is None else near
        lows, highs = self.boxes[near].reshape(len(near), 2, len(low)).swapaxes(0, 1)
        spans = (lows <= low) & (high <= highs)
        for unit in near[spans.all(1)]:
            if len(goals) and unit not in self.left:
                self.left[unit] = self._left_by(unit)
            goals = np.intersect1d(goals, self.left.get(unit, goals))
        overlaps = ~spans.all(1) & ((lows < high) & (low < highs) | spans).all(1)
        faces = np.concatenate([lows[overlaps], highs[overlaps]])
        is_inside = (low < faces) & (faces < high)
        if not (len(goals) and is_inside.any()):
            return goals
        is_axis = np.arange(len(low)) == is_inside.sum(0).argmax()
        cut = np.quantile(faces[is_inside & is_axis], 0.5, method="lower")
        below = self.unrefuted(goals, low, np.where(is_axis, cut, high), near[overlaps])
        return below if len(below) else self.unrefuted(goals, np.where(is_axis, cut, low), high, near[overlaps])

    def _left_by(self, number: int) -> Array:
        """The goals that a unit does not refute: by the outputs' ranges, by those of the rows, or one by one."""
        unit, goals = self.units[number], self.goals
        star = Zonotope(self.nodes, self.enclose(unit["low"], unit["high"]), unit)
        lower, upper, _ = (np.append(bound, 0) for bound in star.bounds(star.end, star.end))
        is_left = np.ones(goals.total, bool)
        is_left[goals.owner[lower[goals.plus] - upper[goals.minus] > goals.limit]] = False
        owner, plus, minus, limit = (column[is_left[goals.owner]] for column in goals[1:])
        rows = star.differences(plus, minus, limit)
        is_left[owner[star.ranges(rows)[0] > 0]] = False
        for goal in np.flatnonzero(is_left):
            own = np.arange(*np.searchsorted(owner, [goal, goal + 1]))
            row_of = {(plus[i], minus[i]): i for i in own[np.argsort(-limit[own])]}  # the strictest of alike rows
            is_swept = star.sweep and star.sweep.refutes(rows.take(own))
            is_left[goal] = not (is_swept or self._has_tree(number, star, rows, row_of))
        return np.flatnonzero(is_left)

    def _has_tree(self, unit: int, star: Zonotope, rows: Rows, row_of: dict[tuple, int]) -> bool:
        """Whether a tree refutes some of a goal's rows together, and so the goal."""
        for tree in (tree for pair in row_of for tree in self.trees.get((unit, *pair), ())):
            chosen = [row_of.get(pair) for pair in zip(tree["plus"], tree["minus"], strict=True)]
            if None not in chosen and tree_refutes(star.net, rows.take(chosen), tree):
                return True
        return False


def _records(stored: Any, fields: dict[str, str]) -> list[Record]:
    columns = []
    for name, kind in fields.items():
        values = stored[name]
        is_fit = values.dtype.kind == kind and values.ndim == 1 and (abs(values) < 1e30).all()
        require(is_fit, f"the certificate's {name} are not finite numbers of the right type")
        columns.append(np.split(values.astype(f"{kind}8"), stored[f"{name}_ends"])[:-1])
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]


def tree_refutes(net: Crossings, rows: Rows, tree: Record) -> bool:
    """Whether some row is positive at each point. The splits are made here, so the leaves cover the box."""
    children = tree["children"]
    net, rows = net.restricted(rows, np.append(tree["variables"], tree["splits"][children > 0]))
    shares = tree["shares"].reshape(-1, len(rows.anchor)).clip(0)
    slopes, pushes = _multipliers(net, tree, len(shares))
    convex = ConvexBound(net, rows.mixed(-shares[:1]), 1.0 * (slopes[0] > 0.5)) if tree["kind"] == CORNERS else None
    stack = [(np.zeros(1, int), net.table[[LOWER]], net.table[[UPPER]])]
    visits = 0  # more than there are nodes means a loop
    while stack and (visits := visits + len(stack[-1][0])) <= len(children):
        nodes, lower, upper = stack.pop()
        if tree["kind"] == TIGHTENING:
            net.tighten(lower, upper)
        is_open = ~(convex.most(lower, upper) < 0) if convex else ~(lower > upper).any(1)
        is_leaf = is_open & (children[nodes] <= 0)
        leaves = -children[nodes[is_leaf]]
        least = net.least(rows.mixed(shares[leaves]), lower[is_leaf], upper[is_leaf], slopes[leaves], pushes[leaves])
        nodes, lower, upper = (column[is_open & ~is_leaf] for column in (nodes, lower, upper))
        # The corners of a box speak only for the convex function, and only of parameters.
        is_off_corners = convex and (len(leaves) or (_columns(net, tree["splits"][nodes]) >= net.parameters).any())
        if is_off_corners or not (least > 0).all():
            return False
        halves = _halves(net, tree, nodes, lower, upper)
        for start in range(0, 2 * len(nodes), BATCH):
            nodes, lower, upper = (column[start : start + BATCH] for column in halves)
            stack.append((nodes, lower, upper))
    return not stack


def _columns(net: Crossings, names: Array) -> Array:
    """A name that is not known gives some other variable, which is as sound to split or to have a multiplier for."""
    return np.searchsorted(net.names, names).clip(0, len(net.names) - 1)


def _multipliers(net: Crossings, tree: Record, leaves: int) -> tuple[Array, Array]:
    """α and β as `[leaves, variables]`. A crossing that the tree leaves out keeps its slope."""
    slopes = np.tile(net.table[SLOPE], (leaves, 1))
    pushes = np.zeros_like(slopes)
    slopes[:, _columns(net, tree["variables"])] = tree["slopes"].reshape(leaves, -1)
    pushes[:, _columns(net, tree["variables"])] = tree["pushes"].reshape(leaves, -1)
    return slopes, pushes


def _halves(net: Crossings, tree: Record, nodes: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array]:
    """The two children of each node, with their ranges. In a tree of corners they are the two faces of a parameter."""
    column = _columns(net, tree["splits"][nodes])
    first = 2 * np.arange(len(nodes))
    lower, upper = lower.repeat(2, 0), upper.repeat(2, 0)
    cut = tree["places"][nodes].clip(lower[first, column], upper[first, column])
    upper[first, column], lower[first + 1, column] = (-1, 1) if tree["kind"] == CORNERS else (cut, cut)
    return (tree["children"][nodes, None] + [0, 1]).ravel(), lower, upper


class ConvexBound:
    """A convex function of the parameters above one row, which is therefore largest at a corner of their box.

    With a side chosen for each ReLU, all is linear in 1, the parameters and the residuals `relu(±x)`. No residual is
    negative, so leaving out their negative weights only raises each sum; and rising convex functions compose.
    """

    def __init__(self, net: Crossings, row: Rows, is_active: Array) -> None:
        lower, upper, slope, gap = net.table[:EXTENT]
        count = len(net.names)
        self.parameters = net.parameters
        self.room = gamma(count)
        self.matrices: list[Array] = []  # for each layer, and last for the row: bounds from above, in the new terms
        self._sizes = np.append(1, np.maximum(-lower, upper))  # bounds on the magnitudes of the new terms
        self._terms = np.eye(count, 1 + count, 1)  # each variable in the new terms, within `_error`
        self._error = np.full(count, self.room)
        for span, rows in net.layers:
            x, error = self._add_matrix(rows, span.start, 1 - 2 * is_active[span, None])
            self._terms[span, : 1 + span.start] = x * (is_active[span] - slope[span])[:, None]
            self._terms[span] /= gap[span, None]
            self._terms[span, 0] -= 1
            self._error[span] = error / gap[span] + 2 * self.room * (abs(self._terms[span]) @ self._sizes + 1)
        self._add_matrix(row, count, 1)

    def _add_matrix(self, rows: Rows, known: int, sign: Array | int) -> tuple[Array, Array]:
        """Bound `sign * rows` from above. Returns the rows in the first `known` new terms, and the error of that."""
        x = rows.weights @ self._terms[:known, : 1 + known]
        x[:, 0] += rows.anchor
        error = rows.noise + abs(rows.weights) @ self._error[:known] + self.room * abs(x) @ self._sizes[: 1 + known]
        matrix = sign * x
        matrix[:, 0] += 2 * error
        matrix[:, 1 + self.parameters :] = matrix[:, 1 + self.parameters :].clip(0)
        self.matrices.append(matrix)
        return x, error

    def most(self, lower: Array, upper: Array) -> Array:
        """An upper bound on each of some faces of the box, from a plane above each residual in turn: its chord."""
        count = self.parameters
        planes = np.zeros((self.matrices[-1].shape[1] + 1, len(lower), 1 + count))  # [terms, faces, 1 + parameters]
        planes[0, :, 0] = 1
        planes[1 : 1 + count, :, 0] = (lower + upper).T[:count] / 2
        planes[1 + np.arange(count), :, 1 + np.arange(count)] = (upper - lower).T[:count] / 2
        sizes = abs(planes).sum(2)
        for matrix in self.matrices:
            known = matrix.shape[1]
            x = np.tensordot(matrix, planes[:known], 1)
            x[..., 0] += 2 * self.room * abs(matrix) @ sizes[:known]
            room = 2 * self.room * abs(x).sum(2) + TINY
            radius = abs(x[..., 1:]).sum(2) + room
            top, bottom = x[..., 0] + radius, (x[..., 0] - radius).clip(None, 0)
            x[..., 0] += room - bottom
            x *= (top.clip(0) / (top.clip(0) - bottom + TINY))[..., None]
            planes[known : known + len(x)] = x
            sizes[known : known + len(x)] = abs(x).sum(2)
        return top[0]
