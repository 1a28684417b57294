"""Independent jobs, each in a process of its own, so that a crash costs one job and its memory is given back."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

Job = TypeVar("Job")
Answer = TypeVar("Answer")


def in_processes(
    work: Callable[[Job], Answer], jobs: Sequence[Job], at_once: int
) -> Generator[tuple[int, Answer | None], None, None]:
    """Each job's position and answer as it ends, or None if its process died."""
    context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
    context.set_forkserver_preload([work.__module__])  # torch is imported once, not for every job
    waiting, running = list(enumerate(jobs)), dict[Any, tuple[int, Any]]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                (position, job), (receiver, sender) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_serve, args=(work, job, sender))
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


def _serve(work: Callable[[Job], Answer], job: Job, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers
    threading.Thread(target=_end_with_parent, daemon=True).start()
    sender.send(work(job))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
