"""What the engine hands to the tasks."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

import numpy as np

from unet_star.verdict import Verdict as Verdict

if TYPE_CHECKING:
    from unet_star.search.certificate import Hints


@dataclass(frozen=True)
class ProofForecast:
    """What a proof is expected to cost: the ReLUs that switch inside the set, and the seconds."""

    kinks: int
    seconds: float


@dataclass(frozen=True, eq=False)
class ProvedPart:
    """A part of the one parameter's `[0, 1]` on which every voxel is proved or has a witness, apart from `ties`."""

    low: float
    high: float
    ties: np.ndarray  # flat positions


@dataclass(frozen=True)
class ObservedRuns:
    """What real inputs did in onnxruntime, whatever was proved."""

    inputs: int  # the number of inputs that were run on the whole volume, or on every tile
    flips: int  # voxels that some input flipped
    worst_dice: float
    voxels: tuple[int, int]  # the least and the most foreground


@dataclass(frozen=True, eq=False)
class VoxelVerdicts:
    """The engine's answer for one image: each voxel's verdict, the witnesses, and a record of the work."""

    labels: np.ndarray  # uint8 [z, y, x], onnxruntime's on the clean image
    verdicts: np.ndarray  # uint8 [z, y, x] of Verdict
    witnesses: np.ndarray  # float64 [witnesses, parameters] in [0, 1], each replayed
    witness_of: np.ndarray  # signed [z, y, x], a witness that flips the voxel, or -1
    status: Literal["complete", "timeout"]
    initial_generators: int
    final_generators: int  # of the largest star
    slack: float  # how far from zero the closest margins had to stay for a proof
    seconds: float  # from the reference pass to the last verdict
    stages: dict[str, dict[str, float]] = field(default_factory=dict)  # stage -> {"decided": n, "seconds": s}
    advice: tuple[str, ...] = ()  # why something stayed unknown, and what to try
    units: int = 0  # the number of units of work, each with a star of its own
    observed: ObservedRuns | None = None
    forecast: ProofForecast | None = None
    proved_part: ProvedPart | None = None
    certificate: dict[str, np.ndarray] | None = None
    error_probability: float = 0.0  # the chance that our own random probes made some proof wrong; 0 if none were used
    seed: int | None = None  # of those probes


@dataclass(frozen=True)
class Progress:
    """The counts so far, in voxels: those of interest, those shown to change, and those still unknown."""

    of_interest: int
    fragile: int
    unknown: int
    stage: str
    forecast: ProofForecast | None = None
    done: float = 0.0  # the share of the set whose work is finished
    seconds: float = 0.0  # since the analysis began
    worst_dice: float = 1.0  # of the foreground, over the real inputs so far


@dataclass(frozen=True, eq=False)
class Answer:
    """The result of asking whether some input of a set meets a condition, with its witness or its advice."""

    result: Literal["sat", "unsat", "unknown", "timeout"]
    witness: np.ndarray | None = None  # parameters in [0, 1], replayed, when sat
    bracket: tuple[int, int] | None = None  # of a count: the most seen on one input, and the most that is possible
    advice: tuple[str, ...] = ()
    hints: tuple["Hints", ...] = ()  # for a certificate
    error_probability: float = 0.0  # the chance that our own random probes made the proof wrong; 0 if none were used
    seed: int | None = None  # of those probes
