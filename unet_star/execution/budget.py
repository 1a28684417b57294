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
from unet_star.options import LEAST_MEMORY, Resources

CAN_LIMIT = sys.platform == "linux" and Path("/proc/self/statm").exists()
RUNTIME_BYTES = 0.6e9  # Python, torch and onnxruntime
JOB_STRETCH = 1.03  # the multiple of --memory that one job may take
STRETCH = 1.05  # the same for the whole task, so that a result can be written after a job that took all it could
THREAD_BYTES = 16e6  # the stacks of each worker's threads, which are mapped but hardly touched
LEAST_ROOM = 50e6  # so that a process which is over its ceiling can still say so

_is_ours = False  # the process runs nothing but our task
_ceiling = math.inf  # resident bytes
_outside: tuple[int, int] | None = None  # the limits that the process came with, while ours is set


def take_over_process() -> None:
    """Count all of this process's memory against `--memory` from now on, and drop any ceiling that it inherited."""
    global _is_ours, _ceiling
    _is_ours = True
    _ceiling = math.inf


def counted_bytes() -> float:
    """The bytes of `--memory` that this process has taken.

    When we are called as a library, the caller's own data does not count: at most `RUNTIME_BYTES` do.
    """
    if not CAN_LIMIT:
        return RUNTIME_BYTES
    return _sizes()[0] if _is_ours else min(_sizes()[0], RUNTIME_BYTES)


def free_bytes(resources: Resources) -> float:
    """The bytes of `resources.memory` that this process leaves for other processes."""
    return _ceiling - _sizes()[0] if _ceiling < math.inf else resources.memory * 1e9 - counted_bytes()


@contextmanager
def task_memory(resources: Resources) -> Iterator[None]:
    """Hold a whole task to `resources.memory`. A shortage that nothing in the block handles is an `InputError`."""
    try:
        # Ray's processes would inherit the limit, and a driver's threads do not survive it.
        with nullcontext() if resources.ray else ceiling(resources, LEAST_MEMORY):
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"this needs more than --memory {resources.memory:g}: raise it, or crop the input") from None


@contextmanager
def ceiling(resources: Resources, least: float = 0) -> Iterator[None]:
    """Hold this process's resident memory to `resources.memory`, or to `least` GB if that is more, in this block.

    Inside another ceiling, the outer one holds.
    """
    global _ceiling
    is_main = threading.current_thread() is threading.main_thread()  # the limit is the whole process's
    if not (CAN_LIMIT and is_main) or _ceiling < math.inf:
        yield
        return
    if resources.device == "cuda":
        _start_driver()
    memory = max(resources.memory, least) * 1e9
    _ceiling = JOB_STRETCH * memory + _sizes()[0] - counted_bytes()
    try:
        with _limit(_ceiling + (STRETCH - JOB_STRETCH) * memory, resources.workers):
            yield
    finally:
        _ceiling = math.inf


def job_memory(resources: Resources) -> AbstractContextManager[None]:
    """Apply the current ceiling afresh, for one job of a search.

    The mappings are measured again, since libraries map much that they never touch.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return _limit(_ceiling, resources.workers) if _ceiling < math.inf and is_main else nullcontext()


def lifted() -> AbstractContextManager[None]:
    """Lift the memory limit in this block, in order to start a process that would otherwise inherit it."""
    return _limit(math.inf, 0) if _outside else nullcontext()


@contextmanager
def _limit(most_resident: float, workers: int) -> Iterator[None]:
    """Set `RLIMIT_DATA` in this block, so that the resident size can grow to about `most_resident` bytes."""
    import resource

    global _outside
    before = resource.getrlimit(resource.RLIMIT_DATA)
    is_first = _outside is None
    resident, mapped = _sizes()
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
    """Start CUDA's driver before the mappings are measured and limited, since it maps far more than it touches."""
    import torch

    from unet_star.execution.device import started_card

    # `assess` may run with onnxruntime's CUDA alone.
    if torch.backends.cuda.is_built() and Path("/dev/nvidiactl").exists():
        started_card()
