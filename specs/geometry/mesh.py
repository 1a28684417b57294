"""A set of images as the interpolation of a few of them, with a proved error. Every enclosure is read off one."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from specs.input_set import Enclosure, Fields, Voxels
from unet_star import rounding


@dataclass(frozen=True, eq=False)
class Mesh:
    """A set of images, given by those at a grid of nodes in a box of parameters, and by bounds on the error between.

    The image of any point of the box is the sum of
    - the multilinear interpolation of the nodes around it,
    - the `Voxels` among `parameters`, each at its own parameter's value,
    - the `shared` errors, each times some number in `[-1, 1]`, and
    - an error from `below` to `above` in each voxel.

    The interpolation is an average of nodes whose parameters average to the point. So a bound that is linear in the
    image and the parameters, and holds at the nodes, holds for the interpolation throughout the box.
    """

    values: np.ndarray  # [nodes, channel, z, y, x], the grid of the knots in C order
    parameters: tuple[np.ndarray | Voxels, ...]  # in order: one parameter's knots, or a run of one-voxel parameters
    shared: np.ndarray  # [errors, channel, z, y, x]
    below: np.ndarray  # the least interpolation error, [channel, z, y, x]; at most 0
    above: np.ndarray  # the largest interpolation error; at least 0

    @classmethod
    def of(cls, image: np.ndarray) -> "Mesh":
        return cls(image[None], (), np.zeros((0, *image.shape)), np.zeros(image.shape), np.zeros(image.shape))

    @property
    def knots(self) -> list[np.ndarray]:
        return [knots for knots in self.parameters if isinstance(knots, np.ndarray)]

    def places(self) -> np.ndarray:
        """The nodes' coordinates, `[nodes, parameters with knots]`, scaled to `[-1, 1]`. A lone knot is at 0."""
        scaled = [np.interp(knots, knots[[0, -1]], [-1, 1]) * (len(knots) > 1) for knots in self.knots]
        return np.stack(np.meshgrid(*scaled, indexing="ij"), -1).reshape(len(self.values), -1)

    def tolerance(self) -> float:
        return rounding.MESH_SHARE * float(max(self.values.max(), -self.values.min()))

    def voxel_spread(self) -> np.ndarray:
        """How far the one-voxel parameters can move each voxel."""
        spread = np.zeros(self.below.size)
        for term in self.parameters:
            if isinstance(term, Voxels):
                spread += np.bincount(term.index, abs(term.radius), spread.size)
        return spread.reshape(self.below.shape)

    def spread(self) -> np.ndarray:
        """How far the one-voxel parameters and the shared errors can move each voxel."""
        return self.voxel_spread() + abs(self.shared).sum(0)

    def scale_deviations(self, factor: np.ndarray) -> "Mesh":
        """The mesh with its one-voxel parameters and errors times a `factor`, `[channel, z, y, x]`; the nodes stay.

        Where the factor is negative, the caller must swap `below` and `above`.
        """
        flat = factor.reshape(-1)
        parameters = tuple(
            Voxels(term.index, term.radius * flat[term.index]) if isinstance(term, Voxels) else term
            for term in self.parameters
        )
        return Mesh(self.values, parameters, self.shared * factor, self.below * factor, self.above * factor)

    def absorb(self, where: np.ndarray) -> "Mesh":
        """Merge the one-voxel parameters and shared errors into each voxel's own error, at the mask `where`."""
        spread = self.spread() * where
        return replace(self.scale_deviations(~where), below=self.below - spread, above=self.above + spread)

    def enclosure(self, anchor: np.ndarray, slopes: np.ndarray, shared: np.ndarray, radius: np.ndarray) -> Enclosure:
        """An enclosure from flat arrays: the parameters' `slopes`, the `shared` errors, each voxel's `radius`."""
        shape = self.below.shape
        rows = iter(slopes)
        pieces = [term if isinstance(term, Voxels) else next(rows) for term in self.parameters] + list(shared)
        (index,) = radius.nonzero()
        terms: list[Voxels | Fields] = []
        for dense, run in itertools.groupby(
            [*pieces, Voxels(index, radius[index])], lambda p: isinstance(p, np.ndarray)
        ):
            if dense:
                terms.append(Fields(np.array(list(run)).reshape(-1, *shape)))
            else:
                terms.extend(term for term in run if len(term.index))
        return Enclosure(anchor.reshape(shape), tuple(terms), tolerance=2 * self.tolerance())


@dataclass(frozen=True)
class Knob:
    """Hints on where to put knots for a parameter that changes many voxels. They never affect soundness."""

    bends: float = 0.0  # how much knots between its kinks help, beside a rotation that changes the image as much
    kinks: tuple[float, ...] = ()  # where many voxels change their slope at once
    urgency: float = 1.0  # how many cuts elsewhere a cut at a kink is worth


class Stage(ABC):
    """One perturbation in a sequence that moves or clips the image, with parameters of its own."""

    parameters: int
    knobs: Sequence[Knob | None] = ()  # one for each parameter, None if its range is 0; none for one-voxel parameters

    @abstractmethod
    def apply(self, image: np.ndarray, point: np.ndarray) -> np.ndarray:
        """The image after this stage, for its parameters `point`. The float64 input may be overwritten."""

    @abstractmethod
    def extend(self, mesh: Mesh, low: np.ndarray, high: np.ndarray, knots: Sequence[np.ndarray]) -> Mesh:
        """The mesh after this stage, for its parameters from `low` to `high`, with new axes at their `knots`."""

    def expected_labels(self, labels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return labels
