"""A rounding slack for each domain of a branching on parameters.

A wide set's star has ranges hundreds of times the true ones, and so has its drift. A small network can afford a drift
for every domain: with each linear layer as a matrix on the channels, the domains lie side by side along x.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Add, Concat, Conv, Layer, Linear, Relu, Resample, Shape
from unet_star import rounding, tuning
from unet_star.bounds.interval_drift import drift_within
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.errors import NoEnclosure
from unet_star.graph.rewrite import UpThenConv
from unet_star.search.findings import Findings
from unet_star.star import TensorStar, rules
from unet_star.star.drift import Drift
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.layers.linear import build


def has_domain_slack(found: Findings) -> bool:
    graph = found.problem.graph
    members = found.problem.input_set
    layers = (node.layer for node in graph.nodes)
    return (
        members.affine
        and members.parameters <= tuning.FEW_PARAMETERS
        and found.problem.neurons <= tuning.SMALL_NETWORK
        and all(math.prod(graph.shape(tensor)) <= tuning.SMALL_NETWORK for tensor in range(INPUT, len(graph.nodes)))
        and not any(_has_own_drift(node) for node in graph.nodes)
        and all(isinstance(one, Linear | Relu | Add) or (isinstance(one, Concat) and not one.axis) for one in layers)
    )


def _has_own_drift(node: Node) -> bool:
    """Whether the layer's rounding error would be underestimated if it were replaced by a plain matrix."""
    return isinstance(node.layer, UpThenConv) or (isinstance(node.layer, Resample) and node.arithmetic.terms > 0)


class DomainSlack:
    """Computes the goals' rounding slack on each domain, from that domain's own ranges."""

    def __init__(self, found: Findings) -> None:
        self.problem = found.problem
        self.star = TensorStar.enclosing(found.enclosure)
        self.tolerance = np.reshape(found.enclosure.tolerance, (-1, 1, 1, 1))

    def __call__(self, net: Relaxation, domains: Domains, whole: float) -> Tensor:
        """A slack for every goal on each domain, and is at most `whole`, the goal's slack on the unit's star.

        That star still does the bounding, so its own float64 rounding is added, as a share of `whole`.
        """
        share = rounding.GENERATOR_ULPS * np.finfo(np.float64).eps / np.finfo(self.problem.network.precision).eps
        starts = range(0, len(domains), tuning.SLACK_DOMAINS)
        slacks = np.concatenate([self._of(net, domains[start : start + tuning.SLACK_DOMAINS]) for start in starts])
        return torch.tensor(slacks + share * whole, device=net.slope.device).nan_to_num_(whole).clamp_(max=whole)

    def _of(self, net: Relaxation, domains: Domains) -> np.ndarray:
        count = len(domains)
        parameters = len(self._generators)
        width = 4 ** math.ceil(math.log2(count) / 2)  # few sizes, so that kernels are reused
        lower, upper = (functional.pad(side.cpu(), (0, width - count)) for side in (domains.lower, domains.upper))
        low, high = lower[:parameters], upper[:parameters]
        ranges: dict[int, tuple[Tensor, Tensor]] = {}
        anchor = self.star.anchor.reshape(-1, 1) + self._generators.T @ ((low + high) / 2)
        radius = self._generators.abs().T @ ((high - low).abs() / 2)
        nodes = tuple(replace(node, shape=(node.shape[0], 1, 1, width)) for node in self._nodes)
        for block in net.predicate.crossings:
            if block.node is not None and block.neurons is not None:
                least, most = lower.new_full((2, *nodes[block.node].shape), np.nan)
                ranges[block.node] = least, most
                least[block.neurons.cpu(), 0, 0], most[block.neurons.cpu(), 0, 0] = lower[block.span], upper[block.span]
        start = Drift.of_input(
            anchor[:, None, None], radius[:, None, None], self.problem.network.precision, self.tolerance
        )
        try:
            drift = drift_within(Graph((len(anchor), 1, 1, width), nodes), replace(start, is_batch=True), ranges)
        except NoEnclosure:
            return np.full(count, np.inf)
        return self.problem.largest_slack(drift.slack().flatten(1)[:, :count].numpy())

    @cached_property
    def _generators(self) -> Tensor:
        return self.star.generators.flatten(1)

    @cached_property
    def _nodes(self) -> list[Node]:
        graph = self.problem.graph
        return [_on_channels(node, graph.shape(node.inputs[0])) for node in graph.nodes]


def _on_channels(node: Node, source: Shape) -> Node:
    """An equivalent node on tensors whose entries are all channels, so that the x axis is free for a batch."""

    def column(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, node.shape).reshape(-1, 1, 1, 1)

    layer: Layer = node.layer
    folded = None
    if isinstance(layer, Linear):
        units = Block.whole(torch.eye(math.prod(source), dtype=torch.float64).view(-1, *source))
        matrix = kernels.dense(build(layer, source, node.shape).push(units)).flatten(1).T.numpy()
        bias = rules.value(layer, [torch.zeros(source, dtype=torch.float64)], node.shape).flatten().numpy()
        layer = Conv(matrix[..., None, None, None], bias)
        folded = node.arithmetic
        folded = replace(folded, constants=column(folded.constants))
    elif isinstance(layer, Relu) and layer.leak is not None:
        layer = Relu(column(layer.leak))
    return Node(node.name, layer, node.inputs, (math.prod(node.shape), 1, 1, 1), folded)
