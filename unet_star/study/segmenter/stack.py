"""Several arrays of one shape, kept in a temporary file if they are too large for memory."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from unet_star.errors import InputError

MOST_IN_MEMORY = 2**28  # the most bytes of a stack that is kept in memory


def free_disk_bytes() -> int:
    return shutil.disk_usage(tempfile.gettempdir()).free


class ArrayStack:
    """`count` arrays of one shape, initially zero.

    A large stack lives in an unnamed temporary file, and an array then takes memory only while it is used.
    """

    def __init__(self, count: int, shape: Sequence[int], dtype: np.typing.DTypeLike) -> None:
        self.count = count
        self.shape = tuple(map(int, shape))
        self.dtype = np.dtype(dtype)
        self._bytes_each = math.prod(self.shape) * self.dtype.itemsize
        self._arrays = None
        if (size := count * self._bytes_each) <= MOST_IN_MEMORY:
            self._arrays = np.zeros((count, *self.shape), dtype)
            return
        if size > free_disk_bytes():
            raise InputError(f"the scores need {size / 1e9:.1f} GB of temporary files; set TMPDIR to a larger disk")
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        if not 0 <= index < self.count:
            raise IndexError(index)
        if self._arrays is not None:
            return self._arrays[index]
        return np.asarray(np.memmap(self._file, self.dtype, "r+", index * self._bytes_each, self.shape))
