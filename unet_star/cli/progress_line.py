"""The line on standard error that says how far a command has come."""

import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

QUIET_START = 1.0  # seconds before the first line, so that a quick command prints none
LOG_INTERVAL = 5.0  # seconds between two lines of a log


class Bar(tqdm):
    """A tqdm bar for a process that forks."""

    monitor_interval = 0  # starts no thread
    _lock = threading.RLock()  # tqdm's own is shared with forks, and one that is killed could keep it


class _Line(Bar):
    """A line that a terminal redraws, and that a log gets as a new line now and then."""

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if sys.stderr.isatty():
            return bool(super().display(msg, pos))
        if msg is None:  # an empty message would erase the line
            print(self, file=sys.stderr, flush=True)
            self.mininterval = LOG_INTERVAL
        return False


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows a text, after the seconds since its first call. A terminal is cleared at the end."""
    layout = "{elapsed_s:.0f} s: {desc}"
    # tqdm would show nothing on a terminal that reports no size, as a container's may.
    width = shutil.get_terminal_size().columns - 1 if sys.stderr.isatty() else None
    with _Line(bar_format=layout, ncols=width, nrows=2, delay=QUIET_START, miniters=0, leave=False) as line:

        def show(text: str) -> None:
            if not line.desc:
                line.unpause()  # starts the clock anew
            line.set_description_str(text, refresh=False)
            line.update(0)

        yield show
