"""A TorchIO transform as a perturbation. Labels follow the spatial steps that TorchIO records in its history."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torchio

from specs.errors import SpecError
from specs.own_code.stage import LibraryTransform, Mover, library_of

KEY = "image"


class TorchIOTransform(LibraryTransform):
    def __init__(self, code: Any, name: str, spacing: Sequence[float] | None, axes: str | None) -> None:
        super().__init__(code, name, spacing, axes)
        for step in _steps(code):
            kind = type(step).__name__
            if library_of(step) != "torchio":
                raise SpecError(f"{name} holds {kind}, which is not TorchIO's; give it as a perturbation of its own")
            if KEY not in (step.include or [KEY]) or KEY in (step.exclude or ()):
                raise SpecError(f"{kind} would leave the image out, which is named '{KEY}'; drop include and exclude")
            if isinstance(step, torchio.SpatialTransform):
                if not type(step).apply_transform.__module__.startswith("torchio."):
                    raise SpecError(f"{kind} moves the anatomy in a way of its own, which labels cannot follow")
                self.moves = True

    def _run(self, image: np.ndarray, random: np.random.Generator, seed: int) -> tuple[np.ndarray, list[Mover]]:
        given = torchio.ScalarImage(tensor=torch.from_numpy(self._swapped(image)), affine=self.affine)
        subject = self.code(torchio.Subject({KEY: given}))
        result = self._swapped(subject[KEY].numpy())
        if not self.moves:
            return result, []
        spatial = [step for step in subject.get_applied_transforms() if isinstance(step, torchio.SpatialTransform)]
        return result, [partial(self._moved, spatial, image.shape[1:])]

    def _moved(self, steps: list[Any], shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        self._check_size(labels, shape)
        tensor = torch.from_numpy(self._swapped(labels[None]).astype(np.int32))
        subject: Any = torchio.Subject({KEY: torchio.LabelMap(tensor=tensor, affine=self.affine)})
        for step in steps:
            subject = step.apply_transform(subject)  # calling it would draw from torch's global generator
        return self._swapped(subject[KEY].numpy())[0]


def _steps(transform: Any) -> Iterator[Any]:
    """Yield a transform, and all those that are nested in it."""
    yield transform
    for step in (*getattr(transform, "transforms", ()), *getattr(transform, "transforms_dict", ())):
        yield from _steps(step)
