"""DICOM SEG: binary, fractional or a label map. A frame that the file leaves out is empty."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pydicom

from unet_star.errors import InputError
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.contours.planes import ON_SLICE, are_slices, indices_of, least_gap
from unet_star.files.scans.contours.structures import ContouredStructure, StructureSet
from unet_star.files.scans.dicom_frames import Frame, frames_of, stored_values
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.volume import ScanVolume, VoxelGrid, is_grid

_SAME_PLANE = 0.02  # mm


def read_seg(path: Path, scan: Underlay, whole: bool) -> StructureSet:
    frames = frames_of(path)
    header = frames[0].header
    scan.check_patient(str(header.get("FrameOfReferenceUID") or ""), path.name)
    grid, slices = _lattice(frames, scan.stored, path.name)
    plane_of = _decoder(frames)
    is_label_map = header.get("SegmentationType") == "LABELMAP"
    half = float(header.MaximumFractionalValue) / 2 if header.get("SegmentationType") == "FRACTIONAL" else 0
    owners = [] if is_label_map else [_segment_of(frame) for frame in frames]

    def voxels(number: int) -> np.ndarray:
        marked = np.zeros(grid.shape, np.uint8)
        for index, z in enumerate(slices):
            if is_label_map:
                marked[z] |= plane_of(index) == number
            elif owners[index] == number:
                marked[z] |= plane_of(index) > half
        return scan.laid(ScanVolume(marked[None], grid), path.name, whole).view(bool)

    names = {
        int(one.SegmentNumber): str(one.get("SegmentLabel") or one.SegmentNumber) for one in header.SegmentSequence
    }
    if unknown := set(owners) - names.keys():
        raise InputError(f"{path.name} has frames of a segment {min(unknown)} that it does not describe")
    background = header.get("PixelPaddingValue", 0) if is_label_map else 0
    structures = [ContouredStructure(name, n, partial(voxels, n)) for n, name in names.items() if n != background]
    return StructureSet(structures, is_segmentation=True)


def _segment_of(frame: Frame) -> int:
    return int(frame.group("SegmentIdentificationSequence").ReferencedSegmentNumber)


def _decoder(frames: list[Frame]) -> Callable[[int], np.ndarray]:
    """A function from a frame's index to its `[y, x]` values. Bits stay packed: many segments would take gigabytes as
    bytes."""
    _, rows, columns = frames[0].shape
    if frames[0].header.BitsAllocated != 1:
        return stored_values(frames[0])[:, 0].reshape(len(frames), rows, columns).__getitem__
    file = pydicom.dcmread(frames[0].path)
    if file.file_meta.TransferSyntaxUID.is_compressed:
        return file.pixel_array.reshape(len(frames), rows, columns).__getitem__
    packed = np.frombuffer(file.PixelData, np.uint8)
    if 8 * len(packed) < len(frames) * rows * columns:
        raise EOFError

    def unpacked(index: int) -> np.ndarray:
        first_byte, first_bit = divmod(index * rows * columns, 8)  # frames are not padded to whole bytes
        bits = np.unpackbits(packed[first_byte:], count=first_bit + rows * columns, bitorder="little")
        return bits[first_bit:].reshape(rows, columns)

    return unpacked


def _lattice(frames: list[Frame], scan: VoxelGrid, name: str) -> tuple[VoxelGrid, np.ndarray]:
    """A grid that has the frames among its slices, and the slice of each.

    It has the scan's own slices if the frames lie on them, unless the file states a wider gap and keeps to it.
    """
    first = frames[0]
    if first.cosines is None or first.pixel is None or any(frame.position is None for frame in frames):
        raise InputError(f"{name} has frames that state no position, orientation or spacing")
    if not all(first.is_like(frame) for frame in frames):
        raise InputError(f"{name} has frames in different planes")
    positions = np.array([frame.position for frame in frames])
    plane = first.cosines.reshape(2, 3).T * first.pixel[::-1]
    normal = np.cross(*first.cosines.reshape(2, 3))
    if not is_grid(np.column_stack([plane, normal])):
        raise InputError(f"{name} has a spacing or directions that span no volume")
    heights = positions @ normal
    least = least_gap(heights, _SAME_PLANE)
    stated = abs(float(first.group("PixelMeasuresSequence").get("SpacingBetweenSlices") or 0))
    # A spacing that the frames contradict was copied from a series that the mask does not fit.
    stated = stated if not least or least > stated * (1 - ON_SLICE) else 0
    # A frame's extent along each axis of the scan.
    reach = np.abs(np.linalg.solve(scan.steps, plane)) @ first.shape[:0:-1]
    axis = int(reach.argmin())
    places = indices_of(positions, scan)[:, axis]
    is_wider = stated > abs(scan.steps[:, axis] @ normal) * (1 + ON_SLICE) and not scan.uneven
    if reach[axis] < 1 and are_slices(places) and not is_wider:
        slices = np.rint(places).astype(int)
        step = scan.steps[:, axis]
        depth = scan.shape[2 - axis]
        uneven = scan.uneven if axis == 2 and 0 <= slices.min() <= slices.max() < depth else None
    else:
        if not (gap := stated or least or next(iter(first.stated_gaps), 0)):
            raise InputError(f"{name} has one plane, which is no slice of the scan, and states no thickness")
        if not stated and first.stated_gaps and are_slices((heights - heights.min()) / first.stated_gaps[-1]):
            gap = first.stated_gaps[-1]  # the thickness: the nearest two frames may have empty ones between them
        slices = np.rint((heights - heights.min()) / gap).astype(int)
        step = normal * gap
        depth = 1
        uneven = None
    lowest = min(int(slices.min()), 0)
    slices -= lowest
    origins = positions - np.outer(uneven.places[slices] if uneven else slices, step)
    steps = np.column_stack([plane, step])
    if np.ptp(np.linalg.solve(steps, origins.T), axis=1).max() > 2 * ON_SLICE:
        raise InputError(f"{name} has frames that lie neither on the scan's slices nor on an even grid")
    shape = (max(depth - lowest, int(slices.max()) + 1), *first.shape[1:])
    check_size(int(np.prod(shape, dtype=float)), name)
    return VoxelGrid(shape, steps, origins.mean(0), uneven=uneven), slices
