"""DICOM series, classic or enhanced. Slices are placed by their positions alone, never by names or numbers."""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from pydicom.errors import BytesLengthException, InvalidDicomError

from unet_star.errors import InputError, is_out_of_memory
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.dicom_frames import Frame, frames_of, is_dicom, stored_values
from unet_star.files.scans.itk_files import read_with_itk
from unet_star.files.scans.sources import name_of
from unet_star.files.scans.stacking import SAME_PLACE, Stack
from unet_star.files.scans.volume import DicomSource, Volume

Series = list[Frame]
_PHASES = ("TemporalPositionIdentifier", "EchoNumbers", "AcquisitionNumber", "SOPInstanceUID")
_MOST_LISTED = 12


def read_dicom(path: Path, name: str) -> Volume | None:
    """A folder's one series, or the series that a file belongs to. None for a file of another kind."""
    if not (path.is_dir() or is_dicom(path)):
        return None
    own = [] if path.is_dir() else _frames([path])
    if len(own) > 1:
        series, others = own, 0
    else:
        series, others = _chosen(path, _frames(sorted((path if path.is_dir() else path.parent).iterdir()), own))
    if len(series) == 1:
        raise InputError(f"{name} is a single slice; give a 3D scan, or the folder of a DICOM series")
    if len({frame.path for frame in series}) == 1 and "PerFrameFunctionalGroupsSequence" not in series[0].header:
        return read_with_itk(series[0].path).noting(
            "gives its frames no positions; they are stacked as they are stored"
        )
    with _blamed(path):
        volume = _stacked(series, name)
    return volume.noting(f"also holds {others} localiser or single images, which are left out") if others else volume


def is_one_slice(path: Path) -> bool:
    with suppress(InputError):
        return len(_frames([path])) < 2
    return False


@contextmanager
def _blamed(path: Path) -> Iterator[None]:
    """pydicom parses a value when it is used, and has no one error for a bad one."""
    try:
        yield
    except (InputError, PermissionError):
        raise
    except (
        *(InvalidDicomError, BytesLengthException, struct.error, OSError, EOFError),
        *(ValueError, TypeError, AttributeError, LookupError, RuntimeError),
    ) as error:
        if is_out_of_memory(error):
            raise
        raise InputError(
            f"{name_of(path)} is cut short or damaged, or is DICOM of a kind that cannot be read"
        ) from error


def _frames(files: list[Path], known: list[Frame] | None = None) -> list[Frame]:
    frames = list(known or ())
    for file in files:
        if file.is_file() and not (known and file == known[0].path) and is_dicom(file):
            with _blamed(file):
                frames += frames_of(file)
    return frames


def _chosen(path: Path, frames: list[Frame]) -> tuple[Series, int]:
    """With the number of images that are left out unasked."""
    with _blamed(path):
        found = [phase for series in _grouped(frames, _uid) for part in _by_plane(series) for phase in _by_phase(part)]
        if not path.is_dir():
            if not (own := [series for series in found if any(frame.path == path for frame in series)]):
                raise InputError(f"{path.name} is a DICOM file without an image")
            return own[0], 0
        if not found:
            raise InputError("the folder has no DICOM slices in it")
        volumes = [series for series in found if len(series) > 1 and not _is_localiser(series)] or found
        if len(volumes) > 1:
            listed = "; ".join(map(_described, volumes[:_MOST_LISTED])) + "; and more" * (len(volumes) > _MOST_LISTED)
            raise InputError(f"the folder holds {len(volumes)} DICOM series; give any file of the one meant: {listed}")
        return volumes[0], len(frames) - len(volumes[0])


def _uid(frame: Frame) -> str:
    return str(frame.header.get("SeriesInstanceUID"))


def _grouped(frames: list[Frame], key: Callable[[Frame], Hashable]) -> list[Series]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _alike(one: Frame, other: Frame) -> bool:
    pairs = (one.cosines, other.cosines), (one.pixel, other.pixel)
    return one.shape == other.shape and all(
        a is b if a is None or b is None else np.abs(a - b).max() <= 1e-3 for a, b in pairs
    )


