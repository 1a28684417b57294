"""A clean image under a sequence of stages, some of which move or clip it."""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Literal, get_args

import numpy as np

from specs.errors import SpecError
from specs.geometry.joint import joint_enclosure
from specs.geometry.mesh import Knob, Mesh, Stage
from specs.geometry.planes import neighbour_sums, plane_enclosure, residual_sums
from specs.geometry.shading import VoxelStage
from specs.input_set import Enclosure, InputSet

Constraints = Literal["pixel", "neighbours", "decomposition", "joint"]
CONSTRAINTS: tuple[Constraints, ...] = get_args(Constraints)
DEFAULT_RANK = 10

# The numbers that a mesh should hold, and the most pieces for one parameter. Sums of pixels add up the mesh's errors,
# so planes get a finer one.
JOINT_EFFORT = 300_000, 32
PLANE_EFFORT = 1_000_000, 128
LARGEST_MESH = 2**25  # the most numbers in one mesh


class MovedSet(InputSet):
    """The images that a sequence of stages makes of a clean one. It is enclosed through a mesh."""

    affine = False

    def __init__(
        self, image: np.ndarray, stages: Sequence[Stage], constraints: Constraints = "joint", rank: int = DEFAULT_RANK
    ) -> None:
        if constraints not in CONSTRAINTS:
            raise SpecError(f"unknown constraints {constraints!r}; expected one of {', '.join(CONSTRAINTS)}")
        if constraints == "decomposition" and not 1 <= rank <= image.size:
            raise SpecError(f"the rank must be from 1 to the image's {image.size} pixels, found {rank}")
        self.image = image
        self.stages = tuple(stages)
        self.constraints = constraints
        self.rank = rank
        self.shape = image.shape
        ends = np.cumsum([0, *(stage.parameters for stage in stages)]).tolist()
        self.parameters = ends[-1]
        self._parts = [(stage, slice(*ends[i : i + 2])) for i, stage in enumerate(stages)]
        self._knobs = {own.start + j: knob for stage, own in self._parts for j, knob in enumerate(stage.knobs) if knob}
        if (corners := 2 ** len(self._knobs)) * image.size > LARGEST_MESH:
            raise SpecError(
                f"these perturbations need {corners:,} images of {image.size:,} voxels at once, and the limit is "
                f"{LARGEST_MESH:,} voxels in all; crop the image or use fewer parameters"
            )

    def with_constraints(self, constraints: Constraints, rank: int = DEFAULT_RANK) -> "MovedSet":
        return MovedSet(self.image, self.stages, constraints, rank)

    def realise(self, point: np.ndarray) -> np.ndarray:
        image = np.array(self.image, np.float64, order="C")
        point = np.asarray(point, np.float64)
        if point.shape != (self.parameters,):
            raise ValueError(f"the set has {self.parameters} parameters, not {len(point)}")
        for stage, own in self._parts:
            image = stage.apply(image, point[own])
        return image

    def enclose(self, low: np.ndarray, high: np.ndarray) -> Enclosure:
        if self.constraints == "joint":
            return joint_enclosure(self.mesh(low, high, JOINT_EFFORT))
        sums = {"neighbours": partial(neighbour_sums, self.shape), "decomposition": partial(residual_sums, self.rank)}
        return plane_enclosure(self.mesh(low, high, PLANE_EFFORT), sums.get(self.constraints))

    def mesh(self, low: np.ndarray, high: np.ndarray, effort: tuple[int, int]) -> Mesh:
        low, high = np.asarray(low, np.float64), np.asarray(high, np.float64)
        mesh = Mesh.of(np.array(self.image, np.float64, order="C"))
        knots = self._knots(low, high, *effort)
        for stage, own in self._parts:
            axes = [knots.get(j, low[j : j + 1]) for j in range(own.start, own.start + len(stage.knobs))]
            mesh = stage.extend(mesh, low[own], high[own], axes)
        return mesh

    def expected_labels(self, labels: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        for stage, own in self._parts:
            labels = stage.expected_labels(labels, np.asarray(low[own], np.float64), np.asarray(high[own], np.float64))
        return labels

    def moving(self) -> np.ndarray:
        """A mask of the parameters that may change the image, found without running the motion."""
        is_moving = np.isin(np.arange(self.parameters), list(self._knobs))
        for stage, own in self._parts:
            if isinstance(stage, VoxelStage):
                is_moving[own] = stage.step.moving()
        return is_moving

    def split(self, low: np.ndarray, high: np.ndarray) -> tuple[int, float] | None:
        """Where to cut the box: the parameter that changes the image most, at its most central kink or else its middle.

        Returns None if no parameter changes the image.
        """
        gain = self.effects * (high - low)
        cuts = (low + high) / 2
        for j, knob in self._knobs.items():
            if len(inside := _kinks_between(knob, low[j], high[j])):
                gain[j] *= knob.urgency
                cuts[j] = inside[abs(inside - cuts[j]).argmin()]
        best = int(gain.argmax())
        return (best, float(cuts[best])) if gain[best] > 0 else None

    @cached_property
    def effects(self) -> np.ndarray:
        """About how far each parameter's whole range moves the image, in the 2-norm. It is 0 only for a range of 0."""
        effects = np.zeros(self.parameters)
        start = np.full(self.parameters, 0.6)
        image = self.realise(start)
        for j in self._knobs:
            nudged = start.copy()
            nudged[j] += 1 / 64
            effects[j] = 64 * np.linalg.norm(self.realise(nudged) - image)
        effects[list(self._knobs)] = effects[list(self._knobs)].clip(effects.max() / 100 or 1)
        for stage, own in self._parts:
            if isinstance(stage, VoxelStage):
                effects[own] = abs(stage.step.span)
        return effects

    def _knots(self, low: np.ndarray, high: np.ndarray, numbers: int, most_pieces: int) -> dict[int, np.ndarray]:
        """The mesh's knots, by parameter: the box's ends, the kinks, and more where the image bends most.

        The mesh should hold about `numbers` values, with at most `most_pieces` along one parameter.
        """
        budget = numbers / self.image.size
        live = {j: knob for j, knob in self._knobs.items() if low[j] < high[j]}
        breaks = {j: [low[j], *_kinks_between(knob, low[j], high[j]), high[j]] for j, knob in live.items()}
        if math.prod(map(len, breaks.values())) > 4 * budget:
            breaks = {j: [low[j], high[j]] for j in live}
        need = {j: knob.bends * self.effects[j] * np.diff(breaks[j]) for j, knob in live.items()}
        pieces = {j: np.ones(len(need[j]), int) for j in live}  # the number of pieces between each two breaks
        counts = {j: len(breaks[j]) for j in live}
        while growing := [j for j, knob in live.items() if knob.bends]:
            j = max(growing, key=lambda j: (need[j] / pieces[j]).max())
            if counts[j] > most_pieces or math.prod(counts[i] + (i == j) for i in live) > budget:
                break
            pieces[j][(need[j] / pieces[j]).argmax()] += 1
            counts[j] += 1
        return {j: np.unique(np.interp(range(counts[j]), [0, *pieces[j].cumsum()], breaks[j])) for j in live}


def _kinks_between(knob: Knob, low: float, high: float) -> np.ndarray:
    """The knob's kinks that lie strictly between `low` and `high`, by more than rounding."""
    return np.array([kink for kink in knob.kinks if low + 1e-15 < kink < high - 1e-15])
