"""A point of a set in the units in which the set was stated."""

from collections.abc import Sequence

import numpy as np

from specs.filter_step import FilterStep
from specs.geometry.gamma import Gamma
from specs.geometry.mesh import Stage
from specs.phrase import Phrase
from specs.steps import ArtefactStep, FieldStep, VoxelStep

RANGES = ("degrees", "pixels", "percent", "contrast", "offset")  # settings with one parameter for each number, in order


def describe(phrases: Sequence[Phrase], steps: Sequence[ArtefactStep | Stage | Phrase], point: np.ndarray) -> list[str]:
    """Describe the parameters `point` in the user's units, a line for each step, such as `rotation degrees=-12.5`."""
    lines = []
    start = 0
    for phrase, step in zip(phrases, steps, strict=True):
        if isinstance(step, Phrase):
            settings = dict(step.settings)
            for key in filter(settings.__contains__, RANGES):
                extents = np.array(step.numbers(key, 1, 2, 3))
                values = extents * (2 * point[start : start + len(extents)] - 1) + 0.0  # no negative zero
                settings[key] = ",".join(f"{value:.6g}" for value in values)
                start = start + len(extents)
            lines.append(" ".join([step.word, *(f"{key}={value}" for key, value in settings.items())]))
        elif isinstance(step, VoxelStep):
            lines.append(f"changes to {step.parameters} pixels")
            start += step.parameters
        else:
            assert isinstance(step, FieldStep | FilterStep | Gamma)
            values = step.low + point[start : start + step.parameters] * (step.high - step.low)
            lines.append(f"{phrase.word} of {', '.join(f'{value:.6g}' for value in values)}")
            start += step.parameters
    return lines
