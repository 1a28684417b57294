"""Artefacts of the acquisition that are random: a CT's lower dose, and motion while an MR scanner fills k-space."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import scipy

from specs.families.registry import CleanImage, family
from specs.phrase import Phrase

DIRECTIONS = 12  # the number of ray directions, over half a turn
COARSE = 48  # cells along a slice's longer side, on which attenuation is summed
WATER = 0.019  # attenuation per mm, at about 70 keV
BODY = -500  # HU; what lies above is the patient
USUAL_WIDTH = 350  # the width in mm that is assumed for a slice whose spacing is not known
MOST_ATTENUATION = 9.0  # about half a metre of water; the rays behind metal would otherwise carry all the noise
MOST_MOVEMENTS = 16


@dataclass(frozen=True, eq=False)
class ProjectionNoise:
    """Normal noise with the local spectrum of filtered back projection.

    A ray's variance grows as the exponential of its attenuation, and back projection smears its noise along it. So the
    rays of one direction fill one wedge of a slice's spectrum, which is weighted by the ray through each voxel.
    """

    channels: slice
    wedges: np.ndarray  # [direction, y, x // 2 + 1]: amplitudes that give white noise a variance of 1 in all
    deviations: np.ndarray  # [chosen channel, z, direction, coarse y, coarse x]
    to_rows: np.ndarray  # [y, coarse y]
    to_columns: np.ndarray  # [x, coarse x]

    parameters = 0
    has_range = False

    @property
    def is_noisy(self) -> bool:
        return bool(self.deviations.any())

    def draw(self, image: np.ndarray, point: np.ndarray, random: np.random.Generator) -> None:
        for volume, deviations in zip(image[self.channels], self.deviations, strict=True):
            for plane, coarse in zip(volume, deviations, strict=True):
                spectrum = scipy.fft.rfft2(random.standard_normal(plane.shape, np.float32))
                parts = scipy.fft.irfft2(self.wedges * spectrum, plane.shape)
                plane += np.einsum("dyx,dyx->yx", parts, self.to_rows @ coarse @ self.to_columns.T)


@family(
    "low-dose share=Q sigma=S",
    example="share=0.25 sigma=20",
    usual="Half the dose: simulation matches real scans from 10 to 80% [7]. Measure `S` in an even organ.",
    unprovable="it has no bound, so nothing holds for every input",
)
def low_dose(phrase: Phrase, clean: CleanImage) -> ProjectionNoise:
    """Adds what a CT with the noise `S` gains at the share `Q` of its dose: noise of deviation `S·√(1/Q − 1)`.

    It is correlated, and streaked along the rays that are attenuated most, as in filtered back projection.
    """
    share = phrase.number("share")
    if not 0 < share <= 1:
        raise phrase.error(f"share must be above 0 and at most 1, as in 0.25; found {phrase.settings['share']}")
    sigma = phrase.magnitude("sigma") * math.sqrt(1 / share - 1)
    shape = clean.image.shape[2:]
    if min(shape) < 4:
        raise phrase.error("it needs slices of at least 4 x 4 voxels")
    pixel = np.array(clean.spacing[1:] if clean.spacing else [USUAL_WIDTH / max(shape)] * 2)
    extent = pixel * shape
    cell = max(extent.max() / COARSE, pixel.max())
    cells = np.maximum(np.rint(extent / cell), 1).astype(int)
    to_rows, to_columns = map(_enlarging, cells, shape)
    coarse = np.array(
        [
            [(to_rows / to_rows.sum(0)).T @ plane @ (to_columns / to_columns.sum(0)) for plane in volume]
            for volume in clean.image[clean.channels(phrase)]
        ]
    )
    wedges, shares = _wedges(shape, pixel)
    deviations = sigma * np.sqrt(_ray_variances(coarse, extent / cells, shares))
    with np.errstate(over="ignore"):
        return ProjectionNoise(clean.channels(phrase), wedges, deviations.astype(np.float32), to_rows, to_columns)


def _enlarging(cells: int, voxels: int) -> np.ndarray:
    """The `[voxels, cells]` matrix of linear interpolation from a coarse grid to a fine one over the same extent."""
    places = (np.arange(voxels) + 0.5) * cells / voxels - 0.5
    return np.column_stack([np.interp(places, range(cells), unit) for unit in np.eye(cells)]).astype(np.float32)


def _wedges(shape: tuple[int, ...], pixel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The noise spectrum of a ramp filter with a cosine window, cut into one wedge for each direction of the rays.

    Returns each wedge's amplitudes, and its share of the variance.
    """
    along_y = np.fft.fftfreq(shape[0], pixel[0])[:, None]
    along_x = np.fft.fftfreq(shape[1], pixel[1])
    frequency = np.hypot(along_y, along_x) * 2 * pixel.max()  # 1 at the Nyquist limit
    power = frequency * np.cos(np.pi / 2 * frequency) ** 2 * (frequency < 1)
    power /= power.mean()
    direction = np.rint(np.arctan2(along_y, along_x) / np.pi * DIRECTIONS) % DIRECTIONS
    parts = power * (direction == np.arange(DIRECTIONS)[:, None, None])
    return np.sqrt(parts[..., : shape[1] // 2 + 1]).astype(np.float32), parts.mean((1, 2))


def _ray_variances(hounsfield: np.ndarray, cell: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The noise variance of the ray through each cell, as `[channel, z, direction, y, x]`.

    It is scaled so that each slice's mean over the body is 1.
    """
    attenuation = WATER * (1 + hounsfield / 1000).clip(0) * cell.prod()
    flat = attenuation.reshape(*attenuation.shape[:2], -1)
    y, x = np.indices(attenuation.shape[2:]).reshape(2, -1) * cell[:, None]
    variances = []
    for angle in np.arange(DIRECTIONS) * np.pi / DIRECTIONS:
        detector = (y * math.sin(angle) + x * math.cos(angle)) / cell.max()
        detector -= detector.min()
        to_detector = (1 - np.abs(detector[:, None] - np.arange(detector.max() + 1))).clip(0)
        sums = flat @ to_detector @ to_detector.T / cell.max()
        variances.append(np.exp(sums.clip(max=MOST_ATTENUATION)).reshape(attenuation.shape))
    stacked = np.stack(variances, 2)
    is_body = (hounsfield > BODY) | (hounsfield <= BODY).all((2, 3), keepdims=True)
    in_all = np.tensordot(stacked, shares, (2, 0))
    return stacked / in_all.mean((2, 3), where=is_body)[:, :, None, None, None]


@dataclass(frozen=True, eq=False)
class KSpaceMotion:
    """MR motion artefacts: the lines of k-space are taken from the image in several random poses.

    The centre of k-space has the clean pose, so the labels do not move.
    """

    channels: slice
    shift: tuple[float, ...]  # the largest shift, in voxels along z, y and x
    angle: float  # the largest rotation, in radians about z
    aspect: float  # a voxel's y side over its x side
    movements: int
    axis: int  # of the phase encoding
    zero: np.ndarray  # [chosen channels]

    parameters = 0
    has_range = False

    @property
    def is_noisy(self) -> bool:
        return bool(any(self.shift) or self.angle)

    def draw(self, image: np.ndarray, point: np.ndarray, random: np.random.Generator) -> None:
        lines = image.shape[1 + self.axis]
        cuts = [0, *np.sort(random.integers(1, lines, self.movements)).tolist(), lines]
        runs = [(start, stop) for start, stop in itertools.pairwise(cuts) if not start <= lines // 2 < stop]
        poses = random.uniform(-1, 1, (len(runs), 4))
        for volume, zero in zip(image[self.channels], self.zero, strict=True):
            signal = (volume - zero).astype(np.float32)
            spectrum = scipy.fft.fft(signal, axis=self.axis)
            for (start, stop), pose in zip(runs, poses, strict=True):
                acquired = (slice(None),) * self.axis + (np.arange(start, stop) - lines // 2,)
                spectrum[acquired] = scipy.fft.fft(self._posed(signal, pose), axis=self.axis)[acquired]
            np.abs(scipy.fft.ifft(spectrum, axis=self.axis, overwrite_x=True), out=volume)
            volume += zero

    def _posed(self, signal: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """The signal rotated about its centre and shifted.

        `pose` holds the z, y, x shifts and the angle, each from -1 to 1.
        """
        cosine = math.cos(pose[3] * self.angle)
        sine = math.sin(pose[3] * self.angle)
        turn = np.array([[1, 0, 0], [0, cosine, sine / self.aspect], [0, -sine * self.aspect, cosine]])
        centre = (np.array(signal.shape) - 1) / 2
        offset = centre - turn @ centre - pose[:3] * self.shift
        return scipy.ndimage.affine_transform(signal, turn, offset, order=1, mode="nearest")


@family(
    "kspace-motion shift=L [angle=D] [count=N] [axis=z|y|x] [zero=V]",
    example="shift=9 angle=10 count=16 zero=min",
    usual="0.5 mm: above that mean displacement, most of a study's brain scans were not diagnostic [8].",
    unprovable="the times of the movements change which lines they spoil, so it has no generators",
)
def kspace_motion(phrase: Phrase, clean: CleanImage) -> KSpaceMotion:
    """The patient moves `N` times (default 1) while k-space is filled along the phase-encoding axis, `y` by default.

    Each pose is within `L` along each axis, and `D` degrees about z, of the one at the centre of k-space.
    """
    axis = clean.axis(phrase, "y")
    if clean.image.shape[1 + axis] < 2:
        raise phrase.error(f"the image has a single line along {'zyx'[axis]}")
    angle = phrase.magnitude("angle") if "angle" in phrase.settings else 0.0
    return KSpaceMotion(
        channels=clean.channels(phrase),
        shift=phrase.lengths("shift", clean.spacing, 1, 3),
        angle=math.radians(angle),
        aspect=clean.spacing[1] / clean.spacing[2] if clean.spacing else 1.0,
        movements=phrase.count("count", MOST_MOVEMENTS),
        axis=axis,
        zero=clean.no_signal(phrase),
    )
