"""Recheck stored results by running their witnesses in onnxruntime. No bound is recomputed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from specs.input_set import VARIES
from unet_star.results.assessment import Assessment
from unet_star.results.result import Result, intact, parts_of, read_report
from unet_star.search.outcomes import Verdict
from unet_star.tasks.segmentation.assessment import stored
from unet_star.tasks.segmentation.case import Case, changed
from unet_star.tasks.segmentation.record import digest, digest_array


@dataclass(frozen=True)
class Replay:
    folder: Path
    witnesses: int
    unstable: int
    contradictions: tuple[str, ...]
    statistical: bool = False  # of an assessment, whose witnesses are draws and which calls no voxel unstable


def replay(folder: Path | str) -> list[Replay]:
    """Recheck one analysis or assessment, or each of those in a cohort's or a tolerance's folder."""
    folder = Path(folder)
    report = read_report(folder)
    with intact(folder):
        return [_replay(part) for part in (parts_of(folder, report) if "parts" in report else [folder])]


def _replay(folder: Path) -> Replay:
    if read_report(folder).get("task") == "assess":
        assessed = Assessment.read(folder)
        found = tuple(_check_hashes(assessed)) or tuple(stored.contradictions(assessed))
        return Replay(folder, len(stored.telling_draws(assessed)), 0, found, statistical=True)
    result = Result.read(folder)
    contradictions = tuple(_check_files(result)) or tuple(_check_labels(result))
    return Replay(folder, len(result.witnesses), len(result.unstable), contradictions)


def _check_hashes(result: Result | Assessment) -> Iterator[str]:
    for name, content in ("model", result.model), ("image", result.subject.image), ("region", result.subject.asked):
        if content is not None and digest(content) != result.report["inputs"][name]["verified_sha256"]:
            yield f"the stored {name} is not the one that was verified"
    for entry in result.report["inputs"].get("fields", ()):
        if digest_array(result.subject.fields[entry["file"]]) != entry["verified_sha256"]:
            yield f"the stored copy of {entry['file']} is not the one that was verified"


def _check_files(result: Result) -> Iterator[str]:
    yield from _check_hashes(result)
    if not ((result.witnesses >= 0) & (result.witnesses <= 1)).all():
        yield "a witness has parameters outside [0, 1]"


def _check_labels(result: Result) -> Iterator[str]:
    case = Case.of(result)
    input_set = case.input_set(result.report["inputs"]["perturbations"])
    differs = case.segment() != result.reference  # first, while its tiles have all the memory
    flipped, kept = np.zeros(result.verdicts.shape, bool), np.zeros(result.verdicts.shape, bool)
    confirmed = np.zeros(result.verdicts.shape, bool)
    for index, point in enumerate(result.witnesses):
        labels = case.segment_at(input_set, point, result.reference)
        expected = input_set.expected_labels(result.reference, point, point)
        flips = changed(labels, expected)
        flipped |= flips
        kept |= ~flips & (expected != VARIES)
        own = tuple(result.unstable[result.witness_of == index].T)
        confirmed[own] = flips[own]
    asked = result.subject.inside(np.ones(result.verdicts.shape, bool))
    faults = {
        "have another label on the clean image": differs,
        "are not asked about but have a verdict": ~asked & (result.verdicts != Verdict.UNKNOWN),
        "are robust but a witness flips them": flipped & (result.verdicts == Verdict.ROBUST),
        "are misclassified but a witness keeps their label": kept & (result.verdicts == Verdict.MISCLASSIFIED),
        "are unstable but their witness does not flip them": ~confirmed & (result.verdicts == Verdict.UNSTABLE),
    }
    for fault, voxels in faults.items():
        if voxels.any():
            first = tuple(map(int, np.unravel_index(voxels.argmax(), voxels.shape)))
            yield f"{np.count_nonzero(voxels)} voxels {fault}, first at {first}"
    counts = {verdict.name.lower(): np.count_nonzero(result.verdicts[asked] == verdict.value) for verdict in Verdict}
    for name, count in (counts | {"of_interest": np.count_nonzero(result.reference[asked])}).items():
        if result.report["counts"][name] != count:
            yield f"the report counts {result.report['counts'][name]} {name}, and the arrays {count}"
