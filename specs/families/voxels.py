"""Families with one parameter for each voxel that they touch."""

import numpy as np

from specs.families.registry import CleanImage, family
from specs.phrase import Phrase
from specs.steps import ArtefactStep, VoxelStep


@family("darkening threshold=T eps=E", example="threshold=250 eps=0.2")
def darkening(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """Each voxel `v > T` takes any value from 0 to `E·v`."""
    threshold = np.float64(phrase.number("threshold"))
    eps = phrase.magnitude("eps")
    image = clean.image
    channels = clean.channels(phrase)
    planes = (plane for volume in image[channels] for plane in volume)  # so that no mask of the volume is built
    first = channels.start * image[0].size
    area = image[0, 0].size
    bright = np.concatenate([first + i * area + np.flatnonzero(plane > threshold) for i, plane in enumerate(planes)])
    span = eps * image[np.unravel_index(bright, image.shape)].astype(np.float64)
    return _voxel_step(image, bright, 0.0, span, overwrites=True)


@family("patch corner=Z,Y,X size=N low=A high=B", example="corner=44,80 size=14 low=0 high=300")
def patch(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """Each voxel of the `N³` cube takes any value from `A` to `B`. A 2D image takes `corner=Y,X` and gets a square."""
    image = clean.image
    low, high = phrase.interval()
    corner = phrase.integers("corner", *((2, 3) if image.shape[1] == 1 else (3,)))
    sides = phrase.voxels("size", clean.spacing)[-len(corner) :]
    extent = image.shape[-len(corner) :]
    if any(start < 0 or start + side > length for start, side, length in zip(corner, sides, extent, strict=True)):
        cube = "corner={corner} size={size}".format_map(phrase.settings)
        volume = " x ".join(map(str, extent))
        raise phrase.error(f"{cube} reaches outside the volume of {volume}")
    spans = (np.arange(start, start + side) for start, side in zip(corner, sides, strict=True))
    index = np.ravel_multi_index(np.ix_(np.arange(len(image))[clean.channels(phrase)], *spans), (len(image), *extent))
    return _voxel_step(image, index.ravel(), low, high - low, overwrites=True)


@family("noise eps=E", example="eps=60")
def noise(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """Each voxel moves by up to `E`."""
    image = clean.image
    eps = phrase.magnitude("eps")
    channels = clean.channels(phrase)
    index = np.arange(channels.start * image[0].size, channels.stop * image[0].size if eps else 0)
    return _voxel_step(image, index, -eps, 2 * eps, overwrites=False)


def _voxel_step(
    image: np.ndarray, touched: np.ndarray, base: float, span: np.ndarray | float, overwrites: bool
) -> ArtefactStep:
    """The step that sets or shifts the `touched` voxels by `base`, with a parameter for each whose `span` is not 0."""
    span = np.broadcast_to(span, touched.shape)
    moving = slice(None) if span.all() else span != 0
    return VoxelStep(image.shape, touched, base, touched[moving], span[moving], overwrites)
