"""Voxels, and where a file places them in the patient."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from unet_star.files.scans import itk

RAS_TO_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])  # the matrix is its own inverse
NiftiFields = dict[str, list[float]]
_OPPOSITE = dict(zip("SIAPRL", "ISPALR", strict=True))


@dataclass(frozen=True, eq=False)
class UnevenSlices:
    """Where unevenly spaced slices really lie, in units of their mean gap."""

    places: np.ndarray  # from 0 to the number of slices less one
    finest: float  # the narrowest gap that holds for several slices


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """The places of a volume's voxels, in mm towards Left, Posterior and Superior."""

    shape: tuple[int, ...]  # (z, y, x)
    steps: np.ndarray  # its columns are one voxel along x, y and z
    origin: np.ndarray  # the centre of the first voxel
    other_affines: tuple[np.ndarray, ...] = ()  # where other programs put the same voxels, such as by the qform
    nifti: NiftiFields | None = None  # the fields of a NIfTI header that state the geometry
    uneven: UnevenSlices | None = None
    is_oriented: bool = True  # False if the file does not say where its axes point

    @property
    def spacing(self) -> np.ndarray:
        """The voxel spacing in mm along x, y and z."""
        return np.linalg.norm(self.steps, axis=0)

    @property
    def upright_spacing(self) -> np.ndarray:
        """The spacing with the distance between the slices' planes for z, which is less if they are tilted."""
        return np.abs(np.diag(np.linalg.qr(self.steps)[1]))

    @property
    def cosines(self) -> np.ndarray:
        return self.steps / self.spacing

    @property
    def affine(self) -> np.ndarray:
        """The 4 x 4 matrix from the indices (x, y, z) to millimetres."""
        return as_affine(self.steps, self.origin)

    @property
    def last_index(self) -> np.ndarray:
        """The index of the last voxel along x, y and z."""
        return np.array(self.shape[::-1]) - 1

    @property
    def axes(self) -> str:
        """Where the array's z, y and x grow towards, such as SAR."""
        return itk.DICOMOrientImageFilter.GetOrientationFromDirectionCosines(self.cosines.ravel().tolist())[::-1]

    def turned(self, axes: str) -> VoxelGrid:
        """The same places, with the axes permuted and flipped to grow towards `axes`."""
        if axes == self.axes:
            return self
        order, is_flipped = turning(self.axes, axes)
        columns = [2 - axis for axis in order[::-1]]
        steps = self.steps[:, columns]
        origin = self.origin + steps @ (self.last_index[columns] * is_flipped[::-1])
        return VoxelGrid(tuple(self.shape[axis] for axis in order), np.where(is_flipped[::-1], -steps, steps), origin)


@dataclass(frozen=True, eq=False)
class DicomSource:
    """The series that a volume was read from. This identifies the patient, so no result stores it."""

    files: tuple[Path, ...]  # in the order of the slices
    frames: tuple[int, ...]  # each slice's index in its file
    instances: frozenset[str]  # the files' UIDs
    frame_of_reference: str  # its UID, or empty
    modality: str
    states_hounsfield: bool


@dataclass(frozen=True, eq=False)
class ScanVolume:
    """A file's voxels, and their grid in the patient."""

    voxels: np.ndarray  # [channel, z, y, x]
    grid: VoxelGrid
    notes: tuple[str, ...] = ()  # what the reader had to decide or change, each to follow the file's name
    dicom: DicomSource | None = None

    def noting(self, note: str) -> ScanVolume:
        return replace(self, notes=(*self.notes, note))

    def as_itk(self) -> itk.Image:
        several = len(self.voxels) > 1
        voxels = np.moveaxis(self.voxels, 0, -1) if several else self.voxels[0]
        scan = itk.GetImageFromArray(np.ascontiguousarray(voxels, voxels.dtype.newbyteorder("=")), isVector=several)
        scan.SetSpacing(self.grid.spacing.tolist())
        scan.SetOrigin(self.grid.origin.tolist())
        scan.SetDirection(self.grid.cosines.ravel().tolist())
        return scan


def as_affine(steps: np.ndarray, origin: np.ndarray) -> np.ndarray:
    return np.vstack([np.column_stack([steps, origin]), [0, 0, 0, 1]])


def is_grid(steps: np.ndarray) -> bool:
    """Whether three steps span a volume."""
    return bool(np.isfinite(steps).all() and abs(np.linalg.det(steps)) > 0.1 * np.linalg.norm(steps, axis=0).prod())


def without_tilt(steps: np.ndarray) -> np.ndarray:
    """Perpendicular steps of the same lengths, which keep the slices' plane. ITK reads a tilted series so."""
    axes, shear = np.linalg.qr(steps)
    return axes * np.sign(np.diag(shear)) * np.linalg.norm(steps, axis=0)


def turned(voxels: np.ndarray, now: str, wanted: str) -> np.ndarray:
    """A view of `[..., z, y, x]` voxels whose axes grow towards `wanted`, where they grew towards `now`."""
    order, is_flipped = turning(now, wanted)
    moved = np.moveaxis(voxels, [axis - 3 for axis in order], [-3, -2, -1])
    return np.flip(moved, tuple(np.flatnonzero(is_flipped) - 3))


def turning(now: str, wanted: str) -> tuple[list[int], np.ndarray]:
    """For each new axis, the old one that it is, and whether it runs the other way."""
    order = [now.index(letter if letter in now else _OPPOSITE[letter]) for letter in wanted]
    return order, np.array([letter not in now for letter in wanted])
