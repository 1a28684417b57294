"""What is known of one voxel."""

from enum import IntEnum


class Verdict(IntEnum):
    ROBUST = 0  # proved to keep its reference label for every input
    MISCLASSIFIED = 1  # proved to lose it for every input
    UNSTABLE = 2  # a stored witness flips it
    UNKNOWN = 3
