"""A stored witness as an image."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specs.input_set import InputSet
from unet_star.errors import InputError
from unet_star.files.atomic import result_file
from unet_star.files.scans.images import write_image
from unet_star.results.analysis import Result
from unet_star.results.assessment import Assessment
from unet_star.results.folder import intact, read_report
from unet_star.results.positions import place_in
from unet_star.study.perturbation import Perturbation
from unet_star.tasks.segmentation.assessment.stored import drawn_image
from unet_star.verdict import Verdict

_SCAN_SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".mha")


def witness(
    folder: Path | str,
    index: int | None = None,
    out: Path | str | None = None,
    *,
    voxel: Sequence[int] | None = None,
    force: bool = False,
) -> np.ndarray:
    """Return a perturbed image that flips voxels, as the model's `[channel, z, y, x]` input.

    By default it is the witness that accounts for most unstable voxels, or an assessment's worst draw.

    Args:
        folder: The result of `analyze` or `assess`.
        index: The number of a witness, or of an assessment's draw.
        out: A file to write. A `.npy` file gets exactly the array. A NIfTI, NRRD or MetaImage file gets the geometry
            and the units of the scan.
        voxel: Take a witness that flips this `(z, y, x)`.
        force: Replace an existing file at `out`.

    Examples:
        >>> fragile = unet_star.Result.read("demo").unstable[0].tolist()
        >>> unet_star.witness("demo", voxel=fragile).shape
        (1, 32, 32, 32)
    """
    if out is not None and not str(out).endswith((".npy", *_SCAN_SUFFIXES)):
        raise InputError(f"{out} must end in .npy or one of {', '.join(_SCAN_SUFFIXES)}")
    result: Result | Assessment
    if read_report(folder := Path(folder)).get("task") == "assess":
        result = Assessment.read(folder)
        with intact(folder):
            image = drawn_image(result, index, voxel)
    else:
        result = Result.read(folder)
        image = witness_image(result, _chosen(result, folder, index, voxel))
    if out is not None:
        with result_file(out, force) as staged:
            write_image(image, result.subject, staged)
    return image


def _chosen(result: Result, folder: Path, index: int | None, voxel: Sequence[int] | None) -> int | None:
    if index is not None and index not in range(len(result.witnesses)):
        raise InputError(f"there is no witness {index}: {folder} holds {len(result.witnesses)}, numbered from 0")
    if index is None:
        index = result.main_witness if voxel is None else _witness_of(result, voxel)
    if index is None and not result.report["counts"]["misclassified"]:
        raise InputError(f"{folder} holds no witness, since no voxel was seen to flip")
    return index


def input_set_of(result: Result) -> InputSet:
    return Perturbation(result.report["inputs"]["perturbations"], result.subject.fields).members(result.subject)


def witness_point(result: Result, index: int | None) -> np.ndarray:
    """The parameters of witness `index`. With None, the set's centre, which like any input flips every misclassified
    voxel."""
    return np.full(result.witnesses.shape[1], 0.5) if index is None else result.witnesses[index]


def witness_image(result: Result, index: int | None) -> np.ndarray:
    return input_set_of(result).realise(witness_point(result, index))


def _witness_of(result: Result, voxel: Sequence[int]) -> int | None:
    place = place_in(result.verdicts.shape, voxel)
    verdict = Verdict(result.verdicts[place])
    if verdict == Verdict.MISCLASSIFIED:
        return result.main_witness
    if verdict != Verdict.UNSTABLE:
        raise InputError(f"that voxel is {verdict.name.lower()}, so no witness flips it")
    return int(result.witness_of[(result.unstable == place).all(1)][0])
