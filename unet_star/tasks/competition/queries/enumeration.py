"""Deciding a case by running all of it, where the model reads its free inputs only as integers."""

import itertools
import math

import numpy as np

from onnx_ops.idioms.integer_inputs import reads_as_integers
from specs.vnnlib.deadline import seconds_left
from specs.vnnlib.region import Region
from unet_star.files.competition.verification import Verification
from unet_star.tasks.competition.queries.judge import Judge

MOST_RUNS = 10**7
LARGEST = 2**24  # float32 holds every integer up to here


def enumerated(judge: Judge, case: np.ndarray, region: Region, deadline: float) -> Verification | None:
    """The answer for a case, or None if its inputs cannot be listed or a run settles nothing.

    Rounding to the model's type and cutting off the fraction both keep the order of numbers. So every input of the
    region gives the model one of the integers between those of its ends, and each of these is run. An `unsat` is about
    the outputs of onnxruntime itself, and needs no slack.
    """
    low, high = region.low, region.high
    if judge.claim.mixes or not np.isfinite([low, high]).all():
        return None
    # A bound as it is written may lie one float64 further out than it was read.
    least, most = (judge.fed(np.nextafter(end, sign * np.inf)) for end, sign in ((low, -1), (high, 1)))
    is_free = (low < high) | (least != most)
    if abs(np.array([least, most])[:, is_free]).max(initial=0) > LARGEST:
        return None
    values = [range(int(first), int(last) + 1) for first, last in zip(least[is_free], most[is_free], strict=True)]
    if math.prod(map(len, values)) > MOST_RUNS:
        return None
    ends = int(least[is_free].min(initial=0)), int(most[is_free].max(initial=0))
    if not reads_as_integers(judge.model.proto, judge.split(is_free), *ends):
        return None
    distance_of = judge.distance_to(case)
    is_proved = True
    inputs = low.copy()
    for integers in itertools.product(*values):
        seconds_left(deadline)
        inputs[is_free] = integers
        if distance_of(inputs) > 0:
            continue
        is_proved = False
        member = inputs.clip(low, high)
        if found := judge.accepted(case, member, judge.outputs(member)):
            return found
    return Verification("unsat") if is_proved else None
