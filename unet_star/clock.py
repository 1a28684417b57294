"""A deadline that long loops check."""

import math
import time

# The least time that a search gets, however long loading took, unless the timeout itself is shorter.
LEAST_SECONDS = 2.0
# A timeout that has already passed, by more than any overtime that a search allows itself.
NO_TIME = -math.inf

_command_started: float | None = None


class OutOfTime(Exception):
    """Raised to end a search early: its time has run out, or an observer has seen enough."""


class Clock:
    """A stopwatch with a time limit of `seconds`. `check` raises `OutOfTime` once the limit has passed.

    `fair_seconds` is no limit: work that only tightens a bound should end by then, since other work waits.
    """

    def __init__(self, seconds: float = math.inf, fair_seconds: float = math.inf) -> None:
        self.started = time.perf_counter()
        self.seconds = seconds
        self.fair_seconds = min(fair_seconds, seconds)

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime


def start_command() -> None:
    global _command_started
    _command_started = time.perf_counter()


def task_start() -> float:
    """The time from which a timeout counts: the command's start if there is one, so that loading counts; else now."""
    return _command_started or time.perf_counter()


def seconds_left(timeout: float, started: float) -> float:
    """What remains of a `timeout` that began at `started`, but at least `LEAST_SECONDS` unless it is shorter."""
    return max(timeout - (time.perf_counter() - started), min(timeout, LEAST_SECONDS))
