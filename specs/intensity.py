"""The scanner artefacts that change intensities. Each turns its phrase and the clean image into a step."""

from collections.abc import Callable

import numpy as np

from specs.phrase import Phrase
from specs.steps import FieldStep, Step, VoxelStep


def darkening(phrase: Phrase, image: np.ndarray) -> Step:
    """Each voxel `v` above the threshold takes any value from 0 to `eps * v`."""
    phrase.expect("threshold", "eps", optional=["channel"])
    threshold, eps = np.float64(phrase.number("threshold")), phrase.magnitude("eps")
    channels = phrase.channels(len(image))
    planes = (plane for volume in image[channels] for plane in volume)  # so that no mask of the volume is built
    first, area = channels.start * image[0].size, image[0, 0].size
    bright = np.concatenate([first + i * area + np.flatnonzero(plane > threshold) for i, plane in enumerate(planes)])
    span = eps * image[np.unravel_index(bright, image.shape)].astype(np.float64)
    return _voxel_step(image, bright, 0.0, span, overwrites=True)


def patch(phrase: Phrase, image: np.ndarray) -> Step:
    """Each voxel of a cube, or of a square in a 2D image, takes any value from `low` to `high`."""
    phrase.expect("corner", "size", "low", "high", optional=["channel"])
    corner = phrase.integers("corner", *((2, 3) if image.shape[1] == 1 else (3,)))
    (size,), (low, high) = phrase.integers("size", 1), phrase.interval()
    if size < 0:
        raise phrase.error(f"size must not be negative, found {size}")
    extent = image.shape[-len(corner) :]
    if any(start < 0 or start + size > length for start, length in zip(corner, extent, strict=True)):
        volume = " x ".join(map(str, extent))
        raise phrase.error(f"corner={phrase.settings['corner']} size={size} reaches outside the volume of {volume}")
    channels = np.arange(len(image))[phrase.channels(len(image))]
    cube = np.ix_(channels, *(np.arange(start, start + size) for start in corner))
    index = np.ravel_multi_index(cube, (len(image), *extent)).ravel()
    return _voxel_step(image, index, low, high - low, overwrites=True)


def noise(phrase: Phrase, image: np.ndarray) -> Step:
    """Each voxel moves by up to `eps`."""
    phrase.expect("eps", optional=["channel"])
    eps, channels = phrase.magnitude("eps"), phrase.channels(len(image))
    index = np.arange(channels.start * image[0].size, channels.stop * image[0].size if eps else 0)
    return _voxel_step(image, index, -eps, 2 * eps, overwrites=False)


def beam_hardening(phrase: Phrase, image: np.ndarray) -> Step:
    """One multiple of a cone, 1 at each slice's centre and 0 on its inscribed ellipse, is subtracted."""
    phrase.expect("low", "high", optional=["slices", "channel"])
    channels, depth, height, width = image.shape
    slices = phrase.integers("slices", 1, 2) if "slices" in phrase.settings else [0, depth - 1]
    first, last = slices[0], slices[-1]
    if first > last:
        raise phrase.error(f"slices={first},{last} has its first slice after its last")
    if first < 0 or last >= depth:
        raise phrase.error(f"slices={first},{last} reaches outside the volume, whose slices are 0 to {depth - 1}")
    radius = np.hypot(np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width))
    pattern = np.zeros((channels, 1, height, width))
    pattern[phrase.channels(channels)] = -np.maximum(0, 1 - radius)
    window = slice(first, last + 1), slice(0, height), slice(0, width)
    return FieldStep(image.shape, window, pattern, *phrase.interval())


def offset(phrase: Phrase, image: np.ndarray) -> Step:
    """One number is added to every voxel."""
    phrase.expect("low", "high", optional=["channel"])
    pattern = np.zeros((len(image), 1, 1, 1))
    pattern[phrase.channels(len(image))] = 1
    z, y, x = (slice(0, length) for length in image.shape[1:])
    return FieldStep(image.shape, (z, y, x), pattern, *phrase.interval())


def _voxel_step(
    image: np.ndarray, touched: np.ndarray, base: float, span: np.ndarray | float, overwrites: bool
) -> Step:
    """A voxel that is left with a single value gets no parameter."""
    span = np.broadcast_to(span, touched.shape)
    moving = slice(None) if span.all() else span != 0
    return VoxelStep(image.shape, touched, base, touched[moving], span[moving], overwrites)


INTENSITY: dict[str, Callable[[Phrase, np.ndarray], Step]] = {
    "darkening": darkening,
    "patch": patch,
    "beam-hardening": beam_hardening,
    "noise": noise,
    "offset": offset,
}
