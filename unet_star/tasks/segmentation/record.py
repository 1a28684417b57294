"""What was asked, as a report records it, and the checks that proofs and assessments share. It needs no torch."""

import hashlib
import platform
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import unet_star
from onnx_ops.errors import SizeError
from specs.perturbations import field_files
from unet_star.errors import InputError
from unet_star.files.scans.region import is_box, read_region
from unet_star.files.scans.subject import Source, Subject
from unet_star.options import Options
from unet_star.results.wording import Report
from unet_star.study.deployment import Deployment


def as_texts(perturb: str | Sequence[str]) -> list[str]:
    return [perturb] if isinstance(perturb, str) else list(perturb)


def digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def digest_array(array: np.ndarray) -> str:
    """Of its values, their type and their shape."""
    hashed = hashlib.sha256(np.ascontiguousarray(array).data)
    hashed.update(f"{array.dtype} {array.shape}".encode())
    return hashed.hexdigest()


def identify(source: object) -> Report:
    """A file's name, without the folders above it, and its hash."""
    if not isinstance(source, Path | str):
        return {"name": type(source).__name__, "sha256": None}
    path = Path(source).absolute()
    if path.is_dir():
        return {"name": path.name, "sha256": None}
    with path.open("rb") as file:
        return {"name": path.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def provenance(options: Options) -> Report:
    program = Path(sys.argv[0])
    ours = program.stem == "unet-star" or program.parent.name == "unet_star"
    versions = {"unet-star": unet_star.__version__, "python": platform.python_version()}
    for name in "onnx", "torch", "numpy":
        with suppress(metadata.PackageNotFoundError):  # assess runs without torch
            versions[name] = metadata.version(name)
    return {
        "options": {name: value for name, value in asdict(options).items() if name != "checkpoint"},
        "versions": versions | {"onnxruntime": sys.modules["onnxruntime"].__version__},
        "command": shlex.join(["unet-star", *sys.argv[1:]]) if ours else None,
    }


def describe_inputs(
    model: Any, onnx: bytes, image: Source, mask: Source | None, subject: Subject, deployment: Deployment
) -> Report:
    return {
        "model": identify(model) | {"verified_sha256": digest(onnx)},
        "image": identify(image) | {"verified_sha256": digest(subject.image), "shape": subject.image.shape},
        "mask": None if mask is None else identify(mask) | {"verified_sha256": digest(subject.mask)},
        "region": None,
        "preprocessing": subject.preprocessing.stated(),
        "deployment": deployment.stated(),
        "spacing": subject.spacing,
    }


def within(region: Source, subject: Subject, inputs: Report, output: tuple[int, ...]) -> tuple[Subject, Report]:
    """The subject and the record of the inputs, with the question limited to a region."""
    asked = read_region(region, output, subject.placement)
    source = {"name": region, "sha256": None} if is_box(region) else identify(region)
    stated = source | {"verified_sha256": digest(asked), "voxels": int(np.count_nonzero(asked))}
    return replace(subject, asked=asked), inputs | {"region": stated}


def describe_perturbations(texts: Sequence[str], subject: Subject) -> Report:
    """With the hash of each field, as it was used."""
    fields = [{"file": name, "verified_sha256": digest_array(subject.read_field(name))} for name in field_files(texts)]
    return {"perturbations": list(texts)} | ({"fields": fields} if fields else {})


def check_mask(subject: Subject, output: tuple[int, ...]) -> None:
    if subject.mask is not None and subject.mask.shape != output:
        raise InputError(f"the mask has shape {subject.mask.shape}, and the segmentation {output}")


def nothing_segmented(subject: Subject) -> InputError:
    where = "the clean image" if subject.asked is None else "the region"
    return InputError(f"the model segments nothing in {where}, so fragility is undefined")


def output_spacing(subject: Subject, labels: np.ndarray) -> tuple[float, ...] | None:
    return subject.spacing if labels.shape == subject.image.shape[1:] else None


@contextmanager
def size_advice(subject: Subject) -> Iterator[None]:
    try:
        yield
    except SizeError as error:
        if subject.placement and not subject.preprocessing.size:
            raise SizeError(f"{error}; fit the scan with --size and --spacing, or --preprocessing") from error
        raise


def placement_advice(subject: Subject, labels: np.ndarray) -> list[str]:
    advice = list(subject.notes)
    if subject.placement and not labels.any():
        advice.append("The model segments nothing. Check --axes, --clip and --scale against its training.")
    if subject.placement and labels.shape != subject.image.shape[1:]:
        advice.append("The model's output has another size than its input, so it is not placed in the scan.")
    return advice


def place_in(shape: tuple[int, ...], voxel: Sequence[int]) -> tuple[int, ...]:
    place = (0, *voxel)[-3:]
    if len(voxel) not in (2, 3) or not all(at in range(length) for at, length in zip(place, shape, strict=True)):
        raise InputError(f"the voxel must be whole indices (z, y, x) inside {shape}")
    return tuple(map(int, place))
