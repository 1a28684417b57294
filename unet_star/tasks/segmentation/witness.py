"""A stored witness as an image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from specs import perturb
from specs.input_set import InputSet
from unet_star.errors import InputError
from unet_star.files.atomic import result_file
from unet_star.files.results.result import Result
from unet_star.files.scans.formats import write_scan
from unet_star.files.scans.subject import Subject
from unet_star.search.outcomes import Verdict

_SCAN_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")


def witness(
    folder: Path | str,
    index: int | None = None,
    out: Path | str | None = None,
    *,
    voxel: Sequence[int] | None = None,
    force: bool = False,
) -> np.ndarray:
    """The `[channel, z, y, x]` input of witness `index`, or of one that flips `voxel`, or else of the main one.

    A `.npy` at `out` gets exactly that array. A scan's suffix gives it the geometry and the units of the scan.
    """
    if out is not None and not str(out).endswith((".npy", *_SCAN_SUFFIXES)):
        raise InputError(f"{out} must end in .npy or one of {', '.join(_SCAN_SUFFIXES)}")
    result = Result.read(folder)
    if index is not None and index not in range(len(result.witnesses)):
        raise InputError(f"there is no witness {index}: {folder} holds {len(result.witnesses)}, numbered from 0")
    if index is None:
        index = result.main_witness if voxel is None else _witness_of(result, voxel)
    if index is None and not result.report["counts"]["misclassified"]:
        raise InputError(f"{folder} holds no witness, since no voxel was seen to flip")
    image = witness_image(result, index)
    if out is not None:
        with result_file(out, force) as staged:
            write_image(image, result.subject, staged)
    return image


def input_set_of(result: Result) -> InputSet:
    return perturb(result.subject.image, result.report["inputs"]["perturbations"], result.subject.spacing or (1, 1, 1))


def witness_point(result: Result, index: int | None) -> np.ndarray:
    """Without an index, the centre of the set: like any other input, it flips every misclassified voxel."""
    return np.full(result.witnesses.shape[1], 0.5) if index is None else result.witnesses[index]


def witness_image(result: Result, index: int | None) -> np.ndarray:
    return input_set_of(result).realise(witness_point(result, index))


def write_image(image: np.ndarray, subject: Subject, path: Path) -> None:
    if path.suffix == ".npy":
        np.save(path, image)
    elif subject.placement:
        write_scan(subject.placement.to_scan(subject.in_scan_units(image), subject.placement.fill), path)
    else:
        scan = sitk.GetImageFromArray(np.moveaxis(image.astype(np.float32), 0, -1), isVector=True)
        scan.SetSpacing((subject.spacing or (1, 1, 1))[::-1])
        write_scan(scan if len(image) > 1 else sitk.VectorIndexSelectionCast(scan), path)


def _witness_of(result: Result, voxel: Sequence[int]) -> int | None:
    shape, place = result.verdicts.shape, (0, *voxel)[-3:]
    if len(voxel) not in (2, 3) or not all(at in range(length) for at, length in zip(place, shape, strict=True)):
        raise InputError(f"the voxel must be whole indices (z, y, x) inside {shape}")
    verdict = Verdict(result.verdicts[tuple(map(int, place))])
    if verdict == Verdict.MISCLASSIFIED:
        return result.main_witness
    if verdict != Verdict.UNSTABLE:
        raise InputError(f"that voxel is {verdict.name.lower()}, so no witness flips it")
    return int(result.witness_of[(result.unstable == place).all(1)][0])
