"""A deadline for code that does not check the clock itself.

The alarm rings a little after the deadline, and raises `Overdue` in the main thread. Python hears it only when a native
call returns. If it is still unheard at the next ring, a process whose parent can finish its work is killed.
"""

import ctypes
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

GRACE = 1.5  # seconds past a deadline, in which the code may end by itself
PATIENCE = 2.0  # seconds from one ring to the next, beyond one inference

_deadlines: list[float] = []  # the deadlines of the `alarm` blocks that are open
_is_fatal = False
_inference_seconds = 0.0


class Overdue(KeyboardInterrupt):
    """Raised when the alarm rings.

    It can come at any line, so it is handled as Ctrl-C is, and no `except Exception` may take it for a failure.
    """


def make_fatal() -> None:
    """Let an alarm that goes unheard kill this process. Only for a process whose parent deals with its death."""
    global _is_fatal
    _is_fatal = os.name == "posix" and hasattr(ctypes.CDLL(None), "sysv_signal")


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """Raise `Overdue` in this block if it is still running `GRACE` seconds after `seconds` have passed.

    It does nothing off the main thread, or in a program that has its own use for `SIGALRM`.
    """
    if not (seconds < 1e8 and _is_free()):
        yield
        return
    outer = list(_deadlines)
    try:
        try:
            _set([*outer, time.monotonic() + seconds])
            yield
        finally:
            _set(outer)
    finally:
        if _deadlines != outer:  # the alarm rang while the timer was being reset
            _set(outer)


@contextmanager
def reference_pass() -> Iterator[None]:
    """Time the inference in this block, and lengthen the interval between the alarm's rings by that much.

    Replaying a witness takes as long as this inference, and cannot be interrupted either.
    """
    global _inference_seconds
    started = time.monotonic()
    yield
    _inference_seconds = time.monotonic() - started
    if _deadlines and _is_free():
        _set(_deadlines)


def _is_free() -> bool:
    """Whether this thread may use `SIGALRM`."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return False
    return signal.getsignal(signal.SIGALRM) in (signal.SIG_DFL, _ring)


def _set(deadlines: list[float]) -> None:
    """Set the timer for the earliest of these deadlines, or switch it off if there is none."""
    global _deadlines
    signal.setitimer(signal.ITIMER_REAL, 0)
    if (deadline := min(deadlines, default=math.inf)) < math.inf:
        _listen()
        first = max(deadline - time.monotonic(), 0) + GRACE
        signal.setitimer(signal.ITIMER_REAL, first, PATIENCE + _inference_seconds)
    else:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    _deadlines = deadlines


def _listen() -> None:
    signal.signal(signal.SIGALRM, _ring)
    if _is_fatal:  # a System V handler serves once, and then the signal has its default effect again
        ctypes.pythonapi.PyOS_getsig.restype = ctypes.c_void_p
        handler = ctypes.c_void_p(ctypes.pythonapi.PyOS_getsig(signal.SIGALRM))
        ctypes.CDLL(None).sysv_signal(signal.SIGALRM, handler)


def _ring(number: int, frame: object) -> None:
    _listen()
    raise Overdue


def _after_fork() -> None:
    """Forget the parent's deadlines, since a fork does not inherit its timers."""
    _deadlines.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
