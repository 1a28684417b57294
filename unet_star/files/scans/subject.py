"""From an array or a scan, with its ground truth, to the image that is perturbed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import scipy

from onnx_ops.lowering.ports import Port
from unet_star.errors import InputError
from unet_star.files.scans.arrays import as_image, as_labels, read_array
from unet_star.files.scans.contours.structures import MaskMap
from unet_star.files.scans.fields import read_field
from unet_star.files.scans.formats import read_volume
from unet_star.files.scans.hounsfield import is_hounsfield_scan, looks_like_hounsfield
from unet_star.files.scans.masks import read_mask, relabelled
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.sources import Source, is_array, name_of
from unet_star.files.scans.squaring import is_square, mended, squared
from unet_star.files.scans.volume import ScanVolume, turned

__all__ = ["Source", "Subject", "is_array", "is_flat", "is_in_hounsfield", "read_subject"]


@dataclass(frozen=True, eq=False)
class Subject:
    """One scan as the model takes it, with its geometry, ground truth and region."""

    image: np.ndarray  # [channel, z, y, x], in the units of the perturbations
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    placement: Placement | None = None  # None for an array
    mask: np.ndarray | None = None  # uint8 [z, y, x], the ground truth on the model's grid
    notes: tuple[str, ...] = ()  # what had to be decided or changed to read the files
    asked: np.ndarray | None = None  # bool [z, y, x] of the output: the region that the question is limited to
    fields: dict[str, np.ndarray] = field(default_factory=dict)  # by the names that perturbations give their files
    truth: np.ndarray | None = None  # uint8 [z, y, x], the whole ground truth on the turned scan's grid, or the array
    structures: dict[int, str] = field(default_factory=dict)  # the names in a mask that has any, by the model's labels
    underlay: Underlay | None = None  # what masks and regions are laid over; None for an array or a stored subject
    is_ct: bool | None = None  # whether the scan's values are HU; None for an array or a stored subject

    def read_field(self, name: str) -> np.ndarray:
        """The field that a perturbation's file holds, on the image's grid. It is read once, so a whole run is about one
        artefact."""
        if name not in self.fields:
            self.fields[name] = read_field(name, self.placement, self.preprocessing.average, self.underlay)
        return self.fields[name]

    @property
    def spacing(self) -> tuple[float, ...] | None:
        return self.placement.spacing if self.placement else self.preprocessing.spacing

    @property
    def axes(self) -> str:
        """The image's orientation, for pictures. An array's is unknown: y is drawn upwards in a volume, and downwards
        in 2D."""
        return self.placement.axes if self.placement else "SAL" if self.image.shape[1] > 1 else "SPL"

    def inside(self, volume: np.ndarray) -> np.ndarray:
        """The volume with 0 at every voxel outside the region that is asked about."""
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
    as_stored: bool = False,
    names: Sequence[str] = (),
    mask_map: MaskMap | None = None,
) -> Subject:
    """Read an image and its mask, and take both to the model's grid.

    `port` is the model's input, or else it takes `channels`. A grid that would not fit in `memory` GB is refused. A
    tilted or unevenly spaced scan is resampled to a square grid, unless it is asked for `as_stored`, or by its
    stored axes and no spacing. A mask's structures are matched to `names`, those of the model's labels 1, 2 and on,
    where `mask_map` does not say otherwise.
    """
    steps = preprocessing or Preprocessing()
    if mask is not None and is_array(mask) != is_array(image):
        raise InputError("the mask and the image must both be arrays or both be scans")
    if mask_map and mask is None:
        raise InputError("--mask-map needs a mask")
    if is_array(image):
        steps = _steps_of_array(steps)
        labels = (
            None
            if mask is None
            else relabelled(as_labels(_load(mask, port, "the mask")), names, mask_map, "the mask").labels
        )
        return Subject(_load(image, port, "the image"), steps, mask=labels, truth=labels)
    steps = steps.with_units_settled()
    name = name_of(image)
    stored = _chosen_channels(image, steps.channels, port.image_channels if port else channels)
    if not (stored.grid.is_oriented or steps.axes == "stored"):
        raise InputError(f"{name} states no orientation, so it cannot be turned to {steps.axes}; give --axes stored")
    is_kept = as_stored or is_square(stored.grid) or (steps.axes == "stored" and not steps.spacing)
    scan = replace(stored, grid=mended(stored.grid)) if is_kept else squared(stored, name, labels=False)
    axes = scan.grid.axes if steps.axes == "stored" else steps.axes
    underlay = Underlay(stored.grid, None if is_kept else scan.grid, axes, stored.dicom)
    truth = None if mask is None else read_mask(mask, underlay, names, mask_map)
    placement = Placement.plan(scan, axes, steps, truth.labels if truth else None)
    _check_fits(placement.size, len(scan.voxels), memory)
    volumes = [_preprocess(volume, steps, placement) for volume in turned(scan.voxels, scan.grid.axes, axes)]
    subject = Subject(
        image=np.stack(volumes) if len(volumes) > 1 else volumes[0][None],
        preprocessing=steps,
        placement=placement,
        notes=tuple(f"{name} {note}." for note in scan.notes),
        underlay=underlay,
        is_ct=is_hounsfield_scan(stored),
    )
    if not truth:
        return subject
    on_model = np.ascontiguousarray(placement.to_model(truth.labels, 0, smooth=False))
    return replace(
        subject, mask=on_model, truth=truth.labels, structures=truth.structures, notes=subject.notes + truth.notes
    )


def is_in_hounsfield(subject: Subject) -> bool:
    """Whether the values that get perturbed are Hounsfield units, as far as the header and the values can tell."""
    steps = subject.preprocessing
    if not steps.hounsfield and steps.gain_and_offset != (1, 0):
        return False
    return looks_like_hounsfield(subject.image) if subject.is_ct is None else subject.is_ct


def is_flat(port: Port) -> bool:
    """Whether a model takes 2D images."""
    return len(port.dims) == 4


def _steps_of_array(steps: Preprocessing) -> Preprocessing:
    if steps.hounsfield is False:
        steps = replace(steps, hounsfield=None)  # an array is in the model's units anyway
    if needless := sorted(steps.stated().keys() - {"spacing"}):
        raise InputError(f"an array is already the model's input, so it takes no {', '.join(needless)}; a scan does")
    return steps


def _load(source: Source, port: Port | None, role: str) -> np.ndarray:
    array = read_array(source) if isinstance(source, Path | str) else np.asarray(source)
    if port and port.channels_last and array.ndim >= len(port.dims) - 1:
        first = 1 - len(port.dims)  # where the channels belong, counted from the end
        array = np.moveaxis(array, -1, first) if array.shape[-1] == port.channels != array.shape[first] else array
    return as_image(array, name_of(source, role), flat=port is not None and is_flat(port) and array.shape[1:-2] != (1,))


def _chosen_channels(image: Source, chosen: tuple[int, ...] | None, count: int | None) -> ScanVolume:
    scan = read_volume(image, None if chosen else count)
    if not chosen:
        return scan
    if max(chosen) >= len(scan.voxels):
        raise InputError(f"channels names {max(chosen)}, but {name_of(image)} has {len(scan.voxels)}, numbered from 0")
    return replace(scan, voxels=scan.voxels[list(chosen)])


def _check_fits(size: tuple[int, ...], channels: int, memory: float) -> None:
    """Refuse a grid for which `memory` GB cannot hold a clean and a perturbed float32 image, a label and a verdict."""
    if (needed := math.prod(size) * (8 * channels + 2) / 1e9) > memory:
        raise InputError(
            f"a grid of {' x '.join(map(str, size))} voxels takes at least {needed:.3g} GB, and --memory is "
            f"{memory:g}; raise it, or give a smaller --size or a wider --spacing"
        )


def _preprocess(volume: np.ndarray, steps: Preprocessing, placement: Placement) -> np.ndarray:
    def resampled(values: np.ndarray) -> np.ndarray:
        values = scipy.ndimage.uniform_filter(values, steps.average) if steps.average > 1 else values
        return np.ascontiguousarray(placement.to_model(values, placement.fill, smooth=True))

    volume = volume.astype(np.float32, copy=False)
    image = resampled(volume.clip(*steps.clip) if steps.clip else volume)
    gain, offset = steps.gain_and_offset
    if not steps.hounsfield and (gain, offset) != (1, 0):
        image *= gain
        image += offset
    elif steps.hounsfield and steps.clip:
        # A voxel beyond the window gets its real value back, so that the clipping in the model meets it there.
        low, high = steps.clip
        rounding = 1e-6 * (high - low)
        np.copyto(image, resampled(volume), where=(image <= low + rounding) | (image >= high - rounding))
    return image
