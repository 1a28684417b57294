"""The one interface through which jobs run: in this process, in others on this machine, or on Ray."""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TypeVar

from unet_star.clock import Clock
from unet_star.execution import journal
from unet_star.options import Resources

Common = TypeVar("Common")
Job = TypeVar("Job")
Answer = TypeVar("Answer")

GRACE = 3.0  # seconds past the deadline for workers to hand in what they have


class Pool:
    """The interface of all pools, and the simplest one: it runs one job at a time in this process, with all threads."""

    is_here = True  # whether the jobs run in this process

    def __init__(self, resources: Resources) -> None:
        self.resources = resources  # for one job

    def each(
        self,
        work: Callable[[Common, Job], Answer],
        common: Common,
        take: Callable[[], Job | None],
        clock: Clock | None = None,
    ) -> Generator[tuple[Job, Answer | None], None, None]:
        """Run `work(common, job)` on the jobs that `take` gives, until it gives None.

        Yields each job with its answer as it ends, or with None if it killed its worker.

        A job is taken only when it can start, so that it knows all that was found before it. Work that runs elsewhere
        is given up a little after the `clock` runs out.
        """
        while (job := take()) is not None:
            yield job, work(common, job)


class Journalled(Pool):
    """A pool in this process that journals its answers, so that a successor does not run the same jobs again.

    A job during which the predecessor was killed is answered with None.
    """

    def each(
        self,
        work: Callable[[Common, Job], Answer],
        common: Common,
        take: Callable[[], Job | None],
        clock: Clock | None = None,
    ) -> Generator[tuple[Job, Answer | None], None, None]:
        answers = dict(journal.inherited())
        for number, job in enumerate(iter(take, None)):
            if number not in answers:
                journal.note((number, None))
                answers[number] = work(common, job)
                journal.note((number, answers[number]))
            yield job, answers.pop(number)


def one_by_one(jobs: Iterable[Job]) -> Callable[[], Job | None]:
    """The `take` function of `Pool.each` for jobs that are known beforehand."""
    return partial(next, iter(jobs), None)
