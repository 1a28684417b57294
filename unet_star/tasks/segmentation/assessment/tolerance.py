"""The strongest artefact at which an assessment still keeps a limit."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from unet_star.clock import Clock
from unet_star.files.atomic import result_folder
from unet_star.options import Options
from unet_star.results.assessment import Assessment
from unet_star.results.result import Report, write_report
from unet_star.tasks.segmentation.assessment.assess import Run, asked, save
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.guarantee import Sampling
from unet_star.tasks.segmentation.assessment.running import connected
from unet_star.tasks.segmentation.figures import DICE
from unet_star.tasks.segmentation.record import nothing_segmented
from unet_star.tasks.segmentation.strengths import Bisection, Template

MOST_PROBES = 20  # any of them could be the one that passes by luck, so they share the confidence


@dataclass(eq=False)
class LikelySearch:
    experiment: Experiment
    template: Template
    limit: dict[str, float]
    sampling: Sampling
    options: Options
    clock: Clock
    probes: list[Report] = field(default_factory=list)
    best: dict[str, tuple[float, Assessment]] = field(default_factory=dict)  # the latest "likely" and "exceeded"

    def __post_init__(self) -> None:
        self.size = int(np.count_nonzero(self.experiment.subject.inside(self.experiment.reference)))
        if "max_fragility" in self.limit and not self.size:
            raise nothing_segmented(self.experiment.subject)

    def run(self, low: float, high: float, on_probe: Callable[[Report], None] | None) -> Report:
        self.experiment.under(self.template.at(low), 0)  # refuses a bad end now
        # The low end is mostly 0, so it is taken to pass, and gets its draws only if nothing above it does.
        bisection, status = Bisection(low, high, self.template.whole, proved=low), "timeout"
        with connected(self.experiment, self.options), suppress(KeyboardInterrupt):
            started = self.clock.elapsed - self.experiment.seconds
            while (strength := self._next(bisection)) is not None:
                self.probes.append(probe := self._probe(strength))
                if on_probe:
                    on_probe(probe)
                if probe["outcome"] == "unfinished":
                    break
                bisection.record(strength, "proved" if probe["outcome"] == "likely" else "refuted")
            else:
                status = "complete"
        report = {
            "task": "assess-tolerance",
            "status": status,
            "tolerance": {name: self.best[name][0] if name in self.best else None for name in ("likely", "exceeded")},
            "risk": self.sampling.risk,
            "confidence": self.sampling.confidence,
            "observed": self.best["exceeded"][1].report["observed"] if "exceeded" in self.best else None,
            "limit": self.limit,
            "search": [low, high],
            "probes": self.probes,
            "parts": list(self.best),
            "seconds": {"analysis": self.clock.elapsed - started, "total": self.clock.elapsed},
            **asked(self.experiment, self.options),
        }
        return report | {"inputs": report["inputs"] | {"perturbations": self.template.texts}}

    def write(self, report: Report, out: Path | str, force: bool) -> None:
        with result_folder(out, force) as folder:
            for name, (_, result) in self.best.items():
                (folder / name).mkdir()
                save(result, folder / name)
            write_report(report, folder)

    def _next(self, bisection: Bisection) -> float | None:
        if len(self.probes) < MOST_PROBES - 1 and (strength := bisection.next()) is not None:
            return strength
        tried = any(probe["strength"] == bisection.low for probe in self.probes)
        return None if tried or "likely" in self.best else bisection.low

    def _probe(self, strength: float) -> Report:
        """Fresh draws, since the earlier ones chose this strength. They end as soon as they break the limit."""
        seed = MOST_PROBES * self.sampling.seed + len(self.probes)
        sampling = replace(self.sampling, confidence=1 - (1 - self.sampling.confidence) / MOST_PROBES, seed=seed)
        run = Run(self.experiment.under(self.template.at(strength), seed), sampling, self.options, self.clock)
        with closing(run.steps()) as steps:
            sample = run.sample
            exceeded = any(not self._keeps(sample.figures[-1][0, DICE], np.count_nonzero(sample.times)) for _ in steps)
        result = run.result()
        likely = result.report["likely"] if result.report["status"] == "complete" else None
        if exceeded:
            outcome, likely, result.report["advice"] = "exceeded", None, ["The draws ended once they broke the limit."]
        elif likely:
            outcome = "likely" if self._keeps(likely["dice_at_least"], likely["envelope"]) else "undecided"
        else:
            outcome = "unfinished"
        if outcome in ("likely", "exceeded"):
            self.best[outcome] = strength, result
        return {"strength": strength, "outcome": outcome, "observed": result.report["observed"], "likely": likely}

    def _keeps(self, dice: float, voxels: int | np.integer) -> bool:
        if "min_dice" in self.limit:
            return bool(dice >= self.limit["min_dice"])
        return bool(voxels / self.size <= self.limit["max_fragility"])
