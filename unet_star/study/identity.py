"""What was asked, and whether two results answer the same question. Every kind of resume decides by this."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NotRequired, TypedDict

from specs.perturbations import with_files
from unet_star.revision import REVISION
from unet_star.study.hashes import Named, digest
from unet_star.study.segmenter.base import ModelRecord, PipelineRecord


class ImageRecord(Named):
    shape: Sequence[int]
    placement_sha256: NotRequired[str]  # a hash of where its voxels lie in the patient


class RegionRecord(TypedDict):
    """The box or the mask that a question was limited to."""

    name: str
    sha256: NotRequired[str | None]
    verified_sha256: NotRequired[str]
    voxels: NotRequired[int]


class FieldRecord(TypedDict):
    """The file that a `field` perturbation names."""

    file: str
    verified_sha256: str


class Inputs(TypedDict):
    """All that a question was about, by name and hash. A cohort lacks `image`, and a protocol `perturbations`."""

    model: ModelRecord
    preprocessing: dict[str, Any]  # here and in `deployment`, only the settings that differ from the defaults
    deployment: dict[str, Any]
    image: NotRequired[ImageRecord]
    mask: NotRequired[Named | None]
    region: NotRequired[RegionRecord | None]
    spacing: NotRequired[Sequence[float] | None]
    pipeline: NotRequired[PipelineRecord]
    postprocessing: NotRequired[list[dict[str, Any]]]  # steps on the labels, which the answer follows
    ignore_label: NotRequired[int]  # the mask's label for voxels that nobody annotated
    drawn_labels: NotRequired[list[int]]  # the labels that a mask with named structures has
    perturbations: NotRequired[list[str]]
    fields: NotRequired[list[FieldRecord]]
    tolerances: NotRequired[dict[str, Any]]  # the limits' surface tolerances, if contour measures are taken
    seed: NotRequired[int]  # the seed of the draws
    separately: NotRequired[bool]
    pooled: NotRequired[bool]
    versus: NotRequired[ModelRecord]


_ENGINE = ("method", "relu", "concat")
_IN_EVERY_REVISION = ("command", "model", "image")


def question_of(report: Mapping[str, Any]) -> dict[str, Any]:
    """Everything in a report that can change its answer, keyed by the name under which a difference is reported.

    Files count by their hashes, not by their names.
    """
    inputs = json.loads(json.dumps(report["inputs"]))  # as it is read back, with lists for tuples
    question = {name: value for name, value in inputs.items() if value is not None} | {"command": report["task"]}
    for name in question.keys() & {"model", "versus"}:
        question[name] = inputs[name]["content_sha256"]
    for name in question.keys() & {"image", "mask", "region"}:
        question[name] = inputs[name].get("verified_sha256", inputs[name]["name"])
    if "image" in question:
        question |= {
            "image's shape": inputs["image"]["shape"],
            "image's place": inputs["image"].get("placement_sha256"),
        }
    if fields := inputs.get("fields"):
        numbers = {entry["file"]: str(number) for number, entry in enumerate(fields)}
        texts = inputs["perturbations"]
        question["perturbations"] = [with_files([text], numbers)[0] if "file" in text else text for text in texts]
        question["fields"] = [entry["verified_sha256"] for entry in fields]
    if design := report.get("design"):
        question["draws' purpose"] = [design["purpose"], design["limits"], design["scans"]]
    return question | {name: report["options"].get(name) for name in _ENGINE}


def identity_of(report: Mapping[str, Any]) -> str:
    """One hash of the weights, the settings, the label rule, the scan, the question and the revision of the rules."""
    return digest(json.dumps([question_of(report), report["revision"]], sort_keys=True).encode())


def differences(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """The names of the inputs and settings in which two reports differ.

    A report of an earlier revision records less and is never built on, so only its command, model and image count.
    """
    before, after = question_of(earlier), question_of(now)
    names = after | before if earlier["revision"] == REVISION else _IN_EVERY_REVISION
    return [name for name in names if before.get(name) != after.get(name)]
