"""Volumes made small enough for a page."""

import base64
import gzip
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from unet_star.files.scans.subject import Subject
from unet_star.results.pictures import grey_range

MOST_VOXELS = 3_000_000  # three incompressible volumes of this size still make a page under 15 MB


@dataclass(frozen=True, eq=False)
class BlockGrid:
    """The output's voxels, in blocks of `stride` that are each drawn as one."""

    subject: Subject
    shape: tuple[int, ...]

    @cached_property
    def stride(self) -> list[int]:
        stride = [1, 1, 1]
        while math.prod(lengths := [-(-n // step) for n, step in zip(self.shape, stride, strict=True)]) > MOST_VOXELS:
            stride[lengths.index(max(lengths))] += 1
        return stride

    @property
    def spacing(self) -> list[float]:
        """The spacing of the blocks."""
        return np.multiply(self.subject.spacing or (1, 1, 1), self.stride).tolist()

    @cached_property
    def _greys(self) -> tuple[float, float]:
        return grey_range(self.subject)

    @property
    def is_aligned(self) -> bool:
        return self.shape == self.subject.image.shape[1:]

    def thinned(self, volume: np.ndarray) -> np.ndarray:
        return volume[*(slice(None, None, step) for step in self.stride)]

    def largest(self, volume: np.ndarray, key: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """The maximum of `key(volume)` in each block, so that downsampling hides no marked voxel."""
        depth = self.stride[0]
        blocks = np.stack([key(volume[z : z + depth]).max(0) for z in range(0, len(volume), depth)])
        for axis in 1, 2:
            blocks = np.maximum.reduceat(blocks, np.arange(0, blocks.shape[axis], self.stride[axis]), axis)
        return blocks

    def values(self, image: np.ndarray, channel: int = 0) -> np.ndarray:
        """One channel of an image, downsampled to the blocks. All black if the output cannot be drawn over the
        input."""
        volume = image[channel] if self.is_aligned else np.broadcast_to(self._greys[0], self.shape)
        return self.thinned(volume).astype(np.float32)

    def grey(self, image: np.ndarray) -> np.ndarray:
        black, white = self._greys
        return ((self.values(image) - black) * (255 / (white - black))).clip(0, 255).round().astype(np.uint8)


def packed(array: np.ndarray, dtype: str = "u1") -> str:
    return base64.b64encode(gzip.compress(array.astype(dtype).tobytes(), 6, mtime=0)).decode()
