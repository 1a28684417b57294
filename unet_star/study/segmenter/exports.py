"""The inputs on which a torch module's export is compared with the module, before a proof relies on the export."""

from collections.abc import Iterator, Sequence

import numpy as np

from specs.input_set import InputSet


def some_members(members: InputSet) -> Iterator[np.ndarray]:
    """Three images of an input set: with all parameters at their lowest, at their highest, and at a random point
    between."""
    between = np.random.default_rng(0).random(members.parameters)
    return map(members.realise, (np.zeros_like(between), np.ones_like(between), between))


def middle_window(image: np.ndarray, window: Sequence[int]) -> np.ndarray:
    """The centre of a `[channel, z, y, x]` image, padded with zeros where the window is larger."""
    starts = np.subtract(image.shape[1:], window).clip(min=0) // 2
    image = image[:, *map(slice, starts, starts + window)]
    return np.pad(image, [(0, 0), *((0, lack) for lack in np.subtract(window, image.shape[1:]))])
