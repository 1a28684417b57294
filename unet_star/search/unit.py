"""The unit of work, and what comes back from it. Both are picklable, so a unit can run anywhere."""

from dataclasses import dataclass, field

import numpy as np

from unet_star.properties.problem import Witness
from unet_star.search.certificate import Hints
from unet_star.search.outcomes import ProofForecast
from unet_star.search.stops import Stop

Span = tuple[float, float]  # a part of a parameter's range, which runs from 0 to 1
WHOLE: Span = 0.0, 1.0


@dataclass(frozen=True, eq=False)
class Unit:
    """A box of parameters, and the questions that are not yet proved on it."""

    low: np.ndarray
    high: np.ndarray
    questions: np.ndarray  # ascending
    bound: float = -np.inf  # the parent's least bound; the lowest goes first, since witnesses hide there
    depth: int = 0
    precise: bool = False  # use float64 generators, because some margin was close to its slack
    is_new: bool = False  # no real input has been tried yet
    is_for_gain: bool = False  # it was cut for the certified gain, or a star has proved little on it

    @property
    def has_bound(self) -> bool:
        """Whether a star or the certified gain has bounded the goals of the unit that this one was cut from."""
        return self.bound > -np.inf

    @staticmethod
    def whole(parameters: int, questions: int, span: Span = WHOLE) -> "Unit":
        low, high = (np.full(parameters, end) for end in span)
        return Unit(low, high, np.arange(questions), is_new=True)


@dataclass(eq=False)
class UnitOutcome:
    """What the work on one unit found. A question that is not proved, reached or handed on by a split stays unknown."""

    is_proved: np.ndarray | None = None  # for each of the unit's questions
    witnesses: list[Witness] = field(default_factory=list)
    splits: list[list[Unit]] = field(default_factory=list)  # each has boxes that together cover the unit's
    lost: np.ndarray | None = None  # from a part's first unit: the voxels that its baseline flips
    forecast: ProofForecast | None = None  # from that unit too
    ties: np.ndarray | None = None  # questions that are given up because a margin is within its slack of zero
    hints: Hints | None = None  # for a certificate
    replays: dict[str, tuple[int, int, int]] = field(default_factory=dict)  # each input's digest, and its foreground
    stages: dict[str, dict[str, float]] = field(default_factory=dict)
    generators: tuple[int, int] = (0, 0)  # the number of generators in the first and in the last star
    slack: float = 0.0  # the slack of the margin that is nearest to zero
    error_probability: float = 0.0  # the chance that the random probes of its certified gains misled
    stop: Stop | None = None
    interrupted: bool = False
    is_out_of_memory: bool = False  # it ran out of memory, so the units that it hands on should use less
