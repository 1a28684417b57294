"""A small parent for a command, so that there is an answer even if the command's process is killed.

That happens when a native call outlasts the alarm, or when a library aborts because an allocation failed.
"""

import atexit
import ctypes
import mmap
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from unet_star.errors import InputError
from unet_star.execution import alarm, budget, journal

CAN_SUPERVISE = sys.platform == "linux"
_SET_PARENT_DEATH_SIGNAL = 1


def supervised(command: Callable[[], int]) -> int:
    """Run `command` in a fork, and return its exit code.

    If the fork is killed after noting something new in the journal, another one runs the command again. If it noted
    nothing, an `InputError` says why it died.
    """
    has_ended = mmap.mmap(-1, 1)
    death = None
    with tempfile.TemporaryFile(buffering=0) as file:
        while True:
            noted = os.fstat(file.fileno()).st_size
            parent = os.getpid()
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _heard())
            if not (worker := os.fork()):
                _become_worker(parent)
                journal.begin(file, death)
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
                _end(command, has_ended)
            death = _wait_for(worker)
            if has_ended[0]:
                return death
            if os.fstat(file.fileno()).st_size <= noted:
                journal.begin(file, death)
                raise InputError(journal.cause())
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _heard() -> set[int]:
    return {signal.SIGCHLD, signal.SIGINT, signal.SIGTSTP}


def _become_worker(parent: int) -> None:
    """Set up a new fork: it dies with its parent, and has a process group of its own.

    In that group it gets each Ctrl-C once, from its parent.
    """
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it writes to the terminal from the background
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)
    budget.take_over_process()
    alarm.make_fatal()


def _end(command: Callable[[], int], has_ended: mmap.mmap) -> NoReturn:
    """Run the command, flag its end in `has_ended`, and exit at once with its code.

    The interpreter's own shutdown would spend a second on taking torch's objects apart.
    """
    code = 1
    try:
        code = command()
    except BaseException:
        traceback.print_exc()
    finally:
        has_ended[0] = 1
        with suppress(BaseException):
            atexit._run_exitfuncs()
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)


def _wait_for(worker: int) -> int:
    """Wait for the worker's exit code, and meanwhile pass Ctrl-C and Ctrl-Z on to it."""
    while True:
        heard = signal.sigtimedwait(_heard(), 1)
        ended, status = os.waitpid(worker, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
        with suppress(ProcessLookupError):
            if heard and heard.si_signo == signal.SIGINT:
                os.kill(worker, signal.SIGINT)
            elif heard and heard.si_signo == signal.SIGTSTP:
                os.killpg(worker, signal.SIGSTOP)
                os.kill(os.getpid(), signal.SIGSTOP)
                os.killpg(worker, signal.SIGCONT)
