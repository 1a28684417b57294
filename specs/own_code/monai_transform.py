"""A MONAI transform, of the array or the dictionary form, as a perturbation.

To carry labels along, the spatial steps are run again with the same random state on the voxels' own coordinates. That
gives the place from which each voxel was read, whatever the steps' interpolation and padding.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from random import Random
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, MapTransform

from specs.errors import SpecError
from specs.own_code.stage import LibraryTransform, Mover, library_of

_LABEL_KEYS = {"label", "labels", "seg", "segmentation", "mask"}
_LEAVES_ANATOMY = (  # the starts of the names of such transforms outside MONAI's intensity package
    *("RandSimulateLowResolution", "RandSmoothFieldAdjust", "Lambda", "RandLambda"),
    *("Identity", "EnsureType", "CastToType", "ToTensor", "ToNumpy"),
)


class MonaiTransform(LibraryTransform):
    def __init__(self, code: Any, name: str, spacing: Sequence[float] | None, axes: str | None) -> None:
        super().__init__(code, name, spacing, axes)
        steps = list(_steps(code))
        self.moves = any([_is_spatial(step) for step in steps])  # noqa: C419  (every step is checked)
        keys = {key for step in steps if isinstance(step, MapTransform) for key in step.keys}
        self.image_keys = sorted(map(str, keys - _LABEL_KEYS))
        if keys and len(self.image_keys) != 1:
            raise SpecError(f"{name} must have one key for the image, and has {self.image_keys or 'none'}")

    def _run(self, image: np.ndarray, random: np.random.Generator, seed: int) -> tuple[np.ndarray, list[Mover]]:
        result = self._through(self._seeded_copy(seed), image)
        if not self.moves:
            return result, []
        shape = image.shape[1:]
        return result, [partial(self._moved, cache(partial(self._sources, seed, shape)), shape)]

    def _seeded_copy(self, seed: int) -> Compose:
        copied: dict[int, Any] = {}
        transform = Compose([copy.deepcopy(self.code, copied)], map_items=False)
        _reseed(copied.values(), np.random.default_rng(seed))
        transform.set_random_state(seed)
        for step in _steps(transform):
            if isinstance(step, MapTransform):
                step.allow_missing_keys = True  # the labels are not there
        return transform

    def _through(self, transform: Compose, image: np.ndarray) -> np.ndarray:
        tensor = MetaTensor(torch.from_numpy(self._swapped(image)), affine=torch.from_numpy(self.affine.copy()))
        result: Any = transform(dict.fromkeys(self.image_keys, tensor) or tensor)
        if isinstance(result, list):
            raise SpecError(f"{self.name} must return one image, not a list")
        return self._swapped(np.asarray(result[self.image_keys[0]] if self.image_keys else result))

    def _sources(self, seed: int, shape: tuple[int, ...]) -> np.ndarray:
        """For each voxel of the moved image, the flat index of the voxel nearest to its source, or -1 for padding."""
        transform = self._seeded_copy(seed)
        _keep_spatial(transform)
        coordinates = np.ones((4, *shape), np.float32)
        for channel, along in zip(coordinates[1:], np.indices(shape, sparse=True), strict=True):
            channel[...] = along
        weight, *places = self._through(transform, coordinates)
        is_inside = np.abs(weight - 1) < 0.5  # zero padding takes the same share from each channel
        indices = [np.rint(place / np.where(is_inside, weight, 1)).astype(np.int32) for place in places]
        return np.where(is_inside, np.ravel_multi_index(indices, shape, mode="clip"), -1)

    def _moved(self, sources: Any, shape: tuple[int, ...], labels: np.ndarray) -> np.ndarray:
        self._check_size(labels, shape)
        return np.append(labels, labels.dtype.type(0))[sources()]


def _reseed(parts: Iterable[Any], seeds: np.random.Generator) -> None:
    """Seed each random generator among a copied transform's `parts`, or every copy would repeat the same draw."""
    for part in parts:
        if isinstance(part, np.random.Generator):
            part.bit_generator.state = type(part.bit_generator)(seeds.integers(2**31)).state
        elif isinstance(part, np.random.RandomState | Random):
            part.seed(int(seeds.integers(2**31)))
        elif isinstance(part, torch.Generator):
            part.manual_seed(int(seeds.integers(2**31)))


def _steps(transform: Any) -> Iterator[Any]:
    """Yield the single transforms inside a transform, flattening any `Compose`."""
    if isinstance(transform, Compose):
        for step in transform.transforms:
            yield from _steps(step)
    else:
        yield transform


def _is_spatial(step: Any) -> bool:
    """Whether a step moves the anatomy. The user's own classes and functions are taken not to, as any function is."""
    name = type(step).__name__
    if library_of(step) == "torchio":
        raise SpecError(f"TorchIO's {name} is inside a MONAI transform; give it as a perturbation of its own")
    for kind in type(step).__mro__:
        package = kind.__module__.split(".")[:3]
        if package[:2] != ["monai", "transforms"] or package[2] in ("transform", "traits", "inverse"):
            continue
        if package[2] == "intensity" or kind.__name__.startswith(_LEAVES_ANATOMY):
            return False
        if package[2] == "spatial" or kind.__name__.startswith("RandSmoothDeform"):
            return True
        raise SpecError(f"labels cannot be carried through MONAI's {name}; use its intensity and spatial transforms")
    return False


def _keep_spatial(transform: Compose) -> None:
    """Replace each non-spatial step, in place, by one that does nothing, so that the random choices stay the same."""
    for step in transform.transforms:
        if isinstance(step, Compose):
            _keep_spatial(step)
    transform.transforms = tuple(
        step if isinstance(step, Compose) or _is_spatial(step) else _unchanged for step in transform.transforms
    )


def _unchanged(data: Any) -> Any:
    return data
