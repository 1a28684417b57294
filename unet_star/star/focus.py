"""The voxels of each tensor that some outputs depend on. A star need only be right there."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from onnx_ops.footprint import footprints
from onnx_ops.graph import Graph, Node
from onnx_ops.layers import Shape
from unet_star.star.generators.block import Window, fit_windows


@dataclass(frozen=True, eq=False)
class Focus:
    """The voxels, in every channel, whose z, y and x are all marked."""

    lines: tuple[np.ndarray, ...]  # bool, one for each axis

    @staticmethod
    def around(voxels: np.ndarray, shape: Shape) -> "Focus":
        """The smallest that holds some flat positions of one channel."""
        marked = np.zeros(shape[1:], bool)
        marked.reshape(-1)[voxels] = True
        return Focus(tuple(np.asarray(marked.any(others)) for others in ((1, 2), (0, 2), (0, 1))))

    @property
    def is_whole(self) -> bool:
        return all(line.all() for line in self.lines)

    def mask(self, device: torch.device) -> Tensor:
        z, y, x = (torch.as_tensor(line, device=device) for line in self.lines)
        return z[:, None, None] & y[:, None] & x

    def clip(self, window: Window) -> tuple[np.ndarray, Window]:
        """Which windows meet the focus, and smaller ones that hold all that those have of it."""
        start, stop = window[0].copy(), window[0] + window[1]
        for axis, line in enumerate(self.lines):
            marked = np.r_[-1, np.flatnonzero(line), len(line)]
            start[:, axis] = marked[np.searchsorted(marked, start[:, axis])]
            stop[:, axis] = marked[np.searchsorted(marked, stop[:, axis]) - 1] + 1
        meeting = np.flatnonzero((start < stop).all(1))
        if not len(meeting):
            return meeting, (start[meeting], (1, 1, 1))
        return meeting, fit_windows(start[meeting], stop[meeting], np.array([len(line) for line in self.lines]))


def focus_of_each(graph: Graph, wanted: Focus) -> dict[int, Focus]:
    """By tensor, leaving out those that are needed whole.

    A voxel in focus reads only voxels in focus, so whatever a star holds elsewhere never reaches a wanted output.
    """
    if wanted.is_whole:
        return {}
    needed = {graph.output: wanted.lines}
    for index, node in reversed(list(enumerate(graph.nodes))):
        for source in node.inputs if index in needed else ():
            read = _read(node, needed[index], graph.shape(source))
            needed[source] = tuple(map(np.logical_or, read, needed.get(source, read)))
    return {tensor: focus for tensor, lines in needed.items() if not (focus := Focus(lines)).is_whole}


def _read(node: Node, lines: tuple[np.ndarray, ...], source: Shape) -> tuple[np.ndarray, ...]:
    if not (along := footprints(node, source)):
        return tuple(np.ones(length, bool) for length in source[1:])
    return tuple(
        np.isin(np.arange(length), one.reads(np.flatnonzero(line)), kind="table")
        for one, line, length in zip(along, lines, source[1:], strict=True)
    )
