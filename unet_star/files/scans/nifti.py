"""NIfTI-1 and NIfTI-2, through nibabel."""

import math
import zlib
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
from unet_star.files.scans.volume import Volume, is_grid

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # by the low bits of xyzt_units: metres and microns
_TO_LPS = np.diag([-1.0, -1.0, 1.0])
_AGREEMENT = 0.01  # of a voxel's size, between two statements of it


def read_nifti(path: Path) -> Volume | None:
    """None for an Analyze pair, which has the same suffixes."""
    try:
        image = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Nifti1Pair):
            return None
        if len(image.shape) < 3:
            raise InputError(f"{path} is a single slice; give a 3D scan")
        if sum(length > 1 for length in image.shape[3:]) > 1:
            raise InputError(f"{path} has the shape {image.shape}; give one volume, or one for each channel")
        check_size(math.prod(image.shape), str(path))
        steps, origin, notes = _geometry(image.header)
        voxels = _voxels(image)
    except (InputError, PermissionError, FileNotFoundError):
        raise
    except (ImageFileError, HeaderDataError, OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise InputError(f"{path} is cut short or damaged, or is not NIfTI") from error
    unit = _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1.0)
    return Volume(voxels.T.reshape(-1, *image.shape[2::-1]), steps * unit, origin * unit, notes)


def _voxels(image: Any) -> np.ndarray:
    stored = image.dataobj
    with ImageOpener(stored.file_like) as file:
        stored.file_like = file
        voxels: np.ndarray = np.asarray(stored, None if (stored.slope, stored.inter) == (1, 0) else np.float32)
        file.read(1)  # gzip checks its sum only at the end
    return structured_to_unstructured(voxels) if voxels.dtype.names else voxels


def _geometry(header: Any) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """The sform if there is one, as in nibabel, and else the qform. The standard gives pixdim no say in an sform."""
    pixdim, sform = header["pixdim"][1:4].astype(float), header.get_sform(coded=True)[0]
    if sform is None or not is_grid(sform[:3, :3]):
        if (qform := header.get_qform(coded=True)[0]) is None:
            return (
                np.diag(pixdim),
                np.zeros(3),
                ("states no orientation; its x, y and z are taken to run to L, P and S",),
            )
        return _TO_LPS @ qform[:3, :3], _TO_LPS @ qform[:3, 3], ()
    steps, origin = _TO_LPS @ sform[:3, :3], _TO_LPS @ sform[:3, 3]
    spacing = np.linalg.norm(steps, axis=0)
    if np.allclose(spacing, pixdim, rtol=_AGREEMENT, atol=0):
        return steps / spacing * pixdim, origin, ()  # rounded cosines must not change the spacing
    if np.allclose(np.abs(np.diag(np.linalg.qr(steps, "r"))), pixdim, rtol=_AGREEMENT, atol=0):
        return steps, origin, ()  # a tilt, with the distance between the planes
    stated = [" x ".join(f"{length:.4g}" for length in lengths) for lengths in (spacing, pixdim)]
    return steps, origin, ("has voxels of {} by its sform and {} by its pixdim. The sform is used".format(*stated),)
