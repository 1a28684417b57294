"""A proof and an assessment behind one interface, for the tasks that loop over scans or artefacts."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from unet_star.clock import Clock
from unet_star.results.reports import Asked, OnOneImage, Report
from unet_star.search.outcomes import Progress
from unet_star.study.limits import Limits
from unet_star.study.perturbation import Perturbation
from unet_star.tasks.segmentation.assessment import assessor
from unet_star.tasks.segmentation.assessment.assessor import Assessor
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.plan import Plan
from unet_star.tasks.segmentation.proof import outlook
from unet_star.tasks.segmentation.proof.prover import Prover


class Evaluation(Protocol):
    """A method, by proof or by random draws, that answers one question about one study."""

    def asked(self) -> Asked:
        """The report's record of the question, without any work on it."""

    def check(self) -> None:
        """Raise early the input errors that `answer` would raise."""

    def plan(self, forecasts: bool = False) -> Plan: ...

    def is_finished(self, earlier: OnOneImage, seconds: float) -> bool:
        """Whether another run of `seconds` would add nothing to an earlier answer to this question."""

    def answer(self, destination: Destination, clock: Clock) -> Report: ...


@dataclass
class Proof:
    """The evaluation of one perturbation by a proof."""

    prover: Prover
    perturbation: Perturbation
    limits: Limits
    watch: Callable[[Progress], None] | None = None  # it may raise OutOfTime
    stopped: str | None = None  # why an earlier process ended, whose checkpoint is then the answer

    def asked(self) -> Asked:
        return self.prover.asked(self.perturbation, self.prover.study.options)

    def check(self) -> None:
        _ = self.prover.study.segmenter.network
        self.prover.engine.members(self.perturbation)

    def plan(self, forecasts: bool = False) -> Plan:
        options = self.prover.study.options
        return outlook.plan_of(self.prover.engine, self.perturbation, options, time.perf_counter(), forecasts)

    def is_finished(self, earlier: OnOneImage, seconds: float) -> bool:
        return earlier["status"] == "complete" or earlier["seconds"]["total"] >= 0.9 * seconds

    def answer(self, destination: Destination, clock: Clock) -> OnOneImage:
        options = self.prover.study.options.within(clock.seconds)
        return self.prover.answer(
            self.perturbation, options, clock.started, destination, self.watch, self.stopped, self.limits
        ).report


@dataclass
class Draws:
    """The evaluation of one perturbation by random draws."""

    experiment: Experiment
    continuation: str = "Run it again to continue."

    def asked(self) -> Asked:
        return Assessor(self.experiment, Clock()).asked()

    def check(self) -> None:
        if self.experiment.study.segmenter.cost().seconds <= assessor.QUICK_RUN:
            _ = self.experiment.study.clean

    def plan(self, forecasts: bool = False) -> Plan:
        return assessor.plan_of(self.experiment, time.perf_counter())

    def is_finished(self, earlier: OnOneImage, seconds: float) -> bool:
        sampling = self.experiment.design.sampling
        stored = dict(earlier)
        is_same = (stored["risk_asked"], stored["confidence"]) == (sampling.risk, sampling.confidence)
        return is_same and earlier["status"] == "complete"

    def answer(self, destination: Destination, clock: Clock) -> OnOneImage:
        assessor.check_clean_fits(self.experiment)
        return Assessor(self.experiment, clock, destination, self.continuation).answer().report
