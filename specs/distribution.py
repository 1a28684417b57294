"""Perturbations as a distribution: bounded parameters are uniform and independent, and noise follows its own law."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from specs.families import FAMILIES, CleanImage, FieldReader
from specs.families.registry import Drawn
from specs.filter_step import FilterStep
from specs.geometry.mesh import Stage
from specs.geometry.motion import Motion
from specs.geometry.shading import FieldStage, FilterStage, VoxelStage
from specs.geometry.words import stages_of
from specs.own_code import Mover, OwnCode, Perturbation, own_code
from specs.perturbations import parse_phrases, step_of, unprovable
from specs.steps import ArtefactStep, VoxelStep
from specs.windows import Window, shape_of, whole

SLAB = 2**21  # voxels that are held in float64 at once, where a draw can be made slab by slab
MOST_ENDS = 4

AnyStage = Stage | Drawn | OwnCode
_STEP_STAGES = FieldStage | FilterStage | VoxelStage


@dataclass(frozen=True, eq=False)
class Member:
    """One perturbed image that was drawn from a distribution, and the means to move labels along with it."""

    image: np.ndarray  # [channel, z, y, x]
    movers: tuple[Mover, ...] = ()  # what each stage that moved the anatomy does to labels

    def moved(self, labels: np.ndarray) -> np.ndarray:
        """The clean image's `[z, y, x]` labels, carried along with the anatomy."""
        for move in self.movers:
            labels = move(labels).astype(labels.dtype)
        return labels


class Distribution:
    """Random images near a clean one. Unlike an `InputSet` it needs no enclosure, so the image may have any size.

    It is picklable if the user's own code is. Members are computed in float64, and rounded once to `precision`. `axes`
    says where a scan's z, y and x grow towards, for the transforms of TorchIO and MONAI; an array has none.
    """

    def __init__(
        self,
        image: np.ndarray,
        texts: Sequence[Perturbation],
        spacing: Sequence[float] | None = None,
        read_field: FieldReader | None = None,
        axes: str | None = None,
        precision: DTypeLike = np.float64,
    ) -> None:
        self.image = image
        self.precision = np.dtype(precision)
        self.stages: list[AnyStage] = []
        clean = CleanImage(image, spacing, read_field)
        for is_text, run in itertools.groupby(texts, lambda one: isinstance(one, str)):
            if is_text:
                self.stages += _stages_of_texts(cast(list[str], list(run)), clean)
            else:
                self.stages += [own_code(one, spacing, axes) for one in run]
        self._support = _around([_support_of(stage, image) for stage in self.stages])
        self._parts = self._cut_into_parts()

    @property
    def moves(self) -> bool:
        """Whether the anatomy may move, so that labels must be carried along."""
        return any(isinstance(stage, Motion) or (isinstance(stage, OwnCode) and stage.moves) for stage in self.stages)

    @property
    def is_fixed(self) -> bool:
        """Whether every draw gives the same image, so that one run is enough."""
        return not any(_is_noisy(stage) or _varying(stage).any() for stage in self.stages)

    def support(self) -> Window | None:
        """A box around the voxels that can differ from the clean image; None if none can."""
        return self._support

    def draw(self, seed: int, index: int) -> Member:
        """Draw the random image number `index` for a `seed`. Each index has its own, independent stream."""
        random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))
        return self._member((random.random(stage.parameters) for stage in self.stages), random)

    @property
    def end_count(self) -> int:
        """How many extreme images `ends` yields: 0 if no bounded parameter varies."""
        return min(2 * sum(map(_dials, self.stages)), MOST_ENDS)

    def ends(self, seed: int = 0) -> Iterator[Member]:
        """Yield extreme images, with every bounded parameter at an end of its range. They are no random sample."""
        return (self.end(number, seed) for number in range(self.end_count))

    def end(self, number: int, seed: int = 0) -> Member:
        """The extreme image `number`: 0 has all parameters high, 1 all low, and 2 and 3 have them high and low in turn.

        Any noise on top is drawn from the seed.
        """
        first, second = [(1.0, 1.0), (0.0, 0.0), (1.0, 0.0), (0.0, 1.0)][number]
        values = itertools.cycle([first, second])
        points = []
        for stage in self.stages:
            point = np.zeros(stage.parameters)
            point[_varying(stage)] = list(itertools.islice(values, _dials(stage)))
            points.append(point)
        random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(number, 0)))
        return self._member(iter(points), random)

    def _member(self, points: Iterator[np.ndarray], random: np.random.Generator) -> Member:
        """Apply all stages to the clean image.

        `points` yields each stage's bounded parameters when that stage is reached.
        """
        if self._parts:
            return Member(self._in_parts(list(points)))
        image = np.array(self.image, np.float64, order="C")
        movers: list[Mover] = []
        for stage, point in zip(self.stages, points, strict=True):
            if isinstance(stage, Stage):
                image = stage.apply(image, point)
                if isinstance(stage, Motion):
                    movers.append(partial(stage.expected_labels, low=point, high=point))
            elif isinstance(stage, OwnCode):
                movers += stage.apply(image, random)
            else:
                stage.draw(image, point, random)
        with np.errstate(over="ignore"):
            return Member(image.astype(self.precision, copy=False), tuple(movers))

    def _in_parts(self, points: list[np.ndarray]) -> np.ndarray:
        image = np.array(self.image, self.precision, order="C")
        for window, steps in self._parts:
            part = np.array(self.image[:, *window], np.float64, order="C")
            for step, point in zip(steps, points, strict=True):
                step.apply(part, point)
            with np.errstate(over="ignore"):
                image[:, *window] = part
        return image

    def _cut_into_parts(self) -> list[tuple[Window, list[ArtefactStep]]]:
        """Windows that cover the changed voxels and can be perturbed one by one, each with its cropped steps.

        The list is empty if the image must be perturbed whole.
        """
        steps = [stage.step for stage in self.stages if isinstance(stage, _STEP_STAGES)]
        if len(steps) < len(self.stages) or not self._support:
            return []
        if any(isinstance(step, VoxelStep) for step in steps):  # each slab would hold all of its parameters
            cuttings = [[self._support]]
        else:
            cuttings = [_slabs(self._support, axis, len(self.image)) for axis in (0, 1)]
        filters = [step for step in steps if isinstance(step, FilterStep)]
        for windows in cuttings:
            if windows != [whole(self.image.shape)] and all(one.sources(at) == at for one in filters for at in windows):
                return [(window, [step.crop(window) for step in steps]) for window in windows]
        return []


