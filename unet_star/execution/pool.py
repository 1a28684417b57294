"""The one interface through which jobs run: in this process, in others on this machine, or on Ray."""

from collections.abc import Callable, Generator, Iterable
from functools import partial
from typing import TypeVar

from unet_star.clock import Clock
from unet_star.execution import journal
from unet_star.options import Options

Common = TypeVar("Common")
Job = TypeVar("Job")
Answer = TypeVar("Answer")

GRACE = 3.0  # seconds past the deadline for workers to hand in what they have


class Pool:
    """This process alone, one job at a time with all threads."""

    is_here = True

    def __init__(self, options: Options) -> None:
        self.options = options  # for one job

    def each(
        self,
        work: Callable[[Common, Job], Answer],
        common: Common,
        take: Callable[[], Job | None],
        clock: Clock | None = None,
    ) -> Generator[tuple[Job, Answer | None], None, None]:
        """Each job with its answer as it ends, or with None if it killed its worker, until `take` has none left.

        A job is taken only when it can start, so that it knows all that was found before it. Work that runs elsewhere
        is given up a little after the `clock` runs out.
        """
        while (job := take()) is not None:
            yield job, work(common, job)


class Journalled(Pool):
    """This process too, for a task that outlives it: the jobs of a predecessor that was killed are not run again."""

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
    """A `take` for jobs that are known beforehand."""
    return partial(next, iter(jobs), None)
