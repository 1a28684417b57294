"""Noise without a bound. It has a distribution but no set, so it can be drawn and never enclosed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from specs.phrase import Phrase


@dataclass(frozen=True, eq=False)
class Noise:
    """Normal noise of deviation `sigma` on each voxel; with a `zero`, on both parts of a complex signal."""

    channels: slice
    sigma: float
    mixers: tuple[np.ndarray, ...] = ()  # along z, y and x: the square root of the correlation matrix
    zero: float | None = None  # the value of no signal, in a magnitude image

    def apply(self, image: np.ndarray, random: np.random.Generator) -> None:
        """Perturb a float64 image in place."""
        for volume in image[self.channels]:
            volume += self._field(volume.shape, random)
            if self.zero is not None:
                volume -= self.zero
                np.hypot(volume, self._field(volume.shape, random), out=volume)
                volume += self.zero

    def _field(self, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
        field = random.standard_normal(shape)
        for mixer in self.mixers:  # each contraction moves the first axis to the end
            field = np.tensordot(field, mixer, (0, 0))
        field *= self.sigma
        return field


def gaussian_noise(phrase: Phrase, image: np.ndarray, spacing: Sequence[float] | None) -> Noise:
    """With a length, white noise as a Gaussian filter of that deviation leaves it, scaled back to `sigma`."""
    phrase.expect("sigma", optional=["length", "channel"])
    lengths = phrase.lengths("length", spacing) if "length" in phrase.settings else (0.0,)
    mixers = tuple(map(_mixer, image.shape[1:], lengths)) if any(lengths) else ()
    return Noise(phrase.channels(len(image)), phrase.magnitude("sigma"), mixers)


def rician_noise(phrase: Phrase, image: np.ndarray, spacing: Sequence[float] | None) -> Noise:
    """The noise of a magnitude MR image."""
    phrase.expect("sigma", optional=["zero", "channel"])
    channels = phrase.channels(len(image))
    if "zero" not in phrase.settings and (least := image[channels].min()) < 0:
        raise phrase.error(f"a magnitude is never negative, but the image goes down to {least:g}; give zero=, the "
                           "value that stands for no signal")  # fmt: skip
    return Noise(channels, phrase.magnitude("sigma"), zero=phrase.number("zero") if "zero" in phrase.settings else 0.0)


def _mixer(voxels: int, length: float) -> np.ndarray:
    """A filter would have to invent the noise beyond the border. This is as strong there as anywhere else."""
    distance = np.subtract.outer(np.arange(voxels), np.arange(voxels))
    values, vectors = np.linalg.eigh(np.exp(-((distance / (2 * max(length, 1e-3))) ** 2)))
    return vectors * np.sqrt(values.clip(0)) @ vectors.T


UNBOUNDED: dict[str, Callable[[Phrase, np.ndarray, Sequence[float] | None], Noise]] = {
    "gaussian-noise": gaussian_noise,
    "rician-noise": rician_noise,
}
