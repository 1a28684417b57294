"""NIfTI-1 and NIfTI-2, through nibabel."""

import math
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from numpy.lib.recfunctions import structured_to_unstructured

from unet_star.errors import InputError
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.volume import (
    RAS_TO_LPS,
    NiftiFields,
    ScanVolume,
    VoxelGrid,
    as_affine,
    is_grid,
    without_tilt,
)

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by the low bits of xyzt_units: metres and microns
_AGREEMENT = 0.01  # of a voxel's size, between two statements of it
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read_nifti(path: Path) -> ScanVolume | None:
    """Read a NIfTI file as a `ScanVolume`; None for an Analyze pair, which has the same suffixes."""
    suffix = Path(path.stem).suffix if path.suffix.lower() == ".gz" else path.suffix
    if not (suffix.islower() or suffix.isupper()):  # nibabel would look for another file
        raise InputError(f"{path.name} has a suffix in mixed case; rename it to {suffix.lower()}")
    try:
        image: Any = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Nifti1Pair):
            return None
        _check_shape(image.shape, path.name)
        return _volume(_stored_voxels(image), image.header)
    except (InputError, PermissionError, FileNotFoundError):
        raise
    except (ImageFileError, HeaderDataError, OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise InputError(f"{path.name} is cut short or damaged, or is not NIfTI") from error


def from_nibabel(image: Any, name: str) -> ScanVolume:
    """Convert a nibabel image to a `ScanVolume`, as it would be read from the NIfTI file that nibabel saves it to."""
    _check_shape(image.shape, name)
    kind = nibabel.Nifti2Image if isinstance(image.header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    header = image.header if isinstance(image, nibabel.Nifti1Pair) else None
    voxels = np.array(image.dataobj)
    return _volume(voxels, kind(voxels, image.affine, header, dtype=voxels.dtype).header)


def write_nifti(volume: ScanVolume, path: Path) -> None:
    """Write a NIfTI file, with any header fields that the grid was read from. Channels are a vector's components, as in
    ITK."""
    header = header_of(volume.grid)
    voxels = volume.voxels[0].T
    if len(volume.voxels) > 1:
        voxels = volume.voxels.T[:, :, :, None]
        header.set_intent("vector")
    nibabel.Nifti1Image(voxels, None, header, dtype=voxels.dtype).to_filename(path)


def header_of(grid: VoxelGrid) -> Any:
    """A NIfTI header that states the grid and nothing else."""
    header = nibabel.Nifti1Header()
    header.set_data_shape(grid.shape[::-1])
    if grid.nifti:
        for name in _GEOMETRY_FIELDS:
            header[name] = np.reshape(grid.nifti[name], header[name].shape)
    else:
        header.set_qform(RAS_TO_LPS @ as_affine(without_tilt(grid.steps), grid.origin), "scanner")
        header.set_sform(RAS_TO_LPS @ grid.affine, "scanner")
        header.set_xyzt_units("mm")
    return header


def _check_shape(shape: tuple[int, ...], name: str) -> None:
    if len(shape) < 3:
        raise InputError(f"{name} is a single slice; give a 3D scan")
    if sum(length > 1 for length in shape[3:]) > 1:
        raise InputError(f"{name} has the shape {shape}; give one volume, or one for each channel")
    check_size(math.prod(shape), name)


def _stored_voxels(image: Any) -> np.ndarray:
    stored = image.dataobj
    with ImageOpener(stored.file_like) as file:
        stored.file_like = file
        voxels: np.ndarray = np.asarray(stored, None if (stored.slope, stored.inter) == (1, 0) else np.float32)
        file.read(1)  # gzip checks its sum only at the end
    return voxels


def _volume(voxels: np.ndarray, header: Any) -> ScanVolume:
    shape = voxels.shape[2::-1]
    voxels = structured_to_unstructured(voxels) if voxels.dtype.names else voxels
    (affine, *others), notes = _affines(header)
    in_mm = np.diag([_MILLIMETRES.get(int(header["xyzt_units"]) % 8, 1.0)] * 3 + [1])
    affine = in_mm @ affine
    usable = tuple(in_mm @ other for other in others if np.isfinite(other).all() and is_grid(other[:3, :3]))
    grid = VoxelGrid(shape, affine[:3, :3], affine[:3, 3], usable, _geometry_fields(header))
    is_oriented = bool(header["qform_code"]) or (bool(header["sform_code"]) and is_grid(header.get_sform()[:3, :3]))
    return ScanVolume(voxels.T.reshape(-1, *shape), replace(grid, is_oriented=is_oriented), notes)


def _geometry_fields(header: Any) -> NiftiFields:
    fields = {name: np.nan_to_num(np.ravel(header[name]), posinf=0, neginf=0).tolist() for name in _GEOMETRY_FIELDS}
    fields["pixdim"][4:] = [1.0] * 4
    return fields


def _affines(header: Any) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """The affines that the header can be taken to state, ours first, and notes on the choice.

    Ours is the sform if there is one, as in nibabel, and else the qform. The standard gives pixdim no say in an sform.
    """
    pixdim = header["pixdim"][1:4].astype(float)
    sform = header.get_sform(coded=True)[0]
    if sform is None or not is_grid(sform[:3, :3]):
        if (qform := header.get_qform(coded=True)[0]) is not None:
            return [RAS_TO_LPS @ qform], ()
        return [np.diag([*pixdim, 1]), RAS_TO_LPS @ header.get_base_affine()], ()  # as ITK and nibabel do
    affine = RAS_TO_LPS @ sform
    affines = [affine, *_qform_if_sound(header)]
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if np.allclose(spacing, pixdim, rtol=_AGREEMENT, atol=0):
        affine[:3, :3] = affine[:3, :3] / spacing * pixdim  # rounded cosines must not change the spacing
        return affines, ()
    if np.allclose(np.abs(np.diag(np.linalg.qr(affine[:3, :3], "r"))), pixdim, rtol=_AGREEMENT, atol=0):
        return affines, ()  # a tilt, with the distance between the planes
    stated = [" x ".join(f"{length:.4g}" for length in lengths) for lengths in (spacing, pixdim)]
    return affines, ("has voxels of {} by its sform and {} by its pixdim. The sform is used".format(*stated),)


def _qform_if_sound(header: Any) -> list[np.ndarray]:
    """The qform beside an sform, unless it is absent or no rotation."""
    try:
        return [RAS_TO_LPS @ header.get_qform()] if header["qform_code"] else []
    except (HeaderDataError, ValueError):
        return []
