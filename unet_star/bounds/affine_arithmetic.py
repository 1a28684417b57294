"""Affine arithmetic (Comba and Stolfi 1993) on thousands of boxes at once, for a tiny network with products or curves.

Such a network needs very many boxes, and a star for each would spend its time in Python. The bounds are in real
arithmetic: their reader adds the slack.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from onnx_ops.evaluate import apply_layer
from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import (
    Add,
    Affine,
    Concat,
    Conv,
    ConvTranspose,
    Dense,
    Elementary,
    Layer,
    Linear,
    Product,
    Relu,
    Shape,
    Wave,
)
from unet_star import tuning
from unet_star.star.layers import elementary, wave

Bending = Relu | Product | Wave | Elementary  # the layers with a rule here, beside the linear ones


@dataclass(frozen=True)
class Forms:
    """Affine forms that enclose some quantities, on each of many boxes of parameters.

    Each quantity is within `error` of `centre + slopes @ e`, where `e` in `[-1, 1]` is the position in the box.
    """

    centre: Tensor  # [quantities, boxes]
    slopes: Tensor  # [quantities, parameters, boxes]
    error: Tensor  # [quantities, boxes]
    blame: Tensor  # [quantities, parameters, boxes]: about how much of the error each parameter's width causes

    def mixed(self, matrix: Tensor) -> "Forms":
        """The forms of the affine combinations `matrix @ (1, *quantities)`.

        Quantities beyond the matrix's width get weight 0.
        """
        weights = matrix[:, 1:]
        count = weights.shape[1]
        return Forms(
            matrix[:, :1] + weights @ self.centre[:count],
            torch.tensordot(weights, self.slopes[:count], 1),
            weights.abs() @ self.error[:count],
            torch.tensordot(weights.abs(), self.blame[:count], 1),
        )


@dataclass(frozen=True)
class _Step:
    """One nonlinear layer, with its operands as affine functions of all that came before it."""

    layer: Bending
    operands: list[Tensor]  # matrices on 1, the parameters and the outputs of earlier steps
    leak: Tensor  # [outputs, 1], of a ReLU


def fits(graph: Graph) -> bool:
    """Whether `TinyNetwork` suits a graph: it is small, has rules for all its layers, and is not piecewise linear."""
    steps = [node for node in graph.nodes if not isinstance(node.layer, Linear | Add | Concat)]
    return (
        all(isinstance(node.layer, Bending) for node in steps)
        and not all(isinstance(node.layer, Relu) for node in steps)
        and sum(math.prod(node.shape) for node in steps) <= tuning.TINY_NETWORK
        and all(math.prod(graph.shape(at)) <= tuning.SMALL_NETWORK for at in range(INPUT, len(graph.nodes)))
    )


class TinyNetwork:
    """A graph whose linear layers are multiplied out, so that errors cancel wherever they can.

    Its input is `anchor + generators @ parameters`, where `generators` is `[parameters, *anchor.shape]`.
    """

    def __init__(self, graph: Graph, anchor: Tensor, generators: Tensor) -> None:
        self.parameters = self.quantities = len(generators)
        self.steps: list[_Step] = []
        # Each tensor is held as its constant part, and then its factor for each quantity so far.
        values = {INPUT: torch.cat([anchor[None], generators])}
        for index, node in enumerate(graph.nodes):
            inputs = [self._extended(values[source]) for source in node.inputs]
            if isinstance(node.layer, Bending):
                values[index] = self._add_step(node.layer, inputs, node.shape)
            else:
                constant = apply_layer(node.layer, [tensor[:1] for tensor in inputs], node.shape)
                factors = apply_layer(_without_bias(node.layer), [tensor[1:] for tensor in inputs], node.shape)
                values[index] = torch.cat([constant, factors])
        self.output = self._extended(values[graph.output]).flatten(1).T

    def _add_step(self, layer: Bending, inputs: list[Tensor], shape: Shape) -> Tensor:
        """Record a nonlinear layer as a step whose outputs are new quantities, and return its output tensor."""
        size = math.prod(shape)
        leak = layer.leak if isinstance(layer, Relu) and layer.leak is not None else 0.0
        leaks = torch.tensor(leak, dtype=torch.float64).expand(shape).reshape(size, 1)
        self.steps.append(_Step(layer, [tensor.flatten(1).T for tensor in inputs], leaks))
        self.quantities += size
        return torch.eye(1 + self.quantities, dtype=torch.float64)[:, -size:].reshape(-1, *shape)

    def _extended(self, values: Tensor) -> Tensor:
        """Pad a tensor's factors with zeros for the quantities added after it, on which it does not depend."""
        return torch.cat([values, values.new_zeros((1 + self.quantities - len(values), *values.shape[1:]))])

    def forms(self, low: Tensor, high: Tensor) -> Forms:
        """The affine forms of all quantities, on the boxes from `low` to `high`, which are `[parameters, boxes]`."""
        count, boxes = low.shape
        shape = self.quantities, count, boxes
        known = Forms(low.new_zeros(shape[::2]), low.new_zeros(shape), low.new_zeros(shape[::2]), low.new_zeros(shape))
        known.centre[:count] = (low + high) / 2
        known.slopes[range(count), range(count)] = (high - low) / 2
        for step in self.steps:
            operands = [known.mixed(matrix) for matrix in step.operands]
            made = _product(*operands) if isinstance(step.layer, Product) else _through_band(step, *operands)
            for name, values in vars(made).items():
                getattr(known, name)[count : count + len(values)] = values
            count += len(made.centre)
        return known


