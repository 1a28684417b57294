"""Jobs in other processes on this machine."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import torch
from threadpoolctl import threadpool_limits

from unet_star.clock import Clock
from unet_star.execution import alarm, budget
from unet_star.execution.interrupts import interrupts_held
from unet_star.execution.pool import GRACE, Answer, Common, Job, Pool
from unet_star.options import LEAST_SHARE, Resources

CAN_FORK = sys.platform == "linux"  # a fork starts at once, and does not run the caller's script again


class Processes(Pool):
    """A pool of `count` forks of one thread each, which on small tensors are far faster than threads within a job.

    If `isolated`, each job gets a new process with its own threads instead, which gives its memory back at the end.
    Each process is held to `resources.memory`, the pages that it shares with others included.
    Each process has a pipe of its own, since one that dies while it writes would block a shared pipe for ever.
    A daemonic process, such as a worker of a `multiprocessing.Pool`, may have no children. It runs the jobs itself,
    on one thread, since as a fork it may lack the threads that torch believes it has.
    """

    def __init__(self, resources: Resources, count: int, isolated: bool = False) -> None:
        self.is_here = multiprocessing.current_process().daemon
        super().__init__(resources.for_worker(resources.memory) if self.is_here else resources)
        self.count = count
        self.isolated = isolated

    def each(
        self,
        work: Callable[[Common, Job], Answer],
        common: Common,
        take: Callable[[], Job | None],
        clock: Clock | None = None,
    ) -> Generator[tuple[Job, Answer | None], None, None]:
        if self.is_here:
            yield from super().each(work, common, take, clock)
            return
        context: Any = multiprocessing.get_context(
            "spawn" if not CAN_FORK else "forkserver" if self.isolated else "fork"
        )
        if self.isolated:
            context.set_forkserver_preload([work.__module__])  # torch is imported once, not for every job
        processes: dict[Connection, Any] = {}
        idle: list[Connection] = []
        running: dict[Any, Job] = {}
        clock = clock or Clock()

        def start() -> Connection:
            gc.freeze()  # a fork that collected an onnxruntime session would wait for threads that are not there
            with interrupts_held(), budget.lifted():  # Python discards a KeyboardInterrupt in a fork's hooks
                near, far = context.Pipe()
                arguments = work, common, far, self.isolated, self.resources
                (process := context.Process(target=_serve, args=arguments, daemon=not self.isolated)).start()
                processes[near] = process
                far.close()
            return near

        try:
            while True:
                while len(running) < self.count and (job := take()) is not None:
                    running[pipe := idle.pop() if idle else start()] = job
                    with suppress(OSError):  # a death shows when the pipe is read
                        pipe.send(job)
                if not (running and (ready := wait(running, min(max(clock.left + GRACE, 0), 1e6)))):
                    return
                pipe = cast(Connection, ready[0])
                try:
                    answer = pipe.recv()
                    goes_on = not self.isolated
                except (EOFError, OSError):
                    answer = None
                    goes_on = False
                if goes_on:
                    idle.append(pipe)
                else:
                    _end(processes.pop(pipe))
                if isinstance(answer, Exception):
                    raise answer
                yield running.pop(pipe), answer
        finally:
            gc.unfreeze()
            for process in processes.values():
                _end(process)


def _end(process: Any) -> None:
    process.kill()
    process.join()


def _end_with_parent(jobs: Connection) -> None:
    """Have this worker end if its parent is killed, which closes the pipe that is the parent's sentinel.

    A worker that may fork must have no thread of its own, so Linux is asked to signal that closing. `PR_SET_PDEATHSIG`
    would not do, since it follows the fork server, which outlives the parent.
    """
    parent = multiprocessing.parent_process()
    assert parent

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    if sys.platform == "linux":
        import fcntl

        wait([jobs, parent.sentinel])  # writing the start-up data to the sentinel would signal too, and is over by then
        signal.signal(signal.SIGIO, signal.SIG_DFL)  # which ends the process, even in a native call
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
        if not parent.is_alive():
            os._exit(1)
    else:
        threading.Thread(target=wait_for_parent, daemon=True).start()


def _serve(
    work: Callable[[Common, Job], Answer], common: Common, pipe: Connection, isolated: bool, resources: Resources
) -> None:
    """A worker's main loop: receive a job from the pipe, and send back its answer or its error.

    The worker leaves Ctrl-C to the parent, which ends its workers.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not isolated:  # the parent's threads are not here
        torch.set_num_threads(1)
        threadpool_limits(1)
    budget.take_over_process()
    alarm.make_fatal()
    _end_with_parent(pipe)
    while True:
        job = pipe.recv()
        try:
            with budget.ceiling(resources, LEAST_SHARE):
                answer = work(common, job)
            pipe.send(answer)
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send(error)
