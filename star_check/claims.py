"""What a result folder says is proved, as goals that no input may meet. The checker starts here."""

import hashlib
import json
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from star_check.certificate import Certificate, Goals
from star_check.maps import Array, Node, Rejected, require
from star_check.network import read_network
from star_check.perturbations import Members
from star_check.vnnlib import enclose_box, read_property
from star_check.zonotope import Zonotope

POSTPROCESSED = "the verdicts went through post-processing, which is out of scope"
VERDICTS = "robust", "misclassified", "unstable", "unknown"
ROBUST, MISCLASSIFIED, UNSTABLE, UNKNOWN = range(4)
TIE = 1e-4  # of the largest clean score: within it, float32 may have given the reference another label


def check(folder: Path) -> tuple[bool, str]:
    """Whether every proof in a folder is confirmed, and a line that says what was, or what was not."""
    try:
        report = json.loads((folder / "report.json").read_bytes())
        require(report.get("format", 1) in (1, 2), "the report has a format that this checker does not know")
        require(not (report["inputs"].get("postprocessing") or report.get("postprocessing")), POSTPROCESSED)
        model = (folder / "model.onnx").read_bytes()
        _check_hash("model", model, report["inputs"]["model"])
        with np.errstate(all="ignore"):
            return True, {"analyze": _check_voxels, "verify": _check_unsat}[report["task"]](folder, report, model)
    except Exception as error:  # whatever goes wrong, nothing is confirmed
        cause = error if isinstance(error, Rejected) else f"the folder is damaged ({type(error).__name__}: {error})"
        return False, " ".join(f"not confirmed: {cause}".split())


def _check_hash(name: str, content: Any, entry: Any) -> None:
    if hashlib.sha256(content).hexdigest() != entry["verified_sha256"]:
        raise Rejected(f"the stored {name} is not the one that the report names")


def _check_unsat(folder: Path, report: Any, model: bytes) -> str:
    """Each clause of the violation is one goal, on a box of its own."""
    text = (folder / "property.vnnlib").read_bytes()
    _check_hash("property", text, report["inputs"]["property"])
    if report["result"] != "unsat":
        return f"confirmed nothing: the answer is {report['result']!r}, which needs no certificate"
    nodes = read_network(model)
    clauses = list(read_property(text.decode(), prod(nodes[0].dims), prod(nodes[-1].dims)))
    rows = np.array([(goal, *atom[1:]) for goal, (_, atoms) in enumerate(clauses) for atom in atoms], "i, i, i, d")
    goals = Goals(len(clauses), rows["f0"], rows["f1"], rows["f2"], rows["f3"])
    certificate = Certificate(folder, nodes, partial(enclose_box, nodes[0].shape), goals)
    for goal, (box, _) in enumerate(clauses):
        left = certificate.unrefuted(np.array([goal]), *box)
        require(not len(left), f"clause {goal + 1} of the violation is not refuted on its whole box")
    return f"confirmed unsat; clauses refuted: {len(clauses)}"


def _check_voxels(folder: Path, report: Any, model: bytes) -> str:
    """Each robust or misclassified voxel that the perturbation can reach has goals, on the box of all parameters."""
    inputs = report["inputs"]
    verdicts = np.load(folder / "verdicts.npy").squeeze()
    labels = np.load(folder / "reference.npy").squeeze()
    asked = np.load(folder / "asked.npy").squeeze() != 0 if inputs.get("region") else np.ones(labels.shape, bool)
    _check_figures(report, verdicts, labels, asked)
    members = _read_members(folder, inputs)
    has_regions = inputs["deployment"].get("labels") == "regions"
    nodes = read_network(model, members.clean.shape, inputs["deployment"].get("output"), has_regions)
    channels, *shape = nodes[-1].shape
    is_cut = has_regions or channels == 1  # each channel is a mask, cut at zero
    fits = nodes[0].shape == members.clean.shape and labels.shape == verdicts.shape == tuple(n for n in shape if n != 1)
    is_label = np.isin(labels, range(2 ** min(channels, 8) if is_cut else channels))
    require(fits and is_label.all(), "the image or the reference does not fit the model")

    voxels = np.flatnonzero(verdicts <= MISCLASSIFIED)
    plus, minus = _margins(labels, voxels, channels, is_cut)
    rounding = _check_reference(nodes, members.clean, plus, minus)
    is_lost = verdicts.flat[voxels] == MISCLASSIFIED
    needs_proof = is_lost | _cone(nodes, members.is_touched).ravel()[voxels]  # the others keep their clean scores
    goals, owners = _voxel_goals(*(column[needs_proof] for column in (voxels, is_lost, plus, minus)))
    low = np.zeros(len(members.generators))
    left = Certificate(folder, nodes, members.enclose, goals).unrefuted(np.arange(goals.total), low, low + 1)
    if len(left):
        place = tuple(map(int, np.unravel_index(owners[left[0]], shape)))
        claim = f"voxel {place} is not shown to be {VERDICTS[verdicts.flat[owners[left[0]]]]} on the whole set"
        raise Rejected(f"{claim}; rounding alone takes {rounding:.0e} here")
    return "confirmed {robust:,} robust and {misclassified:,} misclassified voxels".format(**report["counts"])


