"""A tube around a chain of real passes that holds the network's output for every input of a piece."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unet_star import tuning
from unet_star.gain.network import Knot, LinearisedNetwork
from unet_star.gain.pilot import Pilot
from unet_star.gain.probes import certified_gain, mean_squares, row_factor
from unet_star.gain.sectors.base import rounded_up

# The probability that one certificate's probes mislead. A billion certificates stay below one in a billion.
RISK = 1e-18
# A cap on a step's radius, which the pilot aims to make 1. Below the cap, errors whose squares underflow in the probes
# stay below the drift's floor.
LARGEST_RADIUS = 10.0

Wanted = Callable[[float, float], float]  # the radius that the margins need between two positions


class NoTube(Exception):
    """The certified gain failed on this piece of the parameter's range. A shorter piece may succeed."""


@dataclass(frozen=True, eq=False)
class TubeSegment:
    """One step between two real passes. On it, each output is within `radius` times its row's norm of its chord."""

    start: float
    stop: float
    radius: float  # bounds `|w|`
    first: np.ndarray  # the watched outputs at `start`; `last` has those at `stop`
    last: np.ndarray


class Tube:
    """Bounds on a network's outputs along a piece of the parameter's range, around a chain of real passes.

    `certify` bounds the frozen network's gain and rows, and `sweep` then covers the piece with steps.

    On a step, `|w|² <= |u|² + |d|²` and `|u| <= gain |w|`, so `|w| <= |d| / √(1 - gain²)`. That needs each watched
    error within its room, which holds while the radius is at most the `allowance`: each error depends only on earlier
    ports, which obey the same two inequalities.
    """

    def __init__(self, network: LinearisedNetwork, watched: np.ndarray) -> None:
        """Survey the piece by real passes. The steps will keep the flat outputs `watched`; others keep only a range."""
        self.network = network
        self.steps: list[TubeSegment] = []
        self.risk = 0.0  # the error probability of all certificates so far
        shape = network.graph.shape(network.graph.output)
        self._watched = tuple(torch.tensor(at, device=network.like.device) for at in np.unravel_index(watched, shape))
        self.lower = network.zeros(network.graph.output).fill_(math.inf)
        self.upper = -self.lower
        others = (number for number in range(tuning.SURVEY_STEPS + 1) if 2 * number != tuning.SURVEY_STEPS)
        # The middle goes first, since normalisations are linearised at the first pass.
        for at in 0.5, *(number / tuning.SURVEY_STEPS for number in others):
            self._run(at)

    def certify(self, seed: np.random.SeedSequence) -> None:
        """Freeze the linear network `M` with a pilot, then bound its gain and rows with independent probes.

        Raises `NoTube` if no gain below 1 is certified.
        """
        for_pilot, fresh = map(np.random.default_rng, seed.spawn(2))
        self.steps = []
        self.pilot = Pilot(self.network, for_pilot)
        if not self.pilot.settle():
            raise NoTube
        self.risk += RISK
        self.gain = certified_gain(self.network, self.pilot.weights, fresh, RISK / 2, tuning.GAIN_STARTS)
        if not self.gain < 1:
            raise NoTube
        self.network.drop_transposes()
        count = self.lower.numel() + sum(part.numel() for one in self.pilot.sectors for part in one.room())
        factors = {probes: row_factor(probes, count, RISK / 2) for probes in tuning.ROW_PROBES}
        probes = min(factors, key=lambda probes: probes + self.pilot.steps * (factors[probes] / 4) ** (2 / 3))
        squares = mean_squares(self.network, self.pilot.weights, fresh, probes)
        self.rows = squares.output.sqrt_().mul_(factors[probes])
        self.hidden_rows = {
            sector: [part.sqrt_().mul_(factors[probes]) for part in parts] for sector, parts in squares.watched.items()
        }
        self._measure_allowance()

    def steps_for(self, radius: float) -> float:
        """About how many equal steps the whole piece needs for each to stay within `radius`."""
        return self.pilot.steps_for(tuning.STEP_AIM * radius * math.sqrt(1 - self.gain**2))

    @property
    def radius(self) -> float:
        return max(step.radius for step in self.steps)

    def sweep(self, wanted: Wanted) -> None:
        """Cover the piece with steps or, if it is covered, redo the steps whose radius is far above what is `wanted`.

        New passes may widen a range and so lower the allowance. This returns only once every step is within that, and
        otherwise raises `NoTube`.
        """
        if not self.steps:
            self.steps = self._cover(0.0, 1.0, wanted)
        else:
            self._retake(lambda step: step.radius > tuning.STEP_LENIENCE * wanted(step.start, step.stop), wanted)
        for _ in range(tuning.MOST_RETAKES):
            self._measure_allowance()
            if self.radius <= self.allowance:
                return
            self._retake(lambda step: not step.radius <= self.allowance, wanted)
        raise NoTube

    def _measure_allowance(self) -> None:
        """Set `allowance` to the largest radius that keeps every watched error in its room, or raise `NoTube`."""
        least = [LARGEST_RADIUS]
        for sector, rows in self.hidden_rows.items():
            for room, row in zip(sector.room(), rows, strict=True):
                is_exact = (row == 0) & (room >= 0)
                least.append(float(room.div_(rounded_up(row.clone())).masked_fill_(is_exact, math.inf).amin()))
        self.allowance = float(np.min(least))
        # With more steps, two halves would be cheaper.
        most = max(tuning.SWEEP_OVERRUN * self.pilot.steps, tuning.MOST_STEPS)
        if not (self.allowance > 0 and self.steps_for(self.allowance) <= most):
            raise NoTube

    def _retake(self, is_wide: Callable[[TubeSegment], bool], wanted: Wanted) -> None:
        """Replace each run of consecutive steps for which `is_wide` holds by new steps with the `wanted` radius."""
        runs = [(flag, list(run)) for flag, run in itertools.groupby(self.steps, is_wide)]
        parts = (self._cover(run[0].start, run[-1].stop, wanted) if flag else run for flag, run in runs)
        self.steps = [step for part in parts for step in part]

    def _cover(self, start: float, stop: float, wanted: Wanted) -> list[TubeSegment]:
        """Steps from `start` to `stop`, each as long as its defect allows."""
        steps: list[TubeSegment] = []
        before = self._run(start)
        stretch = 1.0  # how much longer steps can be here than the pilot's model says
        overrun = 0.0  # passes beyond those that the model expects
        while before.at < stop:
            target = min(self.allowance, wanted(before.at, before.at))
            # A smaller radius is wanted within this step.
            while wanted(before.at, before.at + stretch / self.steps_for(target)) < target:
                target *= 0.9
            expected = 1 / self.steps_for(target)
            left = stop - before.at
            count = math.ceil(left / (expected * stretch))
            after = self._run(before.at + left / count if count > 1 else stop)
            radius = self.pilot.weights.defect(before, after) / math.sqrt(1 - self.gain**2)
            length = (after.at - before.at) / expected
            overrun += 1 - tuning.SWEEP_OVERRUN * length
            if not (radius < math.inf and overrun < tuning.SPARE_PASSES):
                raise NoTube
            is_short = length <= 1 / tuning.SWEEP_OVERRUN  # rounding puts a floor under the defects
            fitting = length * (tuning.STEP_AIM * target / radius) ** (2 / 3) if radius else 2 * length
            if radius <= self.allowance and (radius <= tuning.STEP_LENIENCE * target or is_short):
                steps.append(TubeSegment(before.at, after.at, radius, self._values(before), self._values(after)))
                stretch = max(math.sqrt(stretch * min(fitting, 2 * stretch)), 1 / tuning.SWEEP_OVERRUN)
                before = after
            else:
                stretch = max(fitting, length / 4)
            del after  # its samples are large
        return steps

    def _run(self, at: float) -> Knot:
        knot = self.network.run(at)
        torch.minimum(self.lower, knot.output, out=self.lower)
        torch.maximum(self.upper, knot.output, out=self.upper)
        return knot

    def _values(self, knot: Knot) -> np.ndarray:
        return self.of_watched(knot.output)

    def of_watched(self, tensor: Tensor) -> np.ndarray:
        """The entries of an output-shaped tensor at the watched outputs."""
        return tensor[0][self._watched].numpy(force=True)
