"""A ground-truth mask or a region from its file, on the turned scan's grid."""

from dataclasses import dataclass, replace

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.arrays import as_labels
from unet_star.files.scans.formats import read_volume
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.sources import Source, name_of


@dataclass(frozen=True, eq=False)
class Mask:
    labels: np.ndarray  # uint8 [z, y, x] on the turned scan's grid
    notes: tuple[str, ...] = ()


def read_mask(source: Source, scan: Underlay) -> Mask:
    """The whole ground truth of a scan."""
    name = name_of(source, "the mask")
    volume = read_volume(source, role="the mask")
    scan.check_patient(volume.dicom.frame_of_reference if volume.dicom else "", name)
    labels = scan.laid(replace(volume, voxels=as_labels(volume.voxels)[None]), name, whole=True)
    if not labels.any():
        raise InputError(f"{name} marks no voxel inside the scan; is it that scan's mask?")
    return Mask(labels, tuple(f"{name} {note}." for note in volume.notes))


def read_marked(source: Source, scan: Underlay) -> np.ndarray:
    """Boolean: the voxels of the turned scan that a file marks with anything but 0."""
    name = name_of(source, "the region")
    volume = read_volume(source, role="the region")
    if len(volume.voxels) > 1:
        raise InputError(f"{name} must have one channel to be a region")
    scan.check_patient(volume.dicom.frame_of_reference if volume.dicom else "", name)
    return scan.laid(replace(volume, voxels=(volume.voxels != 0).view(np.uint8)), name, whole=False).view(bool)
