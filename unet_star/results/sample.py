"""What the draws of an assessment showed. Its size does not grow with the voxels that they flip."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from unet_star.errors import InputError

FORMAT = 2  # the figures of format 1 end before the distances
PILOT_EVERY, LARGEST_PILOT = 5, 200
_FAR = 1e18  # for a margin that is not finite; differences of it still fit float32


def is_pilot(index: np.ndarray | int) -> np.ndarray:
    """The pilot is spread among the first draws, so that a run which is cut short has its share of both kinds."""
    return np.asarray((index % PILOT_EVERY == 0) & (index < PILOT_EVERY * LARGEST_PILOT))


def pilot_in(draws: int) -> int:
    return min(-(-draws // PILOT_EVERY), LARGEST_PILOT)


def draws_for(calibration: int) -> int:
    return calibration + min(-(-calibration // (PILOT_EVERY - 1)), LARGEST_PILOT)


@dataclass(frozen=True, eq=False)
class Draw:
    flips: np.ndarray  # flat positions
    broken: int  # how many of those had no finite score
    figures: np.ndarray  # [groups, figures]
    margins: np.ndarray | None  # [z, y, x], of a pilot draw


@dataclass(eq=False)
class Sample:
    """Draws 0 to `len - 1`, with none left out."""

    least: np.ndarray  # float32 [z, y, x], of the margins in the pilot and on the clean image
    most: np.ndarray
    times: np.ndarray  # uint32 [z, y, x], the draws that flipped each voxel
    flipped_by: np.ndarray  # int32 [z, y, x]: one of them, and of the pilot only if there is no other; or -1
    figures: list[np.ndarray] = field(default_factory=list)  # for each draw
    counts: list[tuple[int, int]] = field(default_factory=list)  # for each draw, its flipped and its broken voxels

    @classmethod
    def empty(cls, clean_margins: np.ndarray) -> "Sample":
        margins, shape = _finite(clean_margins), clean_margins.shape
        return cls(margins, margins.copy(), np.zeros(shape, np.uint32), np.full(shape, -1, np.int32))

    def __len__(self) -> int:
        return len(self.figures)

    @property
    def width(self) -> int | None:
        """How many figures each group has. Draws that join those of an earlier format keep no more than they."""
        return self.figures[0].shape[1] if self.figures else None

    def add(self, draw: Draw) -> None:
        index, times, by = len(self), self.times.reshape(-1), self.flipped_by.reshape(-1)
        times[draw.flips] += 1
        earlier = by[draw.flips]
        by[draw.flips[(earlier < 0) | (is_pilot(earlier) & ~is_pilot(index))]] = index
        if draw.margins is not None:
            margins = _finite(draw.margins)
            np.minimum(self.least, margins, out=self.least)
            np.maximum(self.most, margins, out=self.most)
        self.counts.append((len(draw.flips), draw.broken))
        self.figures.append(draw.figures[:, : self.width])

    def write(self, path: Path) -> None:
        np.savez(path, format=FORMAT, **vars(self))

    @classmethod
    def read(cls, path: Path) -> "Sample":
        with np.load(path) as stored:
            if stored["format"] not in (1, FORMAT):
                raise InputError(
                    f"{path} has format {stored['format']}; this version of unet-star reads 1 and {FORMAT}"
                )
            least, most, times, flipped_by = (stored[name] for name in ("least", "most", "times", "flipped_by"))
            counts = [(flips, broken) for flips, broken in stored["counts"].tolist()]
            return cls(least, most, times, flipped_by, list(stored["figures"]), counts)


def _finite(margins: np.ndarray) -> np.ndarray:
    return np.nan_to_num(margins.clip(-_FAR, _FAR).astype(np.float32, order="C"), copy=False, nan=-_FAR)
