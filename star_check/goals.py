"""Goals that no input may meet, and whether a certificate's boxes refute them on the whole set."""

import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy import ndarray as Array

from star_check import Rejected, trees
from star_check.crossings import Rows
from star_check.network import Node
from star_check.trees import Record
from star_check.zonotope import Zonotope

FORMAT, MOST_BYTES = 1, 2e9
UNIT = {"low": "f", "high": "f", "neurons": "i", "lower": "f", "upper": "f"}
TREE = dict.fromkeys(["unit", "kind", "plus", "minus", "variables", "children", "splits"], "i")
TREE |= dict.fromkeys(["places", "slopes", "pushes", "shares"], "f")


def read_certificate(path: Path) -> list[tuple[Record, list[Record]]]:
    """Each unit with its trees."""
    with zipfile.ZipFile(path) as archive, np.load(path) as stored:
        if sum(entry.file_size for entry in archive.infolist()) > MOST_BYTES or stored["format"] != FORMAT:
            raise Rejected(f"the certificate is not of format {FORMAT}, or is larger than {MOST_BYTES / 1e9:g} GB")

        def records(fields: dict[str, str]) -> list[Record]:
            columns = []
            for name, kind in fields.items():
                if (values := stored[name]).dtype.kind != kind or values.ndim != 1 or not (abs(values) < 1e30).all():
                    raise Rejected(f"the certificate's {name} are not finite numbers of the right type")
                columns.append(np.split(values, stored[f"{name}_ends"])[:-1])
            return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]

        units = [(unit, list[Record]()) for unit in records(UNIT)]
        for tree in records(TREE):
            units[tree["unit"].item()][1].append(tree)
    return units


class Goals:
    """Goal `owner[i]` has the row `y[plus[i]] - y[minus[i]] <= limit[i]`, and is met where all its rows are."""

    def __init__(self, nodes: list[Node], enclose: Callable, path: Path, count: int, *rows: Array) -> None:
        self.nodes, self.enclose, self.units, self.count = nodes, enclose, read_certificate(path), count
        self.owner, self.plus, self.minus, self.limit = rows  # `owner` is ascending, and `y[-1]` is 0
        self.boxes = np.array([(unit["low"], unit["high"]) for unit, _ in self.units], float)
        self.left: dict[int, Array] = {}

    def unrefuted(self, goals: Array, low: Array, high: Array, near: Array | None = None) -> Array:
        """Some of these goals that are not refuted on all of a box, if any. It is cut at the faces of the units."""
        near = np.arange(len(self.units)) if near is None else near
        lows, highs = self.boxes[near].reshape(len(near), 2, len(low)).swapaxes(0, 1)
        holds = ((lows <= low) & (high <= highs)).all(1)
        for unit in near[holds]:
            if len(goals) and unit not in self.left:
                self.left[unit] = self._left_by(*self.units[unit])
            goals = np.intersect1d(goals, self.left.get(unit, goals))
        is_near = ~holds & ((lows < high) & (low < highs) | (lows <= low) & (high <= highs)).all(1)
        faces = np.concatenate([lows[is_near], highs[is_near]])
        if not (len(goals) and (is_inside := (low < faces) & (faces < high)).any()):
            return goals
        is_axis = np.arange(len(low)) == is_inside.sum(0).argmax()
        at = np.quantile(faces[is_inside & is_axis], 0.5, method="lower")
        below = self.unrefuted(goals, low, np.where(is_axis, at, high), near[is_near])
        return below if len(below) else self.unrefuted(goals, np.where(is_axis, at, low), high, near[is_near])

    def _left_by(self, unit: Record, hints: list[Record]) -> Array:
        end, ranges = len(self.nodes) - 1, (unit["neurons"], unit["lower"], unit["upper"])
        star = Zonotope(self.nodes, self.enclose(unit["low"].astype(float), unit["high"].astype(float)), ranges)
        lower, upper, _ = (np.append(one, 0) for one in star.bounds(end, end))
        is_left = np.ones(self.count, bool)
        is_left[self.owner[lower[self.plus] - upper[self.minus] > self.limit]] = False
        owner, plus, minus, limit = (
            one[is_left[self.owner]] for one in (self.owner, self.plus, self.minus, self.limit)
        )
        flat, (first, second) = np.unique([plus, minus], return_inverse=True)
        outputs = Rows(*((one.T * (flat >= 0)).T for one in star.rows(end, end, flat.clip(0))))
        a, b = outputs.take(first), outputs.take(second)
        rows = Rows(a.anchor - b.anchor - limit, a.weights - b.weights, a.noise + b.noise + 1e-15 * abs(limit))
        is_left[owner[star.ranges(rows)[0] > 0]] = False
        place: dict[tuple[int, int], list[Record]] = {}
        for tree in hints:
            place.setdefault((tree["plus"][0], tree["minus"][0]), []).append(tree)
        for goal in np.flatnonzero(is_left):
            own = np.arange(*np.searchsorted(owner, [goal, goal + 1]))
            row_of = {(plus[i], minus[i]): i for i in own[np.argsort(-limit[own])]}  # the strictest of alike rows
            is_left[goal] = not (star.sweep and star.sweep.refutes(rows.take(own)))
            for tree in (tree for pair in row_of for tree in place.get(pair, ())):
                if (
                    is_left[goal]
                    and (pairs := list(zip(tree["plus"], tree["minus"], strict=True)))
                    and set(pairs) <= row_of.keys()
                ):
                    is_left[goal] = not trees.refutes(star.net, rows.take([row_of[pair] for pair in pairs]), tree)
        return np.flatnonzero(is_left)
