"""Members of a set, chosen without looking at the network."""

import itertools
from collections.abc import Iterator

import numpy as np


def members(parameters: int, count: int) -> Iterator[np.ndarray]:
    """Up to `count` distinct points of `[-1, 1]` to try: the two extreme corners, then random corners and inner points.

    Extremes tend to lie on the box's faces, so inner points have a third of their coordinates there.
    """
    random = np.random.default_rng(0)
    seen = set[bytes]()

    def proposals() -> Iterator[np.ndarray]:
        yield from (np.ones(parameters), -np.ones(parameters))
        for _ in range(4 * count):
            yield random.choice([-1.0, 1.0], parameters)
            yield random.uniform(-1.5, 1.5, parameters).clip(-1, 1)

    def is_new(point: np.ndarray) -> bool:
        before = len(seen)
        seen.add(point[:64].tobytes())
        return len(seen) > before

    return itertools.islice(filter(is_new, proposals()), count)
