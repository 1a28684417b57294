"""Labelled images for a classifier, as an `.npz` file."""

import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.arrays import as_image

Dataset = Path | str | Mapping[str, np.ndarray]
LARGEST = 2**32  # the most bytes of a data set, once unpacked
KEYS = ("images", "labels")


def read_dataset(source: Dataset, count: int | None = None) -> tuple[list[np.ndarray], list[int]]:
    """The first `count` images, each `[channel, z, y, x]` with bytes divided by 255, and their labels."""
    name, arrays = ("the data", source) if isinstance(source, Mapping) else (Path(source).name, _read_arrays(source))
    if missing := [key for key in KEYS if key not in arrays]:
        raise InputError(f"{name} has no array named {missing[0]!r}; it needs 'images' and 'labels'")
    images, labels = (np.asarray(arrays[key]) for key in KEYS)
    if not 3 <= images.ndim <= 5 or not len(images):
        raise InputError(f"{name}: images has shape {images.shape}; give one or more, as (image, channel, y, x)")
    if labels.shape not in ((len(images),), (len(images), 1)):
        raise InputError(f"{name} has {len(images)} images, but labels of shape {labels.shape}; give one number each")
    if labels.dtype.kind not in "buif" or not (np.isfinite(labels) & (labels == labels.round())).all():
        raise InputError(f"{name}: labels must be whole numbers")
    if images.dtype.kind in "ui" and images.dtype != np.uint8:
        raise InputError(f"{name}: images holds {images.dtype}; give uint8, which is divided by 255, or floating point")
    scale = 255 if images.dtype == np.uint8 else 1
    checked = [as_image(one, f"image {i} of {name}", flat=images.ndim < 5) for i, one in enumerate(images[:count])]
    return [one.astype(np.float64) / scale for one in checked], [int(label) for label in labels.ravel()[:count]]


def _read_arrays(path: Path | str) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(entry.file_size for entry in archive.infolist())
        if size <= LARGEST:
            with np.load(path, allow_pickle=False) as arrays:
                return {key: arrays[key] for key in KEYS if key in arrays}
    except (ValueError, SyntaxError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{Path(path).name} is not an .npz file of numbers: {error}") from error
    raise InputError(
        f"{Path(path).name} unpacks to {math.ceil(size / 2**30)} GiB, and the limit is {LARGEST // 2**30} GiB"
    )
