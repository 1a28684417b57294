"""A deadline on `time.monotonic`, which the long loops of reading a property check."""

import time


class Expired(Exception):
    """Raised when the deadline has passed."""


def seconds_left(deadline: float) -> float:
    """The seconds until the deadline. Raises `Expired` if there are none."""
    if (left := deadline - time.monotonic()) <= 0:
        raise Expired
    return left
