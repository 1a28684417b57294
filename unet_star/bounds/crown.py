"""CROWN: linear rows pulled back through the graph in windows, for sets with too many crossings for a star."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from onnx_ops.footprint import window_size
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Linear, Relu
from specs.input_set import Enclosure, Fields
from unet_star import rounding, tuning
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.windows import under
from unet_star.star.layers.linear import pull, push_into


def is_shallow(graph: Graph) -> bool:
    """Whether CROWN suits the graph: it is piecewise linear, and a backward row for every neuron is affordable."""
    layers = (node.layer for node in graph.nodes)
    if not all(isinstance(one, Linear | Relu | Add) or (isinstance(one, Concat) and not one.axis) for one in layers):
        return False
    relus = (node for node in reversed(graph.nodes) if isinstance(node.layer, Relu))
    totals = itertools.accumulate(math.prod(node.shape) * row_entries(graph, node.inputs[0]) for node in relus)
    return all(total < tuning.MOST_CROWN_ENTRIES for total in totals)


def row_entries(graph: Graph, tensor: int) -> int:
    """About how many entries a row has in all layers together, when it is pulled back from one neuron of `tensor`."""
    sizes: dict[int, tuple[int, ...]] = {tensor: (1, 1, 1)}
    for index in range(tensor, INPUT, -1):
        for source in graph.nodes[index].inputs if index in sizes else ():
            size = window_size(graph.nodes[index], sizes[index], graph.shape(source), backward=True)
            sizes[source] = tuple(map(max, size, sizes.get(source, size)))
    return sum(graph.shape(index)[0] * math.prod(size) for index, size in sizes.items())


@dataclass(frozen=True, eq=False)
class Lines:
    """Lines below and above each ReLU of a layer, as functions of its input's deviation from the set's centre."""

    # Seven tensors of the layer's shape: the slope and height of the lower line; those of the upper line; how the lower
    # line's slope and height change as its α goes from 0 to 1; and the first α.
    table: Tensor

    @staticmethod
    def around(layer: Relu, centre: Tensor, lower: Tensor, upper: Tensor) -> "Lines":
        """The lines that bound a ReLU whose inputs lie between `lower` and `upper`.

        `relu(x)` is under its chord and over `s x` for any `s` in `[0, 1]`; a leak above 1 swaps the two.
        """
        leak = torch.zeros_like(centre) if layer.leak is None else torch.tensor(layer.leak).to(centre).expand_as(centre)
        crossing = (lower < 0) & (upper > 0)
        chord = torch.where(crossing, upper / (upper - lower), upper > 0)
        turn = torch.where(crossing, upper > -lower, chord)

        def line(slope: Tensor, lift: Tensor | float) -> Tensor:
            return torch.stack([leak + (1 - leak) * slope, (1 - leak) * (slope * centre + lift - centre.relu())])

        tangent = line(turn, 0)
        over = line(chord, -chord * lower * crossing)
        turning = (1 - leak) * (crossing & (leak < 1))
        pair = torch.where(leak > 1, torch.cat([over, tangent]), torch.cat([tangent, over]))
        return Lines(torch.cat([pair, torch.stack([turning, turning * centre, turn])]))

    @staticmethod
    def parallel(layer: Relu, centre: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        """The parallelogram around each ReLU, as five stacked tensors.

        They are its middle line's slope and height, the same two again, and its half height.
        """
        leak = torch.zeros_like(centre) if layer.leak is None else torch.tensor(layer.leak).to(centre).expand_as(centre)
        crossing = (lower < 0) & (upper > 0)
        chord = torch.where(crossing, upper / (upper - lower), upper > 0)
        half_gap = -chord * lower * crossing / 2
        line = leak + (1 - leak) * chord, (1 - leak) * (chord * centre + half_gap - centre.relu())
        return torch.stack([*line, *line, (1 - leak) * half_gap])


class PullBack:
    """CROWN's lower bounds on linear rows over a tensor's deviation from its value at the set's centre.

    Linear layers are exact. At a ReLU, a positive weight takes the line under it and a negative one the line over it.
    At the input each variable goes to its worse end; constraints on the variables are left out, which is only looser.
    """

    def __init__(self, graph: Graph, enclosure: Enclosure, like: Tensor) -> None:
        self.graph = graph
        self.lines = dict[int, Tensor]()
        radius = np.zeros(enclosure.anchor.size)
        fields = [np.zeros((0, *enclosure.anchor.shape))]
        for term in enclosure.terms:
            if isinstance(term, Fields):
                after = np.array(enclosure.anchor.shape[1:]) - term.origin - term.values.shape[2:]
                fields.append(np.pad(term.values, [(0, 0), (0, 0), *zip(term.origin, after, strict=True)]))
            else:
                np.add.at(radius, term.index, np.abs(term.radius))
        self.voxels = torch.tensor(radius.reshape(1, *enclosure.anchor.shape)).to(like)
        self.fields = torch.tensor(np.concatenate(fields)).to(like)

    def bound(self, tensor: int, rows: Block, steps: int = 0, needed: Tensor | None = None) -> Tensor:
        """A lower bound over the set on each of the `rows` over `tensor`, or minus infinity where it overflows.

        Each row takes up to `steps` gradient steps on its own α. They stop once all bounds exceed `needed`.
        """
        trace = _Trace(self, tensor, steps > 0)
        best = trace.backward(rows)
        for step in range(steps):
            if needed is not None and (best > needed).all():
                break
            trace.turn(0.7 * (1 - step / steps))
            best = best.fmax(trace.backward(rows))
        return best.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def on_fields(self, block: Block) -> Tensor:
        """Turn rows over the input into `[rows, fields]` weights on the set's fields, which each move many voxels."""
        if not len(self.fields):
            return self.fields.new_zeros((len(block), 0))
        return kernels.dense(block).flatten(1) @ self.fields.flatten(1).T

    def blame(self, rows: Block, totals: dict[int, Tensor]) -> None:
        """Pull output `rows` back, and add to `totals` how much their bounds rest on each ReLU's relaxation.

        A negative weight on a ReLU counts with its magnitude, and a positive one with a fifth of that.
        """
        trace = _Trace(self, self.graph.output, True)
        trace.backward(rows)
        for tensor, total in totals.items():
            if block := trace.weights.get(tensor):
                kernels.add_magnitudes(
                    replace(block, values=block.values.clamp(max=0) + 0.2 * block.values.relu()), total
                )


