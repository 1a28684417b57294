"""What all result folders share: the report, the stored inputs, and the error for a damaged folder."""

import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from unet_star.archive import save_arrays
from unet_star.errors import InputError, bad_input_errors
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.export import write_colour_tables
from unet_star.files.scans.images import write_on_scan
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Subject
from unet_star.options import Options
from unet_star.results import rechecked
from unet_star.results.migrations import migrated
from unet_star.results.reports import FORMAT, TYPES, VERSION, OnOneImage
from unet_star.study.deployment import Deployment
from unet_star.study.figures import Part, name_of
from unet_star.study.segmenter import open_stored_model
from unet_star.study.study import Study

SHARED_MODEL, SHARED_IMAGE = "shared-model", "shared-image"  # folders that the parts beside or below them refer to


def write_report(report: Mapping[str, Any], folder: Path) -> None:
    text = json.dumps({"format": FORMAT, "version": VERSION, **report}, indent=1, allow_nan=False)
    (folder / "report.json").write_text(text + "\n", encoding="utf-8")


def read_report(folder: Path) -> Any:
    """Read and validate a folder's report.json, migrated to today's keys. A `recheck` mark stays only if nothing was
    edited."""
    if not (folder / "report.json").is_file():
        raise InputError(f"{folder} is not a result folder: it has no report.json")
    with intact(folder):
        report = json.loads((folder / "report.json").read_text(encoding="utf-8-sig"))
        if report["format"] != FORMAT or report.get("version", 0) > VERSION:
            stated = f"format {report['format']!r}" if report["format"] != FORMAT else f"version {report['version']}"
            raise InputError(f"{folder} has {stated}, which this version of unet-star does not read")
        if report.get("rechecked") and not rechecked.still_holds(folder, report):
            report["rechecked"] = False
        if report["task"] in TYPES:
            report = migrated(report)
            msgspec.convert(report, TYPES[report["task"]])
        return report


def parts_of(folder: Path, report: Mapping[str, Any]) -> list[Path]:
    """The results inside a cohort's, a protocol's or a tolerance's folder."""
    return [folder / Path(name).name for name in report["parts"]]


def write_volume(folder: Path, name: str, volume: np.ndarray, is_packed: bool) -> None:
    if is_packed:
        save_arrays(folder / f"{name}.npz", **{name: volume})
    else:
        np.save(folder / f"{name}.npy", volume)


def read_volume(folder: Path, name: str) -> np.ndarray:
    if not (folder / f"{name}.npz").exists():
        return read_array(folder / f"{name}.npy")
    with np.load(folder / f"{name}.npz") as stored:
        return stored[name]


def write_image_files(subject: Subject, folder: Path, is_packed: bool = False) -> None:
    """Write the clean image as the model gets it, with any ground truth and region. `is_packed` saves as .npz, for
    cohorts."""
    write_volume(folder, "image", subject.image, is_packed)
    if subject.mask is not None:
        write_volume(folder, "mask", subject.mask, is_packed)
        if subject.truth is not None and not np.array_equal(subject.truth, subject.mask):
            np.savez_compressed(folder / "whole-mask.npz", mask=subject.truth)
    if subject.asked is not None and subject.placement and subject.asked.shape == subject.image.shape[1:]:
        write_on_scan(subject.asked, subject, folder / "asked.nii.gz")


def write_inputs(subject: Subject, report: OnOneImage, folder: Path) -> None:
    """Write the report with the image's placement, any region and fields, and the image unless it is shared."""
    if report["stored"]["image"] == ".":
        write_image_files(subject, folder)
    if subject.asked is not None:
        np.save(folder / "asked.npy", subject.asked.reshape(report["output_shape"]))
    for name, stored in _field_copies(report).items():
        np.save(folder / stored, subject.fields[name])
    write_report({**report, "placement": subject.placement and asdict(subject.placement)}, folder)


