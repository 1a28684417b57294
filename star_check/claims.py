"""What a result folder says is proved, as goals."""

import hashlib
import json
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray as Array

from star_check import Rejected, vnnlib
from star_check.goals import Goals
from star_check.network import Node, read_network
from star_check.perturbations import Members
from star_check.zonotope import Zonotope

VERDICTS = "robust", "misclassified", "unstable", "unknown"
TIE = 1e-4  # of the largest clean score: within it, float32 may have given the reference another label


def check(folder: Path) -> tuple[bool, str]:
    """Whether every proof in a folder is confirmed, and a line that says what was, or what was not."""
    try:
        report, model = json.loads((folder / "report.json").read_bytes()), (folder / "model.onnx").read_bytes()
        _same("model", model, report)
        with np.errstate(all="ignore"):
            return True, {"analyze": _voxels, "verify": _property}[report["task"]](folder, report, model)
    except Exception as error:  # whatever goes wrong, nothing is confirmed
        cause = error if isinstance(error, Rejected) else f"the folder is damaged ({type(error).__name__}: {error})"
        return False, " ".join(f"not confirmed: {cause}".split())


def _same(name: str, content: Any, report: Any) -> None:
    if hashlib.sha256(content).hexdigest() != report["inputs"][name]["verified_sha256"]:
        raise Rejected(f"the stored {name} is not the one that the report names")


def _property(folder: Path, report: Any, model: bytes) -> str:
    _same("property", text := (folder / "property.vnnlib").read_bytes(), report)
    if report["result"] != "unsat":
        return f"confirmed nothing: the answer is {report['result']!r}, which needs no certificate"
    nodes = read_network(model)
    clauses = vnnlib.read_property(text.decode("utf-8-sig"), prod(nodes[0].dims), prod(nodes[-1].dims))
    rows = [(goal, *atom[1:]) for goal, (_, atoms) in enumerate(clauses) for atom in atoms]
    columns = (np.array([row[i] for row in rows], kind) for i, kind in enumerate((int, int, int, float)))
    goals = Goals(nodes, partial(vnnlib.enclose, nodes[0].shape), folder / "certificate.npz", len(clauses), *columns)
    for goal, (box, _) in enumerate(clauses):
        if len(goals.unrefuted(np.array([goal]), *box)):
            raise Rejected(f"clause {goal + 1} of the violation is not refuted on its whole box")
    return f"confirmed unsat; clauses refuted: {len(clauses)}"


def _voxels(folder: Path, report: Any, model: bytes) -> str:
    inputs, (verdicts, labels) = (
        report["inputs"],
        (np.load(folder / f"{n}.npy").ravel() for n in ("verdicts", "reference")),
    )
    _same("image", image := np.ascontiguousarray(np.load(folder / "image.npy")), report)
    asked = np.load(folder / "asked.npy").ravel() != 0 if inputs.get("region") else np.ones(len(labels), bool)
    counts = dict(zip(VERDICTS, np.bincount(verdicts[asked], minlength=4).tolist(), strict=True))
    if report["counts"] != counts | {"of_interest": np.count_nonzero(labels[asked])}:
        raise Rejected("the report's counts are not those of the verdicts")
    fields = [np.load(folder / f"field-{number + 1}.npy") for number in range(len(inputs.get("fields", ())))]
    members = Members(image, inputs["perturbations"], inputs["spacing"], fields)
    nodes = read_network(model, image.shape, inputs["deployment"].get("output"))
    (channels, *shape), is_touched = nodes[-1].shape, _cone(nodes, members.is_touched)
    is_cut = inputs["deployment"].get("labels") == "regions" or channels == 1
    if len(labels) != prod(shape) or labels.dtype.kind != "u" or labels.max() >= (2**channels if is_cut else channels):
        raise Rejected("the reference does not fit the model's output")
    # A voxel has its label while `y[plus] - y[minus]` is positive in each of its slots.
    voxels, slots = np.flatnonzero(verdicts < 2)[:, None], np.arange(channels - (not is_cut))
    own, at = labels[voxels].astype(int), slots * len(labels) + voxels
    plus = np.where(own >> slots & 1, at, -1) if is_cut else own * len(labels) + voxels + 0 * slots
    minus = np.where(own >> slots & 1, -1, at) if is_cut else at + (slots >= own) * len(labels)
    none = (np.zeros(0, int),) * 3
    clean = np.append(Zonotope(nodes, (members.clean, 0 * members.clean, {}), none).anchor[len(nodes) - 1], 0)
    wrong = voxels[(clean[plus] - clean[minus] < -TIE * abs(clean).max()).any(1), 0]
    if len(wrong):
        raise Rejected(f"the clean image gives voxel {_place(wrong[0], shape)} another label than the reference")
    # Outside the cone, every member has the clean image's scores. Inside, a robust voxel has a goal for each slot.
    is_lost = verdicts[voxels] == 1
    is_owed = (is_lost | is_touched[voxels])[:, 0]
    voxels, is_lost, plus, minus = (one[is_owed] for one in (voxels, is_lost, plus, minus))
    starts = (~is_lost | (slots == 0)).ravel()
    rows = np.cumsum(starts) - 1, np.where(is_lost, minus, plus).ravel(), np.where(is_lost, plus, minus).ravel()
    goals = Goals(nodes, members.enclose, folder / "certificate.npz", starts.sum(), *rows, np.zeros(len(starts)))
    if len(left := goals.unrefuted(np.arange(starts.sum()), *np.tile([[0.0], [1.0]], len(members.generators)))):
        voxel = voxels.repeat(len(slots))[starts][left[0]]
        raise Rejected(f"voxel {_place(voxel, shape)} is not shown to be {VERDICTS[verdicts[voxel]]} on the whole set")
    return "confirmed {robust:,} robust and {misclassified:,} misclassified voxels".format(**counts)


def _cone(nodes: list[Node], is_touched: Array) -> Array:
    """For each output voxel: some input that it depends on can change."""
    masks = {0: 1.0 * is_touched}
    for at, node in enumerate(nodes[1:], 1):
        masks[at] = 1.0 * (node.dense(masks, True) > 0)
    return masks[len(nodes) - 1].any(0).ravel()


def _place(voxel: int, shape: list[int]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(voxel, shape)))
