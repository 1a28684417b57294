"""Blocks: generators that were created together, each stored only in the window where it can be non-zero."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from onnx_ops.layers import Shape

Window = tuple[np.ndarray, Sequence[int]]  # origins and size


@dataclass(frozen=True, eq=False)
class Block:
    """A batch of generators over one tensor, each stored as a window at its own origin and zero elsewhere.

    The windows have one size and lie inside the tensor, so a block whose windows are full is simply dense.
    """

    variables: np.ndarray  # int64 [n], ascending
    origins: np.ndarray  # int64 [n, 3], on the host, so that planning a layer never waits for a device
    values: Tensor  # contiguous [n, channel, d, h, w]
    shape: Shape  # of the whole tensor
    scale: Tensor | None = None  # contiguous, of `shape`: a factor that the next kernel applies as it reads

    @staticmethod
    def whole(values: Tensor, variables: np.ndarray | None = None) -> "Block":
        """A block of the dense generators `values`, `[n, channel, z, y, x]`."""
        count, channels, depth, height, width = values.shape
        variables = np.arange(count) if variables is None else variables
        return Block(variables, np.zeros((count, 3), np.int64), values.contiguous(), (channels, depth, height, width))

    @staticmethod
    def points(variables: np.ndarray, neurons: np.ndarray, values: Tensor, shape: Shape) -> "Block":
        """A block of one generator for each of the flat `neurons`, which has its value there and is zero elsewhere."""
        channel, *position = np.unravel_index(neurons, shape)
        windows = values.new_zeros((len(neurons), shape[0]))
        windows.scatter_(1, torch.as_tensor(channel.copy(), device=values.device)[:, None], values[:, None])
        return Block(variables, np.stack(position, 1), windows[:, :, None, None, None], shape)

    @staticmethod
    def of_rows(matrix: sparse.csr_array, shape: Shape, like: Tensor) -> "Block":
        """One generator for each row of a sparse matrix, whose columns are the entries of the flat tensor."""
        entries = sparse.coo_array(matrix)
        count = matrix.shape[0]
        row, (channel, *position) = entries.coords[0], np.unravel_index(entries.coords[1], shape)
        spots = np.stack(position, 1)
        lengths = np.array(shape[1:])
        start, stop = np.tile(lengths, (count, 1)), np.zeros((count, 3), np.int64)
        np.minimum.at(start, row, spots)
        np.maximum.at(stop, row, spots + 1)
        origins, size = fit_windows(start, stop, lengths)
        values = np.zeros((count, shape[0], *size))
        np.add.at(values, (row, channel, *(spots - origins[row]).T), entries.data)
        return Block(np.arange(count), origins, torch.tensor(values).to(like), shape)

    def __len__(self) -> int:
        return len(self.variables)

    @property
    def size(self) -> tuple[int, ...]:
        return tuple(self.values.shape[2:])

    @property
    def is_dense(self) -> bool:
        return self.size == self.shape[1:]

    def take(self, which: np.ndarray | slice) -> "Block":
        return Block(self.variables[which], self.origins[which], self.values[which], self.shape, self.scale)

    def scaled(self, scale: Tensor) -> "Block":
        return replace(self, scale=scale if self.scale is None else self.scale * scale)


def fit_windows(start: np.ndarray, stop: np.ndarray, lengths: np.ndarray) -> Window:
    """Windows of one size, as `(origins, size)`, that cover each box `[start, stop)` within a tensor's `lengths`."""
    start = np.maximum(start, 0)
    size = np.maximum((np.minimum(stop, lengths) - start).max(0), 1)
    return np.minimum(start, lengths - size), size.tolist()
