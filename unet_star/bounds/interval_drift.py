"""The drift, our model of the runtime's rounding error, from intervals in place of a star."""

from dataclasses import replace

import torch
from torch import Tensor

from onnx_ops.graph import Graph, Node
from onnx_ops.layers import Add, Concat, Linear, Relu
from unet_star.graph.traverse import fold
from unet_star.star.drift import Drift
from unet_star.star.layers.add import sum_drift
from unet_star.star.layers.concat import joined_drift
from unet_star.star.layers.linear import anchor_and_drift
from unet_star.star.layers.relu import relu_drift
from unet_star.star.passes import node_value
from unet_star.star.rules import refuse


def drift_within(graph: Graph, start: Drift, ranges: dict[int, tuple[Tensor, Tensor]]) -> Drift:
    """Carry the input's rounding error `start` through a piecewise linear graph by intervals, and return the output's.

    `ranges` holds known bounds on some ReLUs' inputs, by node.
    """

    def step(index: int, node: Node, inputs: list[Drift]) -> Drift:
        inputs = [replace(one, is_batch=start.is_batch) for one in inputs]
        first = inputs[0]
        match layer := node.layer:
            case Add():
                return sum_drift(first, inputs[1], first.anchor + inputs[1].anchor)
            case Concat():
                return joined_drift(inputs, layer.axis, node_value(node, [one.anchor for one in inputs]))
            case Relu():
                lower, upper = first.anchor - first.radius(), first.anchor + first.radius()
                if index in ranges:
                    lower, upper = lower.fmax(ranges[index][0]), upper.fmin(ranges[index][1])
                middle = (lower + upper) / 2
                neurons = torch.arange(lower.numel(), device=lower.device)
                within = replace(first, anchor=middle).within((upper - lower).abs() / 2)
                return relu_drift(within, layer, node_value(node, [middle]), neurons, lower.flatten(), upper.flatten())
        drift = anchor_and_drift(layer, node, first.anchor, first)[1] if isinstance(layer, Linear) else None
        return drift or refuse(layer)

    return fold(graph, start, step)