def _without_bias(layer: Layer) -> Layer:
    if isinstance(layer, Affine):
        return replace(layer, shift=0 * layer.shift)
    return replace(layer, bias=0 * layer.bias) if isinstance(layer, Conv | ConvTranspose | Dense) else layer


def _through_band(step: _Step, x: Forms) -> Forms:
    """The forms of a step's activation applied to `x`.

    They are sound because, on its input's range, the activation is within `error` of a line with `height` and `slope`.
    """
    sizes = x.slopes.abs()
    radius = sizes.sum(1) + x.error
    if isinstance(step.layer, Wave):
        slope, height, error = wave.band(step.layer, x.centre, radius)
    elif isinstance(step.layer, Elementary):
        slope, height, error = elementary.band(step.layer, x.centre, radius)
        error = error.where((x.centre.abs() > radius) | (step.layer.name == "exp"), torch.nan)  # near a pole
    else:  # `relu(x) - chord * x` lies between 0 and twice the gap
        lower, upper = x.centre - radius, x.centre + radius
        chord = torch.where(lower >= 0, 1, torch.where(upper <= 0, 0, upper / (upper - lower)))
        gap = -chord * lower.clamp(max=0) / 2
        slope = step.leak + (1 - step.leak) * chord
        height = slope * x.centre + (1 - step.leak) * gap
        error = (1 - step.leak).abs() * gap
    blame = slope.abs()[:, None] * x.blame + (error / radius.clamp(min=1e-300))[:, None] * (sizes + x.blame)
    return Forms(height, slope[:, None] * x.slopes, slope.abs() * x.error + error, blame)


def _product(x: Forms, y: Forms) -> Forms:
    """The forms of the products `x * y`.

    `(a + dx)(b + dy) = ab + b dx + a dy + dx dy`, and the last term is at most the product of the radii. Its part `x_i
    y_i e_i²` lies between 0 and `x_i y_i`, so half of that moves from the error to the centre.
    """
    x_sizes, y_sizes = x.slopes.abs(), y.slopes.abs()
    x_radius, y_radius = x_sizes.sum(1) + x.error, y_sizes.sum(1) + y.error
    squares = x.slopes * y.slopes / 2
    a, b = x.centre[:, None], y.centre[:, None]
    return Forms(
        x.centre * y.centre + squares.sum(1),
        b * x.slopes + a * y.slopes,
        y.centre.abs() * x.error + x.centre.abs() * y.error + x_radius * y_radius - squares.abs().sum(1),
        b.abs() * x.blame + a.abs() * y.blame + (x_sizes * y_radius[:, None] + y_sizes * x_radius[:, None]) / 2,
    )
