"""Jobs in copies of this process, one thread each. On small tensors that is far faster than threads within a job."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar, cast

import torch
from threadpoolctl import threadpool_limits

Common = TypeVar("Common")
Job = TypeVar("Job")
Answer = TypeVar("Answer")

CAN_FORK = sys.platform == "linux"  # a fork starts at once, and does not run the caller's script again


def in_forks(
    work: Callable[[Common, Job], Answer], common: Common, take: Callable[[], Job | None], count: int
) -> Generator[tuple[Job, Answer | None], None, None]:
    """Each job with its answer, or with None if its process died, until `take` has none left or all have died.

    Each process has a pipe of its own, since one that dies while it writes would block a shared pipe for ever.
    """
    context: Any = multiprocessing.get_context("fork" if CAN_FORK else "spawn")
    processes, idle, running = [], list[Connection](), dict[Any, Job]()
    # A fork must not collect the parent's garbage: an onnxruntime session would wait for threads that are not there.
    gc.freeze()
    try:
        with _interrupts_held():
            for _ in range(count):
                near, far = context.Pipe()
                (process := context.Process(target=_serve, args=(work, common, far), daemon=True)).start()
                processes.append(process)
                idle.append(near)
                far.close()
        while True:
            # A job is taken only when it can start, so that it knows all that was found before it.
            while idle and (job := take()) is not None:
                running[pipe := idle.pop()] = job
                with suppress(OSError):  # a death shows when the pipe is read
                    pipe.send(job)
            if not running:
                return
            pipe = cast(Connection, wait(running)[0])
            try:
                answer = pipe.recv()
                idle.append(pipe)
            except (EOFError, OSError):
                answer = None
            if isinstance(answer, Exception):
                raise answer
            yield running.pop(pipe), answer
    finally:
        gc.unfreeze()
        for process in processes:
            process.kill()
            process.join()


@contextmanager
def _interrupts_held() -> Iterator[None]:
    """Python discards a KeyboardInterrupt inside the hooks that a fork runs, so Ctrl-C waits for the block's end."""
    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield
        return
    held = list[int]()
    before = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if held:
            signal.raise_signal(signal.SIGINT)


def serve_parent() -> None:
    """Leave Ctrl-C to the parent, which ends its workers, and end with it if it is killed."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()


def _serve(work: Callable[[Common, Job], Answer], common: Common, pipe: Connection) -> None:
    serve_parent()
    torch.set_num_threads(1)  # the parent's threads are not here
    threadpool_limits(1)
    while True:
        job = pipe.recv()
        try:
            pipe.send(work(common, job))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)
