"""Jobs in copies of this process, one thread each. On small tensors that is far faster than threads within a job."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

import torch
from threadpoolctl import threadpool_limits

Common = TypeVar("Common")
Job = TypeVar("Job")
Answer = TypeVar("Answer")

CAN_FORK = sys.platform == "linux"  # a fork starts at once, and does not run the caller's script again

_task: tuple[Callable[[Any, Any], Any], Any]  # of this worker process


def in_forks(
    work: Callable[[Common, Job], Answer], common: Common, take: Callable[[], Job | None], count: int
) -> Generator[tuple[Job, Answer | None], None, None]:
    """Each job with its answer, until `take` has none left. If a process dies, the jobs in hand come back with None."""
    context = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
    others, running = set(multiprocessing.active_children()), dict[Future[Answer], Job]()
    with ProcessPoolExecutor(count, context, _start, (work, common)) as pool:
        try:
            with suppress(BrokenProcessPool):
                while True:
                    # A job is taken only when it can start, so that it knows all that was found before it.
                    while len(running) < count and (job := take()) is not None:
                        running[_submitted(pool, job)] = job
                    if not running:
                        return
                    for done in wait(running, return_when=FIRST_COMPLETED).done:
                        answer = done.result()
                        yield running.pop(done), answer
            yield from ((job, None) for job in running.values())
        finally:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()


def _submitted(pool: ProcessPoolExecutor, job: object) -> Future[Any]:
    try:
        return pool.submit(_serve, job)
    except BrokenProcessPool as error:
        failed = Future[Any]()
        failed.set_exception(error)
        return failed


def serve_parent() -> None:
    """Leave Ctrl-C to the parent, which ends its workers, and end with it if it is killed."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def _start(work: Callable[[Any, Any], Any], common: object) -> None:
    global _task
    _task = work, common
    serve_parent()
    torch.set_num_threads(1)  # the parent's threads are not here
    threadpool_limits(1)
    gc.freeze()  # or each full collection walks all of torch


def _serve(job: object) -> Any:
    work, common = _task
    return work(common, job)
