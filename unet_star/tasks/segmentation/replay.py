"""Recheck stored results by running their witnesses in onnxruntime. No bound is recomputed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from specs.input_set import VARIES
from unet_star.results.analysis import Result
from unet_star.results.assessment import Assessment
from unet_star.results.folder import intact, parts_of, read_report, stored_path, stored_study
from unet_star.study.hashes import digest, digest_array, digest_file
from unet_star.tasks.segmentation.assessment import stored
from unet_star.tasks.segmentation.proof.engine import StudyEngine
from unet_star.tasks.segmentation.witness import input_set_of
from unet_star.verdict import Verdict


@dataclass(frozen=True)
class Replay:
    """What running one folder's witnesses again has shown."""

    folder: Path
    witnesses: int
    unstable: int
    contradictions: tuple[str, ...]
    statistical: bool = False  # True for an assessment, whose witnesses are draws and which calls no voxel unstable
    not_repeated: tuple[str, ...] = ()  # inputs that were the user's own code, so that no draw could be run again


def replay(folder: Path | str) -> list[Replay]:
    """Run a result's clean image and witnesses again, and list what contradicts the result. No proof is redone.

    Args:
        folder: The result of `analyze` or `assess`, or one with parts, such as a cohort, which are all replayed.

    Examples:
        >>> [part.contradictions for part in unet_star.replay("demo")]
        [()]
    """
    folder = Path(folder)
    report = read_report(folder)
    with intact(folder):
        if "parts" in report:
            return [one for part in parts_of(folder, report) for one in replay(part)]
        if report["task"] == "assess":
            assessed = Assessment.read(folder)
            found = tuple(_check_hashes(folder, assessed)) or tuple(stored.contradictions(folder, assessed))
            return [
                Replay(folder, len(stored.telling_draws(assessed)), 0, found, True, tuple(report["not_repeatable"]))
            ]
        result = Result.read(folder)
        return [Replay(folder, len(result.witnesses), len(result.unstable), contradictions(folder, result))]


def contradictions(folder: Path, result: Result) -> tuple[str, ...]:
    """A message for each claim of a stored analysis that its hashes, or rerunning its witnesses, contradict."""
    found = list(_check_hashes(folder, result))
    if not ((result.witnesses >= 0) & (result.witnesses <= 1)).all():
        found.append("a witness has parameters outside [0, 1]")
    return tuple(found or _check_labels(folder, result))


def _check_hashes(folder: Path, result: Result | Assessment) -> Iterator[str]:
    inputs: Any = result.report["inputs"]
    model = result.report["stored"]["model"]
    hashes = {"image": digest(result.subject.image)}
    if model and (path := stored_path(folder, model)).is_file():
        hashes["model"] = digest_file(path)
    for name, volume in ("region", result.subject.asked), ("mask", result.subject.truth):
        if volume is not None:
            hashes[name] = digest(np.ascontiguousarray(volume))
    for name, found in hashes.items():
        if found != inputs[name]["verified_sha256"]:
            yield f"the stored {name} is not the one that was verified"
    for entry in inputs.get("fields", ()):
        if digest_array(result.subject.fields[entry["file"]]) != entry["verified_sha256"]:
            yield f"the stored copy of {entry['file']} is not the one that was verified"


def _check_labels(folder: Path, result: Result) -> Iterator[str]:
    engine = StudyEngine(stored_study(folder, result.report, result.subject))
    members = input_set_of(result)
    differs = engine.reference != result.reference  # first, while its tiles have all the memory
    flipped, kept = np.zeros(result.verdicts.shape, bool), np.zeros(result.verdicts.shape, bool)
    confirmed = np.zeros(result.verdicts.shape, bool)
    for index, point in enumerate(result.witnesses):
        labels = engine.labels_at(members, point)
        expected = members.expected_labels(result.reference, point, point)
        flips = (labels != expected) & (expected != VARIES)
        flipped |= result.subject.inside(flips)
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
        if (stated := dict(result.report["counts"])[name]) != count:
            yield f"the report counts {stated} {name}, and the arrays {count}"
