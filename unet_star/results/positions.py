"""Where the model's voxels lie in the scan's file and in the patient."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.placement import Placement

OPPOSITE = dict(zip("SIAPRL", "ISPALR", strict=True))


class Positions(NamedTuple):
    """`[3, 4]` affine matrices from `(z, y, x, 1)` on the model's grid to the file's indices and to patient
    coordinates."""

    in_file: np.ndarray  # to the file's (i, j, k), its fastest axis first
    millimetres: np.ndarray  # to DICOM's left, posterior and superior


def positions(placement: Placement) -> Positions:
    turned = np.column_stack([np.diag(placement.step), placement.start])
    index = []
    for letter in placement.stored_axes[::-1]:
        axis = placement.axes.index(letter if letter in placement.axes else OPPOSITE[letter])
        last = np.array([0, 0, 0, placement.scan_size[axis] - 1])
        index.append(turned[axis] if letter in placement.axes else last - turned[axis])
    millimetres = np.reshape(placement.direction, (3, 3)) * placement.scan_spacing[::-1] @ turned[::-1]
    millimetres[:, 3] += placement.origin
    return Positions(np.array(index), millimetres)


def place_in(shape: tuple[int, ...], voxel: Sequence[int]) -> tuple[int, ...]:
    """A user's indices as `(z, y, x)`. Those of a 2D image have no z."""
    place = (0, *voxel)[-3:]
    if len(voxel) not in (2, 3) or not all(at in range(length) for at, length in zip(place, shape, strict=True)):
        raise InputError(f"the voxel must be whole indices (z, y, x) inside {shape}")
    return tuple(map(int, place))
