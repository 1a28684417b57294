"""Which inputs an assessment runs, and how many it takes for what it claims."""

from bisect import bisect_left
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import scipy

from unet_star.errors import InputError
from unet_star.options import Options
from unet_star.results.reports import DesignRecord
from unet_star.results.sample import draws_for
from unet_star.study.limits import Limits

MOST_DRAWS = 10**7


@dataclass(frozen=True)
class Sampling:
    """The terms of a statistical guarantee. Give it as `assess` to `tolerance` or `cohort`, in place of proofs.

    Attributes:
        risk: The share of inputs that may break a bound.
        confidence: The probability, over the draws, that this share is not exceeded.
        seed: The seed of the draws.

    Examples:
        >>> unet_star.Sampling(risk=0.05, confidence=0.95)
        Sampling(risk=0.05, confidence=0.95, seed=0)
    """

    risk: float = 0.01
    confidence: float = 0.99
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in ("risk", self.risk), ("confidence", self.confidence):
            if not 0 < value < 1:
                raise InputError(f"the {name} must lie between 0 and 1, not {value:g}")
        if not (isinstance(self.seed, Integral) and self.seed >= 0):
            raise InputError(f"the seed must be a whole number of 0 or more, not {self.seed!r}")
        for name, kind in ("risk", float), ("confidence", float), ("seed", int):  # JSON takes no NumPy scalar
            object.__setattr__(self, name, kind(getattr(self, name)))

    def risk_after(self, calibration: int, scores: int) -> float:
        return (
            float(scipy.special.betaincinv(scores, calibration - scores + 1, self.confidence))
            if calibration >= scores
            else 1.0
        )

    def calibration(self, scores: int) -> int:
        """The fewest calibration draws that reach the risk."""
        count = bisect_left(range(MOST_DRAWS), True, key=lambda n: self.risk_after(n, scores) <= self.risk)
        if count == MOST_DRAWS:
            raise InputError(f"a risk of {self.risk:g} needs more than {MOST_DRAWS:,} draws; give a larger --risk")
        return count


@dataclass(frozen=True)
class Design:
    """What an assessment's draws are for: by default bounds of their own, or with `limits` only showing that those are
    kept.

    Limits that are fixed beforehand make one yes-or-no event. If a share above `risk` of the inputs breaks them, `n`
    draws all keep them with a chance below `(1 - risk)^n`. That also holds for a random one of several `scans` with
    `n / scans` draws each, since a product of chances is at most the same power of their mean.
    """

    sampling: Sampling
    limits: Limits | None = None
    inputs: int | None = None  # if set, so many inputs are run, and nothing is claimed of any other
    scans: int = 1

    def __post_init__(self) -> None:
        if self.inputs is not None and not (isinstance(self.inputs, Integral) and 0 < self.inputs <= MOST_DRAWS):
            raise InputError(f"the draws must be a whole number from 1 to {MOST_DRAWS:,}, not {self.inputs!r}")

    @classmethod
    def for_limits(cls, sampling: Sampling, limits: Limits, scans: int = 1) -> "Design":
        """The design that tests these limits. A limit on fragility counts all inputs' flips together, so it needs full
        bounds."""
        if limits and limits.max_fragility is None:
            return cls(sampling, limits, scans=scans)
        if scans > 1:
            raise InputError("--pooled takes no limit on fragility, which is not a figure of one input")
        return cls(sampling)

    @classmethod
    def of(cls, record: DesignRecord, sampling: Sampling, inputs: int) -> "Design":
        """Rebuild a design from a report's record. `inputs` is the number that the run was to make."""
        limits = None if record["limits"] is None else Limits.of(record["limits"])
        return cls(sampling, limits, inputs if record["purpose"] == "observed" else None, record["scans"])

    @property
    def purpose(self) -> Literal["bounds", "limits", "observed"]:
        return "observed" if self.inputs else "limits" if self.limits else "bounds"

    def record(self, ends: int) -> DesignRecord:
        limits = self.limits.stated() if self.limits else None
        return {"purpose": self.purpose, "limits": limits, "scans": self.scans, "ends": ends}

    def draws(self, scores: int) -> int:
        """The number of random draws that the design needs, or its fixed number of inputs if nothing is claimed."""
        if self.inputs:
            return int(self.inputs)
        if self.limits:
            return -(-self.sampling.calibration(1) // self.scans)
        return draws_for(self.sampling.calibration(scores))


def check_no_engine_options(options: Options) -> None:
    defaults = Options()
    for name in "method", "relu", "concat", "solver", "drop_zero_generators", "certificate":
        if getattr(options, name) != getattr(defaults, name):
            option = "keep-zero-generators" if name == "drop_zero_generators" else name
            raise InputError(f"--{option} belongs to a proof, and an assessment only runs the model")
