"""The real inputs that a page shows, so that each flipped voxel has one that flips it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from unet_star.clock import Clock
from unet_star.results.pages.thinning import BlockGrid, packed
from unet_star.results.units import in_units

# Witnesses are left out once the page's data has this size, or running the model has taken this long.
MOST_BYTES = 8e6
MOST_SECONDS = 30.0
LOST = 1
GAINED = 2
OTHER = 3
NOT_RUN = -1  # stands for a voxel's label until its witness has been run


class Shown(NamedTuple):
    """One real input that a page shows, with its labels."""

    name: str
    image: np.ndarray  # [channel, z, y, x]
    labels: np.ndarray  # [z, y, x], onnxruntime's
    expected: np.ndarray  # the reference, moved along if the input moves


Run = Callable[[int], Shown]


@dataclass(eq=False)
class Gallery:
    """The perturbed inputs that a page embeds, by number, as many as its size and the time allow.

    The first has all slices, and so do the others if the page has room for that. Otherwise each has those in which it
    is some voxel's witness, and the one where its artefact is strongest.
    """

    grid: BlockGrid
    reference: np.ndarray
    run: Run
    flips: np.ndarray  # [voxels, 3], as they are listed
    witness_of: np.ndarray  # [voxels]
    used: int  # the bytes of the page's data that are taken already
    inputs: dict[int, dict[str, Any]] = field(default_factory=dict)
    clock: Clock = field(default_factory=lambda: Clock(MOST_SECONDS))
    has_room: bool = True  # whether the page has room for all slices of all inputs

    @cached_property
    def becomes(self) -> np.ndarray:
        """For each flipped voxel, the label that its witness gives it; NOT_RUN until that witness is added."""
        return np.full(len(self.flips), NOT_RUN)

    @property
    def is_full(self) -> bool:
        return bool(self.inputs) and (self.used > MOST_BYTES or self.clock.left <= 0)

    def add(self, number: int, shown: Shown, spots: Sequence[Sequence[int]] = ()) -> None:
        """Add an input to the gallery. `spots` are further voxels at which the page will show it."""
        is_own = self.witness_of == number
        self.becomes[is_own] = shown.labels[*self.flips[is_own].T]
        needed = np.array([*self.flips[is_own, 0], *(spot[0] for spot in spots)], int) // self.grid.stride[0]
        self.inputs[number] = self._stored(shown, needed)
        size = sum(map(len, self.inputs[number]["volumes"].values()))
        if len(self.inputs) == 1:
            self.has_room = self.used + size * (1 + len(np.unique(self.witness_of))) <= MOST_BYTES
        self.used += size

    def add_witnesses(self) -> None:
        """Run and add witnesses until the gallery is full, first those that flip most voxels."""
        numbers, counts = np.unique(self.witness_of, return_counts=True)
        for number in numbers[np.argsort(-counts, kind="stable")].tolist():
            if number not in self.inputs and not self.is_full:
                self.add(number, self.run(number))

    @cached_property
    def _clean_grey(self) -> np.ndarray:
        return self.grid.grey(self.grid.subject.image)

    def _stored(self, shown: Shown, needed: np.ndarray) -> dict[str, Any]:
        """Encode an input for the page. Greys and labels are differences from the clean ones, modulo 256, which
        compress well."""
        grid = self.grid
        image = shown.image
        labels = shown.labels
        expected = shown.expected
        changes = [grid.values(image, one) - grid.values(grid.subject.image, one) for one in range(len(image))]
        change = max(changes, key=lambda one: float(np.abs(one).max()))  # of the channel that changes most
        peaks = np.abs(change).max((1, 2))
        slices = np.arange(len(peaks)) if self.has_room else np.union1d(needed, [peaks.argmax()])
        kinds = np.where(labels == 0, np.uint8(LOST), np.where(expected == 0, np.uint8(GAINED), np.uint8(OTHER)))
        volumes = {
            "grey": grid.grey(image) - self._clean_grey,
            "labels": grid.thinned(labels).astype(np.uint8) - grid.thinned(self.reference).astype(np.uint8),
            "differences": grid.largest(grid.subject.inside(kinds * (labels != expected))),
            "change": 128 + np.round(change * (127 / (peaks.max() or 1))),
        }
        size = in_units(float(peaks.max()), grid.subject)
        changed = np.flatnonzero(peaks) * grid.stride[0]
        return {
            "name": shown.name,
            "largest": f"{size['value']:.3g} {size['unit'] or ''}".strip(),
            "changed": changed[[0, -1]].tolist() if len(changed) else None,
            "strongest": int(peaks.argmax()),
            "slices": slices.tolist(),
            "volumes": {name: packed(volume[slices]) for name, volume in volumes.items()},
        }
