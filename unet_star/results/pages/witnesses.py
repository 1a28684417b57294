"""The real inputs that a page shows, so that each flipped voxel has one that flips it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from unet_star.clock import Clock
from unet_star.results.pages.thinning import Grid, packed
from unet_star.results.units import in_units

MOST_BYTES, MOST_SECONDS = 8e6, 30.0  # of the page's data, and of running the model, before witnesses are left out
LOST, GAINED, OTHER = 1, 2, 3


class Shown(NamedTuple):
    name: str
    image: np.ndarray  # [channel, z, y, x]
    labels: np.ndarray  # [z, y, x], onnxruntime's
    expected: np.ndarray  # the reference, moved along if the input moves


Run = Callable[[int], Shown]


def witnesses(grid: Grid, run: Run, first: int, flips: np.ndarray, used: int) -> dict[str, dict[str, Any]]:
    """By their numbers. `flips` has rows of z, y, x and a witness; `used` is the size of the page's other data.

    The `first` has all slices. Each other has those in which it is some voxel's witness.
    """
    clock, depth = Clock(MOST_SECONDS), grid.stride[0]
    found = {str(first): _witness(grid, run(first), np.arange(-(-grid.shape[0] // depth)))}
    numbers, counts = np.unique(flips[:, 3], return_counts=True)
    for number in (one for one in numbers[np.argsort(-counts, kind="stable")].tolist() if one != first):
        used += sum(map(len, next(reversed(found.values()))["volumes"].values()))
        if used > MOST_BYTES or clock.left <= 0:
            break
        found[str(number)] = _witness(grid, run(number), np.unique(flips[flips[:, 3] == number, 0] // depth))
    return found


def _witness(grid: Grid, shown: Shown, slices: np.ndarray) -> dict[str, Any]:
    image, labels, expected = shown.image, shown.labels, shown.expected
    changes = [grid.values(image, one) - grid.values(grid.subject.image, one) for one in range(len(image))]
    change = max(changes, key=lambda one: float(np.abs(one).max()))  # of the channel that changes most
    largest, changed = float(np.abs(change).max()), np.flatnonzero(change.any((1, 2))) * grid.stride[0]
    kinds = np.where(labels == 0, np.uint8(LOST), np.where(expected == 0, np.uint8(GAINED), np.uint8(OTHER)))
    volumes = {
        "grey": grid.grey(image),
        "labels": grid.thinned(labels),
        "differences": grid.largest(grid.subject.inside(kinds * (labels != expected))),
        "change": 128 + np.round(change * (127 / (largest or 1))),
    }
    size = in_units(largest, grid.subject)
    return {
        "name": shown.name,
        "largest": f"{size['value']:.3g} {size['unit'] or ''}".strip(),
        "changed": changed[[0, -1]].tolist() if len(changed) else None,
        "slices": slices.tolist(),
        "volumes": {name: packed(volume[slices]) for name, volume in volumes.items()},
    }
