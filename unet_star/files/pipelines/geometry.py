"""A scan's geometry as the frameworks' own readers give it, to the last bit: sizes are rounded from it."""

from dataclasses import replace
from typing import Any

import numpy as np

from unet_star.files.pipelines.pipeline import Scan
from unet_star.files.pipelines.weights import extra
from unet_star.files.scans import itk
from unet_star.files.scans.formats import muted
from unet_star.files.scans.itk_files import itk_grid
from unet_star.files.scans.placement import Placement

_AGREEMENT = 0.02  # of a voxel's size, between two readings of a header
_OTHER_GEOMETRY = (
    "The pipeline's reader takes another spacing or orientation from this header than we do. The verdicts follow the "
    "pipeline, but the files that we write state ours: give a witness the scan's header before the pipeline reads it."
)


def affine_of(placement: Placement) -> np.ndarray:
    """From the indices (x, y, z) to millimetres towards right, front and head."""
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [np.reshape(placement.direction, (3, 3)) * placement.scan_spacing[::-1], placement.origin]
    )
    return np.diag([-1, -1, 1, 1]) @ affine


def monai_affine(scan: Scan, by_itk: bool, left_out: list[str]) -> np.ndarray:
    if by_itk or (image := _nifti(scan, "monai")) is None:
        affine = affine_of(_by_itk(scan, "monai", left_out))
    else:
        affine = np.array(extra("monai.data.utils", "monai").correct_nifti_header_if_necessary(image).affine, float)
    ours = affine_of(scan.placement)[:3, :3]
    if (np.abs(affine[:3, :3] - ours) > _AGREEMENT * np.linalg.norm(ours, axis=0)).any():
        left_out.append(_OTHER_GEOMETRY)
    return affine


def nnunet_grid(scan: Scan, reader: str, left_out: list[str]) -> tuple[str, tuple[float, ...]]:
    """The orientation and the spacing of the file's z, y and x."""
    ours, reorients = scan.placement, reader.endswith("WithReorient")
    if reader.startswith("SimpleITK") or (image := _nifti(scan, "nnunet")) is None:
        theirs = _by_itk(scan, "nnunet", left_out)
        axes, spacing = theirs.axes, theirs.scan_spacing
    else:
        nibabel, zooms = extra("nibabel", "nnunet"), image.header.get_zooms()[:3]
        axes, turn = "".join(nibabel.aff2axcodes(image.affine))[::-1], nibabel.io_orientation(image.affine)
        if reorients:  # turning an image takes its spacing from the affine
            blank = type(image)(np.broadcast_to(np.uint8(0), image.shape[:3]), image.affine, image.header)
            zooms = np.take(blank.as_reoriented(turn).header.get_zooms(), turn[:, 0].astype(int))
        spacing = tuple(abs(float(length)) for length in zooms[::-1])
    if (reorients and axes != ours.axes) or not np.allclose(spacing, ours.scan_spacing, _AGREEMENT, 0):
        left_out.append(_OTHER_GEOMETRY)
    return axes, spacing


def _by_itk(scan: Scan, framework: str, left_out: list[str]) -> Placement:
    """ITK has its own rules for a NIfTI's sform, qform and units."""
    if not scan.path or _nifti(scan, framework) is None:
        return scan.placement
    with muted():
        grid = itk_grid(scan.path)
    if grid is None:
        left_out.append("The pipeline reads with ITK, which refuses this header. The verdicts take it as nibabel does.")
        return scan.placement
    direction, spacing, origin = (tuple(part.ravel().tolist()) for part in grid)
    axes = itk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(direction)[::-1]
    return replace(scan.placement, axes=axes, scan_spacing=spacing[::-1], origin=origin, direction=direction)


def _nifti(scan: Scan, framework: str) -> Any:
    """The file's header, if its voxels were taken as they are."""
    if not (scan.path and scan.path.name.lower().endswith((".nii", ".nii.gz"))):
        return None
    image = extra("nibabel", framework).load(scan.path)
    return image if image.shape[2::-1] == scan.image.shape[1:] else None
