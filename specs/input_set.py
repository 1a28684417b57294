"""What the engine needs to know of a set of inputs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from specs.windows import Window, whole

VARIES = -1  # the expected label of a voxel whose label depends on where in a box the parameters lie


@dataclass(frozen=True, eq=False)
class Voxels:
    """Generators that each move one voxel alone: a variable for each listed voxel."""

    index: np.ndarray  # [variables], flat positions in the image
    radius: np.ndarray  # [variables], the voxel's change at +1; any sign, and 0 is allowed


@dataclass(frozen=True, eq=False)
class Fields:
    """Generators that each move many voxels together, all inside one box of the image."""

    values: np.ndarray  # [variables, channel, z, y, x], the change at +1
    origin: tuple[int, int, int] = (0, 0, 0)

    @property
    def window(self) -> Window:
        z, y, x = (slice(at, at + length) for at, length in zip(self.origin, self.values.shape[2:], strict=True))
        return z, y, x

    def dense(self, shape: tuple[int, ...]) -> np.ndarray:
        """The generators on the whole image, as `[variables, *shape]`, with zeros outside their box."""
        values = np.zeros((len(self.values), *shape))
        values[:, :, *self.window] = self.values
        return values


@dataclass(frozen=True, eq=False)
class Enclosure:
    """A star around a set of images: every `anchor + sum_i v_i g_i` with `v` in `[-1, 1]` and `matrix @ v <= limit`.

    Variables are numbered through `terms` in order. The first ones are the set's parameters, scaled so that -1 and +1
    are the ends of the enclosed box. Any others are error variables: for each point of the box, some value of them
    gives exactly that point's image.
    """

    anchor: np.ndarray  # float64 [channel, z, y, x]
    terms: tuple[Voxels | Fields, ...]
    matrix: sparse.csr_array | None = None  # [constraints, variables]
    limit: np.ndarray | None = None  # [constraints]
    tolerance: np.ndarray | float = (
        0.0  # how far rounding may put a member's voxel outside the star; the slack covers it
    )

    @property
    def variables(self) -> int:
        return sum(len(term.index if isinstance(term, Voxels) else term.values) for term in self.terms)

    @property
    def radius(self) -> np.ndarray:
        """How far each voxel can be from the anchor."""
        radius = np.zeros(self.anchor.shape)
        for term in self.terms:
            if isinstance(term, Voxels):
                radius += np.bincount(term.index, np.abs(term.radius), radius.size).reshape(radius.shape)
            else:
                radius[:, *term.window] += np.abs(term.values).sum(0)
        return radius


class InputSet(ABC):
    """A set of perturbed images, each given by a vector of parameters in `[0, 1]`. Instances are picklable."""

    shape: tuple[int, int, int, int]
    parameters: int
    affine: bool = True  # the image is an affine function of the parameters, so enclosures are exact
    is_local: bool = False  # it moves no anatomy and has no constraints, so it can be cut to a window

    @abstractmethod
    def realise(self, point: np.ndarray) -> np.ndarray:
        """The float64 image of one parameter vector."""

    @abstractmethod
    def enclose(self, low: np.ndarray, high: np.ndarray) -> Enclosure:
        """An enclosure of the images of all parameters between `low` and `high`."""

    def expected_labels(self, labels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """What the clean image's `[z, y, x]` labels become throughout a box, or `VARIES`. Only motion changes them."""
        return labels

    def support(self) -> Window | None:
        """A box around the voxels that can differ from the clean image; None if none can."""
        return whole(self.shape)

    def crop(self, window: Window) -> "InputSet":
        """The same parameters on the image cut to a window. Only a set that `is_local` has one."""
        raise NotImplementedError

    def cleanest(self) -> float:
        """For a set with one parameter, the value of it whose image is nearest to the clean image."""
        return 0.5

    def moving(self) -> np.ndarray:
        """A mask of the parameters that may change the image."""
        return np.ones(self.parameters, bool)

    def split(self, low: np.ndarray, high: np.ndarray) -> tuple[int, float] | None:
        """The parameter and value at which to cut a box so that enclosures gain most, if the set has a preference."""
        return None
