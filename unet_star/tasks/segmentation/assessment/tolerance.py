"""The strongest artefact at which random inputs are still likely to keep a limit."""

import math
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from unet_star.clock import Clock, seconds_left
from unet_star.results.assessment import Assessment
from unet_star.results.judging import standings_of
from unet_star.results.reports import Probe, ToleranceReport
from unet_star.study.limits import Limits, judge
from unet_star.study.measures import LEAST_VOXELS
from unet_star.study.perturbation import Perturbation
from unet_star.study.study import Study
from unet_star.tasks.segmentation.assessment.assessor import Assessor, check_clean_fits, plan_of
from unet_star.tasks.segmentation.assessment.design import Design, Sampling
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.running import connected
from unet_star.tasks.segmentation.plan import Plan
from unet_star.tasks.segmentation.strengths import Bisection, Template

MOST_PROBES = 20  # the most strengths that are tried. Any could pass by luck, so they share the confidence
USUAL_PASSES = 4  # how many strengths of one search usually take all their draws
_OUTCOMES = {"passed": "likely", "failed": "exceeded", "undecided": "undecided"}


class LikelySearch:
    """A bisection for the tolerance, in which each strength is judged by random draws."""

    task = "assess-tolerance"

    def __init__(self, study: Study, template: Template, limits: Limits, sampling: Sampling, started: float) -> None:
        self.study = study
        self.template = template
        self.limits = limits
        self.sampling = sampling
        self.started = started
        self.clock = Clock(seconds_left(study.options.timeout, started))
        self.probes: list[Probe] = []
        self.best: dict[str, tuple[float, Assessor, Assessment]] = {}  # the latest "likely" and "exceeded"

    def plan(self, low: float, high: float, forecasts: bool) -> Plan:
        one = plan_of(self._experiment(high), self.started)
        more = (USUAL_PASSES - 1) * one.draws
        return replace(one, draws=one.draws + more, seconds=one.seconds + more * one.seconds_each)

    def run(self, low: float, high: float, on_probe: Callable[[Probe], None] | None) -> dict[str, Any]:
        """Bisect the strengths from `low` to `high` with random draws, and return the report's findings."""
        self._experiment(low)  # refuses a bad end now
        check_clean_fits(strongest := self._experiment(high))
        begun = self.clock.elapsed
        if not self.study.clean_figures[0, LEAST_VOXELS]:
            raise self.study.nothing_segmented()
        # The low end is mostly 0, so it is taken to pass, and gets its draws only if nothing above it does.
        bisection = Bisection(low, high, self.template.whole, proved=low)
        status = "timeout"
        with connected(strongest), suppress(KeyboardInterrupt):
            while (strength := self._next(bisection)) is not None:
                self.probes.append(probe := self._probe(strength))
                if on_probe:
                    on_probe(probe)
                if probe["outcome"] == "unfinished":
                    break
                bisection.record(strength, "proved" if probe["outcome"] == "likely" else "refuted")
            else:
                status = "complete"
        return {
            "status": status,
            "tolerance": {name: self.best[name][0] if name in self.best else None for name in ("likely", "exceeded")},
            "risk": self.sampling.risk,
            "confidence": self.sampling.confidence,
            "observed": self.best["exceeded"][2].report["observed"] if "exceeded" in self.best else None,
            "probes": self.probes,
            "parts": list(self.best),
            "warnings": self.study.warnings(self.study.clean.reference),
            "seconds": {"analysis": self.clock.elapsed - begun, "total": self.clock.elapsed},
        }

    def write_parts(self, report: ToleranceReport, folder: Path) -> None:
        for name, (_, assessor, result) in self.best.items():
            (folder / name).mkdir()
            assessor.save(result, folder / name)

    def _next(self, bisection: Bisection) -> float | None:
        if len(self.probes) < MOST_PROBES - 1 and (strength := bisection.next()) is not None:
            return strength
        tried = any(probe["strength"] == bisection.low for probe in self.probes)
        return None if tried or "likely" in self.best else bisection.low

    def _experiment(self, strength: float) -> Experiment:
        """The experiment at one strength. It has a fresh seed, since the earlier draws chose this strength."""
        seed = MOST_PROBES * self.sampling.seed + len(self.probes)
        sampling = replace(self.sampling, confidence=1 - (1 - self.sampling.confidence) / MOST_PROBES, seed=seed)
        perturbation = Perturbation.on(self.study.subject, self.template.at(strength))
        return Experiment.of(self.study, perturbation, Design.for_limits(sampling, self.limits))

    def _probe(self, strength: float) -> Probe:
        """Assess one strength, and return its entry in the report. The draws end as soon as they break the limit."""
        assessor = Assessor(self._experiment(strength), self.clock)
        assessor.begin()
        fragility = math.inf if self.limits.max_fragility is None else self.limits.max_fragility
        with closing(assessor.steps()) as steps:
            for _ in steps:
                if np.count_nonzero(assessor.sample.times) / self.study.clean_figures[0, LEAST_VOXELS] > fragility:
                    break
        result = assessor.result()
        report = result.report
        judged, reason = judge(standings_of(report), self.limits)
        outcome = "unfinished" if judged == "undecided" and report["status"] != "complete" else _OUTCOMES[judged]
        if outcome == "exceeded":
            report["advice"] = ["The draws ended once they broke the limit."]
        if outcome in ("likely", "exceeded"):
            self.best[outcome] = strength, assessor, result
        likely = report["likely"] if report["status"] == "complete" and outcome != "exceeded" else None
        return {
            "strength": strength,
            "outcome": outcome,
            "reason": reason,
            "observed": report["observed"],
            "likely": likely,
        }
