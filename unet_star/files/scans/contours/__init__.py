"""Masks whose structures have names: DICOM's RTSTRUCT and SEG, and 3D Slicer's `.seg.nrrd`."""

from pathlib import Path

from unet_star.files.scans.contours.structures import StructureSet
from unet_star.files.scans.formats import is_other_format, muted
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.sources import Source


def read_structures(source: Source, scan: Underlay, name: str, whole: bool) -> StructureSet | None:
    """Read the named structures of an RTSTRUCT, a SEG or a .seg.nrrd; None for a plain volume of labels.

    With `whole`, a structure that reaches beyond the scan is refused.
    """
    if not isinstance(source, Path | str) or is_other_format(Path(source)):
        from unet_star.files.scans.contours.slicer import read_slicer

        return read_slicer(source, scan, name, whole)
    from unet_star.files.scans.contours.dicom_seg import read_seg
    from unet_star.files.scans.contours.rtstruct import read_rtstruct
    from unet_star.files.scans.dicom import blamed, find_contours

    with muted():
        if not (found := find_contours(Path(source))):
            return None
        path, modality = found
        with blamed(path):
            return (read_seg if modality == "SEG" else read_rtstruct)(path, scan, whole)
