"""Confirm a folder's proofs with `star_check`, and all that its page derives from them, and mark its report."""

import filecmp
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import unet_star
from specs.perturbations import strength_range
from star_check.claims import check
from unet_star.errors import InputError, bad_input_errors, one_line
from unet_star.files.atomic import CERTIFICATE, result_file
from unet_star.files.scans.formats import read_volume
from unet_star.results import rechecked
from unet_star.results.analysis import UNSTABLE_TABLE, Result
from unet_star.results.folder import intact, read_report, stored_study, write_image_files, write_report
from unet_star.results.reports import VERSION
from unet_star.revision import REVISION
from unet_star.study.identity import identity_of

_FIGURES = (
    "counts",
    "fragility",
    "dice_at_least",
    "volume",
    "distance",
    "contours",
    "dice_with_mask",
    "lost",
    "gained",
    "classes",
    "regions",
)


@dataclass(frozen=True)
class Recheck:
    """The answer of `recheck`: whether a folder's proofs were confirmed, and one line on why."""

    confirmed: bool
    finding: str  # one line


def recheck(folder: Path | str) -> Recheck:
    """Redo a result's proofs with a checker that shares no code with the engine, and note the outcome in its report.

    Args:
        folder: The result of `analyze` with `Options(certificate=True)`, or the `certificate` folder of `verify`.

    Examples:
        >>> patch = "patch corner=0,0,0 size=1 low=0 high=1"
        >>> options = unet_star.Options(certificate=True)
        >>> result = unet_star.analyze("demo/model.onnx", "demo/image.npy", patch, "certified", options=options)
        >>> unet_star.recheck("certified").confirmed
        True
    """
    if not (folder := Path(folder)).is_dir():
        raise InputError(f"{folder} is not a result folder")
    if not (folder / CERTIFICATE).is_file():
        found = Recheck(False, "not confirmed: there is no certificate; analyze or verify with --certificate")
    else:
        found = Recheck(*check(folder))
    try:
        if found.confirmed and read_report(folder)["task"] == "analyze" and (fault := next(_faults(folder), None)):
            found = Recheck(False, f"not confirmed: {fault}")
    except bad_input_errors() as error:
        found = Recheck(False, f"not confirmed: {one_line(error)}")
    with suppress(*bad_input_errors()), intact(folder):  # a folder that is read-only or damaged stays as it is
        _mark(folder, found.confirmed)
    return found


def _faults(folder: Path) -> Iterator[str]:
    """Yield a message for each figure, flip or file of a result that does not follow from its confirmed verdicts."""
    from unet_star.tasks.segmentation.proof.engine import StudyEngine
    from unet_star.tasks.segmentation.replay import contradictions
    from unet_star.tasks.segmentation.witness import input_set_of

    with intact(folder):
        result = Result.read(folder)
        report: Any = result.report
        yield from contradictions(folder, result)
        if report["revision"] >= REVISION and identity_of(report) != report["identity"]:
            yield "the report's record of its inputs was edited"
        members = input_set_of(result)
        ends = strength_range(report["inputs"]["perturbations"]) if members.parameters == 1 else None
        if not _agree(report["strength_range"], ends and list(ends)):
            yield "the report's range of strengths is not that of its perturbation"
        if (part := report["proved_range"]) and not (ends and min(ends) <= min(part) <= max(part) <= max(ends)):
            yield "the report's proved range is not inside that of its perturbation"
        if not _agree(report["inputs"]["spacing"], result.subject.spacing and list(result.subject.spacing)):
            yield "the report's spacing is not that of its scan"
        engine = StudyEngine(stored_study(folder, report, result.subject), result.reference)
        derived: Any = engine.proved(members, result.verdicts)
        if report["inputs"]["mask"] and result.subject.mask is None:
            if report["revision"] >= REVISION:
                yield "the mask is missing"
            report = _without(report, "dice_with_mask")  # earlier releases kept no mask, and the mark says so
        for name in _FIGURES:
            if not _agree(report.get(name), derived.get(name), name):
                yield f"the report's {name} does not follow from the verdicts"
        with TemporaryDirectory() as scratch:
            result.write_copies(Path(scratch))
            write_image_files(result.subject, Path(scratch))
            for copy in Path(scratch).glob("*.nii.gz"):
                if (folder / copy.name).exists() and not _is_same_scan(copy, folder / copy.name):
                    yield f"{copy.name} is not a copy of what was confirmed"
            tables = folder / UNSTABLE_TABLE, Path(scratch, UNSTABLE_TABLE)
            if report["revision"] >= REVISION and tables[0].exists() and not filecmp.cmp(*tables, shallow=False):
                yield f"{UNSTABLE_TABLE} is not a copy of what was confirmed"


def _agree(stated: Any, derived: Any, name: str = "") -> bool:
    """Whether a report's figure matches the one derived again. A stated Dice bound may be weaker, and a distance
    missing."""
    if isinstance(stated, dict) and isinstance(derived, dict):
        return all(_agree(value, derived.get(key), key) for key, value in stated.items())
    if isinstance(stated, list) and isinstance(derived, list):
        return len(stated) == len(derived) and all(map(_agree, stated, derived))
    if isinstance(stated, int | float) and isinstance(derived, int | float):
        return math.isclose(stated, derived, rel_tol=1e-12) or (name == "dice_at_least" and stated < derived)
    return stated == derived or (stated is None and name in ("hausdorff", "hausdorff95"))


def _without(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _without(inner, name) for key, inner in value.items() if key != name}
    return [_without(inner, name) for inner in value] if isinstance(value, list) else value


def _is_same_scan(first: Path, second: Path) -> bool:
    ours, theirs = read_volume(first), read_volume(second)
    return np.array_equal(ours.voxels, theirs.voxels) and np.allclose(ours.grid.affine, theirs.grid.affine, atol=1e-3)


def _mark(folder: Path, is_confirmed: bool) -> None:
    was_marked = json.loads((folder / "report.json").read_bytes()).get("rechecked")
    if not (is_confirmed or was_marked):
        return
    report = {"version": VERSION, **read_report(folder)}
    mark = is_confirmed and rechecked.mark(folder, report, has_mask=(folder / "mask.npy").exists())
    with result_file(folder / "report.json") as path:
        write_report(report | {"rechecked": mark}, path.parent)
    if (folder / "report.html").exists():
        (folder / "report.html").unlink()  # it must not outlive its mark, even if no new one can be made
        unet_star.report(folder)
