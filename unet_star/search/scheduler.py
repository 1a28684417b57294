"""Scheduling the units of one or many frontiers, so that no tile's hard voxels delay another's cheap stages."""

import multiprocessing
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace

from unet_star import tuning
from unet_star.clock import Clock, OutOfTime
from unet_star.execution.budget import RUNTIME_BYTES, free_bytes
from unet_star.execution.pool import Pool
from unet_star.execution.processes import CAN_FORK, Processes
from unet_star.options import LEAST_SHARE
from unet_star.properties.problem import Problem
from unet_star.search.findings import Findings
from unet_star.search.frontier import Frontier
from unet_star.search.job import UnitJob, with_resources, work
from unet_star.search.stops import DIED, Cause
from unet_star.search.unit import UnitOutcome
from unet_star.tiling.memory import dense_bytes, gain_bytes
from unet_star.tiling.planning import tile_bytes
from unet_star.tiling.scan import TileableScan


def search(
    source: Problem | TileableScan,
    frontiers: list[Frontier],
    pool: Pool,
    clock: Clock,
    observe: Callable[[str], None] = lambda stage: None,
) -> bool:
    """Run the frontiers' units until none is left or an input violates the property. Returns whether none is left.

    A timeout or Ctrl-C also ends the search.

    `observe` is called whenever the frontiers have changed, and may raise `OutOfTime`.
    """

    shortages = [0] * len(frontiers)

    def take() -> UnitJob | None:
        while ready := [index for index, frontier in enumerate(frontiers) if frontier.waiting]:
            index = min(ready, key=lambda index: frontiers[index].round)
            # Even with no time left, a lone part is opened, so that a result says what the set's centre flips.
            is_lone_opening = len(frontiers) == 1 and not frontiers[index].is_opened
            overtime = tuning.OPENING_OVERTIME if is_lone_opening else 0
            if clock.left <= -overtime:
                break
            others = sum(len(frontiers[other].waiting) for other in ready if other != index)
            if unit := frontiers[index].take():
                share = clock.left * tuning.TURN_SHARE / others if others else clock.left
                return UnitJob(
                    frontier=index,
                    part=frontiers[index].part,
                    unit=unit,
                    seconds=clock.left,
                    share=share,
                    peers=sum(frontiers[other].first_gains for other in ready),
                    shortages=shortages[index],
                )
        return None

    def watch(job: UnitJob, found: Findings, stage: str) -> None:
        frontiers[job.frontier].note(job.unit, found.outcome)
        observe(stage)

    def here() -> Generator[tuple[UnitJob, UnitOutcome | None], None, None]:
        """Yield each job and its outcome, run in this process on all threads until so many wait that forking pays."""
        may_fork = True
        while job := take():
            started = clock.elapsed
            yield job, work(source, job, watch)
            backlog = sum(len(frontier.waiting) for frontier in frontiers)
            is_long = may_fork and backlog * (clock.elapsed - started) > tuning.FORK_SECONDS
            if is_long and backlog > 1 and clock.left > tuning.FORK_SECONDS:
                count = _forks_for(source, frontiers)
                may_fork = count > backlog  # forks end only with the search, or because they fail
                if 1 < count <= backlog:
                    yield from forked(count)

    def forked(count: int) -> Generator[tuple[UnitJob, UnitOutcome | None], None, None]:
        """Yield each job and its outcome, run in `count` forked processes that share the memory.

        If one dies or runs out of memory, the others finish their jobs, and this process redoes the failed ones.
        """
        failed = list[UnitJob]()
        alone = source.resources.for_worker(free_bytes(source.resources) / 1e9 / count)

        def take_for_fork() -> UnitJob | None:
            return None if failed else take()

        with closing(Processes(alone, count).each(work, with_resources(source, alone), take_for_fork, clock)) as done:
            for job, outcome in done:
                if _needs_more(outcome):
                    failed.append(job)
                else:
                    yield job, outcome
        for job in failed if clock.left > 0 else ():
            yield job, work(source, replace(job, seconds=clock.left), watch)

    jobs = here() if pool.is_here else pool.each(work, source, take, clock)
    with suppress(KeyboardInterrupt, OutOfTime), closing(jobs) as finished:
        for job, outcome in finished:
            outcome = outcome or UnitOutcome(stop=DIED)
            if outcome.is_out_of_memory and frontiers[job.frontier].is_opened:  # real inputs have no batches to shrink
                shortages[job.frontier] = max(shortages[job.frontier], job.shortages + 1)
            frontiers[job.frontier].absorb(job.unit, outcome)
            if outcome.interrupted or frontiers[job.frontier].ledger.violation:
                break
            observe(next(reversed(outcome.stages), "star"))
    for frontier in frontiers:
        for witness in list(frontier.ledger.witnesses):  # Ctrl-C may have come in the middle of one
            frontier.ledger.witness(witness)
    return not any(frontier.ledger.units for frontier in frontiers)


def _forks_for(source: Problem | TileableScan, frontiers: list[Frontier]) -> int:
    """How many processes to fork: as many as each have room for their generators, or 1 if threads would do better."""
    resources = source.resources
    if not CAN_FORK or resources.device != "cpu" or multiprocessing.current_process().daemon:
        return 1
    if isinstance(source, Problem):
        dense = dense_bytes(source.graph)
    else:
        dense = tile_bytes(source, [frontier.part.tile for frontier in frontiers if frontier.part])
    needed = tuning.FORK_ROOM * dense
    if any(unit.is_for_gain for frontier in frontiers for *_, unit in frontier.waiting):
        needed = max(needed, gain_bytes(source.network.graph, source.network))
    count = min(resources.workers, int(free_bytes(resources) / max(LEAST_SHARE * 1e9, RUNTIME_BYTES + needed)))
    return count if tuning.CORES_PER_FORK * count > resources.workers else 1


def _needs_more(outcome: UnitOutcome | None) -> bool:
    """Whether a forked job should be redone with all the memory: it died, ran out, or gave up for lack of memory."""
    if not outcome or outcome.is_out_of_memory:
        return True
    return bool(outcome.stop and outcome.stop.cause is Cause.MEMORY and not outcome.splits)
