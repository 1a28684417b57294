"""NIfTI, NRRD, MetaImage and DICOM series, through SimpleITK. Only voxels and geometry leave this module."""

from __future__ import annotations

import gzip
import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans import itk
from unet_star.files.scans.arrays import check_size

SUFFIXES = (".nii.gz", ".nii", ".nrrd", ".nhdr", ".mha", ".mhd")
_POSITION = "0020|0032"  # Image Position (Patient)
_NIFTI_FLOATS = ("16", "64")  # datatype codes
_GAP_TOLERANCE = 0.05  # of the distance between slices; positions are stored as short decimals
_STANDARD_ERROR = 2


def read_scan(path: Path) -> itk.Image:
    """A 3D scan from a file, or from a folder that holds one DICOM series."""
    path.stat()  # a missing file gets the system's own message
    try:
        with _muted():
            scan = _read_series(path) if path.is_dir() else _read_file(path)
    except RuntimeError as error:
        formats = ".npy, NIfTI, NRRD, MetaImage or a folder of DICOM slices"
        raise InputError(f"{path} is damaged, or is not {formats}") from error
    for key in scan.GetMetaDataKeys():
        scan.EraseMetaData(key)
    return scan


def write_scan(scan: itk.Image, path: Path) -> None:
    try:
        itk.WriteImage(scan, str(path), useCompression=True, compressionLevel=1)
    except RuntimeError as error:
        raise InputError(f"cannot write {path.name}; is the disk full?") from error


@contextmanager
def _muted() -> Iterator[None]:
    """The C libraries under SimpleITK print their own complaints, which may quote a header, to standard error."""
    saved = os.dup(_STANDARD_ERROR)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), _STANDARD_ERROR)
            yield
    finally:
        os.dup2(saved, _STANDARD_ERROR)
        os.close(saved)


def _header(path: Path | str) -> itk.ImageFileReader:
    reader = itk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _read_file(path: Path) -> itk.Image:
    reader = _header(path)
    size = reader.GetSize()
    if math.prod(size[3:]) > 1:
        raise InputError(f"{path} is 4D, with {math.prod(size[3:])} volumes; save one of them as a 3D scan")
    if len(size) < 3 or (size[2] == 1 and reader.HasMetaDataKey(_POSITION)):
        raise InputError(f"{path} is a single slice; give a 3D scan, or the folder of a DICOM series")
    check_size(math.prod(size), str(path))
    if reader.HasMetaDataKey("vox_offset") and path.name.lower().endswith((".nii", ".nii.gz")):
        _check_nifti(path, reader)
    scan = reader.Execute()
    return scan[:, :, :, 0] if scan.GetDimension() == 4 else scan


def _check_nifti(path: Path, header: itk.ImageFileReader) -> None:
    """SimpleITK silently reads the missing end of a NIfTI file, and any NaN in it, as zeros."""
    width = int(header.GetMetaData("bitpix")) // 8
    length = width * math.prod(
        int(header.GetMetaData(f"dim[{i + 1}]")) for i in range(int(header.GetMetaData("dim[0]")))
    )
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            order = "<" if file.read(1) != b"\0" else ">"  # the header starts with its own length, 348 or 540
            file.seek(int(float(header.GetMetaData("vox_offset"))))
            payload = file.read()
    except (EOFError, gzip.BadGzipFile, zlib.error):
        payload = b""
    if len(payload) < length:
        raise InputError(f"{path} is cut short or damaged; copy it again")
    floats = header.GetMetaData("datatype") in _NIFTI_FLOATS
    if floats and not np.isfinite(np.frombuffer(payload, f"{order}f{width}", length // width)).all():
        raise InputError(f"{path} holds NaN or infinity")


def _read_series(folder: Path) -> itk.Image:
    series = itk.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    if not series:
        raise InputError(f"{folder} is a folder with no DICOM slices in it")
    if len(series) > 1:
        raise InputError(f"{folder} holds {len(series)} DICOM series; put the one to analyse in a folder of its own")
    files = itk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series[0])
    if len(files) == 1:
        return _read_file(Path(files[0]))
    _check_stack([_header(file) for file in files], folder)
    return itk.ReadImage(files, itk.sitkFloat32)  # each slice may have its own rescale slope


def _check_stack(slices: list[itk.ImageFileReader], folder: Path) -> None:
    """Refuse slices that are not a regular grid, which SimpleITK would stack without complaint."""
    check_size(len(slices) * math.prod(slices[0].GetSize()), str(folder))
    directions = np.array([header.GetDirection() for header in slices])
    if len({header.GetSize() for header in slices}) > 1 or np.ptp(directions, axis=0).max() > 1e-3:
        raise InputError(f"{folder} has slices of different sizes or planes; move any localiser out of it")
    positions = np.array([header.GetOrigin() for header in slices]) @ directions[0].reshape(3, 3)
    heights = positions[:, 2]
    gaps = np.abs(np.diff(heights))
    if gaps.min() < 1e-3:
        raise InputError(f"{folder} has two slices at {heights[gaps.argmin()]:g} mm; keep one phase, without copies")
    if gaps.max() > gaps.min() * (1 + _GAP_TOLERANCE) + 0.01:
        at = gaps.argmax()
        raise InputError(
            f"{folder} has a slice missing between {heights[at]:g} and {heights[at + 1]:g} mm; "
            f"others are {gaps.min():g} mm apart"
        )
    if np.ptp(positions[:, :2], axis=0).max() > min(slices[0].GetSpacing()[:2]) / 2:
        raise InputError(f"{folder} was scanned with a tilted gantry; resample it to a regular grid first")