class _Trace:
    """One batch of rows on its way back. If it `remembers` their weights, `turn` can improve each row's own α."""

    def __init__(self, owner: PullBack, tensor: int, remembers: bool) -> None:
        self.owner = owner
        self.tensor = tensor
        self.remembers = remembers
        self.weights: dict[int, Block] = {}
        self.lines: dict[int, Tensor] = {}  # each row's own copy, under its window
        self.momentum: dict[int, tuple[Tensor, Tensor]] = {}

    def backward(self, rows: Block) -> Tensor:
        total, size = sums = rows.values.new_zeros((2, len(rows)), dtype=torch.float64)

        def cross(index: int, block: Block) -> Tensor:
            values, heights = self._cross(index, block)
            sums.add_(heights)
            return values

        for index, block in pulled_back(self.owner.graph, self.tensor, rows, cross):
            if self.remembers:
                self.weights[index] = block
        reach = (block.values.abs() * under(self.owner.voxels, block)[0]).flatten(1).sum(1)
        reach = reach + self.owner.on_fields(block).abs().sum(1)
        return total - reach - rounding.SUM_ULPS * torch.finfo(reach.dtype).eps * (size + reach)

    def _cross(self, index: int, block: Block) -> tuple[Tensor, Tensor]:
        if not self.remembers:
            return kernels.cross_lines(block, self.owner.lines[index][:4])
        if index not in self.lines:
            self.lines[index] = under(self.owner.lines[index], block).expand(-1, *block.values.shape).clone()
        return kernels.through_lines(block.values, self.lines[index])

    def turn(self, rate: float) -> None:
        """Take one gradient step of size `rate` on each row's α, the slopes of the lines under the ReLUs.

        The gradient comes from following the row's worst input forward along its lines.
        """
        graph = self.owner.graph
        block = self.weights[INPUT]
        moves = {INPUT: replace(block, values=-block.values.sign() * under(self.owner.voxels, block)[0])}
        if len(self.owner.fields):
            shared = Block.whole(
                torch.tensordot(-self.owner.on_fields(block).sign(), self.owner.fields, 1), block.variables
            )
            moves[INPUT] = kernels.add(moves[INPUT], kernels.cut(shared, (block.origins, block.size)))
        for index in sorted(self.weights)[1:]:
            node = graph.nodes[index]
            block = self.weights[index]
            window = block.origins, block.size
            if index > max(self.lines, default=INPUT):
                break
            if not isinstance(node.layer, Relu | Add | Concat):
                moves[index] = push_into(moves[node.inputs[0]], node.layer, node.shape, window)  # type: ignore[arg-type]
                continue
            inputs = [kernels.cut(moves[source], window).values for source in node.inputs]
            if isinstance(node.layer, Relu):
                values = self._turn_lines(index, block.values, inputs[0], rate)
            else:
                values = torch.cat(inputs, 1) if isinstance(node.layer, Concat) else inputs[0] + inputs[1]
            moves[index] = replace(block, values=values)

    def _turn_lines(self, index: int, weights: Tensor, x: Tensor, rate: float) -> Tensor:
        slope, height, over_slope, over_height, slope_rate, height_rate, turned = self.lines[index]
        moved = torch.where(weights < 0, over_height.addcmul(over_slope, x), height.addcmul(slope, x))
        gradient = height_rate.addcmul(slope_rate, x).mul_(weights.relu())
        mean, size = self.momentum.setdefault(index, (gradient.clone(), gradient.abs()))
        step = mean.lerp_(gradient, 0.5) / (size.lerp_(gradient.abs_(), 0.2) + torch.finfo(size.dtype).tiny)
        change = step.mul_(rate).add_(turned).clamp_(0, 1).sub_(turned)
        turned += change
        slope.addcmul_(change, slope_rate)
        height.addcmul_(change, height_rate)
        return moved


