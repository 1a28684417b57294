"""From the phrases of geometric perturbations to stages."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from specs.errors import SpecError
from specs.filter_step import FilterStep
from specs.geometry.maps import MapFamily, Shift, Slide, Turn, Zoom
from specs.geometry.mesh import Stage
from specs.geometry.motion import Motion
from specs.geometry.moved_set import DEFAULT_RANK, Constraints, MovedSet
from specs.geometry.shading import Brightness, FieldStage, FilterStage, VoxelStage
from specs.phrase import Phrase
from specs.steps import ArtefactStep, FieldStep

Z, Y, X, ONE = range(4)
TURNS = {"z": (X, Y), "x": (Y, Z), "y": (Z, X)}  # a positive angle turns the first axis towards the second
COMMON = ("fill", "channel")
Spacing = Sequence[float] | None


def rotation(phrase: Phrase, spacing: Spacing, flat: bool) -> list[MapFamily]:
    phrase.expect("degrees", *(() if flat else ("axis",)), optional=["axis", *COMMON])
    axis = phrase.settings.get("axis", "z")
    degrees = phrase.magnitude("degrees")
    if axis not in (["z"] if flat else TURNS):
        raise phrase.error(f"axis must be {'z in a 2D image' if flat else 'z, y or x'}, found {axis!r}")
    if degrees > 360:
        raise phrase.error(f"degrees must be at most 360, found {phrase.settings['degrees']}")
    one, other = TURNS[axis]
    ratio = spacing[other] / spacing[one] if spacing else 1.0
    basis = [_entry(one, one) + _entry(other, other), ratio * _entry(one, other) - _entry(other, one) / ratio]
    return [Turn(math.radians(degrees), np.array(basis))]


def translation(phrase: Phrase, spacing: Spacing, flat: bool) -> list[MapFamily]:
    phrase.expect("pixels", optional=COMMON)
    axes = (X, Y) if flat else (Z, Y, X)
    if len(phrase.without("pixels", "mm").numbers("pixels", 2, 3)) != len(axes):
        wanted = "X,Y in a 2D image" if flat else "Z,Y,X in a volume"
        raise phrase.error(f"pixels takes {wanted}, found {phrase.settings['pixels']!r}")
    pixels = phrase.lengths("pixels", spacing and [spacing[axis] for axis in axes], len(axes))
    return [Shift(extent, _entry(axis, ONE)[None]) for axis, extent in zip(axes, pixels, strict=True)]


def scale(phrase: Phrase, spacing: Spacing, flat: bool) -> list[MapFamily]:
    phrase.expect("percent", optional=COMMON)
    if (percent := phrase.magnitude("percent")) >= 100:
        raise phrase.error(f"percent must be below 100, which shrinks the image to nothing; found {percent:g}")
    return [Zoom(percent / 100, np.diag([float(not flat), 1, 1, 0])[None])]


def shear(phrase: Phrase, spacing: Spacing, flat: bool) -> list[MapFamily]:
    phrase.expect("percent", optional=COMMON)
    ratio = spacing[Y] / spacing[X] if spacing else 1.0
    return [Slide(phrase.magnitude("percent") / 100, ratio * _entry(X, Y)[None])]


MOTIONS: dict[str, Callable[[Phrase, Spacing, bool], list[MapFamily]]] = {
    "rotation": rotation,
    "translation": translation,
    "scale": scale,
    "shear": shear,
}
WORDS = (*MOTIONS, "brightness")


def moved(
    image: np.ndarray,
    steps: Sequence[ArtefactStep | Stage | Phrase],
    spacing: Spacing = None,
    constraints: Constraints = "joint",
    rank: int = DEFAULT_RANK,
) -> MovedSet:
    """The input set that these intensity steps and geometric phrases, in order, make of a clean image."""
    return MovedSet(image, stages_of(image, steps, spacing), constraints, rank)


def stages_of(image: np.ndarray, steps: Sequence[ArtefactStep | Stage | Phrase], spacing: Spacing) -> list[Stage]:
    """Turn steps and geometric phrases into stages. Consecutive motions become one stage, with one interpolation."""
    if spacing is not None and (len(spacing) != 3 or not all(0 < length < math.inf for length in spacing)):
        raise SpecError(f"the voxel spacing must be three positive numbers, found {tuple(spacing)}")

    def moved_channels(step: ArtefactStep | Stage | Phrase) -> slice | None:
        return step.channels(len(image)) if isinstance(step, Phrase) and step.word in MOTIONS else None

    stages: list[Stage] = []
    for channels, run in itertools.groupby(steps, moved_channels):
        if channels is None:
            stages.extend(_shading(step, image) for step in run)
        else:
            stages.append(_motion([step for step in run if isinstance(step, Phrase)], image, spacing, channels))
    return stages


def _motion(phrases: Sequence[Phrase], image: np.ndarray, spacing: Spacing, channels: slice) -> Motion:
    flat = image.shape[1] == 1
    maps = [one for phrase in phrases for one in MOTIONS[phrase.word](phrase, spacing, flat)]
    fills = {phrase.number("fill") for phrase in phrases if "fill" in phrase.settings}
    if len(fills) > 1:
        raise phrases[-1].error("motions in a row are interpolated once, so they need the same fill")
    default_fill = 0.0 if flat else float(image.min())
    return Motion(maps, image.shape, channels, fills.pop() if fills else default_fill)


def _shading(step: ArtefactStep | Stage | Phrase, image: np.ndarray) -> Stage:
    if isinstance(step, Stage):
        return step
    if isinstance(step, FilterStep):
        return FilterStage(step)
    if not isinstance(step, Phrase):
        return FieldStage(step) if isinstance(step, FieldStep) else VoxelStage(step)
    step.expect("contrast", "offset", optional=["channel"])
    contrast = step.magnitude("contrast")
    channels = step.channels(len(image))
    clips = image.shape[1] == 1
    if contrast > 100:
        raise step.error(f"contrast must be at most 100, beyond which the image is inverted; found {contrast:g}")
    least, most = image[channels].min(), image[channels].max()
    if clips and (least < 0 or most > 1):
        raise step.error(f"a 2D image is clipped to the range 0 to 1, but this one runs from {least:g} to {most:g}")
    return Brightness(contrast / 100, step.magnitude("offset"), channels, clips)


def _entry(row: int, column: int) -> np.ndarray:
    matrix = np.zeros((4, 4))
    matrix[row, column] = 1
    return matrix
