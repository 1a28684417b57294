"""What the draws of an assessment showed. Its size does not grow with the voxels that they flip."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from unet_star.archive import save_arrays
from unet_star.errors import InputError
from unet_star.results.migrations import migrated_sample
from unet_star.study.measures import DICE

FORMAT = 3
PILOT_EVERY = 5
LARGEST_PILOT = 200
_FAR = 1e18  # for a margin that is not finite; differences of it still fit float32


def is_pilot(index: np.ndarray | int) -> np.ndarray:
    """Whether the draw with this index belongs to the pilot.

    The pilot is spread among the first draws, so that a run which is cut short has both pilot and calibration draws.
    """
    return np.asarray((index % PILOT_EVERY == 0) & (index < PILOT_EVERY * LARGEST_PILOT))


def pilot_in(draws: int) -> int:
    return min(-(-draws // PILOT_EVERY), LARGEST_PILOT)


def draws_for(calibration: int) -> int:
    return calibration + min(-(-calibration // (PILOT_EVERY - 1)), LARGEST_PILOT)


@dataclass(frozen=True, eq=False)
class Draw:
    """What one random input did to the segmentation."""

    flips: np.ndarray  # flat positions
    broken: int  # how many of the flipped voxels had no finite score
    figures: np.ndarray  # [structures, figures]
    margins: np.ndarray | None  # [z, y, x], of a pilot draw
    has_new_label: bool = False


@dataclass(eq=False)
class Sample:
    """The accumulated flips and figures of draws 0 to `len - 1`, with none left out."""

    times: np.ndarray  # uint32 [z, y, x], the draws that flipped each voxel
    flipped_by: np.ndarray  # int32 [z, y, x]: a draw that flipped the voxel, from the pilot only if no other did; or -1
    margins: np.ndarray | None  # float32 [2, z, y, x]: the least and the most in the pilot and on the clean image
    figures: list[np.ndarray] = field(default_factory=list)  # for each draw
    counts: list[tuple[int, int, int]] = field(default_factory=list)  # flipped voxels, broken ones, and a new label

    @classmethod
    def empty(cls, shape: tuple[int, ...], clean_margins: np.ndarray | None) -> "Sample":
        """A sample with no draws yet. Without `clean_margins` it has no pilot, and gives no envelope."""
        margins = None if clean_margins is None else np.stack([_finite(clean_margins)] * 2)
        return cls(np.zeros(shape, np.uint32), np.full(shape, -1, np.int32), margins)

    def __len__(self) -> int:
        return len(self.figures)

    @property
    def width(self) -> int | None:
        """How many figures each structure has. Earlier releases measured fewer."""
        return self.figures[0].shape[1] if self.figures else None

    def worst_draw(self, structure: int | slice = slice(None)) -> int:
        """The index of the draw with the least Dice of a structure, by default of any. Ties go to the draw with most
        flips."""
        return min(
            range(len(self)), key=lambda index: (self.figures[index][structure, DICE].min(), -self.counts[index][0])
        )

    def add(self, draw: Draw) -> None:
        index = len(self)
        times = self.times.reshape(-1)
        by = self.flipped_by.reshape(-1)
        times[draw.flips] += 1
        earlier = by[draw.flips]
        by[draw.flips[(earlier < 0) | (is_pilot(earlier) & ~is_pilot(index))]] = index
        if draw.margins is not None and self.margins is not None:
            margins = _finite(draw.margins)
            (least, most) = self.margins
            np.minimum(least, margins, out=least)
            np.maximum(most, margins, out=most)
        self.counts.append((len(draw.flips), draw.broken, int(draw.has_new_label)))
        self.figures.append(draw.figures)

    def write(self, path: Path) -> None:
        """Save the sample as an .npz file. Flip counts are stored only for the voxels that flipped."""
        flipped = np.flatnonzero(self.times)
        arrays = {"format": FORMAT, "shape": self.times.shape, "figures": self.figures, "counts": self.counts}
        arrays |= {"flipped": flipped, "times": self.times.flat[flipped], "flipped_by": self.flipped_by.flat[flipped]}
        if self.margins is not None:
            arrays["margins"] = self.margins
        save_arrays(path, **{name: np.asarray(value) for name, value in arrays.items()})

    @classmethod
    def read(cls, path: Path) -> "Sample":
        with np.load(path) as file:
            if not 1 <= file["format"] <= FORMAT:
                raise InputError(f"{path} has format {file['format']}; this version of unet-star reads 1 to {FORMAT}")
            stored = migrated_sample(dict(file))
        sample = cls.empty(tuple(stored["shape"]), None)
        sample.times.flat[stored["flipped"]] = stored["times"]
        sample.flipped_by.flat[stored["flipped"]] = stored["flipped_by"]
        sample.margins = stored.get("margins")
        sample.figures = list(stored["figures"])
        sample.counts = [(flips, broken, new) for flips, broken, new in stored["counts"].tolist()]
        return sample


def _finite(margins: np.ndarray) -> np.ndarray:
    return np.nan_to_num(margins.clip(-_FAR, _FAR).astype(np.float32, order="C"), copy=False, nan=-_FAR)
