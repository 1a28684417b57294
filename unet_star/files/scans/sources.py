"""What a scan, a mask or a region may be given as: a path, an array, or an image of SimpleITK or nibabel."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from nibabel.spatialimages import SpatialImage
    from SimpleITK import Image

    Source: TypeAlias = np.ndarray | Path | str | Image | SpatialImage
else:
    Source = np.ndarray | Path | str | Any  # neither library is loaded before it is needed


def is_itk_image(source: object) -> bool:
    return "SimpleITK" in sys.modules and isinstance(source, sys.modules["SimpleITK"].Image)


def is_nibabel_image(source: object) -> bool:
    return "nibabel" in sys.modules and isinstance(source, sys.modules["nibabel"].spatialimages.SpatialImage)


def is_array(source: Source) -> bool:
    """Whether a source has voxels alone, with no place in a patient."""
    if isinstance(source, Path | str):
        return Path(source).suffix.lower() == ".npy"
    return not (is_itk_image(source) or is_nibabel_image(source))


def name_of(source: Source, role: str = "the scan") -> str:
    """What messages call a source. Results keep messages, so this is never the name of a folder."""
    is_file = isinstance(source, Path | str) and not Path(source).is_dir()
    return Path(str(source)).name if is_file else role
