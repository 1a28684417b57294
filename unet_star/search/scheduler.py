"""Handing out the units of one or many frontiers, so that no tile's hard voxels keep another from its cheap stages."""

import copy
import math
import multiprocessing
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import torch

from unet_star import tuning
from unet_star.clock import Clock, OutOfTime
from unet_star.execution.pool import Pool
from unet_star.execution.processes import CAN_FORK, Processes
from unet_star.options import LEAST_MEMORY, Options
from unet_star.properties.problem import Problem
from unet_star.search.cascade import examine, open_part
from unet_star.search.findings import Findings
from unet_star.search.frontier import Frontier
from unet_star.search.part import Part, forget, problem_of
from unet_star.search.unit import Outcome, Unit
from unet_star.tiling.memory import RUNTIME_BYTES
from unet_star.tiling.scan import Scan

DIED = "a worker died several times on the same work, perhaps for lack of memory: lower --memory"
OUT_OF_MEMORY = "the machine ran out of memory: lower --memory"


@dataclass(frozen=True, eq=False)
class Job:
    frontier: int
    part: Part | None
    unit: Unit
    seconds: float  # until the deadline
    share: float  # of those, while other tiles wait


def search(
    source: Problem | Scan,
    frontiers: list[Frontier],
    pool: Pool,
    clock: Clock,
    observe: Callable[[str], None] = lambda stage: None,
) -> bool:
    """Work until no unit is left or one input violates the property; false if time ran out or Ctrl-C came first.

    `observe` is called whenever the frontiers have changed, and may raise `OutOfTime`.
    """

    def take() -> Job | None:
        while ready := [index for index, frontier in enumerate(frontiers) if frontier.waiting]:
            index = min(ready, key=lambda index: frontiers[index].round)
            # Even with no time left, a lone part is opened, so that a result says what the set's centre flips.
            if clock.left <= 0 and (len(frontiers) > 1 or frontiers[index].is_opened):
                break
            others = sum(len(frontiers[other].waiting) for other in ready if other != index)
            if unit := frontiers[index].take():
                share = clock.left / (2 * others) if others else math.inf
                return Job(index, frontiers[index].part, unit, clock.left, share)
        return None

    def watch(job: Job, found: Findings, stage: str) -> None:
        frontiers[job.frontier].note(job.unit, found.outcome)
        observe(stage)

    def here() -> Generator[tuple[Job, Outcome | None], None, None]:
        """One job at a time on all threads, until so many wait that a process for each core pays."""
        count = _forks_for(source)
        while job := take():
            started = clock.elapsed
            yield job, _work(source, job, watch)
            backlog = sum(len(frontier.waiting) for frontier in frontiers)
            if 1 < count <= backlog and backlog * (clock.elapsed - started) > tuning.FORK_SECONDS:
                memory = (source.options.memory + (count - 1) * RUNTIME_BYTES / 1e9) / count  # forks share the runtime
                alone = _with(source, replace(source.options, workers=1, memory=memory))
                with closing(Processes(alone.options, count).each(_work, alone, take, clock)) as done:
                    for job, outcome in done:
                        yield job, outcome or _work(source, replace(job, seconds=clock.left), watch)

    jobs = here() if pool.is_here else pool.each(_work, source, take, clock)
    with suppress(KeyboardInterrupt, OutOfTime), closing(jobs) as finished:
        for job, outcome in finished:
            outcome = outcome or Outcome(advice=DIED)
            frontiers[job.frontier].absorb(job.unit, outcome)
            if outcome.interrupted or frontiers[job.frontier].ledger.violation:
                break
            observe(next(reversed(outcome.stages), "star"))
    for frontier in frontiers:
        for witness in list(frontier.ledger.witnesses):  # Ctrl-C may have come in the middle of one
            frontier.ledger.witness(witness)
    return not any(frontier.ledger.units for frontier in frontiers)


def _forks_for(source: Problem | Scan) -> int:
    """Large tensors keep threads busy, and need the memory. So do many cores that only a few processes would use."""
    options = source.options
    count = min(options.workers, int(options.memory / LEAST_MEMORY))
    suits = CAN_FORK and options.device == "cpu" and isinstance(source, Scan) and source.is_small
    return count if suits and 3 * count > options.workers and not multiprocessing.current_process().daemon else 1


def _work(source: Problem | Scan, job: Job, watch: Callable[[Job, Findings, str], None] | None = None) -> Outcome:
    """Out of memory, a job is tried again in smaller batches, and at last off the GPU."""
    clock, options = Clock(job.seconds), source.options

    def observe(found: Findings, stage: str) -> None:
        # A star that is cut short is wasted, so a share begins to bind only once there is one.
        is_preview = stage in ("", "observed", "star") and not any(found.outcome.generators)
        if clock.seconds == job.seconds and not is_preview:
            clock.seconds = min(job.seconds, max(job.share, 2 * clock.elapsed))
        if watch:
            watch(job, found, stage)

    smaller = replace(options, memory=options.memory * 0.6)
    for attempt in (options, smaller, replace(options, device="cpu"))[: 2 + (options.device == "cuda")]:
        with suppress(torch.OutOfMemoryError, MemoryError):
            asked = source if attempt is options else _with(source, attempt)
            if isinstance(asked, Problem):
                outcome = examine(asked, job.unit, clock, observe)
            else:
                assert job.part
                run = open_part if job.part.lost is None else examine
                outcome = run(problem_of(asked, job.part), job.unit, clock, observe)
            outcome.interrupted &= clock.left > 0  # what is left says Ctrl-C, or an observer that has seen enough
            return outcome
        if isinstance(source, Scan):
            forget(source)
    return Outcome(advice=OUT_OF_MEMORY)


def _with(source: Problem | Scan, options: Options) -> Problem | Scan:
    other = copy.copy(source)
    other.options = options
    return other
