"""Notes that a command's process keeps for its successor, which the supervisor starts if this process is killed."""

import os
import pickle
import signal
from contextlib import suppress
from typing import IO, Any

_file: IO[bytes] | None = None
_death: int | None = None


def begin(file: IO[bytes], death: int | None) -> None:
    """Use `file` as this process's journal. `death` is the exit code of its predecessor, if there was one."""
    global _file, _death
    _file = file
    _death = death


def is_kept() -> bool:
    """Whether this process has a journal, which it has only under the supervisor."""
    return _file is not None


def note(entry: object) -> None:
    """Append an entry to the journal, if there is one. A killed process gets a successor only if it noted something."""
    if _file:
        with suppress(OSError):
            _file.seek(0, os.SEEK_END)
            pickle.dump(entry, _file)


def inherited() -> list[Any]:
    """All entries that the predecessors noted, in order. Call this before noting more."""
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
    """Whether the process that this one replaces was killed by the alarm for a deadline."""
    return _death is not None and _death == -signal.SIGALRM


def cause() -> str:
    """A message for the user on why the predecessor died, and which option to change."""
    if ran_out_of_time():
        return "one step outlasted the time, and was cut off: raise --timeout"
    return "the analysis was killed, perhaps for lack of memory: raise --memory, or lower it if the machine has less"
