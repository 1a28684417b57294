"""Ranges of every neuron without a star: intervals, and backward bounds for the neurons that are asked for."""

import math

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Graph, Node
from onnx_ops.layers import Add, Concat, Linear, Relu
from specs.input_set import Enclosure
from unet_star import tuning
from unet_star.bounds.crown import Lines, PullBack, row_entries
from unet_star.bounds.interval_drift import drift_within
from unet_star.clock import Clock
from unet_star.errors import NoEnclosure
from unet_star.graph.traverse import fold
from unet_star.star.drift import OVERFLOW, Drift
from unet_star.star.generators.block import Block
from unet_star.star.layers.linear import spread
from unet_star.star.passes import node_value


class BackwardRanges:
    """The range of every ReLU's input over a set: by intervals, narrowed by CROWN for chosen neurons."""

    def __init__(self, graph: Graph, enclosure: Enclosure, like: Tensor, clock: Clock) -> None:
        self.graph = graph
        self.like = like
        self.clock = clock
        self.tolerance = enclosure.tolerance
        self.radius = torch.tensor(enclosure.radius, device=like.device)
        self.pull_back = PullBack(graph, enclosure, like)
        self.anchor = torch.tensor(enclosure.anchor, dtype=torch.float64, device=like.device)
        self.ranges: dict[int, tuple[Tensor, Tensor]] = {}  # the range of each ReLU's input, by node
        self.centres: dict[int, Tensor] = {}  # each ReLU's input at the set's centre

    def update(self, wanted: dict[int, Tensor], steps: int) -> tuple[Tensor, Tensor, Tensor]:
        """Bound every layer again, with CROWN and `steps` steps on α for the `wanted` neurons that still cross zero.

        Returns the output at the set's centre, and the output's lower and upper bounds.
        """

        def step(index: int, node: Node, inputs: list[Tensor]) -> Tensor:
            """One node's output, stacked as its value at the set's centre, its lower bound and its upper bound."""
            self.clock.check()
            if isinstance(node.layer, Add | Concat):
                return torch.stack([node_value(node, [x[side] for x in inputs]) for side in range(3)])
            centre, lower, upper = inputs[0]
            if not isinstance(node.layer, Relu):
                assert isinstance(node.layer, Linear)
                middle = node_value(node, [(lower + upper) / 2])
                radius = spread((upper - lower) / 2, node.layer, node.shape)
                return torch.stack([node_value(node, [centre]), middle - radius, middle + radius])
            lower, upper = self._narrowed(index, centre, lower, upper, wanted.get(index), steps)
            self.pull_back.lines[index] = Lines.around(node.layer, centre, lower, upper).table.to(self.like)
            ends = torch.stack(
                [node_value(node, [x]) for x in (lower, upper, torch.zeros_like(lower).clamp(lower, upper))]
            )
            return torch.stack([node_value(node, [centre]), ends.amin(0), ends.amax(0)])

        centre, lower, upper = fold(
            self.graph, torch.stack([self.anchor, self.anchor - self.radius, self.anchor + self.radius]), step
        )
        self._check(lower, upper)
        return centre, lower, upper

    def drift(self, precision: type[np.floating]) -> Drift:
        """The model of the runtime's rounding error at the output, from the current ranges."""
        start = Drift.of_input(self.anchor, self.radius.to(self.like), precision, self.tolerance)
        return drift_within(self.graph, start, self.ranges)

    def _narrowed(
        self, index: int, centre: Tensor, lower: Tensor, upper: Tensor, wanted: Tensor | None, steps: int
    ) -> tuple[Tensor, Tensor]:
        known = self.ranges.get(index, (lower, upper))
        lower, upper = lower.fmax(known[0]), upper.fmin(known[1])
        if wanted is not None:
            source = self.graph.nodes[index].inputs[0]
            positions = math.prod(centre.shape[1:])
            # The nearer end goes first, as it may show the neuron stable.
            for sign in (torch.where(centre > 0, 1, -1).flatten(), torch.where(centre > 0, -1, 1).flatten()):
                neurons = (wanted & (lower < 0) & (upper > 0)).flatten().nonzero()[:, 0]
                for part in neurons[(neurons % positions).argsort()].split(self.rows_at_once(source, steps)):
                    if len(part):
                        self.clock.check()
                        rows = Block.points(
                            np.arange(len(part)),
                            part.numpy(force=True),
                            sign[part].to(self.like),
                            self.graph.shape(source),
                        )
                        end = centre.flatten()[part] + sign[part] * self.pull_back.bound(source, rows, steps)
                        lower.view(-1)[part] = lower.view(-1)[part].fmax(end.where(sign[part] > 0, -torch.inf))
                        upper.view(-1)[part] = upper.view(-1)[part].fmin(end.where(sign[part] < 0, torch.inf))
        self._check(lower, upper)
        self.ranges[index] = (lower, upper)
        self.centres[index] = centre
        return lower, upper

    def rows_at_once(self, tensor: int, steps: int) -> int:
        return max(tuning.CROWN_ENTRIES // (row_entries(self.graph, tensor) * (4 if steps else 1)), 2)

    def _check(self, lower: Tensor, upper: Tensor) -> None:
        if not lower.abs().maximum(upper.abs()).max() < torch.finfo(self.like.dtype).max:
            raise NoEnclosure(OVERFLOW)
