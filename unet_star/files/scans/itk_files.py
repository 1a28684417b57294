"""NRRD, MetaImage and whatever else SimpleITK reads and writes."""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import numpy as np

from unet_star.errors import InputError, is_out_of_memory
from unet_star.files.scans import itk
from unet_star.files.scans.arrays import check_size
from unet_star.files.scans.volume import ScanVolume, VoxelGrid

_MILLIMETRES = {
    "m|met(er|re)s?": 1e3,
    "cm|centimet(er|re)s?": 10.0,
    r"mm|millimet(er|re)s?|\?*": 1.0,
    "[uµμ]m|microns?|micromet(er|re)s?": 1e-3,
    "nm|nanomet(er|re)s?": 1e-6,
}
_READERS = {".nrrd": "NrrdImageIO", ".nhdr": "NrrdImageIO", ".mha": "MetaImageIO", ".mhd": "MetaImageIO"}
_LONGEST_HEADER = 2**20


def read_with_itk(path: Path) -> ScanVolume:
    try:
        with _readable_name(path) as name:
            reader = itk.ImageFileReader()
            _read_header(reader, name)
            _check_shape(reader.GetSize(), reader.GetNumberOfComponents(), path.name)
            scan = reader.Execute()
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise InputError(f"{path.name} is damaged, or is not .npy, NIfTI, NRRD, MetaImage or DICOM") from error
    volume = from_itk(scan, path.name)
    grid = volume.grid
    units = _units(path)
    return replace(volume, grid=VoxelGrid(grid.shape, units[:, None] * grid.steps, units * grid.origin))


def from_itk(scan: "itk.Image", name: str) -> ScanVolume:
    """Copy a SimpleITK image into a `ScanVolume`."""
    size = scan.GetSize()
    _check_shape(size, scan.GetNumberOfComponentsPerPixel(), name)
    voxels = itk.GetArrayFromImage(scan)
    voxels = np.moveaxis(voxels, -1, 0) if voxels.ndim > len(size) else voxels
    steps = (np.reshape(scan.GetDirection(), (len(size), -1)) * scan.GetSpacing())[:3, :3]
    return ScanVolume(voxels.reshape(-1, *size[2::-1]), VoxelGrid(size[2::-1], steps, np.array(scan.GetOrigin()[:3])))


def _check_shape(size: tuple[int, ...], components: int, name: str) -> None:
    if len(size) < 3:
        raise InputError(f"{name} is a single slice; give a 3D scan, or the folder of a DICOM series")
    if sum(length > 1 for length in (*size[3:], components)) > 1:
        raise InputError(f"{name} has more than four axes; give one volume, or one for each channel")
    check_size(math.prod(size) * components, name)


def _units(path: Path) -> np.ndarray:
    """The millimetres in a unit of each coordinate. SimpleITK ignores what a header says of that."""
    with path.open("rb") as file:
        lines = file.read(_LONGEST_HEADER).decode(errors="replace").splitlines()
    header = "\n".join(takewhile(lambda line: line and not line.startswith("ElementDataFile"), lines))
    if stated := re.search(r"^space ?units: (.*)", header, re.M | re.I) or re.search(r"^units: (.*)", header, re.M):
        names = [name for name in re.findall(r'"(.*?)"', stated[1]) if name][:3]
    else:
        names = re.findall(r"^DistanceUnits *= *(\S+)", header, re.M)
    units = [_millimetres(name, path) for name in names or ["mm"]]
    if len(units) < 3 and len(set(units)) > 1:
        raise InputError(f"{path.name} states different units, for only some of its axes")
    return np.resize(units, 3)


def _millimetres(unit: str, path: Path) -> float:
    for pattern, length in _MILLIMETRES.items():
        if re.fullmatch(pattern, unit.strip(), re.I):
            return length
    raise InputError(f"{path.name} states its lengths in the unit {unit[:20]!r}; save it in mm, cm, m, microns or nm")


def nrrd_fields(path: Path) -> dict[str, str]:
    """The fields of an NRRD file's header; empty if it cannot be read."""
    reader = itk.ImageFileReader()
    try:
        with _readable_name(path) as name:
            _read_header(reader, name)
    except RuntimeError:
        return {}
    return fields_of(reader)


def fields_of(image: "itk.Image | itk.ImageFileReader") -> dict[str, str]:
    """The fields of an image's header, with `?` for bytes that are not UTF-8."""
    return {key: _plain(image.GetMetaData(key)) for key in image.GetMetaDataKeys() if key.isascii()}


def _read_header(reader: "itk.ImageFileReader", name: str) -> None:
    reader.SetImageIO(_READERS.get(Path(name).suffix.lower(), ""))  # ITK itself knows suffixes in lower case alone
    reader.SetFileName(name)
    reader.ReadImageInformation()


def itk_grid(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    """The directions, spacing and origin that ITK takes from a header; None if it takes none."""
    reader = itk.ImageFileReader()
    try:
        with _readable_name(path) as name:
            _read_header(reader, name)
    except RuntimeError:
        return None
    directions = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1))
    return directions[:3, :3], np.array(reader.GetSpacing()[:3]), np.array(reader.GetOrigin()[:3])


def write_scan(scan: "itk.Image", path: Path) -> None:
    try:
        with _writable_name(path) as name:
            itk.WriteImage(scan, name, useCompression=True, compressionLevel=1)
    except RuntimeError as error:
        raise InputError(f"cannot write {path.name}; is the disk full?") from error


def _plain(name: Path | str) -> str:
    """A name with `?` for bytes that are not UTF-8, on which SimpleITK would abort the process."""
    return os.fsdecode(name).encode(errors="replace").decode()


@contextmanager
def _readable_name(path: Path) -> Iterator[str]:
    if _plain(path) == str(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        for file in path.absolute().parent.iterdir():  # a header may name its data file
            Path(folder, file.name).symlink_to(file)
        if not (link := Path(folder, _plain(path.name))).exists():
            link.symlink_to(path.absolute())
        yield str(link)


@contextmanager
def _writable_name(path: Path) -> Iterator[str]:
    if _plain(path) == str(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield str(Path(folder, _plain(path.name)))
        for file in Path(folder).iterdir():
            shutil.move(file, path if file.name == _plain(path.name) else path.with_name(file.name))
