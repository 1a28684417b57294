"""MONAI's transforms of intensity, in its own order of operations, which decides what is exactly zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines import statistics
from unet_star.files.pipelines.monai.spatial import PreprocessingState
from unet_star.files.pipelines.volume import PipelineImage

MOST_SHIFT = 16  # deviations; a larger mean, added to the scores, would round away more than 10⁻⁶ of them
End = float | None


def scale_range(
    state: PreprocessingState, a_min: float, a_max: float, b_min: End = None, b_max: End = None, clip: bool = False
) -> None:
    if a_min == a_max:
        raise InputError("a_min equals a_max")
    state.volume = _spread(state.volume.by("Sub", a_min).by("Div", a_max - a_min), b_min, b_max, clip)


def scale(
    state: PreprocessingState, minv: End = 0.0, maxv: End = 1.0, factor: End = None, channel_wise: bool = False
) -> None:
    if minv is None and maxv is None:
        state.volume = state.volume.by("Mul", 1 + (factor or 0))
    else:
        unit = statistics.stretched(state.volume, (0, 100), _axes(channel_wise), "ScaleIntensityd")
        state.volume = _spread(unit, minv, maxv, clip=False)


def scale_percentiles(
    state: PreprocessingState,
    lower: float,
    upper: float,
    b_min: Any,
    b_max: Any,
    clip: bool = False,
    relative: bool = False,
    channel_wise: bool = False,
) -> None:
    if not 0 <= lower < upper <= 100:
        raise InputError("its percentiles must rise, from 0 to 100 at most")
    if relative:
        b_min, b_max = ((b_max - b_min) * end / 100 + b_min for end in (lower, upper))
    unit = statistics.stretched(state.volume, (lower, upper), _axes(channel_wise), "ScaleIntensityRangePercentilesd")
    state.volume = _spread(unit, b_min, b_max, clip)


def normalise(
    state: PreprocessingState,
    subtrahend: Any = None,
    divisor: Any = None,
    nonzero: bool = False,
    channel_wise: bool = False,
) -> None:
    volume = state.volume
    given = (subtrahend, divisor)
    if volume.build and state.undoes_normalisation:
        shift = volume.values.mean(dtype=float) if subtrahend is None else subtrahend
        scale = volume.values.std(dtype=float) if divisor is None else divisor or 1
        if np.any(np.abs(shift) > MOST_SHIFT * np.abs(scale)):
            raise InputError(
                "Invertd undoes it on the scores, and rounds them more than a proof allows; assess takes it"
            )
    if subtrahend is None and divisor is None and nonzero:
        state.volume = statistics.z_score_of_nonzero(volume, _axes(channel_wise), "NormalizeIntensityd")
    elif subtrahend is None and divisor is None:
        state.volume = statistics.z_score(volume, _axes(channel_wise))
    elif nonzero or None in given or set(map(np.shape, given)) != {(volume.channels,) if channel_wise else ()}:
        raise InputError("a subtrahend needs a divisor, one for each channel if channel_wise, and excludes nonzero")
    else:
        state.volume = volume.by("Sub", subtrahend).by("Div", np.where(np.equal(divisor, 0), 1, divisor))


def threshold(state: PreprocessingState, threshold: float, above: bool = True, cval: float = 0.0) -> None:
    if cval != threshold:
        raise InputError("only a cval equal to the threshold is supported; any other makes a jump")
    state.volume = state.volume.clipped(threshold, None) if above else state.volume.clipped(None, threshold)


def shift(state: PreprocessingState, offset: float) -> None:
    state.volume = state.volume.by("Add", float(offset))


def _spread(unit: PipelineImage, low: End, high: End, clip: bool) -> PipelineImage:
    if low is not None and high is not None:
        unit = unit.by("Mul", high - low).by("Add", low)
    return unit.clipped(low, high) if clip else unit


def _axes(channel_wise: bool) -> Sequence[int]:
    return statistics.EACH_CHANNEL if channel_wise else statistics.ALL_CHANNELS
