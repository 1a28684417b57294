"""One DICOM file, through pydicom: where its frames lie, and their values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.pixels import apply_modality_lut

from unet_star.errors import InputError

_BARE_STARTS = (b"\2\0", b"\10\0", b"\0\10")  # the first tag of an old file, which has no preamble


def is_dicom(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(132)
    return start[128:] == b"DICM" or start.startswith(_BARE_STARTS)


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice of a DICOM series: a classic file, or one frame of an enhanced one."""

    path: Path
    header: Dataset
    index: int

    def group(self, name: str) -> Dataset:
        """The dataset that holds a functional group for this frame: its own, else the shared one, else the file's top
        level."""
        each = self.header.get("PerFrameFunctionalGroupsSequence")
        own = [each[self.index]] if each else []
        for groups in *own, *self.header.get("SharedFunctionalGroupsSequence", []):
            if groups.get(name):
                return groups.get(name)[0]
        return self.header

    @cached_property
    def position(self) -> np.ndarray | None:
        if self.index and self.group("PlanePositionSequence") is self.header:
            return None
        return _numbers(self.group("PlanePositionSequence").get("ImagePositionPatient"), 3)

    @cached_property
    def cosines(self) -> np.ndarray | None:
        """The frame's six direction cosines: along a row, and then down a column. None if they are not stated."""
        return _numbers(self.group("PlaneOrientationSequence").get("ImageOrientationPatient"), 6)

    @cached_property
    def pixel(self) -> np.ndarray | None:
        """The pixel spacing in mm: between rows, and then between columns. None if it is not stated."""
        return _numbers(self.group("PixelMeasuresSequence").get("PixelSpacing"), 2)

    @property
    def stated_gaps(self) -> list[float]:
        measures = self.group("PixelMeasuresSequence")
        return [abs(float(gap)) for name in ("SpacingBetweenSlices", "SliceThickness") if (gap := measures.get(name))]

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        return self.header.get("SamplesPerPixel", 1), self.header.Rows, self.header.Columns

    def is_like(self, other: Frame) -> bool:
        """Whether both have the same size, orientation and pixel spacing."""
        pairs = (self.cosines, other.cosines), (self.pixel, other.pixel)
        return self.shape == other.shape and all(
            a is b if a is None or b is None else np.abs(a - b).max() <= 1e-3 for a, b in pairs
        )

    @property
    def states_hounsfield(self) -> bool:
        """Whether the header says that the rescaled values are HU. A CT need name its unit only if it is another."""
        rule = self.group("PixelValueTransformationSequence")
        return self.header.get("Modality") == "CT" and rule.get("RescaleType", "HU") == "HU" and self._is_rescaled(rule)

    @staticmethod
    def _is_rescaled(rule: Dataset) -> bool:
        """Whether the rescale intercept is negative, as a real CT's is. Converters write 0 whatever the values are."""
        return float(rule.get("RescaleIntercept") or 0) < 0

    def rescaled(self, stored: np.ndarray) -> np.ndarray:
        rule = self.group("PixelValueTransformationSequence")
        if rule.get("ModalityLUTSequence"):
            return apply_modality_lut(stored, rule)
        return stored * float(rule.get("RescaleSlope") or 1) + float(rule.get("RescaleIntercept") or 0)


def _numbers(value: Any, count: int) -> np.ndarray | None:
    numbers = np.array(value or (), float)
    return numbers if numbers.shape == (count,) and np.isfinite(numbers).all() else None


def frames_of(path: Path) -> list[Frame]:
    """The frames of a DICOM file, without their pixels.

    A DICOMDIR or a report has none. Two stand for all those of a file that does not describe its frames.
    """
    header = pydicom.dcmread(path, stop_before_pixels=True, force=True, defer_size="1 MB")
    if "Rows" not in header:
        kind = header.file_meta.get("MediaStorageSOPClassUID") or header.get("SOPClassUID")
        if ("Image Storage" in kind.name or kind == uid.SegmentationStorage) if kind else header.preamble:
            raise ValueError("an image's header ends early")
        return []
    count = int(header.get("NumberOfFrames") or 1)
    described = header.get("PerFrameFunctionalGroupsSequence")
    if described and len(described) != count:
        raise InputError(f"{path.name} has {count} frames and describes {len(described)}; a frame is missing")
    return [Frame(path, header, index) for index in range(count if described else min(count, 2))]


def stored_values(frame: Frame) -> np.ndarray:
    """`[frame, channel, y, x]` of all frames in this one's file, before any rescaling."""
    file = pydicom.dcmread(frame.path, force=True)
    if file.get("PhotometricInterpretation") == "PALETTE COLOR":
        raise InputError(f"{frame.path.name} holds a picture with a palette, not a scan's values")
    if "TransferSyntaxUID" not in file.file_meta:
        implicit, little = file.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        file.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    if file.file_meta.TransferSyntaxUID.is_compressed:
        from unet_star.files.scans.dicom_codecs import decompressed  # loads the codecs, which most scans do not need

        values = decompressed(file)
    else:
        values = file.pixel_array
    channels, rows, columns = frame.shape
    return np.moveaxis(values.reshape(-1, rows, columns, channels), -1, 1)
