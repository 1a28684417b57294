"""A graph's three kinds of pass: a real one, one of errors through the frozen linear map, and that map's transpose."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import Add, Concat, Linear, Rounded
from unet_star.clock import Clock
from unet_star.gain.kernels import Kernel, channels_last
from unet_star.gain.pools import pools_of
from unet_star.gain.sectors import SECTORS
from unet_star.gain.sectors.base import Sector
from unet_star.gain.sectors.pool import PoolSector
from unet_star.gain.sectors.source import Bend, SourceSector

Feed = Callable[[Sector], list[Tensor]]  # a sector's ports, or its taps
Watch = Callable[[Sector, list[Tensor], list[Tensor]], None]  # sees a sector's errors and its taps
WatchBack = Callable[[Sector, list[Tensor]], None]  # sees the gradient of a sector's ports


@dataclass(frozen=True, eq=False)
class Line:
    """The input images on one piece of the parameter's range, as a function of a position from 0 to 1."""

    image: Callable[[float], Tensor]  # `[1, channel, z, y, x]`, in the type and on the device of all work
    bend: Bend | None = None  # None if the images are linear in their parameter


@dataclass(frozen=True, eq=False)
class Knot:
    """One real pass through the network at the position `at`: its output, and what each sector kept of it."""

    at: float
    output: Tensor
    samples: dict[Sector, Any]


def has_rules(graph: Graph) -> bool:
    """Whether the certified gain can take a graph: it has nonlinear layers, and a sector for each of their kinds."""
    kinds = {type(node.layer) for node in graph.nodes if not isinstance(node.layer, Linear | Add | Concat | Rounded)}
    return bool(kinds) and kinds <= SECTORS.keys()


