"""A scan from its files, whatever their format. Only voxels and geometry leave this module."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans import itk
from unet_star.files.scans.arrays import as_image
from unet_star.files.scans.itk_files import read_with_itk, write_scan
from unet_star.files.scans.volume import Volume, squared

__all__ = ["is_scan_file", "muted", "read_scan", "without_later_channels", "write_scan"]

_NIFTI, _PAIRS = (".nii.gz", ".nii"), (".hdr", ".img", ".hdr.gz", ".img.gz")
_OTHERS = (".nrrd", ".nhdr", ".mha", ".mhd")
_CHANNEL = re.compile(r"(.*)_\d{4}((?:\.[A-Za-z]+){0,2})", re.DOTALL)
_STANDARD_ERROR = 2


def read_scan(
    path: Path, channels: int | None = None, on_note: Callable[[str], None] | None = None, labels: bool = False
) -> itk.Image:
    """A 3D scan on square axes, in mm. Its channels are the components of a vector image.

    `channels` is how many the model takes. `on_note` is told whatever had to be decided or changed. `labels` are
    never interpolated.
    """
    volume = _read(path, labels, on_note)
    if channels and len(volume.voxels) == 1 < channels and _CHANNEL.fullmatch(path.name):
        volume = _with_other_channels(volume, path, channels, on_note)
    if channels and len(volume.voxels) not in (1, channels):
        raise InputError(
            f"{path} is 4D, with {len(volume.voxels)} volumes, and the model takes {channels}; "
            "save one volume for each of its channels"
        )
    return volume.as_itk()


def is_scan_file(path: Path) -> bool:
    """Whether a file holds a whole scan, as a slice of a DICOM series does not."""
    if path.suffix.lower() != ".dcm":
        return path.name.lower().endswith((*_NIFTI, *_OTHERS))
    from unet_star.files.scans.dicom import is_one_slice

    with muted():
        return not is_one_slice(path)


def without_later_channels(scans: list[Path], channels: int | None) -> list[Path]:
    """Less the files that `read_scan` takes along with a case's first. Numbers may also count whole cases."""
    first = {scan: _channel_file(scan, 0) for scan in scans if _CHANNEL.fullmatch(scan.name) and scan.suffix != ".npy"}
    later = {scan for scan in first if scan != first[scan] in first}
    if (channels or 1) == 1 or not later:
        return scans
    with suppress(InputError):  # that file's own row names the fault
        if len(_read(first[min(later)], False, None).voxels) > 1:
            return scans
    return [scan for scan in scans if scan not in later]


def _channel_file(path: Path, channel: int) -> Path:
    """nnU-Net's names: `CASE_0000.nii.gz`, `CASE_0001.nii.gz`."""
    return path.with_name(_CHANNEL.sub(rf"\g<1>_{channel:04}\2", path.name))


def _with_other_channels(given: Volume, path: Path, channels: int, on_note: Callable[[str], None] | None) -> Volume:
    files = [_channel_file(path, channel) for channel in range(channels + 1)]
    if path not in files[:-1] or files.pop().exists():
        raise InputError(f"{path} belongs to a case with more files than the model's {channels} channels")
    if missing := [file for file in files if not file.exists()]:
        raise InputError(f"the model takes {channels} channels, and {missing[0]} is missing")
    volumes = [given if file == path else _read(file, False, on_note) for file in files]
    for file, other in zip(files, volumes, strict=True):
        apart = np.abs(other.steps - given.steps) @ given.voxels.shape[:0:-1] + np.abs(other.origin - given.origin)
        if other.voxels.shape != given.voxels.shape or apart.max() > given.spacing.min() / 4:
            raise InputError(f"{file} is not on the grid of {path.name}; register the channels to each other first")
    return replace(volumes[0], voxels=np.concatenate([volume.voxels for volume in volumes]))


def _read(path: Path, labels: bool, on_note: Callable[[str], None] | None) -> Volume:
    path.stat()  # a missing file gets the system's own message
    with muted():
        volume = _read_as_stored(path, labels)
    volume = squared(replace(volume, voxels=as_image(volume.voxels, str(path))), str(path), labels)
    if on_note:
        for note in volume.notes:
            on_note(f"{path.absolute().name} {note}.")
    return volume


def _read_as_stored(path: Path, labels: bool) -> Volume:
    """Each library takes a few tenths of a second to load, so only the one that is needed does."""
    name = "" if path.is_dir() else path.name.lower()
    if name.endswith((*_NIFTI, *_PAIRS)):
        from unet_star.files.scans.nifti import read_nifti

        return read_nifti(path) or read_with_itk(path)
    if name.endswith(_OTHERS):
        return read_with_itk(path)
    from unet_star.files.scans.dicom import read_dicom

    return read_dicom(path, labels) or read_with_itk(path)


@contextmanager
def muted() -> Iterator[None]:
    """The readers print their own complaints, which may quote a header, to standard error."""
    saved = os.dup(_STANDARD_ERROR)
    try:
        with Path(os.devnull).open("w") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
            yield
    finally:
        os.dup2(saved, _STANDARD_ERROR)
        os.close(saved)
