"""A ground-truth mask or a region from its file, on the turned scan's grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.arrays import as_labels
from unet_star.files.scans.contours import read_structures
from unet_star.files.scans.contours.structures import MOST_LABELS, ContouredStructure, MaskMap, StructureSet, quoted
from unet_star.files.scans.formats import read_volume
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.sources import Source, name_of
from unet_star.files.scans.volume import ScanVolume


@dataclass(frozen=True, eq=False)
class Mask:
    """A ground truth as the model's labels, with the reader's notes."""

    labels: np.ndarray  # uint8 [z, y, x] on the turned scan's grid
    notes: tuple[str, ...] = ()
    structures: dict[int, str] = field(default_factory=dict)  # the file's own names, by the model's labels


def read_mask(source: Source, scan: Underlay, names: Sequence[str] = (), stated: MaskMap | None = None) -> Mask:
    """Read a scan's whole ground truth, in the labels of a model whose labels 1, 2 and on have these `names`."""
    name = name_of(source, "the mask")
    if found := read_structures(source, scan, name, whole=True):
        mask = _labelled(found, names, stated or {}, name)
    else:
        volume = _plain_volume(source, scan, name)
        labels = scan.laid(replace(volume, voxels=as_labels(volume.voxels)[None]), name, whole=True)
        mask = relabelled(labels, names, stated, name)
        mask = replace(mask, notes=(*(f"{name} {note}." for note in volume.notes), *mask.notes))
    if not mask.labels.any():
        raise InputError(f"{name} marks no voxel inside the scan; is it that scan's mask?")
    return mask


def relabelled(labels: np.ndarray, names: Sequence[str], stated: MaskMap | None, name: str) -> Mask:
    """Convert a plain volume of labels to the model's labels, by a mask map whose keys are the volume's values."""
    if not stated:
        return Mask(labels)
    values = {*np.unique(labels).tolist(), *(int(key) for key in map(str, stated) if key.isdecimal())} - {0}
    structures = [ContouredStructure(str(value), value, partial(np.equal, labels, value)) for value in sorted(values)]
    return replace(_labelled(StructureSet(structures, is_segmentation=True), names, stated, name), structures={})


def read_marked(source: Source, scan: Underlay, chosen: Sequence[str] = ()) -> np.ndarray:
    """Boolean: the voxels of the turned scan that a file marks with anything but 0, or as the `chosen` structures."""
    name = name_of(source, "the region")
    if found := read_structures(source, scan, name, whole=False):
        if not (chosen or found.is_segmentation or len(found.structures) == 1):
            raise InputError(f"{name} has the structures {found.listed()}; choose with --region-names")
        first, *others = found.named(chosen, name) or found.structures
        marked = first.voxels()
        for structure in others:
            marked |= structure.voxels()
        return marked
    if chosen:
        raise InputError(f"{name} has no named structures for --region-names to choose from")
    volume = _plain_volume(source, scan, name)
    if len(volume.voxels) > 1:
        raise InputError(f"{name} must have one channel to be a region")
    return scan.laid(replace(volume, voxels=(volume.voxels != 0).view(np.uint8)), name, whole=False).view(bool)


def _plain_volume(source: Source, scan: Underlay, name: str) -> ScanVolume:
    volume = read_volume(source, role=name)
    scan.check_patient(volume.dicom.frame_of_reference if volume.dicom else "", name)
    return volume


def _labelled(found: StructureSet, names: Sequence[str], stated: MaskMap, name: str) -> Mask:
    """Merge named structures into one volume of the model's labels. Where two overlap, as a tumour does its organ, the
    smaller wins."""
    label_of = found.labels(names, stated, name)
    if not label_of:
        raise InputError(f"{name} has no structure that is one of the model's")
    if max(label_of.values()) > MOST_LABELS:
        raise InputError(f"{name} has labels above {MOST_LABELS}; choose among its structures with --mask-map")
    places: dict[ContouredStructure, np.ndarray] = {}
    for structure in label_of:
        voxels = structure.voxels()
        places[structure] = np.flatnonzero(voxels).astype(np.uint32)
    labels = np.zeros(voxels.shape, np.uint8)
    shared = 0
    for structure in sorted(places, key=lambda one: -len(places[one])):
        before = labels.ravel()[places[structure]]
        shared += int(((before != 0) & (before != label_of[structure])).sum())
        labels.ravel()[places[structure]] = label_of[structure]
    notes = []
    if left_out := [one.name for one in found.structures if one not in label_of]:
        notes.append(f"{name} also has {quoted(left_out)}, which the model lacks and the Dice leaves out.")
    if shared:
        notes.append(f"{name} has {shared:,} voxels in two structures; each counts for the smaller one.")
    own_names = {
        label: " + ".join(one.name for one in label_of if label_of[one] == label)
        for label in sorted(set(label_of.values()))
    }
    return Mask(labels, tuple(notes), own_names)
