"""Independent jobs, each in a process of its own, so that a crash costs one job and its memory is given back."""

import multiprocessing
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

from unet_star.options import Options
from unet_star.ray_cluster import ray_cluster
from unet_star.search.forks import serve_parent

Common = TypeVar("Common")
Job = TypeVar("Job")
Answer = TypeVar("Answer")


def in_processes(
    work: Callable[[Common, Job], Answer], common: Common, jobs: Sequence[Job], at_once: int
) -> Generator[tuple[int, Answer | None], None, None]:
    """Each job's position and answer as it ends, or None if its process died."""
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload([work.__module__])  # torch is imported once, not for every job
    waiting, running = list(enumerate(jobs)), dict[Any, tuple[int, Any]]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                (position, job), (receiver, sender) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, common, job, sender))
                process.start()
                sender.close()
                running[receiver] = position, process
            receiver = cast(Connection, wait(running)[0])
            try:
                answer = receiver.recv()
            except EOFError:
                answer = None
            position, process = running.pop(receiver)
            process.join()
            yield position, answer
    finally:
        for _, process in running.values():
            process.kill()
            process.join()


@contextmanager
def on_ray(
    work: Callable[[Common, Job], Answer], common: Common, jobs: Sequence[Job], options: Options
) -> Iterator[Iterator[tuple[int, Answer | None]]]:
    """The same as Ray tasks of one core each. Ray itself retries a task whose worker dies."""
    with ray_cluster(options) as ray:
        task, stored = ray.remote(num_cpus=1)(work), ray.put(common)
        running = {task.remote(stored, job): position for position, job in enumerate(jobs)}

        def answers() -> Iterator[tuple[int, Answer | None]]:
            while running:
                (done,), _ = ray.wait(list(running))
                try:
                    answer = ray.get(done)
                except ray.exceptions.RayError:
                    answer = None
                yield running.pop(done), answer

        yield answers()


def _serve(work: Callable[[Common, Job], Answer], common: Common, job: Job, sender: Connection) -> None:
    serve_parent()
    sender.send(work(common, job))
