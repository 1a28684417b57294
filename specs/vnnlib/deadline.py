"""A deadline on `time.monotonic`, which long loops look at."""

import time


class Expired(Exception):
    pass


def seconds_left(deadline: float) -> float:
    """The seconds until the deadline. Raises `Expired` if there are none."""
    if (left := deadline - time.monotonic()) <= 0:
        raise Expired
    return left
