"""What all of the user's own perturbations share: seeding, the check of their results, and the layout of axes."""

import os
import random as python_random
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from specs.errors import SpecError

Mover = Callable[[np.ndarray], np.ndarray]  # from `[z, y, x]` labels to where a motion takes them
_GLOBAL_GENERATORS = threading.RLock()  # reentrant, since the user's code may itself draw, or fork
os.register_at_fork(
    before=_GLOBAL_GENERATORS.acquire,
    after_in_parent=_GLOBAL_GENERATORS.release,
    after_in_child=_GLOBAL_GENERATORS.release,
)


class OwnCode(ABC):
    """A stage of a distribution that runs the user's code."""

    parameters = 0  # the ranges of the user's code are not known
    is_noisy = True
    moves = False

    def __init__(self, code: Any, name: str) -> None:
        self.code = code
        self.name = name

    def apply(self, image: np.ndarray, random: np.random.Generator) -> list[Mover]:
        """Perturb a float64 image in place. Returns what carries labels along, if the anatomy moved."""
        seed = int(random.integers(2**31))
        with _seeded(seed):
            result, movers = self._run(image.astype(np.float32), random, seed)
        if result.squeeze().shape != image.squeeze().shape or result.dtype.kind not in "buif":
            found = f"shape {result.shape}" if result.ndim else type(result.item()).__name__
            raise SpecError(f"{self.name} must return an image of the shape that it gets, {image.shape}, not {found}")
        if not np.isfinite(result).all():
            raise SpecError(f"{self.name} returned an image that holds NaN or infinity")
        image[...] = result.reshape(image.shape)
        return movers

    @abstractmethod
    def _run(self, image: np.ndarray, random: np.random.Generator, seed: int) -> tuple[np.ndarray, list[Mover]]:
        """The code's result for a float32 `[channel, z, y, x]` image, which it may overwrite."""


class Function(OwnCode):
    """A stage that calls a user's function of `(image, numpy.random.Generator)`, which is taken to move no anatomy."""

    def _run(self, image: np.ndarray, random: np.random.Generator, seed: int) -> tuple[np.ndarray, list[Mover]]:
        return np.asarray(self.code(image, random)), []


class LibraryTransform(OwnCode):
    """A stage that runs a TorchIO or MONAI transform.

    It gets a scan as its library would load it, `[channel, x, y, z]`, and a plain array as it is.
    """

    def __init__(self, code: Any, name: str, spacing: Sequence[float] | None, axes: str | None) -> None:
        super().__init__(code, name)
        self.is_scan = axes is not None
        lengths = spacing or (1.0, 1.0, 1.0)
        self.affine = np.diag([*lengths, 1.0])  # towards Right, Anterior and Superior
        for column, (letter, length) in enumerate(zip((axes or "")[::-1], lengths[::-1], strict=False)):
            row, is_reversed = divmod("RLAPSI".index(letter), 2)
            self.affine[:3, column] = np.eye(3)[row] * (-length if is_reversed else length)

    def _swapped(self, array: np.ndarray) -> np.ndarray:
        """The array with x and z swapped if it is a scan: from our order of axes to the library's, or back."""
        return np.ascontiguousarray(array.swapaxes(-1, -3) if self.is_scan else array)

    def _check_size(self, labels: np.ndarray, shape: tuple[int, ...]) -> None:
        if labels.shape != shape:
            raise SpecError(f"motion needs an output of the image's size, {shape}; this one is {labels.shape}")


def library_of(code: object) -> str:
    """The library whose transform class `code` is an instance of: `torchio`, `monai`, or else an empty text."""
    packages = (kind.__module__.partition(".")[0] for kind in type(code).__mro__)
    return next((package for package in packages if package in ("torchio", "monai")), "")


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch for one thread at a time, and put them back afterwards."""
    with _GLOBAL_GENERATORS, ExitStack() as restore:
        restore.callback(python_random.setstate, python_random.getstate())
        python_random.seed(seed)
        restore.callback(np.random.set_state, np.random.get_state())
        np.random.seed(seed + 1)  # Python, NumPy and torch use the same algorithm, so one seed would give one stream
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed + 2)
        yield