def _check_figures(report: Any, verdicts: Array, labels: Array, asked: Array) -> None:
    """Of the foreground, and of each class and region. Only the voxels that were `asked` about count."""
    is_left_out = (verdicts[~asked] == UNKNOWN).all() and report["counts"].get("not_asked", 0) == (~asked).sum()
    require(is_left_out, "the report's counts are not those of the verdicts")
    verdicts, labels = verdicts[asked], labels[asked].astype(int)
    _check_structure(report, verdicts, labels > 0, verdicts)
    for entry in report.get("classes") or ():
        _check_structure(entry, verdicts, is_inside := labels == entry["label"], verdicts[is_inside])
    for entry in report.get("regions") or ():
        _check_structure(entry, verdicts, is_inside := labels >> entry["region"] & 1 == 1, verdicts[is_inside])


def _check_structure(stated: Any, verdicts: Array, is_inside: Array, counted: Array) -> None:
    """Dice is least if a structure keeps only its robust voxels, and every voxel that is not robust goes against it."""
    size = np.count_nonzero(is_inside)
    counts = dict(zip(VERDICTS, np.bincount(counted, minlength=4).tolist(), strict=True), of_interest=size)
    require(counts.items() <= stated["counts"].items(), "the report's counts are not those of the verdicts")
    fragile = counts["misclassified"] + counts["unstable"]
    fragility = [fragile / size, (fragile + counts["unknown"]) / size] if size else None
    require(stated.get("fragility", fragility) == fragility, "the report's fragility is not that of the verdicts")
    shared = np.count_nonzero(verdicts[is_inside] == ROBUST)
    changes = np.count_nonzero(verdicts != ROBUST)
    dice = 2 * shared / (2 * shared + changes) if changes else 1.0
    require(stated.get("dice_at_least", dice) == dice, "the report's Dice is not that of the verdicts")


def _read_members(folder: Path, inputs: Any) -> Members:
    image = np.ascontiguousarray(np.load(folder / "image.npy"))
    _check_hash("image", image, inputs["image"])
    fields = []
    for number, entry in enumerate(inputs.get("fields") or (), 1):
        fields.append(field := np.load(folder / f"field-{number}.npy"))
        _check_hash("field", field.tobytes() + f"{field.dtype} {field.shape}".encode(), entry)
    members = Members(image, inputs["perturbations"], inputs["spacing"], fields)
    require(len(members.files) == len(fields), "the perturbations do not name each stored field")
    return members


def _margins(labels: Array, voxels: Array, channels: int, is_cut: bool) -> tuple[Array, Array]:
    """Places `[voxels, margins]` in the output. A voxel has its label while each `y[plus] - y[minus]` is above 0."""
    own = labels.flat[voxels].astype(int)[:, None]
    if is_cut:
        scores = np.arange(channels) * labels.size + voxels[:, None]
        is_inside = own >> np.arange(channels) & 1
        return np.where(is_inside, scores, -1), np.where(is_inside, -1, scores)
    rivals = np.arange(channels - 1) + (np.arange(channels - 1) >= own)
    minus = rivals * labels.size + voxels[:, None]
    return np.broadcast_to(own * labels.size + voxels[:, None], minus.shape), minus


def _check_reference(nodes: list[Node], image: Array, plus: Array, minus: Array) -> float:
    """Require these margins of the clean image, near ties aside. Returns the most that the checker rounds a score."""
    point = Zonotope(nodes, (image, np.zeros_like(image), {}))
    scores = np.append(point.anchor[point.end], 0)
    error = np.append(point.error[point.end], 0)
    tie = np.minimum(TIE * abs(scores).max(), 2**30 * (error[plus] + error[minus]))  # float32 is 2**29 times as coarse
    wrong = np.count_nonzero((scores[plus] - scores[minus] < -tie).any(1))
    require(not wrong, f"the clean image gives {wrong:,} voxels another label than the reference")
    return error.max()


def _cone(nodes: list[Node], is_touched: Array) -> Array:
    """The output voxels that depend on a touched input."""
    cones = {0: is_touched}
    for number, node in enumerate(nodes[1:], 1):
        cones[number] = node.dense(cones, absolute=True) > 0
    return cones[len(nodes) - 1].max(0)


def _voxel_goals(voxels: Array, is_lost: Array, plus: Array, minus: Array) -> tuple[Goals, Array]:
    """Goals, and the voxel of each. A robust voxel must lose no margin; a lost one must never have all of them."""
    is_lost = is_lost[:, None]
    starts_goal = (~is_lost | (np.arange(plus.shape[1]) == 0)).ravel()
    sides = np.where(is_lost, minus, plus).ravel(), np.where(is_lost, plus, minus).ravel()
    goals = Goals(starts_goal.sum(), np.cumsum(starts_goal) - 1, *sides, np.zeros(plus.size))
    return goals, voxels.repeat(plus.shape[1])[starts_goal]
