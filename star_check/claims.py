"""What a result folder says is proved, as goals that no input may meet, and whether its certificate refutes them."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from star_check.crossings import Record, Rows, tree_refutes
from star_check.inputs import Members, enclose_box, read_property
from star_check.maps import Array, Node, Rejected
from star_check.network import read_network
from star_check.zonotope import Zonotope

FORMAT, MOST_BYTES = 1, 1e9
UNIT = {"low": "f", "high": "f", "neurons": "i", "lower": "f", "upper": "f"}
TREE = dict.fromkeys(["unit", "kind", "plus", "minus", "variables", "children", "splits"], "i")
TREE |= dict.fromkeys(["places", "slopes", "pushes", "shares"], "f")
VERDICTS = "robust", "misclassified", "unstable", "unknown"
TIE = 1e-4  # of the largest clean score: within it, float32 may have given the reference another label


def check(folder: Path) -> tuple[bool, str]:
    """Whether every proof in a folder is confirmed, and a line that says what was, or what was not."""
    try:
        report, model = json.loads((folder / "report.json").read_bytes()), (folder / "model.onnx").read_bytes()
        _same("model", model, report["inputs"]["model"])
        with np.errstate(all="ignore"):
            return True, {"analyze": _voxels, "verify": _property}[report["task"]](folder, report, model)
    except Exception as error:  # whatever goes wrong, nothing is confirmed
        cause = error if isinstance(error, Rejected) else f"the folder is damaged ({type(error).__name__}: {error})"
        return False, " ".join(f"not confirmed: {cause}".split())


def _same(name: str, content: Any, entry: Any) -> None:
    if hashlib.sha256(content).hexdigest() != entry["verified_sha256"]:
        raise Rejected(f"the stored {name} is not the one that the report names")


def _property(folder: Path, report: Any, model: bytes) -> str:
    _same("property", text := (folder / "property.vnnlib").read_bytes(), report["inputs"]["property"])
    if report["result"] != "unsat":
        return f"confirmed nothing: the answer is {report['result']!r}, which needs no certificate"
    nodes = read_network(model)
    clauses = list(read_property(text.decode(), prod(nodes[0].dims), prod(nodes[-1].dims)))
    rows = np.array([(goal, *atom[1:]) for goal, (_, atoms) in enumerate(clauses) for atom in atoms], "i, i, i, d")
    goals = Goals(nodes, partial(enclose_box, nodes[0].shape), folder, len(clauses), *(rows[f"f{i}"] for i in range(4)))
    for goal, (box, _) in enumerate(clauses):
        if len(goals.unrefuted(np.array([goal]), *box)):
            raise Rejected(f"clause {goal + 1} of the violation is not refuted on its whole box")
    return f"confirmed unsat; clauses refuted: {len(clauses)}"


def _voxels(folder: Path, report: Any, model: bytes) -> str:
    verdicts, labels = (np.load(folder / f"{name}.npy").squeeze() for name in ("verdicts", "reference"))
    inputs, is_cut = report["inputs"], report["inputs"]["deployment"].get("labels") == "regions"
    _same("image", image := np.ascontiguousarray(np.load(folder / "image.npy")), inputs["image"])
    asked = np.load(folder / "asked.npy").squeeze() != 0 if inputs.get("region") else np.ones(labels.shape, bool)
    counts = dict(zip(VERDICTS, np.bincount(verdicts[asked], minlength=4).tolist(), strict=True))
    counts |= {"of_interest": np.count_nonzero(labels[asked]), "not_asked": np.count_nonzero(~asked)}
    if {"not_asked": 0} | report["counts"] != counts or (verdicts[~asked] != 3).any():
        raise Rejected("the report's counts are not those of the verdicts")
    fields = [np.load(folder / f"field-{number + 1}.npy") for number in range(len(inputs.get("fields", ())))]
    for field, entry in zip(fields, inputs.get("fields", ()), strict=True):
        _same("field", field.tobytes() + f"{field.dtype} {field.shape}".encode(), entry)
    members = Members(image, inputs["perturbations"], inputs["spacing"], fields)
    nodes = read_network(model, image.shape, inputs["deployment"].get("output"), is_cut)
    (channels, *shape), cones = nodes[-1].shape, {0: members.is_touched}
    for number, node in enumerate(nodes[1:], 1):
        cones[number] = node.dense(cones, True) > 0
    is_cut |= channels == 1
    fits = nodes[0].shape == image.shape and labels.shape == verdicts.shape == tuple(n for n in shape if n != 1)
    if not (fits and np.isin(labels, range(2 ** min(channels, 8) if is_cut else channels)).all()):
        raise Rejected("the image or the reference does not fit the model")
    # A voxel has its label while `y[plus] - y[minus]` is positive in each of its slots.
    voxels, slots = np.flatnonzero(verdicts < 2)[:, None], np.arange(channels - (not is_cut))
    own, at = labels.flat[voxels].astype(int), slots * labels.size + voxels
    plus = np.where(own >> slots & 1, at, -1) if is_cut else own * labels.size + voxels + 0 * slots
    minus = np.where(own >> slots & 1, -1, at) if is_cut else at + (slots >= own) * labels.size
    point = Zonotope(nodes, (members.clean, 0 * members.clean, {}), (slots[:0],) * 3)
    clean, error = np.append(point.anchor[number], 0), np.append(point.error[number], 0)
    tie = np.minimum(TIE * abs(clean).max(), 2**30 * (error[plus] + error[minus]))  # float32 is 2**29 times as coarse
    if wrong := np.count_nonzero((clean[plus] - clean[minus] < -tie).any(1)):
        raise Rejected(f"the clean image gives {wrong:,} voxels another label than the reference")
    # Outside the cone, every member has the clean image's scores. Inside, a robust voxel has a goal for each slot.
    is_owed = ((is_lost := verdicts.flat[voxels] == 1) | cones[len(nodes) - 1].any(0).ravel()[voxels])[:, 0]
    voxels, is_lost, plus, minus = (one[is_owed] for one in (voxels, is_lost, plus, minus))
    starts = (~is_lost | (slots == 0)).ravel()
    rows = np.cumsum(starts) - 1, np.where(is_lost, minus, plus).ravel(), np.where(is_lost, plus, minus).ravel()
    goals = Goals(nodes, members.enclose, folder, starts.sum(), *rows, np.zeros(len(starts)))
    if len(left := goals.unrefuted(np.arange(starts.sum()), *np.tile([[0.0], [1.0]], len(members.generators)))):
        voxel = voxels.repeat(len(slots))[starts][left[0]]
        place, note = tuple(map(int, np.unravel_index(voxel, shape))), f"; rounding alone takes {error.max():.0e} here"
        raise Rejected(f"voxel {place} is not shown to be {VERDICTS[verdicts.flat[voxel]]} on the whole set{note}")
    return "confirmed {robust:,} robust and {misclassified:,} misclassified voxels".format(**counts)


def _records(stored: Any, fields: dict[str, str]) -> list[Record]:
    columns = []
    for name, kind in fields.items():
        if (values := stored[name]).dtype.kind != kind or values.ndim != 1 or not (abs(values) < 1e30).all():
            raise Rejected(f"the certificate's {name} are not finite numbers of the right type")
        columns.append(np.split(values.astype(f"{kind}8"), stored[f"{name}_ends"])[:-1])
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]


class Goals:
    """Each is met where all its rows `y[plus] - y[minus] <= limit` are. `rows` has their owners, and those three."""

    def __init__(self, nodes: list[Node], enclose: Callable, folder: Path, count: int, *rows: Array) -> None:
        with np.load(folder / "certificate.npz") as stored:
            if sum(entry.file_size for entry in stored.zip.infolist()) > MOST_BYTES or stored["format"] != FORMAT:
                raise Rejected(f"the certificate is not of format {FORMAT}, or is larger than {MOST_BYTES / 1e9:g} GB")
            self.units, self.trees = _records(stored, UNIT), dict[tuple, list[Record]]()
            for tree in _records(stored, TREE):
                self.trees.setdefault((tree["unit"][0], tree["plus"][0], tree["minus"][0]), []).append(tree)
        self.nodes, self.enclose, self.count, self.rows, self.left = nodes, enclose, count, rows, dict[int, Array]()
        self.boxes = np.array([(unit["low"], unit["high"]) for unit in self.units])

    def unrefuted(self, goals: Array, low: Array, high: Array, near: Array | None = None) -> Array:
        """Some of these goals that are not refuted on all of a box, if any. It is cut at the faces of the units."""
        near = np.arange(len(self.units)) if near is None else near
        lows, highs = self.boxes[near].reshape(len(near), 2, len(low)).swapaxes(0, 1)
        holds = ((lows <= low) & (high <= highs)).all(1)
        for unit in near[holds]:
            if len(goals) and unit not in self.left:
                self.left[unit] = self._left_by(unit, self.units[unit])
            goals = np.intersect1d(goals, self.left.get(unit, goals))
        is_near = ~holds & ((lows < high) & (low < highs) | (lows <= low) & (high <= highs)).all(1)
        faces = np.concatenate([lows[is_near], highs[is_near]])
        if not (len(goals) and (is_inside := (low < faces) & (faces < high)).any()):
            return goals
        is_axis = np.arange(len(low)) == is_inside.sum(0).argmax()
        at = np.quantile(faces[is_inside & is_axis], 0.5, method="lower")
        below = self.unrefuted(goals, low, np.where(is_axis, at, high), near[is_near])
        return below if len(below) else self.unrefuted(goals, np.where(is_axis, at, low), high, near[is_near])

    def _left_by(self, number: int, unit: Record) -> Array:
        hints = unit["neurons"], unit["lower"], unit["upper"]
        star = Zonotope(self.nodes, self.enclose(unit["low"], unit["high"]), hints)
        end, is_left = len(self.nodes) - 1, np.ones(self.count, bool)
        lower, upper, _ = (np.append(one, 0) for one in star.bounds(end, end))
        is_left[self.rows[0][lower[self.rows[1]] - upper[self.rows[2]] > self.rows[3]]] = False
        owner, plus, minus, limit = (one[is_left[self.rows[0]]] for one in self.rows)
        flat, places = np.unique([plus, minus], return_inverse=True)
        a, b = map(Rows(*((one.T * (flat >= 0)).T for one in star.rows(end, end, flat.clip(0)))).take, places)
        rows = Rows(a.anchor - b.anchor - limit, a.weights - b.weights, a.noise + b.noise + 1e-15 * abs(limit))
        is_left[owner[star.ranges(rows)[0] > 0]] = False
        for goal in np.flatnonzero(is_left):
            own = np.arange(*np.searchsorted(owner, [goal, goal + 1]))
            row_of = {(plus[i], minus[i]): i for i in own[np.argsort(-limit[own])]}  # the strictest of alike rows
            is_left[goal] = not (star.sweep and star.sweep.refutes(rows.take(own)))
            for tree in (tree for pair in row_of for tree in self.trees.get((number, *pair), ())):
                chosen = [row_of.get(pair) for pair in zip(tree["plus"], tree["minus"], strict=True)]
                if is_left[goal] and None not in chosen:
                    is_left[goal] = not tree_refutes(star.net, rows.take(chosen), tree)
        return np.flatnonzero(is_left)
