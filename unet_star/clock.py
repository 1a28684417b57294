"""A deadline that long loops look at."""

import math
import time


class OutOfTime(Exception):
    pass


class Clock:
    def __init__(self, seconds: float = math.inf) -> None:
        self.started = time.perf_counter()
        self.seconds = seconds

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.started

    @property
    def left(self) -> float:
        return self.seconds - self.elapsed

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime
