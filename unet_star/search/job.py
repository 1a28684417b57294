"""One unit within its time and memory, in whichever process."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from unet_star.clock import Clock
from unet_star.errors import is_out_of_memory
from unet_star.execution.alarm import Overdue, alarm
from unet_star.execution.budget import RUNTIME_BYTES, job_memory
from unet_star.options import Options
from unet_star.properties.problem import Problem
from unet_star.search.branching.input_splitting import halves
from unet_star.search.examination import examine, open_part
from unet_star.search.findings import Findings
from unet_star.search.part import Part, forget, problem_of
from unet_star.search.stops import OUT_OF_MEMORY
from unet_star.search.unit import Outcome, Unit
from unet_star.tiling.scan import Scan
from unet_star.tuning import FEW_PARAMETERS

SHRINK = 0.6  # of the memory for batches, after a shortage
HALVINGS = 8  # of boxes, in one frontier, before more memory is the only hope


@dataclass(frozen=True, eq=False)
class Job:
    frontier: int
    part: Part | None
    unit: Unit
    seconds: float  # until the deadline
    share: float  # of those, while other tiles wait
    shortages: int = 0  # how often its frontier has run out of memory

    @property
    def is_opening(self) -> bool:
        return self.part is not None and self.part.lost is None


def work(source: Problem | Scan, job: Job, watch: Callable[[Job, Findings, str], None] | None = None) -> Outcome:
    """After a shortage, what is left comes back: for smaller batches, then off the GPU, then in smaller boxes."""
    clock, asked = Clock(job.seconds), _thrifty(source, job.shortages)

    def observe(found: Findings, stage: str) -> None:
        # A star or a sweep that is cut short is wasted, so a share begins to bind only once there is one.
        is_preview = stage in ("", "observed", "star", "gain") and not any(found.outcome.generators)
        if clock.seconds == job.seconds and not is_preview:
            clock.seconds = min(job.seconds, max(job.share, 2 * clock.elapsed))
        if watch:
            watch(job, found, stage)

    try:
        with job_memory(source.options), alarm(job.seconds):
            if isinstance(asked, Problem):
                problem = asked
            else:
                assert job.part
                problem = problem_of(asked, job.part)
            run: Callable[..., Outcome] = open_part if job.is_opening else examine
            outcome = run(problem, job.unit, clock, observe)
    except Overdue:
        return Outcome(splits=[[replace(job.unit)]])
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if isinstance(asked, Scan):
            forget(asked)
        may_retry = not job.is_opening and job.shortages <= (source.options.device == "cuda")
        return Outcome(splits=[[replace(job.unit)]] if may_retry else [], stop=OUT_OF_MEMORY, is_short=True)
    outcome.interrupted &= clock.left > 0  # what is left says Ctrl-C, or an observer that has seen enough
    if outcome.is_short and outcome.splits and not job.is_opening:
        outcome.stop = OUT_OF_MEMORY
        if (attempts := job.shortages - (source.options.device == "cuda")) > 0:
            may_halve = problem.options.branches and problem.input_set.parameters <= FEW_PARAMETERS
            parts = halves(problem, outcome.splits[0][0], None) if may_halve and attempts <= HALVINGS else []
            outcome.splits = [parts] if parts else []
    return outcome


def with_options(source: Problem | Scan, options: Options) -> Problem | Scan:
    other = copy.copy(source)
    other.options = options
    if options.workers != source.options.workers:  # a fork lacks the threads of its parent's sessions
        other.network = replace(source.network, threads=options.workers)
    return other


def _thrifty(source: Problem | Scan, shortages: int) -> Problem | Scan:
    """The source with the options for so many shortages. It is kept, and so is the problem of its latest tile."""
    options, runtime = source.options, RUNTIME_BYTES / 1e9
    if options.device == "cuda" and shortages > 1:
        options = replace(options, device="cpu")
    elif shortages:
        options = replace(options, memory=min(options.memory, runtime + SHRINK * (options.memory - runtime)))
    if (latest := _latest.get(source, source)).options == options:
        return latest
    for one in source, latest:
        if isinstance(one, Scan):
            forget(one)
    _latest[source] = with_options(source, options)
    return _latest[source]


_latest: WeakKeyDictionary[Problem | Scan, Problem | Scan] = WeakKeyDictionary()
