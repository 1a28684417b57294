"""Images as `.npy` files or arrays."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unet_star.errors import InputError

MOST_VOXELS = 2**31
FINEST_SPACING = 1e-4  # mm; a spacing is rounded to this
WIDEST_SPACING = 1e4
_LARGEST = np.finfo(np.float32).max
_NEARLY_WHOLE = 0.02  # nibabel stretches the labels that it is given as floats over all values of an integer type


def read_array(path: Path | str) -> np.ndarray:
    try:
        mapped = np.lib.format.open_memmap(path, mode="r")  # checks the size first, and never unpickles
    except (ValueError, SyntaxError) as error:
        raise InputError(f"{Path(path).name} is not a .npy file of numbers: {error}") from error
    check_size(mapped.size, Path(path).name)
    return np.array(mapped, mapped.dtype.newbyteorder("="), order="C")


def check_size(voxels: int, name: str) -> None:
    if not 0 < voxels <= MOST_VOXELS:
        raise InputError(f"{name} has {voxels:,} voxels; an image has from 1 to {MOST_VOXELS:,}")


def check_spacing(lengths: Sequence[float], name: str) -> None:
    if not all(FINEST_SPACING <= length <= WIDEST_SPACING for length in lengths):
        stated = " x ".join(f"{length:.4g}" for length in lengths)
        raise InputError(f"{name} has a spacing of {stated} mm; each is from {FINEST_SPACING:g} to {WIDEST_SPACING:g}")


def as_image(array: np.ndarray, name: str = "the image", flat: bool = False) -> np.ndarray:
    """An array as a `[channel, z, y, x]` image in its own dtype, checked for size and finite values. `flat` says that
    it is 2D."""
    if array.dtype.kind not in "buif":
        raise InputError(f"{name} holds {array.dtype}, not real numbers")
    check_size(array.size, name)
    spatial = 2 if flat or array.ndim == 2 else 3
    if array.ndim == spatial + 2 and len(array) == 1:
        array = array[0]
    if array.ndim not in (spatial, spatial + 1):
        axes = "y, x" if spatial == 2 else "z, y, x"
        raise InputError(f"{name} has shape {array.shape}; give one image, as ({axes}) or (channel, {axes})")
    if not -_LARGEST <= array.min() <= array.max() <= _LARGEST:
        place = tuple(np.argwhere(~(np.abs(array) <= _LARGEST))[0].tolist())
        raise InputError(f"{name} holds NaN, infinity or a value too large for float32, first at {place}")
    if array.dtype.kind == "b":
        array = array.view(np.uint8)
    return np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(
        -1, *(1,) * (3 - spatial), *array.shape[-spatial:]
    )


def as_labels(mask: np.ndarray) -> np.ndarray:
    """Convert a `[1, z, y, x]` mask to uint8 `[z, y, x]` labels. Refuses values that are not whole labels from 0 to
    255."""
    whole = np.rint(mask) if mask.dtype.kind == "f" else mask
    if len(mask) > 1 or whole.min() < 0 or whole.max() > 255 or np.abs(mask - whole).max() > _NEARLY_WHOLE:
        raise InputError("the mask must be one channel of whole labels from 0 to 255")
    return whole[0].astype(np.uint8)
