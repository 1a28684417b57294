"""What is known of one voxel."""

from enum import IntEnum


class Verdict(IntEnum):
    """What is known of one voxel. These are the values in `Result.verdicts`.

    Attributes:
        ROBUST: 0. Proved to keep its reference label for every input.
        MISCLASSIFIED: 1. Proved to lose it for every input.
        UNSTABLE: 2. A stored witness flips it, and it is not proved misclassified.
        UNKNOWN: 3. None of these, or not asked about.

    Examples:
        >>> robust = unet_star.Result.read("demo").verdicts == unet_star.Verdict.ROBUST
        >>> float(robust.mean()) > 0.99
        True
    """

    ROBUST = 0
    MISCLASSIFIED = 1
    UNSTABLE = 2
    UNKNOWN = 3
