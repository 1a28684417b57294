"""A scan's geometry as the frameworks' own readers give it, to the last bit: sizes are rounded from it."""

from typing import Any

import numpy as np

from unet_star.files.pipelines.pipeline import Scan
from unet_star.files.pipelines.weights import extra
from unet_star.files.scans.placement import Placement


def affine_of(placement: Placement) -> np.ndarray:
    """From the indices (x, y, z) to millimetres towards right, front and head."""
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [np.reshape(placement.direction, (3, 3)) * placement.scan_spacing[::-1], placement.origin]
    )
    return np.diag([-1, -1, 1, 1]) @ affine


def monai_affine(scan: Scan) -> np.ndarray:
    if (image := _nifti(scan, "monai")) is None:
        return affine_of(scan.placement)
    return np.array(extra("monai.data.utils", "monai").correct_nifti_header_if_necessary(image).affine, float)


def nnunet_spacing(scan: Scan) -> tuple[float, ...]:
    """Along z, y and x. Of a NIfTI file it is `pixdim`, whatever the sform says."""
    if (image := _nifti(scan, "nnunet")) is None:
        return scan.placement.scan_spacing
    return tuple(abs(float(length)) for length in image.header.get_zooms()[2::-1])


def _nifti(scan: Scan, framework: str) -> Any:
    """The file's header, if its voxels were taken as they are."""
    if not (scan.path and scan.path.name.lower().endswith((".nii", ".nii.gz"))):
        return None
    image = extra("nibabel", framework).load(scan.path)
    return image if image.shape[2::-1] == scan.image.shape[1:] else None