def write_label_names(report: OnOneImage, parts: Sequence[Part], folder: Path) -> None:
    """Write the colour tables for reference.nii.gz. With regions, a label is a bit mask, named after all regions in
    it."""
    names = [name_of(part, report["inputs"]["deployment"].get("names")) for part in parts]
    if "region" in parts[0]:
        names = [
            " and ".join(name for bit, name in enumerate(names) if mask >> bit & 1)
            for mask in range(1, 2 ** len(names))
        ]
    write_colour_tables(["background", *names], folder / "reference")


def read_inputs(folder: Path, report: Any) -> Subject:
    """Read a result folder's image, mask, region and fields as a `Subject`. This removes `placement` from the
    report."""
    placement = report.pop("placement")
    home = stored_path(folder, report["stored"]["image"])
    mask = truth = None
    if report["inputs"]["mask"] and any(home.glob("mask.np[yz]")):  # analyses of earlier releases kept none
        mask = read_volume(home, "mask")
    if mask is not None and (home / "whole-mask.npz").exists():
        with np.load(home / "whole-mask.npz") as stored:
            truth = stored["mask"]
    elif report["revision"] > 2:  # before that, only the mask on the model's grid counted
        truth = mask
    return Subject(
        read_volume(home, "image"),
        Preprocessing(**report["inputs"]["preprocessing"]),
        placement and Placement(**placement),
        mask,
        asked=read_array(folder / "asked.npy").reshape(shape_of(report)) != 0 if report["inputs"]["region"] else None,
        fields={name: read_array(folder / stored) for name, stored in _field_copies(report).items()},
        truth=truth,
    )


def stored_study(folder: Path, report: OnOneImage, subject: Subject) -> Study:
    """Reopen the model that a result folder stores, as a `Study` that can be run again."""
    inputs, stored = report["inputs"], report["stored"]
    if stored["model"] is None:
        raise InputError(f"{folder} does not hold its model, which was the user's own code")
    steps = subject.preprocessing
    deployment = Deployment(**inputs["deployment"])
    if stored["is_whole"]:
        steps = Preprocessing()
        deployment = deployment.of_whole_model()
    options = Options(
        memory=report["options"]["memory"], device="cuda" if report["device"].startswith("cuda") else "cpu"
    )
    model = open_stored_model(stored_path(folder, stored["model"]), steps, deployment)
    return Study(model, model.on(subject, options, inputs.get("pipeline")), subject, inputs)


def stored_path(folder: Path, name: str) -> Path:
    """Resolve a path that a report names. Refuses one outside the result's folder and the shared folders above it."""
    steps = [step for step in Path(name).parts if step != ".."]
    if Path(name).is_absolute() or (".." in Path(name).parts and not steps[0].startswith((SHARED_MODEL, SHARED_IMAGE))):
        raise InputError(f"{folder} holds a damaged result, which refers to {name}")
    if not (folder / name).exists() and ".." in name:
        raise InputError(f"{folder} is a part of a larger result, and needs that result's folder {steps[0]}")
    return folder / name


def shape_of(report: OnOneImage) -> tuple[int, ...]:
    """The output's `[z, y, x]`, also of a 2D model."""
    return (1, 1, 1, *report["output_shape"])[-3:]


def _field_copies(report: OnOneImage) -> dict[str, str]:
    fields = report["inputs"].get("fields", ())
    return {entry["file"]: f"field-{number}.npy" for number, entry in enumerate(fields, 1)}


@contextmanager
def intact(folder: Path) -> Iterator[None]:
    """A context that turns parsing errors into an `InputError`, which says that the folder holds a damaged result."""
    try:
        yield
    except bad_input_errors():
        raise
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        EOFError,
        RecursionError,
        zipfile.BadZipFile,
        zlib.error,
        msgspec.ValidationError,
    ) as error:
        raise InputError(f"{folder} holds a damaged result ({type(error).__name__}: {error})") from error
