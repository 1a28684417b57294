"""Laying labels that have a grid of their own over a scan's voxels."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np
import scipy

from specs.windows import bounding
from unet_star.errors import InputError
from unet_star.files.scans.squaring import is_square, squared
from unet_star.files.scans.volume import DicomSource, ScanVolume, VoxelGrid, turned

_SAME_VOXEL = 0.25  # of a voxel: how far two statements of one grid may differ at its corners


@dataclass(frozen=True, eq=False)
class Underlay:
    """A scan's geometry without its values, on which masks and regions are placed."""

    stored: VoxelGrid  # as the file has it
    square: VoxelGrid | None  # what a tilted or uneven scan was resampled to
    axes: str  # of the turned scan
    dicom: DicomSource | None = None

    def from_stored(self, labels: np.ndarray) -> np.ndarray:
        """Move `[z, y, x]` labels from the scan's stored voxels to its grid after any resampling and turning."""
        if self.square:
            labels = squared(ScanVolume(labels[None], self.stored), "the mask", labels=True).voxels[0]
        return self._turned(labels)

    def laid(self, mask: ScanVolume, name: str, whole: bool) -> np.ndarray:
        """The mask's first channel on the turned scan's grid. With `whole`, none of it may lie beyond the scan."""
        if (to_mask := _same_voxels(self.stored, mask.grid, name)) is not None:
            return self.from_stored(_sampled(mask.voxels[0], self.stored.shape, to_mask))
        if not is_square(mask.grid):
            mask = squared(mask, name, labels=True)
        grid = self.square or self.stored
        to_mask = _only_reading(grid, mask.grid, name)
        if whole:
            _check_inside(mask.voxels[0], np.linalg.inv(to_mask), grid.shape, name)
        places = grid.uneven.places if grid.uneven else None
        return self._turned(_sampled(mask.voxels[0], grid.shape, to_mask, places))

    def on_stored(self, volume: ScanVolume, name: str) -> ScanVolume | None:
        """The volume rearranged onto the scan's stored grid, if it has the same voxels; else None, to be placed by its
        affine."""
        if (to_volume := _same_voxels(self.stored, volume.grid, name)) is None:
            if is_square(volume.grid):
                _only_reading(self.square or self.stored, volume.grid, name)
            return None
        return ScanVolume(np.stack([_sampled(one, self.stored.shape, to_volume) for one in volume.voxels]), self.stored)

    def check_patient(self, frame_of_reference: str, name: str) -> None:
        """Refuse a DICOM mask whose coordinates are not the scan's."""
        own = self.dicom.frame_of_reference if self.dicom else ""
        if own and frame_of_reference and own != frame_of_reference:
            raise InputError(
                f"{name} has another frame of reference than the scan, so it is the mask of another patient or study"
            )

    def check_one_geometry(self, name: str) -> None:
        """Refuse a scan whose sform and qform disagree, since points in millimetres cannot be placed on it."""
        _only_reading(self.stored, VoxelGrid(self.stored.shape, self.stored.steps, self.stored.origin), name)

    def _turned(self, labels: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(turned(labels, (self.square or self.stored).axes, self.axes))


def _corners(shape: tuple[int, ...]) -> np.ndarray:
    """`[4, 8]`: the indices (x, y, z, 1) of a grid's corner voxels."""
    return np.array(list(itertools.product(*[(0, length - 1) for length in shape[::-1]], [1]))).T


def _agree(one: np.ndarray, other: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether two maps of indices take each voxel of a grid to the same voxel."""
    return bool(np.abs((one - other) @ _corners(shape)).max() < _SAME_VOXEL)


def _readings(scan: VoxelGrid, mask: VoxelGrid) -> list[list[np.ndarray]]:
    """The maps from the scan's indices to the mask's: a row for each affine of the scan, a column for the mask's."""
    return [
        [np.linalg.solve(theirs, ours) for theirs in (mask.affine, *mask.other_affines)]
        for ours in (scan.affine, *scan.other_affines)
    ]


def _same_voxels(scan: VoxelGrid, mask: VoxelGrid, name: str) -> np.ndarray | None:
    """The map from the scan's indices to the mask's, if by any affine both have the same voxels in some order of axes;
    else None."""
    readings = [reading for row in _readings(scan, mask) for reading in row]
    if scan.shape == mask.shape and any(_agree(reading, np.eye(4), scan.shape) for reading in readings):
        return np.eye(4)
    corners = sorted(_corners(mask.shape).T.tolist())
    found = [
        whole
        for reading in readings
        if _agree(reading, whole := np.rint(reading), scan.shape)
        and (np.abs(whole[:3, :3]).sum(0) == 1).all()
        and sorted((whole @ _corners(scan.shape)).T.tolist()) == corners
    ]
    if not all(_agree(found[0], other, scan.shape) for other in found):
        raise _ambiguous(name)
    return found[0] if found else None


def _only_reading(scan: VoxelGrid, mask: VoxelGrid, name: str) -> np.ndarray:
    """The map from the scan's indices to those of a mask on another grid. Refused if a NIfTI's sform and qform disagree
    on it."""
    readings = _readings(scan, mask)
    by_qform = readings[-1 if scan.nifti else 0][-1 if mask.nifti else 0]
    if not _agree(readings[0][0], by_qform, scan.shape) and is_square(scan):  # no qform can state a tilt
        raise _ambiguous(name)
    return readings[0][0]


def _ambiguous(name: str) -> InputError:
    return InputError(
        f"{name} is not on the scan's own voxels, and the sform and the qform place it differently; save it on "
        "the scan's grid"
    )


def _check_inside(labels: np.ndarray, to_scan: np.ndarray, shape: tuple[int, ...], name: str) -> None:
    """Refuse a mask with marked voxels that do not even touch the scan."""
    reach = 0.499 * (1 + np.abs(to_scan[:3, :3]).sum(1))  # half a voxel of each grid
    low = -reach[:, None]
    high = (np.array(shape[::-1]) - 1 + reach)[:, None]
    marked = beyond = 0
    for z in np.flatnonzero(labels.any((1, 2))):
        y, x = np.nonzero(labels[z])
        places = to_scan[:3, :2] @ [x, y] + to_scan[:3, 2:] @ [[z], [1]]
        marked += len(x)
        beyond += int(((places < low) | (places > high)).any(0).sum())
    check_within_scan(beyond, marked, "voxels", name)


def check_within_scan(beyond: int, marked: int, what: str, name: str) -> None:
    """Refuse a mask of which anything lies beyond the scan, since no Dice could count that part."""
    if beyond and beyond == marked:
        raise InputError(f"{name} lies wholly outside the scan; is it the mask of another patient?")
    if beyond:
        raise InputError(
            f"{name} reaches beyond the scan with {beyond:,} of its {marked:,} {what}; give this scan's own mask, "
            "or crop the mask to the scan"
        )


def _sampled(
    labels: np.ndarray, shape: tuple[int, ...], to_mask: np.ndarray, slice_places: np.ndarray | None = None
) -> np.ndarray:
    """Resample labels to a grid of this shape by the nearest voxel, with 0 beyond them. `to_mask` maps its indices to
    theirs."""
    if slice_places is None and labels.shape == shape and (to_mask == np.eye(4)).all():
        return labels
    matrix = to_mask[2::-1, 2::-1]
    found = np.zeros(shape, labels.dtype)
    if not (box := bounding(labels[None])):
        return found
    faces = np.array(list(itertools.product(*[(span.start - 0.5, span.stop - 0.5) for span in box[::-1]], [1])))
    reached = np.linalg.solve(to_mask, faces.T)[2::-1]  # only the voxels in this box can get a label
    low = np.floor(reached.min(1)).clip(0, shape).astype(int)
    high = np.ceil(reached.max(1) + 1).clip(0, shape).astype(int)
    for z, place in enumerate(range(shape[0]) if slice_places is None else slice_places):
        part = found[z : z + 1, low[1] : high[1], low[2] : high[2]]
        if part.size and low[0] - 1 <= place <= high[0]:
            offset = to_mask[2::-1, 3] + matrix @ [place, low[1], low[2]]
            scipy.ndimage.affine_transform(labels, matrix, offset, output=part, order=0, mode="grid-constant")
    return found
