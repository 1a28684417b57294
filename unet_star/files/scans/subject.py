"""From an array or a scan, with its ground truth, to the image that is perturbed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import scipy

from onnx_ops.ports import Port
from unet_star.errors import InputError
from unet_star.files.scans import itk
from unet_star.files.scans.arrays import as_image, as_labels, read_array
from unet_star.files.scans.fields import read_field
from unet_star.files.scans.formats import read_scan
from unet_star.files.scans.placement import Placement, orientation_of, turned
from unet_star.files.scans.preprocessing import Preprocessing

Source = np.ndarray | Path | str


@dataclass(frozen=True, eq=False)
class Subject:
    image: np.ndarray  # [channel, z, y, x], in the units of the perturbations
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    placement: Placement | None = None  # None for an array
    mask: np.ndarray | None = None  # uint8 [z, y, x], the ground truth on the model's grid
    notes: tuple[str, ...] = ()  # what had to be decided or changed to read the files
    asked: np.ndarray | None = None  # bool [z, y, x] of the output: the region that the question is limited to
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # by the names that perturbations give their files

    def read_field(self, name: str) -> np.ndarray:
        """Each file is read once, so that all of a run is about one artefact. A stored result brings its own."""
        if name not in self.fields:
            self.fields[name] = read_field(name, self.placement, self.preprocessing.average)
        return self.fields[name]

    @property
    def spacing(self) -> tuple[float, ...] | None:
        return self.placement.spacing if self.placement else self.preprocessing.spacing

    @property
    def axes(self) -> str:
        """For pictures. An array's are unknown: y is drawn upwards in a volume, and downwards in a 2D image."""
        return self.placement.axes if self.placement else "SAL" if self.image.shape[1] > 1 else "SPL"

    def inside(self, volume: np.ndarray) -> np.ndarray:
        """With 0 for every voxel that is not asked about."""
        return volume if self.asked is None else volume * self.asked

    def in_scan_units(self, image: np.ndarray) -> np.ndarray:
        gain, offset = (1, 0) if self.preprocessing.hounsfield else self.preprocessing.gain_and_offset
        return (image.astype(np.float32) - offset) / gain


def read_subject(
    image: Source,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    port: Port | None = None,
    memory: float = math.inf,
    channels: int | None = None,
) -> Subject:
    """`port` is the model's input, or else it takes `channels`. A grid that would not fit in `memory` GB is refused."""
    steps = preprocessing or Preprocessing()
    if mask is not None and is_array(mask) != is_array(image):
        raise InputError("the mask and the image must both be arrays or both be scans")
    if not is_array(image):
        channels = port.image_channels if port else channels
        return _from_scan(Path(str(image)), steps, None if mask is None else Path(str(mask)), channels, memory)
    if needless := sorted(steps.stated().keys() - {"spacing"}):
        raise InputError(f"an array is already the model's input, so it takes no {', '.join(needless)}; a scan does")
    truth = None if mask is None else as_labels(_load(mask, port))
    return Subject(_load(image, port), steps, mask=truth)


def is_flat(port: Port) -> bool:
    """Whether a model takes 2D images."""
    return len(port.dims) == 4


def is_array(source: Source) -> bool:
    return not isinstance(source, Path | str) or Path(source).suffix.lower() == ".npy"


def _load(source: Source, port: Port | None) -> np.ndarray:
    name, array = (str(source), read_array(source)) if isinstance(source, Path | str) else ("the image", source)
    array = np.asarray(array)
    if port and port.channels_last and array.ndim >= len(port.dims) - 1:
        first = 1 - len(port.dims)  # where the channels belong, counted from the end
        array = np.moveaxis(array, -1, first) if array.shape[-1] == port.channels != array.shape[first] else array
    return as_image(array, name, flat=port is not None and is_flat(port) and array.shape[1:-2] != (1,))


def _voxels(scan: itk.Image, path: Path) -> np.ndarray:
    array = itk.GetArrayFromImage(scan)
    return as_image(np.moveaxis(array, -1, 0) if array.ndim == 4 else array, str(path))


def _from_scan(path: Path, steps: Preprocessing, mask_path: Path | None, count: int | None, memory: float) -> Subject:
    notes: list[str] = []
    scan = read_scan(path, None if steps.channels else count, notes.append)
    stored_axes, scan = orientation_of(scan), turned(scan, steps.axes)
    channels, mask = _voxels(scan, path), None
    if steps.channels:
        if max(steps.channels) >= len(channels):
            raise InputError(f"channels names {max(steps.channels)}, but {path} has {len(channels)}, numbered from 0")
        channels = channels[list(steps.channels)]
    if mask_path:
        truth = read_scan(mask_path, on_note=notes.append, labels=True)
        mask = as_labels(_voxels(itk.Resample(truth, scan, interpolator=itk.sitkNearestNeighbor), mask_path))
        if not mask.any():
            raise InputError(f"{mask_path} marks no voxel inside {path}; is it that scan's mask?")
    placement = Placement.plan(scan, stored_axes, steps, mask)
    _check_fits(placement.size, len(channels), memory)
    image = np.stack([_preprocess(volume, steps, placement) for volume in channels])
    mask = None if mask is None else placement.to_model(mask, 0, smooth=False)
    return Subject(image, steps, placement, mask, tuple(notes))


def _check_fits(size: tuple[int, ...], channels: int, memory: float) -> None:
    """The least that any use needs: a clean and a perturbed float32 image, with a label and a verdict."""
    if (needed := math.prod(size) * (8 * channels + 2) / 1e9) > memory:
        raise InputError(
            f"a grid of {' x '.join(map(str, size))} voxels takes at least {needed:.3g} GB, and --memory is "
            f"{memory:g}; raise it, or give a smaller --size or a wider --spacing"
        )


def _preprocess(volume: np.ndarray, steps: Preprocessing, placement: Placement) -> np.ndarray:
    def resampled(values: np.ndarray) -> np.ndarray:
        values = scipy.ndimage.uniform_filter(values, steps.average) if steps.average > 1 else values
        return placement.to_model(values, placement.fill, smooth=True)

    volume = volume.astype(np.float32, copy=False)
    image = resampled(volume.clip(*steps.clip) if steps.clip else volume)
    if not steps.hounsfield:
        gain, offset = steps.gain_and_offset
        image *= gain
        image += offset
    elif steps.clip:
        # A voxel beyond the window gets its real value back, so that the clipping in the model meets it there.
        low, high = steps.clip
        rounding = 1e-6 * (high - low)
        np.copyto(image, resampled(volume), where=(image <= low + rounding) | (image >= high - rounding))
    return image
