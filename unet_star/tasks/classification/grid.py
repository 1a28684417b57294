"""The cells of `--splits`."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from specs.geometry import MovedSet
from specs.input_set import InputSet
from unet_star.errors import InputError

MOST_CELLS = 100_000  # for one image
Box = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True, eq=False)
class ParameterGrid:
    """An even grid of cells over the box of parameters."""

    splits: np.ndarray  # [parameters]; one whose range is 0 is not cut

    @classmethod
    def of(cls, images: InputSet, splits: int) -> "ParameterGrid":
        cut = images.effects > 0 if isinstance(images, MovedSet) else np.ones(images.parameters, bool)
        count = int(cut.sum())
        digits = count * math.log10(splits)
        if digits > math.log10(MOST_CELLS) + 1e-9:
            cells = f"{splits**count:,}" if digits < 16 else f"about 1e{digits:.0f}"
            raise InputError(
                f"--splits {splits} on {count} parameters is a grid of {cells} cells for each image, too large to "
                f"finish: the limit is {MOST_CELLS:,}; give fewer, or leave it out to split adaptively"
            )
        return cls(np.where(cut, splits if count else 1, 1))

    def cells(self, points: list[np.ndarray], margins: list[float]) -> np.ndarray:
        """The `[cells, parameters]` indices of all cells, first those near the points of least margin, as one failure
        ends the work."""
        cut = self.splits > 1
        cells = np.zeros((int(self.splits.prod()), len(cut)), int)
        if not cut.any():
            return cells
        cells[:, cut] = np.indices(self.splits[cut].tolist()).reshape(cut.sum(), -1).T
        _, nearest = KDTree(np.array(points)).query((cells + 0.5) / self.splits)
        return cells[np.argsort(np.array(margins)[nearest], kind="stable")]

    @property
    def side(self) -> int:
        return int(self.splits.max(initial=1))

    def block(self, cell: np.ndarray, size: int) -> Box:
        """The box around a cell when `size` cells along each parameter are taken together."""
        start = cell // size * size
        return tuple(start / self.splits), tuple(np.minimum(start + size, self.splits) / self.splits)
