"""A ceiling on this process's resident memory: an allocation that would pass it fails, and can be handled.

Linux cannot limit resident memory without privileges, but `RLIMIT_DATA` limits the writable memory that is mapped. So
the mappings may grow by what the ceiling leaves of the resident size. Elsewhere, nothing here has any effect.
"""

import math
import mmap
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from unet_star.errors import InputError, is_out_of_memory
from unet_star.options import LEAST_MEMORY, Options

CAN_LIMIT = sys.platform == "linux" and Path("/proc/self/statm").exists()
RUNTIME_BYTES = 0.6e9  # Python, torch and onnxruntime
JOB_STRETCH, STRETCH = 1.03, 1.05  # of --memory; a result can be written after a job that took all it could
THREAD_BYTES = 16e6  # the stacks of each worker's threads, which are mapped but hardly touched
LEAST_ROOM = 50e6  # so that a process which is over its ceiling can still say so

_is_ours = False  # the process runs nothing but our task
_ceiling = math.inf  # resident bytes
_outside: tuple[int, int] | None = None  # the limits that the process came with, while ours is set


def take_over_process() -> None:
    """From now on all of this process's memory counts, and no ceiling that it inherited."""
    global _is_ours, _ceiling
    _is_ours, _ceiling = True, math.inf


def counted_bytes() -> float:
    """What this process has taken of `--memory`. Of a library's caller, only the runtime counts."""
    if not CAN_LIMIT:
        return RUNTIME_BYTES
    return _sizes()[0] if _is_ours else min(_sizes()[0], RUNTIME_BYTES)


def free_bytes(options: Options) -> float:
    """What is left for other processes."""
    return _ceiling - _sizes()[0] if _ceiling < math.inf else options.memory * 1e9 - counted_bytes()


@contextmanager
def task_memory(options: Options) -> Iterator[None]:
    """For a whole task. A shortage that nothing inside it can handle is a refusal."""
    try:
        # Ray's processes would inherit the limit, and a driver's threads do not survive it.
        with nullcontext() if options.ray else ceiling(options, LEAST_MEMORY):
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"this needs more than --memory {options.memory:g}: raise it, or crop the input") from None


@contextmanager
def ceiling(options: Options, least: float = 0) -> Iterator[None]:
    """Holds `options.memory`, or `least` GB if that is more. Within another ceiling, that one holds."""
    global _ceiling
    is_main = threading.current_thread() is threading.main_thread()  # the limit is the whole process's
    if not (CAN_LIMIT and is_main) or _ceiling < math.inf:
        yield
        return
    if options.device == "cuda":
        _start_driver()
    memory = max(options.memory, least) * 1e9
    _ceiling = JOB_STRETCH * memory + _sizes()[0] - counted_bytes()
    try:
        with _limit(_ceiling + (STRETCH - JOB_STRETCH) * memory, options.workers):
            yield
    finally:
        _ceiling = math.inf


def job_memory(options: Options) -> AbstractContextManager[None]:
    """For one job of a search. It measures anew, since libraries map much that they never touch."""
    is_main = threading.current_thread() is threading.main_thread()
    return _limit(_ceiling, options.workers) if _ceiling < math.inf and is_main else nullcontext()


def lifted() -> AbstractContextManager[None]:
    """For starting a process, which would inherit the limit."""
    return _limit(math.inf, 0) if _outside else nullcontext()


@contextmanager
def _limit(most_resident: float, workers: int) -> Iterator[None]:
    import resource

    global _outside
    before, is_first, (resident, mapped) = resource.getrlimit(resource.RLIMIT_DATA), _outside is None, _sizes()
    soft, hard = _outside = _outside or before
    limit = mapped + max(most_resident - resident, LEAST_ROOM) + THREAD_BYTES * workers
    is_ours_lower = limit < (2**62 if soft == resource.RLIM_INFINITY else soft)
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (int(limit) if is_ours_lower else soft, hard))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
        _outside = None if is_first else _outside


def _sizes() -> tuple[int, int]:
    """The bytes that are resident, and those that `RLIMIT_DATA` counts."""
    pages = Path("/proc/self/statm").read_bytes().split()
    return int(pages[1]) * mmap.PAGESIZE, int(pages[5]) * mmap.PAGESIZE


def _start_driver() -> None:
    """CUDA's driver maps far more than it touches, so it starts before the mappings are measured and limited."""
    import torch

    from unet_star.execution.device import started_card

    if torch.backends.cuda.is_built() and Path("/dev/nvidiactl").exists():  # `assess` may have only onnxruntime's
        started_card()