def pulled_back(
    graph: Graph, tensor: int, rows: Block, cross: Callable[[int, Block], Tensor]
) -> Iterator[tuple[int, Block]]:
    """Pull `rows` back from `tensor`, yielding each earlier tensor's index and the weights on it; the input comes last.

    `cross` turns weights on a ReLU's output into weights on its input.
    """
    waiting = {tensor: rows}
    for index in range(tensor, INPUT, -1):
        if (block := waiting.pop(index, None)) is None:
            continue
        yield index, block
        node = graph.nodes[index]
        is_relu = isinstance(node.layer, Relu)
        parts = [replace(block, values=cross(index, block))] if is_relu else _pulled(graph, node, block)
        for source, part in zip(node.inputs, parts, strict=True):
            waiting[source] = kernels.add(waiting[source], part) if source in waiting else part
    yield INPUT, waiting[INPUT]


def _pulled(graph: Graph, node: Node, block: Block) -> list[Block]:
    sources = [graph.shape(source) for source in node.inputs]
    if isinstance(node.layer, Add):
        return [block, block]
    if isinstance(node.layer, Concat):
        parts = block.values.split([shape[0] for shape in sources], 1)
        return [
            replace(block, values=part.contiguous(), shape=shape) for part, shape in zip(parts, sources, strict=True)
        ]
    return [pull(block, node.layer, sources[0])]  # type: ignore[arg-type]