def _slabs(window: Window, axis: int, channels: int) -> list[Window]:
    """A window cut across one axis into slabs of about `SLAB` voxels."""
    start, stop = window[axis].start, window[axis].stop
    thickness = max(SLAB * (stop - start) // math.prod(shape_of(channels, window)), 1)
    spans = (slice(at, min(at + thickness, stop)) for at in range(start, stop, thickness))
    return [cast(Window, (*window[:axis], span, *window[axis + 1 :])) for span in spans]


def _stages_of_texts(texts: list[str], clean: CleanImage) -> list[AnyStage]:
    stages: list[AnyStage] = []
    for is_drawn, run in itertools.groupby(parse_phrases(clean.image, texts), lambda one: bool(unprovable(one))):
        if is_drawn:
            stages += [cast(Drawn, FAMILIES[phrase.word].of(phrase, clean)) for phrase in run]
        else:
            stages += stages_of(clean.image, [step_of(phrase, clean) for phrase in run], clean.spacing)
    return stages


def _support_of(stage: AnyStage, image: np.ndarray) -> Window | None:
    return stage.step.support() if isinstance(stage, _STEP_STAGES) else whole(image.shape)


def _around(windows: list[Window | None]) -> Window | None:
    if not (boxes := [window for window in windows if window]):
        return None
    z, y, x = (slice(min(a.start for a in axis), max(a.stop for a in axis)) for axis in zip(*boxes, strict=True))
    return z, y, x


def _is_noisy(stage: AnyStage) -> bool:
    """Whether a stage has randomness beyond its bounded parameters."""
    return not isinstance(stage, Stage) and stage.is_noisy


def _varying(stage: AnyStage) -> np.ndarray:
    """A mask of the stage's bounded parameters whose range is more than one value."""
    if isinstance(stage, _STEP_STAGES):
        return stage.step.moving()
    if isinstance(stage, Stage):
        return np.array([knob is not None for knob in stage.knobs], bool)
    return np.full(stage.parameters, not isinstance(stage, OwnCode) and stage.has_range)


def _dials(stage: AnyStage) -> int:
    """How many of a stage's parameters are set to their ends separately. Those of single voxels count as one."""
    count = int(np.count_nonzero(_varying(stage)))
    return min(count, 1) if isinstance(stage, VoxelStage) else count