class LinearisedNetwork:
    """A graph with a sector for each nonlinear layer, for real passes and for linear passes of errors both ways.

    Each layer owns the tensors that it is given, and may overwrite them.
    """

    def __init__(self, graph: Graph, line: Line, clock: Clock, constants_until: float = math.inf) -> None:
        """Prepare the graph's layers. Linear layers after the node `constants_until` run without their constants."""
        self.graph = graph
        self.constants_until = constants_until
        self.line = line
        self.clock = clock
        self.like = line.image(0.5).new_zeros(())
        self.passes = 0  # real, forward and backward passes so far
        self.source = SourceSector(line.bend) if line.bend else None
        self.sectors: dict[int, Sector] = {INPUT: self.source} if self.source else {}
        self.kernels: dict[int, Kernel] = {}
        self._has_error = set(self.sectors)  # the tensors that follow some sector
        pools = pools_of(graph)
        inner = frozenset().union(*(pool.inner for pool in pools.values()))
        self.nodes = {index: node for index, node in enumerate(graph.nodes) if index not in inner}
        for index, node in self.nodes.items():
            if pool := pools.get(index):
                node = self.nodes[index] = replace(node, inputs=(pool.source,))
                self.sectors[index] = PoolSector(node, pool, graph.shape(pool.source))
            elif isinstance(node.layer, Linear):
                self.kernels[index] = Kernel(node.layer, graph.shape(node.inputs[0]), node.shape, self.like)
            elif not isinstance(node.layer, Add | Concat | Rounded):
                self.sectors[index] = SECTORS[type(node.layer)](node)
            if index in self.sectors or self._has_error.intersection(node.inputs):
                self._has_error.add(index)
        self._last_reader = {tensor: index for index, node in self.nodes.items() for tensor in node.inputs}

    def run(self, at: float) -> Knot:
        """Run the real network on the image at the position `at`, and widen each sector's ranges to hold that pass."""
        self.passes += 1
        tensors = {INPUT: channels_last(self.line.image(at)).clone()}
        samples: dict[Sector, Any] = {}
        if self.source:
            samples[self.source] = at
        for index in self.nodes:
            inputs = self._inputs(index, tensors)
            if sector := self.sectors.get(index):
                out, samples[sector] = sector.visit(inputs)
            elif kernel := self.kernels.get(index):
                out = kernel.value(inputs[0]) if index <= self.constants_until else kernel.push(inputs[0])
            else:
                out = self._joined(index, inputs)
            tensors[index] = channels_last(out)
        return Knot(at, tensors[self.graph.output], samples)

    def forward(self, ports: Feed, watch: Watch, batch: int = 1, to_output: bool = True) -> Tensor:
        """Push the errors that `ports` injects through the frozen linear network, and return the output's error.

        `watch` sees each sector's errors and taps. Unless `to_output`, the pass stops at the last sector.
        """
        self.passes += batch
        last = self.graph.output if to_output else max(self.sectors, default=INPUT)
        tensors = {INPUT: self.source.write([], ports(self.source)) if self.source else self.zeros(INPUT, batch)}
        for index in (index for index in self.nodes if index <= last):
            inputs = self._inputs(index, tensors)
            if index not in self._has_error:
                out = self.zeros(index, batch)
            elif sector := self.sectors.get(index):
                errors, taps = sector.read(inputs)
                watch(sector, errors, taps)
                out = sector.write(errors, ports(sector))
            elif kernel := self.kernels.get(index):
                out = kernel.push(inputs[0])
            else:
                out = self._joined(index, inputs)
            tensors[index] = channels_last(out)
        return tensors[last]

    def backward(self, taps: Feed, watch: WatchBack, seed: Tensor | None = None) -> None:
        """Run the transpose of `forward` from the `taps` and a `seed` at the output; `watch` sees the ports."""
        self.passes += 1
        gradients = {} if seed is None else {self.graph.output: seed}
        for index, node in reversed(self.nodes.items()):
            self.clock.check()
            sector = self.sectors.get(index)
            if index not in self._has_error or not (sector or index in gradients):
                continue
            gradient = gradients.pop(index) if index in gradients else self.zeros(index)
            if sector:
                watch(sector, sector.read_back(gradient))
                parts = sector.write_back(gradient, taps(sector))
            elif kernel := self.kernels.get(index):
                parts = [kernel.pull(gradient)]
            elif isinstance(node.layer, Concat):
                lengths = [self.graph.shape(tensor)[node.layer.axis] for tensor in node.inputs]
                parts = list(gradient.split(lengths, node.layer.axis + 1))
            else:
                parts = [gradient, *(gradient.clone() for _ in node.inputs[1:])]
            for tensor, part in zip(node.inputs, parts, strict=True):
                gradients[tensor] = gradients[tensor].add_(part) if tensor in gradients else channels_last(part)
        if self.source:
            watch(self.source, [gradients[INPUT] if INPUT in gradients else self.zeros(INPUT)])

    def drop_transposes(self) -> None:
        """Free the weights that only `backward` needs. It prepares them again if it runs."""
        for kernel in self.kernels.values():
            vars(kernel).pop("pull", None)

    def _inputs(self, index: int, tensors: dict[int, Tensor]) -> list[Tensor]:
        """Take a node's inputs from `tensors`: removed at their last reader, or copied if it would overwrite them."""
        self.clock.check()
        node = self.nodes[index]
        kernel = self.kernels.get(index)
        overwrites = kernel.overwrites if kernel else not isinstance(node.layer, Concat)
        inputs = []
        for place, tensor in enumerate(node.inputs):
            if self._last_reader[tensor] == index and tensor not in node.inputs[place + 1 :]:
                inputs.append(tensors.pop(tensor))
            else:
                inputs.append(tensors[tensor].clone() if overwrites else tensors[tensor])
        return inputs

    def _joined(self, index: int, inputs: list[Tensor]) -> Tensor:
        match layer := self.graph.nodes[index].layer:
            case Concat():
                return torch.cat(inputs, layer.axis + 1)
            case Add():
                return inputs[0].add_(inputs[1])
        return inputs[0]

    def zeros(self, tensor: int, batch: int = 1) -> Tensor:
        channels, *size = self.graph.shape(tensor)
        return self.like.new_zeros((batch, *size, channels)).permute(0, 4, 1, 2, 3)
