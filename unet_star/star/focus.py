"""The focus: the voxels of each tensor that the undecided outputs depend on. A star need only be right there."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from onnx_ops.footprint import IN_PLACE, Footprint, footprints
from onnx_ops.graph import Graph, Node
from onnx_ops.layers import Shape
from unet_star import tuning
from unet_star.star.generators.block import Window, fit_windows


@dataclass(frozen=True, eq=False)
class Focus:
    """A mask of the voxels of one tensor that are still needed, the same in every channel."""

    voxels: np.ndarray  # bool [z, y, x]

    @staticmethod
    def around(voxels: np.ndarray, shape: Shape) -> "Focus":
        """The focus on exactly the `voxels`, given as flat positions in one channel of a tensor of this shape."""
        marked = np.zeros(shape[1:], bool)
        marked.reshape(-1)[voxels] = True
        return Focus(marked)

    @cached_property
    def share(self) -> float:
        return np.count_nonzero(self.voxels) / self.voxels.size

    @cached_property
    def lines(self) -> tuple[np.ndarray, ...]:
        """For each of z, y and x, a mask of the coordinates at which the focus has a voxel."""
        return tuple(np.asarray(self.voxels.any(others)) for others in ((1, 2), (0, 2), (0, 1)))

    def mask(self, device: torch.device) -> Tensor:
        return torch.as_tensor(self.voxels, device=device)

    @cached_property
    def _below(self) -> np.ndarray:
        """The summed-volume table of the mask: how many voxels in focus lie below each corner."""
        return np.pad(self.voxels.cumsum(2, np.int32).cumsum(1).cumsum(0), (1, 0))

    def _meets(self, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        z, y, x = np.stack([start.T, stop.T], 1)
        counts = self._below[z[:, None, None], y[:, None], x]
        return np.diff(np.diff(np.diff(counts, axis=0), axis=1), axis=2).ravel() > 0

    def clip(self, window: Window) -> tuple[np.ndarray, Window]:
        """The indices of the windows that overlap the focus, and smaller windows that still hold those overlaps."""
        meeting = np.flatnonzero(self._meets(window[0], window[0] + window[1]))
        start, stop = window[0][meeting], window[0][meeting] + window[1]
        if not len(meeting):
            return meeting, (start, (1, 1, 1))
        for axis, line in enumerate(self.lines):
            marked = np.flatnonzero(line)
            start[:, axis] = marked[np.searchsorted(marked, start[:, axis])]
            stop[:, axis] = marked[np.searchsorted(marked, stop[:, axis]) - 1] + 1
        return meeting, fit_windows(start, stop, np.array(self.voxels.shape))


def focus_of_each(graph: Graph, wanted: Focus) -> dict[int, Focus]:
    """The voxels of each tensor that the `wanted` outputs depend on. Tensors that are needed whole are left out.

    A voxel in focus reads only voxels in focus, so whatever a star holds elsewhere never reaches a wanted output.
    """
    if wanted.share == 1:
        return {}
    needed = {graph.output: wanted}
    for index, node in reversed(list(enumerate(graph.nodes))):
        for source in node.inputs if index in needed else ():
            read = _read(node, needed[index], graph.shape(source))
            needed[source] = Focus(read.voxels | needed[source].voxels) if source in needed else read
    return {tensor: focus for tensor, focus in needed.items() if focus.share < 1}


def _read(node: Node, focus: Focus, source: Shape) -> Focus:
    along = footprints(node, source)
    if along and all(one is IN_PLACE for one in along):
        return focus
    if not along or focus.share == 1:
        return Focus(np.ones(source[1:], bool))
    voxels = focus.voxels
    for one, length in zip(along, source[1:], strict=True):  # each step turns the first axis into the last
        reads = _reads(one, length, len(voxels))
        voxels = (reads @ voxels.reshape(len(voxels), -1)).T.reshape(*voxels.shape[1:], length)
    return Focus(np.ascontiguousarray(voxels))


@lru_cache(tuning.KEPT_INDICES)
def _reads(along: Footprint, inputs: int, outputs: int) -> sparse.csr_array:
    """A mask `[inputs, outputs]` of the positions along one axis that each output reads."""
    readers, read = along.pairs(outputs)
    inside = (read >= 0) & (read < inputs)
    return sparse.csr_array((inside[inside], (read[inside], readers[inside])), (inputs, outputs))
