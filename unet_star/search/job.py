"""Running one unit within its time and memory, in any process."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from unet_star import tuning
from unet_star.clock import Clock
from unet_star.errors import is_out_of_memory
from unet_star.execution.alarm import Overdue, alarm
from unet_star.execution.budget import RUNTIME_BYTES, job_memory
from unet_star.options import Resources
from unet_star.properties.problem import Problem
from unet_star.search.branching.input_splitting import halves
from unet_star.search.examination import examine, open_part
from unet_star.search.findings import Findings
from unet_star.search.part import TilePart, forget, problem_of
from unet_star.search.stops import OUT_OF_MEMORY
from unet_star.search.unit import Unit, UnitOutcome
from unet_star.tiling.scan import TileableScan


@dataclass(frozen=True, eq=False)
class UnitJob:
    """One unit, with all that a worker needs to run it beside the problem or the scan."""

    frontier: int  # the index of the unit's frontier
    part: TilePart | None  # the unit's tile, if the source is a scan
    unit: Unit
    seconds: float  # until the deadline
    share: float  # the seconds that it should take at most, since other tiles wait
    peers: int = 0  # the units that wait for their first bound by the certified gain
    shortages: int = 0  # how often its frontier has run out of memory

    @property
    def is_opening(self) -> bool:
        """Whether this is its tile's first unit, which only runs real inputs."""
        return self.part is not None and self.part.lost is None


def work(
    source: Problem | TileableScan, job: UnitJob, watch: Callable[[UnitJob, Findings, str], None] | None = None
) -> UnitOutcome:
    """Run one job within its time and memory, and return what it found. `watch` sees each finding as it is made.

    If memory runs out, the open questions come back as new units: for smaller batches first, then off the GPU, and then
    in smaller boxes.
    """
    clock = Clock(job.seconds, job.seconds / (1 + job.peers))
    adjusted = _for_shortages(source, job.shortages)
    gpu_retries = 1 if source.resources.device == "cuda" else 0  # a GPU gets one more retry, on the CPU

    def observe(found: Findings, stage: str) -> None:
        # A star or a sweep that is cut short is wasted, so the job's share of time binds only once one is done.
        is_preview = stage in ("", "observed", "star", "gain") and not any(found.outcome.generators)
        if clock.seconds == job.seconds and not is_preview:
            clock.seconds = min(job.seconds, max(job.share, tuning.STAR_TIME_FACTOR * clock.elapsed))
        if watch:
            watch(job, found, stage)

    try:
        with job_memory(source.resources), alarm(job.seconds):
            if isinstance(adjusted, Problem):
                problem = adjusted
            else:
                assert job.part
                problem = problem_of(adjusted, job.part)
            run: Callable[..., UnitOutcome] = open_part if job.is_opening else examine
            outcome = run(problem, job.unit, clock, observe)
    except Overdue:
        return UnitOutcome(splits=[[replace(job.unit)]])
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if isinstance(adjusted, TileableScan):
            forget(adjusted)
        may_retry = not job.is_opening and job.shortages <= gpu_retries
        return UnitOutcome(splits=[[replace(job.unit)]] if may_retry else [], stop=OUT_OF_MEMORY, is_out_of_memory=True)
    if clock.left <= 0:  # only Ctrl-C, or an observer that has seen enough, counts as an interruption
        outcome.interrupted = False
    if outcome.is_out_of_memory and outcome.splits and not job.is_opening:
        outcome.stop = OUT_OF_MEMORY
        if (attempts := job.shortages - gpu_retries) > 0:
            has_few = problem.input_set.parameters <= tuning.FEW_PARAMETERS
            may_halve = problem.algorithm.branches and has_few and attempts <= tuning.SHORTAGE_HALVINGS
            parts = halves(problem, outcome.splits[0][0], None) if may_halve else []
            outcome.splits = [parts] if parts else []
    return outcome


def with_resources(source: Problem | TileableScan, resources: Resources) -> Problem | TileableScan:
    other = copy.copy(source)
    other.resources = resources
    if resources.workers != source.resources.workers:  # a fork lacks the threads of its parent's sessions
        other.network = replace(source.network, threads=resources.workers)
    return other


def _for_shortages(source: Problem | TileableScan, shortages: int) -> Problem | TileableScan:
    """The problem or scan with less memory to plan for, after it has run out `shortages` times.

    The result is cached, and so keeps the prepared problem of its last tile.
    """
    resources = source.resources
    runtime = RUNTIME_BYTES / 1e9
    if resources.device == "cuda" and shortages > 1:
        resources = replace(resources, device="cpu")
    elif shortages:
        reduced = runtime + tuning.SHORTAGE_SHRINK * (resources.memory - runtime)
        resources = resources.with_memory(min(resources.memory, reduced))
    if (latest := _latest.get(source, source)).resources == resources:
        return latest
    for one in source, latest:
        if isinstance(one, TileableScan):
            forget(one)
    _latest[source] = with_resources(source, resources)
    return _latest[source]


_latest: WeakKeyDictionary[Problem | TileableScan, Problem | TileableScan] = WeakKeyDictionary()
