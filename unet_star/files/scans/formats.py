"""A scan from its files, whatever their format."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.arrays import as_image, check_spacing
from unet_star.files.scans.itk_files import from_itk, read_with_itk, write_scan
from unet_star.files.scans.sources import Source, is_itk_image, is_nibabel_image, name_of
from unet_star.files.scans.volume import ScanVolume, is_grid

__all__ = [
    "is_other_format",
    "muted",
    "read_volume",
    "without_later_channels",
    "write_scan",
    "write_volume",
]

_NIFTI, _PAIRS = (".nii.gz", ".nii"), (".hdr", ".img", ".hdr.gz", ".img.gz")
_OTHERS = (".nrrd", ".nhdr", ".mha", ".mhd")
_CHANNEL = re.compile(r"(.*)_\d{4}((?:\.[A-Za-z]+){0,2})", re.DOTALL)
_STANDARD_ERROR = 2


def read_volume(source: Source, channels: int | None = None, role: str = "the scan") -> ScanVolume:
    """Read a scan's voxels and grid as they are stored. `channels` is how many the model takes, which may be in sibling
    files."""
    volume = _read(source, role)
    is_one_of_several = isinstance(source, Path | str) and _CHANNEL.fullmatch(Path(source).name)
    if channels and len(volume.voxels) == 1 < channels and is_one_of_several:
        volume = _with_other_channels(volume, Path(str(source)), channels)
    if channels and len(volume.voxels) not in (1, channels):
        raise InputError(
            f"{name_of(source, role)} is 4D, with {len(volume.voxels)} volumes, and the model takes {channels}; "
            "save one volume for each of its channels"
        )
    return volume


def write_volume(volume: ScanVolume, path: Path) -> None:
    """Write a volume in the format that the path's suffix names."""
    if path.name.endswith(_NIFTI):
        from unet_star.files.scans.nifti import write_nifti

        write_nifti(volume, path)
    else:
        write_scan(volume.as_itk(), path)


def is_other_format(path: Path) -> bool:
    """Whether a path's suffix names a format of scans other than DICOM, whose files may have any name."""
    return not path.is_dir() and path.name.lower().endswith((*_NIFTI, *_PAIRS, *_OTHERS))


def without_later_channels(scans: list[Path], channels: int | None) -> list[Path]:
    """The scans without the files of later channels, which `read_volume` reads along with a case's first.

    If the model takes one channel, or the first file has several, the numbers count whole cases and all files stay.
    """
    first = {scan: _channel_file(scan, 0) for scan in scans if _CHANNEL.fullmatch(scan.name) and scan.suffix != ".npy"}
    later = {scan for scan in first if scan != first[scan] in first}
    if (channels or 1) == 1 or not later:
        return scans
    with suppress(InputError):  # that file's own row names the fault
        if len(_read(first[min(later)]).voxels) > 1:
            return scans
    return [scan for scan in scans if scan not in later]


def _channel_file(path: Path, channel: int) -> Path:
    """The path of a case's file for another channel, by nnU-Net's names: `CASE_0000.nii.gz`, `CASE_0001.nii.gz`."""
    return path.with_name(_CHANNEL.sub(rf"\g<1>_{channel:04}\2", path.name))


def _with_other_channels(given: ScanVolume, path: Path, channels: int) -> ScanVolume:
    files = [_channel_file(path, channel) for channel in range(channels + 1)]
    if path not in files[:-1] or files.pop().exists():
        raise InputError(f"{name_of(path)} belongs to a case with more files than the model's {channels} channels")
    for channel, file in enumerate(files):
        if not file.exists():
            missing = f"its folder for channel {channel}" if path.is_dir() else file.name
            raise InputError(f"the model takes {channels} channels, and {missing} is missing")
    volumes = [given if file == path else _read(file) for file in files]
    for channel, (file, other) in enumerate(zip(files, volumes, strict=True)):
        apart = np.abs(other.grid.affine - given.grid.affine) @ [*given.grid.shape[::-1], 1]
        if other.voxels.shape != given.voxels.shape or apart.max() > given.grid.spacing.min() / 4:
            raise InputError(
                f"{name_of(file, f'channel {channel}')} is not on the grid of {name_of(path)}; "
                "register the channels to each other first"
            )
    return replace(volumes[0], voxels=np.concatenate([volume.voxels for volume in volumes]))


def _read(source: Source, role: str = "the scan") -> ScanVolume:
    name = name_of(source, role)
    with muted():
        volume = _read_unchecked(source, name)
    grid = volume.grid
    if not (is_grid(grid.steps) and np.isfinite(grid.origin).all()):
        raise InputError(f"{name} has a spacing or directions that span no volume")
    check_spacing(grid.spacing.tolist(), name)
    return replace(volume, voxels=as_image(volume.voxels, name))


def _read_unchecked(source: Source, name: str) -> ScanVolume:
    """Read a scan with the reader for its format, without checking its grid. Only that library is loaded, as each is
    slow to."""
    if is_itk_image(source):
        return from_itk(source, name)
    if is_nibabel_image(source):
        from unet_star.files.scans.nifti import from_nibabel

        return from_nibabel(source, name)
    path = Path(str(source))
    path.stat()  # a missing file gets the system's own message
    lower_case = "" if path.is_dir() else path.name.lower()
    if lower_case.endswith((*_NIFTI, *_PAIRS)):
        from unet_star.files.scans.nifti import read_nifti

        return read_nifti(path) or read_with_itk(path)
    if lower_case.endswith(_OTHERS):
        return read_with_itk(path)
    from unet_star.files.scans.dicom import read_dicom

    return read_dicom(path, name) or read_with_itk(path)


@contextmanager
def muted() -> Iterator[None]:
    """A context that silences standard error and warnings, where the readers print complaints that may quote a
    header."""
    saved = os.dup(_STANDARD_ERROR)
    try:
        with Path(os.devnull).open("w") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
            yield
    finally:
        os.dup2(saved, _STANDARD_ERROR)
        os.close(saved)
