"""Each goal as a zonotope over the neurons that it depends on, from which semidefinite programs are built."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import INPUT
from unet_star import rounding, tuning
from unet_star.bounds.crown import Lines, pulled_back
from unet_star.bounds.crown_ranges import BackwardRanges
from unet_star.bounds.semidefinite import Program
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.predicate import Rows


@dataclass(frozen=True, eq=False)
class Cone:
    """One goal's zonotope bound, and the means to tighten it by a semidefinite program."""

    bound: float  # the zonotope's lower bound on the goal
    totals: np.ndarray  # how much its 0, 1, 2, ... most influential crossings together lower that bound
    program: Callable[[int], Program]  # builds the program over so many of those crossings


class BackwardCones:
    """Builds each goal's `Cone` by backward passes, for a set that is too wide for a star.

    Rows that are pulled back through each crossing's parallelogram are the rows that a star would have.

    A row's weight on a ReLU's output, times that neuron's half gap, is its weight on the crossing's variable.
    """

    def __init__(self, ranges: BackwardRanges) -> None:
        self.graph = ranges.graph
        self.like = ranges.like
        self.source = ranges.pull_back
        self.ranges, self.centres = dict(ranges.ranges), dict(ranges.centres)
        self.lines = dict[int, Tensor]()
        self.heights = {INPUT: ranges.pull_back.voxels[0]}
        for index, (lower, upper) in self.ranges.items():
            table = Lines.parallel(self.graph.nodes[index].layer, self.centres[index], lower, upper).to(self.like)  # type: ignore[arg-type]
            self.lines[index], self.heights[index] = table[:4], table[4]

    def of(self, goals: Block, anchors: Tensor) -> Iterator[Cone]:
        """Yield a `Cone` for each row of `goals`.

        A row applies to the output's deviation from its centre, plus its anchor.
        """
        pulled = self._pulled(self.graph.output, goals, anchors)
        for place in range(len(goals)):
            which = np.array([place])
            rows, (layers, neurons) = self._rows([pulled.take(which)])
            gaps, order = rows.weights[0].abs().mul(layers > INPUT).sort(descending=True)
            most = min(int((gaps > 0).sum()), tuning.SDP_CROSSINGS, tuning.MOST_SDP_ENTRIES // max(len(gaps), 1))
            # The row is pulled back anew for each program, so that a cone that waits holds little.
            program = partial(
                self._program, goals.take(which), anchors[which], layers[order[:most]], neurons[order[:most]]
            )
            totals = np.r_[0, gaps[:most].numpy(force=True).cumsum()]
            yield Cone(float(rows.anchor - rows.radius), totals, program)

    def _program(self, goal: Block, anchor: Tensor, layers: Tensor, neurons: Tensor, count: int) -> Program:
        chosen = {
            index: neurons[:count][layers[:count] == index].sort().values for index in layers[:count].unique().tolist()
        }
        parts = []
        for index, own in chosen.items():
            source = self.graph.nodes[index].inputs[0]
            points = Block.points(
                np.arange(len(own)), own.numpy(force=True), self.like.new_ones(len(own)), self.graph.shape(source)
            )
            parts.append(self._pulled(source, points, self.centres[index].flatten()[own]))
        rows, (layers, neurons) = self._rows([*parts, self._pulled(self.graph.output, goal, anchor)])
        columns = [(layers == index).nonzero()[:, 0] for index in chosen]
        own = torch.cat(
            [at[torch.searchsorted(neurons[at], one)] for at, one in zip(columns, chosen.values(), strict=True)]
        )
        assert torch.equal(neurons[own], torch.cat(list(chosen.values())))
        lower, upper = (
            torch.cat([self.ranges[index][end].flatten()[one] for index, one in chosen.items()]) for end in (0, 1)
        )
        return Program.of(rows, own, lower, upper)

    def _pulled(self, tensor: int, rows: Block, anchors: Tensor) -> "_Pulled":
        sums = anchors.new_zeros((2, len(rows)))

        def cross(index: int, block: Block) -> Tensor:
            values, heights = kernels.cross_lines(block, self.lines[index])
            sums.add_(heights)
            return values

        blocks = {
            index: block for index, block in pulled_back(self.graph, tensor, rows, cross) if index in self.heights
        }
        return _Pulled(anchors + sums[0], sums[1], blocks)

    def _rows(self, parts: list["_Pulled"]) -> tuple[Rows, Tensor]:
        """Pulled-back rows made dense over the variables under their windows, and each variable's layer and neuron."""
        *starts, count = np.cumsum([0, *(len(part.anchors) for part in parts)])
        weights = []
        names = []
        for index, heights in self.heights.items():
            blocks = {at: part.blocks[index] for at, part in zip(starts, parts, strict=True) if index in part.blocks}
            if not blocks:
                continue
            low = np.min([block.origins.min(0) for block in blocks.values()], 0)
            size = np.max([block.origins.max(0) + block.size for block in blocks.values()], 0) - low
            box = heights[:, *map(slice, low, low + size)].flatten()
            inside = box.nonzero()[:, 0]
            weights.append(box.new_zeros((count, len(inside))))
            for at, block in blocks.items():
                values = kernels.cut(block, (np.tile(low, (len(block), 1)), size.tolist())).values
                torch.mul(values.flatten(1).index_select(1, inside), box[inside], out=weights[-1][at : at + len(block)])
            channel, *place = np.unravel_index(inside.numpy(force=True), (len(heights), *size))
            flat = np.ravel_multi_index((channel, *(np.array(place) + low[:, None])), heights.shape)
            names.append(np.stack([np.full_like(flat, index), flat]))
        weights.append(torch.cat([self.source.on_fields(part.blocks[INPUT]) for part in parts]))
        names.append(np.full((2, weights[-1].shape[1]), INPUT))
        anchors, sizes = torch.cat([part.anchors for part in parts]), torch.cat([part.sizes for part in parts])
        matrix = torch.cat(weights, 1)
        noise = rounding.SUM_ULPS * torch.finfo(matrix.dtype).eps * (sizes + matrix.abs().sum(1))
        return Rows(anchors, matrix, noise), torch.tensor(np.concatenate(names, 1), device=matrix.device)


@dataclass(frozen=True, eq=False)
class _Pulled:
    """Rows that were pulled back through the graph, as weights on the input and on the ReLUs."""

    anchors: Tensor
    sizes: Tensor  # the magnitudes of the terms that were added to the anchors
    blocks: dict[int, Block]  # the weights on the input, and on each ReLU's output

    def take(self, which: np.ndarray) -> "_Pulled":
        return _Pulled(self.anchors[which], self.sizes[which], {i: one.take(which) for i, one in self.blocks.items()})
