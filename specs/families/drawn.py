"""Families that have a distribution but no enclosure, so they can be drawn and never proved."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from specs.families.registry import CleanImage, family
from specs.phrase import Phrase

BRIGHT = 99  # the percentile that stands for the brightest tissue
_UNBOUNDED = "it has no bound, so nothing holds for every input"


@dataclass(frozen=True, eq=False)
class Noise:
    """Normal noise of deviation `sigma` on each voxel; with a `zero`, on both parts of a complex signal."""

    channels: slice
    sigma: np.ndarray  # [chosen channels]
    mixers: tuple[np.ndarray, ...] = ()  # along z, y and x: the square root of the correlation matrix
    zero: np.ndarray | None = None  # [chosen channels], the value of no signal in a magnitude image

    parameters = 0
    has_range = False

    @property
    def is_noisy(self) -> bool:
        return bool(self.sigma.any())

    def draw(self, image: np.ndarray, point: np.ndarray, random: np.random.Generator) -> None:
        for channel, volume in enumerate(image[self.channels]):
            for plane, noise in zip(volume, self._planes(volume.shape, self.sigma[channel], random), strict=True):
                plane += noise
            if self.zero is not None:
                for plane, noise in zip(volume, self._planes(volume.shape, self.sigma[channel], random), strict=True):
                    plane[...] = np.hypot(plane - self.zero[channel], noise) + self.zero[channel]

    def _planes(self, shape: tuple[int, ...], sigma: float, random: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield one volume of normal noise, slice by slice. Only correlated noise is ever held whole."""
        if not self.mixers:
            return (sigma * random.standard_normal(shape[1:]) for _ in range(shape[0]))
        field = random.standard_normal(shape)
        for mixer in self.mixers:  # each contraction moves the first axis to the end
            field = np.tensordot(field, mixer, (0, 0))
        return (sigma * plane for plane in field)


@family(
    "gaussian-noise sigma=S [length=L]",
    example="sigma=30 length=1",
    usual="Small liver lesions stay visible in CT up to about 15 HU [5].",
    unprovable=_UNBOUNDED,
)
def gaussian_noise(phrase: Phrase, clean: CleanImage) -> Noise:
    """Adds normal noise of deviation `S` to each voxel, independently.

    With `L`, voxels `d` apart have the correlation `exp(−d²/4L²)`, as after a Gaussian filter of deviation `L`.
    """
    lengths = phrase.lengths("length", clean.spacing) if "length" in phrase.settings else (0.0,)
    mixers = tuple(map(_mixer, clean.image.shape[1:], lengths)) if any(lengths) else ()
    return Noise(clean.channels(phrase), _sigmas(phrase, clean), mixers)


@family(
    "rician-noise sigma=S [zero=V]",
    example="sigma=40 zero=min",
    usual="A few percent of the brightest tissue [2], as in `sigma=3%`",
    unprovable=_UNBOUNDED,
)
def rician_noise(phrase: Phrase, clean: CleanImage) -> Noise:
    """`V + hypot(image − V + n₁, n₂)` for two such independent noises: a magnitude MR image's.

    An image with negative values must state `V`.
    """
    return Noise(clean.channels(phrase), _sigmas(phrase, clean), zero=clean.no_signal(phrase))


def _sigmas(phrase: Phrase, clean: CleanImage) -> np.ndarray:
    """The noise's standard deviation in each chosen channel, from `sigma=`.

    A percentage is of the span from the channel's least value to its brightest tissue.
    """
    volumes = clean.image[clean.channels(phrase)]
    (size,) = phrase.without("sigma", "%").magnitudes("sigma", 1)
    if not phrase.settings["sigma"].endswith("%"):
        return np.full(len(volumes), size)
    return size / 100 * np.array([float(np.percentile(one, BRIGHT)) - float(one.min()) for one in volumes])


def _mixer(voxels: int, length: float) -> np.ndarray:
    """The matrix that gives white noise along one axis a Gaussian correlation of this `length`.

    It is the square root of the correlation matrix, so unlike a filter it keeps the variance at the border.
    """
    distance = np.subtract.outer(np.arange(voxels), np.arange(voxels))
    values, vectors = np.linalg.eigh(np.exp(-((distance / (2 * max(length, 1e-3))) ** 2)))
    return vectors * np.sqrt(values.clip(0)) @ vectors.T