def _by_plane(series: Series) -> list[Series]:
    """Scanners put a picture of the plan, or several planes, into one series."""
    parts: list[Series] = []
    for frame in series:
        if part := next((part for part in parts if _alike(part[0], frame)), None):
            part.append(frame)
        else:
            parts.append([frame])
    return parts


def _by_phase(series: Series) -> list[Series]:
    """Slices at the same places are several volumes, if a header tells them apart."""
    if _repeats(series):
        for name in _PHASES:
            phases = _grouped(series, lambda frame, name=name: str(frame.header.get(name)))  # type: ignore[misc]
            if all(len(phase) > 1 and not _repeats(phase) for phase in phases):
                return phases
    return [series]


def _repeats(series: Series) -> bool:
    places = [tuple(np.round(at / SAME_PLACE)) for frame in series if (at := frame.position) is not None]
    return len(set(places)) < len(places)


def _is_localiser(series: Series) -> bool:
    return all("LOCALIZER" in (frame.header.get("ImageType") or ()) for frame in series)


def _described(series: Series) -> str:
    header = series[0].header
    facts = [
        header.get("SeriesNumber") and f"series {header.SeriesNumber}",
        header.get("Modality"),
        header.get("SeriesDescription") and repr(str(header.SeriesDescription)[:64]),
        f"{len(series)} slices",
    ]
    return f"{series[0].path.name} ({', '.join(str(fact) for fact in facts if fact)})"


def _stacked(series: Series, name: str) -> Volume:
    first, notes = series[0], []
    if len(first.header.get("SegmentSequence", ())) > 1:
        raise InputError(f"{name} is a DICOM segmentation of several segments; save it as one volume of labels")
    if not all(_alike(first, frame) for frame in series):
        raise InputError(f"{name} has slices of different sizes or planes")
    positions, cosines, pixel = [frame.position for frame in series], first.cosines, first.pixel
    if cosines is None or any(position is None for position in positions):
        raise InputError(f"{name} has slices that state no position or orientation")
    if pixel is None:
        pixel, notes = np.ones(2), ["states no pixel spacing; it is taken to be 1 mm"]
    if first.header.get("PhotometricInterpretation") == "MONOCHROME1":
        notes.append("is meant to be shown inverted (MONOCHROME1); its values are used as they are stored")
    check_size(len(series) * math.prod(first.shape), name)
    cosines = cosines.reshape(2, 3)
    if not (pixel.min() > 0 and np.linalg.norm(np.cross(*cosines)) > 0.5):
        raise InputError(f"{name} has a spacing or directions that span no volume")
    plane = cosines.T / np.linalg.norm(cosines, axis=1) * pixel[::-1]
    numbers = np.array([int(frame.header.get("InstanceNumber") or 0) for frame in series])
    stack = Stack(np.array(positions), plane, numbers, first.stated_gaps, name)
    ordered = [series[index] for index in stack.order]
    source = DicomSource(
        files=tuple(frame.path for frame in ordered),
        frame_of_reference=str(first.header.get("FrameOfReferenceUID") or ""),
        modality=str(first.header.get("Modality") or ""),
        states_hounsfield=first.states_hounsfield,
    )
    return Volume(_values(ordered), stack.grid(*first.shape[1:]), tuple(notes), source)


def _values(frames: list[Frame]) -> np.ndarray:
    channels, *size = frames[0].shape
    slices, place = np.empty((channels, len(frames), *size), np.float32), {f: z for z, f in enumerate(frames)}
    for together in _grouped(frames, lambda frame: frame.path):
        with _blamed(together[0].path):
            stored = stored_values(together[0])
            for frame in together:
                slices[:, place[frame]] = frame.rescaled(stored[frame.index])
    return slices
