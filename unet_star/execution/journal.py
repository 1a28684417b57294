"""What a command notes for its successor, which runs the same command again if this process is killed."""

import os
import pickle
import signal
from contextlib import suppress
from typing import IO, Any

_file: IO[bytes] | None = None
_death: int | None = None


def begin(file: IO[bytes], death: int | None) -> None:
    """`death` is the exit code of the predecessor, if there was one."""
    global _file, _death
    _file, _death = file, death


def is_kept() -> bool:
    return _file is not None


def note(entry: object) -> None:
    """A process gets a successor only if it has noted something new."""
    if _file:
        with suppress(OSError):
            _file.seek(0, os.SEEK_END)
            pickle.dump(entry, _file)


def inherited() -> list[Any]:
    """All that the predecessors noted. Read it before noting more."""
    entries: list[Any] = []
    if _file and _death is not None:
        _file.seek(end := 0)
        with suppress(EOFError, pickle.UnpicklingError):  # the last entry may be cut short
            while True:
                entries.append(pickle.load(_file))
                end = _file.tell()
        _file.truncate(end)
    return entries


def ran_out_of_time() -> bool:
    """Whether it was the alarm that killed the predecessor."""
    return _death is not None and _death == -signal.SIGALRM


def cause() -> str:
    """Of the predecessor's death, as advice."""
    if ran_out_of_time():
        return "one step outlasted the time, and was cut off: raise --timeout"
    return "the analysis was killed, perhaps for lack of memory: raise --memory, or lower it if the machine has less"
