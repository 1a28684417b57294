"""Estimating a proof's cost, and stopping it early once its limits are known to pass or fail."""

import time
from dataclasses import replace

import numpy as np

from unet_star import tuning
from unet_star.clock import OutOfTime
from unet_star.execution.budget import RUNTIME_BYTES
from unet_star.options import Options
from unet_star.search.outcomes import Progress
from unet_star.star.cost import generator_cost
from unet_star.study.limits import Limits, judge
from unet_star.study.measures import LEAST_VOXELS, Structures
from unet_star.study.perturbation import Perturbation
from unet_star.study.standings import of_sizes
from unet_star.study.study import Study
from unet_star.tasks.segmentation.plan import Plan
from unet_star.tasks.segmentation.proof.engine import StudyEngine


def plan_of(engine: StudyEngine, perturbation: Perturbation, options: Options, started: float, forecasts: bool) -> Plan:
    """Estimate a proof's time and memory from the cost of one pass.

    With `forecasts`, and if a pass is quick, the engine runs until it gives its own forecast of the time.
    """
    study = engine.study
    if study.segmenter.pipeline:
        study.prepare()
        cost = study.segmenter.cost()
        windows = cost.windows
        inferences = cost.inferences
        one_pass = cost.seconds
    else:
        sliding = study.model.deployment.windows(study.subject.image.shape[1:])
        windows, inferences = (sliding.count // len(sliding.flips), sliding.count) if sliding else (1, 1)
        one_pass = sum(map(generator_cost, study.segmenter.network.graph.nodes)) / tuning.MULTIPLICATIONS_PER_SECOND
    seconds = tuning.USUAL_PROOF_PASSES * one_pass / options.workers
    if forecasts and one_pass <= tuning.QUICK_PASS_SECONDS:
        seconds = _forecast(engine, perturbation, options)
    gigabytes = min(options.memory, (RUNTIME_BYTES + tuning.PROOF_BYTES_PER_SECOND * seconds) / 1e9)
    return Plan(windows, inferences, 0, gigabytes, time.perf_counter() - started + seconds)


def _forecast(engine: StudyEngine, perturbation: Perturbation, options: Options) -> float:
    forecasts: list[float] = []

    def stop_at_forecast(progress: Progress) -> None:
        if progress.forecast:
            forecasts.append(progress.forecast.seconds)
            raise OutOfTime

    local = replace(options, checkpoint=None, certificate=False, ray=None)
    found = engine.decide(engine.members(perturbation), local, stop_at_forecast)
    return forecasts[0] if forecasts else found.forecast.seconds if found.forecast else found.seconds


class Settling:
    """A progress callback that stops the engine once the limits are known to fail or to pass.

    They fail if a real input breaks one. They pass if they would hold even with all flipped and unknown voxels in any
    one structure. This only saves time: the result is judged afterwards like any other.
    """

    def __init__(self, study: Study, structures: Structures, reference: np.ndarray, limits: Limits) -> None:
        self.study = study
        self.structures = structures
        self.limits = limits
        reference = study.subject.inside(reference)
        self.sizes = structures.figures(reference, reference)[:, LEAST_VOXELS]

    def __call__(self, progress: Progress) -> None:
        if progress.unknown and not self.study.label_steps and self._is_settled(progress):
            raise OutOfTime

    def _is_settled(self, progress: Progress) -> bool:
        most = self.limits.max_fragility
        if most is not None and progress.fragile > most * self.sizes[0]:
            return True
        if progress.worst_dice < (self.limits.min_dice or 0):
            return True
        standings = of_sizes(self.structures, self.sizes, progress.fragile + progress.unknown, self.study.names)
        return judge(standings, self.limits).outcome == "passed"
