"""DICOM series, classic or enhanced. Slices are placed by their positions alone, never by names or numbers."""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import dcmread
from pydicom.errors import BytesLengthException, InvalidDicomError

from unet_star.errors import InputError, is_out_of_memory
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.dicom_frames import Frame, frames_of, is_dicom, stored_values
from unet_star.files.scans.itk_files import read_with_itk
from unet_star.files.scans.sources import name_of
from unet_star.files.scans.stacking import SAME_PLACE, SliceStack
from unet_star.files.scans.volume import DicomSource, ScanVolume

Series = list[Frame]
_PHASES = ("TemporalPositionIdentifier", "EchoNumbers", "AcquisitionNumber", "SOPInstanceUID")
_CONTOURS = ("RTSTRUCT", "SEG")
_MOST_LISTED = 12


def read_dicom(path: Path, name: str) -> ScanVolume | None:
    """Read a folder's one DICOM series, or the series that a file belongs to. None for a file of another kind."""
    if not (path.is_dir() or is_dicom(path)):
        return None
    own = [] if path.is_dir() else _frames([path])
    if own and _is_segmentation(own[0]):
        raise InputError(f"{name} is a DICOM segmentation, not a scan; give it as a mask or a region")
    if len(own) > 1:
        series = own
        others = 0
    else:
        files = sorted((path if path.is_dir() else path.parent).iterdir())
        frames = [frame for frame in _frames(files, own) if not _is_segmentation(frame)]
        series, others = _chosen(path, frames)
        with blamed(path):
            _check_none_is_dropped(series, frames, files)
    if len(series) == 1:
        raise InputError(f"{name} is a single slice; give a 3D scan, or the folder of a DICOM series")
    if series[0].header.get("PhotometricInterpretation") == "MONOCHROME1":
        raise InputError(
            f"{name} is MONOCHROME1, which ITK inverts and pydicom does not; convert it as your pipeline does"
        )
    if len({frame.path for frame in series}) == 1 and "PerFrameFunctionalGroupsSequence" not in series[0].header:
        volume = read_with_itk(series[0].path)  # its frames have no positions, and are stacked as they are stored
        return replace(volume, grid=replace(volume.grid, is_oriented=False))
    with blamed(path):
        volume = _stacked(series, name)
    return volume.noting(f"also holds {others} localiser or single images, which are left out") if others else volume


