"""DICOM RTSTRUCT: closed contours in the planes of a scan's slices. Points and open lines are no structures."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pydicom

from unet_star.errors import InputError
from unet_star.files.scans.contours.planes import ON_SLICE, are_slices, indices_of, least_gap
from unet_star.files.scans.contours.polygons import filled
from unet_star.files.scans.contours.structures import ContouredStructure, StructureSet
from unet_star.files.scans.overlay import Underlay, check_within_scan

_XOR = "CLOSEDPLANAR_XOR"
_CLOSED = ("CLOSED_PLANAR", _XOR)
_SAME_PLANE = 0.02  # of the gap between slices


@dataclass(frozen=True, eq=False)
class _Contour:
    points: np.ndarray  # [vertex, 3]: fractional indices (z, y, x) of the stored scan
    is_xor: bool
    images: frozenset[str]  # the UIDs of the images that it was drawn on


def read_rtstruct(path: Path, scan: Underlay, whole: bool) -> StructureSet:
    file = pydicom.dcmread(path, force=True)
    scan.check_one_geometry(path.name)
    described = {int(roi.ROINumber): roi for roi in file.StructureSetROISequence}
    drawn: dict[int, list[_Contour]] = {}
    for roi in file.ROIContourSequence:
        if closed := [one for one in roi.get("ContourSequence") or () if one.ContourGeometricType in _CLOSED]:
            drawn.setdefault(int(roi.ReferencedROINumber), []).extend(_contour(one, scan) for one in closed)
    if not drawn:
        raise InputError(f"{path.name} holds no closed contour")
    everything = [one for contours in drawn.values() for one in contours]
    frames = {number: str(described[number].get("ReferencedFrameOfReferenceUID") or "") for number in drawn}

    def voxels(number: int) -> np.ndarray:
        scan.check_patient(frames[number], path.name)
        return scan.from_stored(_rasterised(drawn[number], everything, scan, path.name, whole).view(np.uint8)) != 0

    structures = [ContouredStructure(str(described[n].get("ROIName") or n), n, partial(voxels, n)) for n in drawn]
    return StructureSet(structures, is_segmentation=False)


def _contour(item: pydicom.Dataset, scan: Underlay) -> _Contour:
    text = item.get_item("ContourData").value  # pydicom would make an object of each number
    points = np.array(text.rstrip(b"\0 ").split(b"\\"), float).reshape(-1, 3)
    if len(points) != int(item.get("NumberOfContourPoints") or len(points)) or not (np.abs(points) < 1e9).all():
        raise ValueError("a contour has lost points")
    images = frozenset(str(one.get("ReferencedSOPInstanceUID")) for one in item.get("ContourImageSequence") or ())
    return _Contour(indices_of(points, scan.stored)[:, ::-1], item.ContourGeometricType == _XOR, images)


def _rasterised(
    contours: list[_Contour], everything: list[_Contour], scan: Underlay, name: str, whole: bool
) -> np.ndarray:
    """Fill one structure's contours into a boolean mask on the stored scan's grid."""
    marked = np.zeros(scan.stored.shape, bool)
    depths = np.max([np.ptp(one.points, axis=0) for one in contours], axis=0)
    axis = int(depths.argmin())
    if depths[axis] > 2 * ON_SLICE:
        raise InputError(f"{name} has contours that cross the scan's slices; give the series that they were drawn on")
    if whole:
        beyond = sum(bool(((one.points < -1) | (one.points > marked.shape)).any()) for one in contours)
        beyond = max(beyond, sum(not -0.75 < one.points[0, axis] < marked.shape[axis] - 0.25 for one in contours))
        check_within_scan(beyond, len(contours), "contours", name)
    thickness = _thickness(everything, axis, scan, name)
    places = np.array([one.points[:, axis].mean() for one in contours])
    is_xor = any(one.is_xor for one in contours)
    for index, plane in enumerate(np.moveaxis(marked, axis, 0)):
        nearest = places[np.abs(places - index).argmin()]
        if abs(nearest - index) <= thickness / 2 + _SAME_PLANE:
            own = np.flatnonzero(np.abs(places - nearest) < min(thickness, 1) / 2)
            plane[...] = filled([np.delete(contours[i].points, axis, 1) for i in own], plane.shape, is_xor)
    return marked


def _thickness(contours: list[_Contour], axis: int, scan: Underlay, name: str) -> float:
    """The thickness that a contour stands for, in the scan's slices: one, unless they were drawn on other slices."""
    planar = [one for one in contours if np.ptp(one.points[:, axis]) <= 2 * ON_SLICE]
    places = np.array([one.points[:, axis].mean() for one in planar])
    if not are_slices(places):
        if not (gap := least_gap(places, _SAME_PLANE)) or len(np.unique(np.rint((places - places[0]) / gap))) < 3:
            raise InputError(f"{name} has contours between the scan's slices; give the series that they were drawn on")
        return gap
    is_own_series = scan.dicom and any(one.images & scan.dicom.instances for one in planar)
    if not is_own_series and (gap := least_gap(np.rint(places), 0)) > 1:
        raise InputError(
            f"{name} has contours no nearer than {gap:g} slices, which may stand for thicker ones; give the DICOM "
            "series that they were drawn on"
        )
    return 1.0
