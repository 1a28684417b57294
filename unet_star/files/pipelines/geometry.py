"""A scan's geometry as the frameworks' own readers give it, to the last bit: sizes are rounded from it."""

import tempfile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines.weights import extra
from unet_star.files.scans.formats import muted
from unet_star.files.scans.itk_files import itk_grid
from unet_star.files.scans.nifti import header_of
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.volume import RAS_TO_LPS, VoxelGrid


def monai_affine(placement: Placement, by_itk: bool) -> np.ndarray:
    """The scan's affine as MONAI reads it: from the indices (x, y, z) to millimetres towards right, front and head."""
    if by_itk or not placement.nifti:
        return RAS_TO_LPS @ _by_itk(placement)[0].affine
    image = extra("monai.data.utils", "monai").correct_nifti_header_if_necessary(in_nibabel(placement))
    return np.array(image.affine, float)


def nnunet_grid(placement: Placement, reader: str) -> tuple[str, tuple[float, ...]]:
    """The orientation and spacing of the file's z, y and x, as nnU-Net's `reader` finds them."""
    if reader.startswith("SimpleITK") or not placement.nifti:
        grid, spacing = _by_itk(placement)
        return grid.axes, spacing
    image = in_nibabel(placement)
    zooms = image.header.get_zooms()
    if reader.endswith("WithReorient"):  # turning an image takes its spacing from the affine
        turn = nibabel.io_orientation(image.affine)
        zooms = np.take(image.as_reoriented(turn).header.get_zooms(), turn[:, 0].astype(int))
    return axes_in_nibabel(image), tuple(abs(float(length)) for length in zooms[::-1])


def in_nibabel(placement: Placement) -> Any:
    """A nibabel image with the scan's header and no voxels of its own."""
    header = header_of(placement.file_grid)
    return nibabel.Nifti1Image(np.broadcast_to(np.uint8(0), header.get_data_shape()), header.get_best_affine(), header)


def axes_in_nibabel(image: Any) -> str:
    """The directions in which a nibabel image's z, y and x grow, such as "SAR"."""
    return "".join(nibabel.aff2axcodes(image.affine))[::-1]


def _by_itk(placement: Placement) -> tuple[VoxelGrid, tuple[float, ...]]:
    """The scan's grid and (z, y, x) spacing as ITK reads them. ITK is asked, since it has its own rules for NIfTI
    headers."""
    if not placement.nifti:
        return placement.file_grid, tuple(placement.scan_spacing)
    with tempfile.TemporaryDirectory() as folder, muted():
        header = header_of(placement.file_grid)
        header.set_data_offset(header.single_vox_offset)
        path = Path(folder, "header.nii")
        path.write_bytes(header.binaryblock.ljust(2 * header.single_vox_offset, b"\0"))
        found = itk_grid(path)
    if found is None:
        raise InputError("the pipeline reads with ITK, which refuses this scan's sheared or tilted header; resample it")
    directions, spacing, origin = found
    return VoxelGrid(placement.file_grid.shape, directions * spacing, origin), tuple(spacing[::-1].tolist())
