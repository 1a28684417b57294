"""3D Slicer's `.seg.nrrd`: layers of labels, with the segments' names in the header."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.contours.structures import ContouredStructure, StructureSet
from unet_star.files.scans.formats import muted, read_volume
from unet_star.files.scans.itk_files import fields_of, nrrd_fields
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.sources import Source, is_itk_image


def read_slicer(source: Source, scan: Underlay, name: str, whole: bool) -> StructureSet | None:
    """Read the segments of a 3D Slicer .seg.nrrd; None if the header describes no segment."""
    fields = _fields(source)
    prefixes = list(itertools.takewhile(lambda key: f"{key}ID" in fields, map("Segment{}_".format, itertools.count())))
    if not prefixes:
        return None
    kind = fields.get("Segmentation_SourceRepresentation") or fields.get("Segmentation_MasterRepresentation")
    if kind not in (None, "Binary labelmap"):
        raise InputError(f"{name} holds a {kind[:40]!r}; save it from Slicer as a binary labelmap")
    volume = read_volume(source, role=name)

    def voxels(layer: int, value: int) -> np.ndarray:
        marked = (volume.voxels[layer : layer + 1] == value).view(np.uint8)
        return scan.laid(replace(volume, voxels=marked), name, whole).view(bool)

    structures = []
    for index, prefix in enumerate(prefixes):
        # Before segments could share a layer, each had its own and the value 1.
        layer = fields.get(f"{prefix}Layer", str(index))
        value = fields.get(f"{prefix}LabelValue", "1")
        if not (layer.isdecimal() and value.isdecimal() and int(layer) < len(volume.voxels) and int(value) > 0):
            raise InputError(f"{name} is damaged: its segment {index} has no layer or no label")
        number = int(value) if len(volume.voxels) == 1 else index + 1
        own_name = fields.get(f"{prefix}Name") or fields[f"{prefix}ID"]
        structures.append(ContouredStructure(own_name, number, partial(voxels, int(layer), int(value))))
    return StructureSet(structures, is_segmentation=True)


def _fields(source: Source) -> dict[str, str]:
    if is_itk_image(source):
        return fields_of(source)
    if isinstance(source, Path | str) and str(source).lower().endswith((".nrrd", ".nhdr")):
        with muted():
            return nrrd_fields(Path(source))
    return {}