def find_contours(path: Path) -> tuple[Path, str] | None:
    """The RTSTRUCT or SEG that a path is, or that a folder holds, with its modality."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    found = [(file, modality) for file in files if (modality := _modality(file)) in _CONTOURS]
    if len(found) > 1:
        raise InputError(f"the folder holds several masks, such as {found[0][0].name} and {found[1][0].name}; give one")
    return found[0] if found else None


def redundant_files(files: list[Path], keeps_contours: bool) -> set[Path]:
    """The DICOM files that are not to be listed as scans: later slices of a series, localisers, reports and, unless
    kept, masks."""
    frames: list[Frame] = []
    sound = set()
    for file in files:
        with suppress(InputError, OSError):  # reading it as a scan names the fault
            if is_dicom(file) and not (keeps_contours and _modality(file) in _CONTOURS):
                frames += [frame for frame in _frames([file])[:1] if not _is_segmentation(frame)]
                sound.add(file)
    with suppress(InputError), blamed(files[0]):
        whole = [frame for frame in frames if int(frame.header.get("NumberOfFrames") or 1) > 1]
        found = _series([frame for frame in frames if frame not in whole])
        return sound - {frame.path for frame in whole} - {one[0].path for one in found if not _is_localiser(one)}
    return set()


@contextmanager
def blamed(path: Path) -> Iterator[None]:
    """A context that turns pydicom's many errors into an `InputError` about `path`. It parses a value only when that is
    used."""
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
            with blamed(file):
                frames += frames_of(file)
    return frames


def _chosen(path: Path, frames: list[Frame]) -> tuple[Series, int]:
    """The series that a file or folder stands for, and the number of other images in a folder that are left out."""
    with blamed(path):
        found = _series(frames)
        if not path.is_dir():
            if not (own := [series for series in found if any(frame.path == path for frame in series)]):
                raise InputError(f"{path.name} is a DICOM file without an image")
            return own[0], 0
        if not found:
            raise InputError("the folder has no DICOM slices in it")
        volumes = [series for series in found if len(series) > 1 and not _is_localiser(series)] or found
        if len(volumes) > 1:
            listed = "; ".join(map(_described, volumes[:_MOST_LISTED]))
            if len(volumes) > _MOST_LISTED:
                listed += "; and more"
            raise InputError(f"the folder holds {len(volumes)} DICOM series; give any file of the one meant: {listed}")
        return volumes[0], len(frames) - len(volumes[0])


def _series(frames: list[Frame]) -> list[Series]:
    return [phase for series in _grouped(frames, _uid) for part in _by_plane(series) for phase in _by_phase(part)]


def _modality(file: Path) -> str:
    if not (file.is_file() and is_dicom(file)):
        return ""
    with blamed(file):
        return str(dcmread(file, stop_before_pixels=True, force=True, specific_tags=["Modality"]).get("Modality"))


def _is_whole_dicom(file: Path) -> bool:
    """Whether a file without an image is intact DICOM of another kind, such as a report or a DICOMDIR."""
    if not (file.is_file() and is_dicom(file)):
        return False
    header = dcmread(file, stop_before_pixels=True, force=True, specific_tags=["SOPClassUID"])
    return bool(header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID"))


def _is_segmentation(frame: Frame) -> bool:
    return "SegmentSequence" in frame.header


def _check_none_is_dropped(series: Series, frames: list[Frame], files: list[Path]) -> None:
    """Refuse what may be a damaged slice of the series. Its positions cannot show the loss of the first or the last."""
    read = {frame.path for frame in frames}
    patterns = {_pattern(frame.path) for frame in series}
    for file in files:
        if file not in read and _pattern(file) in patterns and not (file.is_dir() or _is_whole_dicom(file)):
            raise InputError(f"{file.name} is named as a slice of the series, but is empty or damaged")
    first = series[0]
    for frame in frames:
        is_outlier = _uid(frame) == _uid(first) and not frame.is_like(first) and not _is_localiser([frame])
        is_same_kind = all(frame.header.get(key) == first.header.get(key) for key in ("SOPClassUID", "ImageType"))
        is_parallel = (
            frame.cosines is None or first.cosines is None or np.allclose(frame.cosines, first.cosines, atol=0.05)
        )
        if is_outlier and is_same_kind and is_parallel and sum(frame.is_like(other) for other in frames) == 1:
            raise InputError(f"{frame.path.name} is a slice of the series with another size, spacing or orientation")


def _pattern(file: Path) -> str:
    """What the names of a series' files share: a suffix of DICOM's, or else all but their numbers."""
    if file.suffix.lower() in (".dcm", ".dicom", ".ima") and not file.name.startswith("."):
        return ".dcm"
    return re.sub(r"[0-9a-fA-F]*[0-9][0-9a-fA-F.]*", "0", file.name)


def _uid(frame: Frame) -> str:
    return str(frame.header.get("SeriesInstanceUID"))


def _grouped(frames: list[Frame], key: Callable[[Frame], Hashable]) -> list[Series]:
    groups = defaultdict(list)
    for frame in frames:
        groups[key(frame)].append(frame)
    return list(groups.values())


def _by_plane(series: Series) -> list[Series]:
    """Split a series by size, orientation and spacing, since scanners put a picture of the plan, or several planes,
    into one."""
    parts: list[Series] = []
    for frame in series:
        if part := next((part for part in parts if part[0].is_like(frame)), None):
            part.append(frame)
        else:
            parts.append([frame])
    return parts


def _by_phase(series: Series) -> list[Series]:
    """Split a series whose slices repeat their positions into phases or echoes, if a header tells them apart."""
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


def _stacked(series: Series, name: str) -> ScanVolume:
    first = series[0]
    if not all(first.is_like(frame) for frame in series):
        raise InputError(f"{name} has slices of different sizes or planes")
    positions = [frame.position for frame in series]
    cosines = first.cosines
    pixel = first.pixel
    if cosines is None or any(position is None for position in positions):
        raise InputError(f"{name} has slices that state no position or orientation")
    if pixel is None:
        raise InputError(f"{name} has slices that state no pixel spacing")
    check_size(len(series) * math.prod(first.shape), name)
    cosines = cosines.reshape(2, 3)
    if not (pixel.min() > 0 and np.linalg.norm(np.cross(*cosines)) > 0.5):
        raise InputError(f"{name} has a spacing or directions that span no volume")
    plane = cosines.T / np.linalg.norm(cosines, axis=1) * pixel[::-1]
    numbers = np.array([int(frame.header.get("InstanceNumber") or 0) for frame in series])
    stack = SliceStack(np.array(positions), plane, numbers, first.stated_gaps, name)
    ordered = [series[index] for index in stack.order]
    source = DicomSource(
        files=tuple(frame.path for frame in ordered),
        frames=tuple(frame.index for frame in ordered),
        instances=frozenset(str(frame.header.get("SOPInstanceUID")) for frame in ordered),
        frame_of_reference=str(first.header.get("FrameOfReferenceUID") or ""),
        modality=str(first.header.get("Modality") or ""),
        states_hounsfield=first.states_hounsfield,
    )
    return ScanVolume(_values(ordered), stack.grid(*first.shape[1:]), dicom=source)


def _values(frames: list[Frame]) -> np.ndarray:
    channels, *size = frames[0].shape
    slices = np.empty((channels, len(frames), *size), np.float32)
    place = {f: z for z, f in enumerate(frames)}
    for together in _grouped(frames, lambda frame: frame.path):
        with blamed(together[0].path):
            stored = stored_values(together[0])
            for frame in together:
                slices[:, place[frame]] = frame.rescaled(stored[frame.index])
    return slices
