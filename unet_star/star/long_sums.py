"""The rounding error of a normalisation's long sums, followed through the network by real passes.

A whole group shares the one error of its mean, and that of its variance. A trained network passes such an error as it
passes the image, and may magnify it a hundredfold where independent errors shrink. The layers' own rules cannot follow
that: a bound that let neighbours share their errors would grow as intervals do.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Graph, Node
from onnx_ops.layers import Normalise
from unet_star import rounding
from unet_star.graph.traverse import fold
from unet_star.star.layers.normalise import scale_variance, standardised, sum_roundings
from unet_star.star.passes import node_value
from unet_star.star.tensor_star import TensorStar

# The disturbed passes at each of three inputs. If an output's error is normal and alike at all three, its estimated
# deviation is below half the true one with a chance of 0.5%, and below a quarter with 3 in a million.
# `rounding.DEVIATIONS` has room for that.
DRAWS = 4


def long_sum_variance(graph: Graph, start: TensorStar) -> Tensor | None:
    """The variance that long sums add to each output of the graph, or None if it has none. `start` is its input's star.

    Each such sum is put off by `rounding.DEVIATIONS` times its deviation, with random signs. That is done at the centre
    of the input's box and at its lowest and highest corner. The result is an estimate, so it only ever raises what the
    layers' rules bound.
    """
    if not (start.drift and any(_has_long_sum(node) for node in graph.nodes)):
        return None
    dtype = torch.float64 if start.drift.precision is np.float64 else torch.float32
    step = rounding.DEVIATIONS * float(np.finfo(start.drift.precision).eps) / 2
    signs = np.random.default_rng(0)

    def output(image: Tensor, is_disturbed: bool) -> Tensor:
        def value(_: int, node: Node, inputs: list[Tensor]) -> Tensor:
            start.clock.check()
            is_off = is_disturbed and _has_long_sum(node)
            return _disturbed(node, inputs[0], step, signs) if is_off else node_value(node, inputs)

        return fold(graph, image, value)

    squares = start.drift.variance.new_zeros(graph.shape(graph.output))
    sides = (-1, 0, 1)
    for side in sides:
        image = (start.anchor + side * start.drift.radius()).to(dtype)
        exact = output(image, is_disturbed=False)
        for _ in range(DRAWS):
            squares += ((output(image, is_disturbed=True) - exact) / step).square_()
    return squares / (len(sides) * DRAWS)


def with_variance(star: TensorStar, variance: Tensor | None) -> TensorStar:
    """The star with its drift raised to the runtime's `variance` from long sums, wherever that is larger.

    The layers' rules count these sums too, so the two are not added. Our own passes have no long sums, so the slack's
    share for their rounding is taken out.
    """
    if variance is None or not (drift := star.drift):
        return star
    runtime_share = (float(np.finfo(drift.precision).eps) / 2 / drift.roundoff) ** 2
    return replace(
        star, drift=replace(drift, variance=drift.variance.maximum(runtime_share * variance.to(drift.variance)))
    )


def _has_long_sum(node: Node) -> bool:
    layer = node.layer
    return (
        isinstance(layer, Normalise) and max(layer.sums or [math.prod(node.shape) // layer.groups]) > rounding.LONG_SUM
    )


def _disturbed(node: Node, x: Tensor, step: float, signs: np.random.Generator) -> Tensor:
    """A normalisation's output for the input `x`, with each sum off by `step` times its deviation in roundoffs."""

    def off(variance: Tensor) -> Tensor:
        return variance.sqrt() * step * torch.from_numpy(signs.choice([-1, 1], variance.shape)).to(variance)

    layer = node.layer
    assert isinstance(layer, Normalise)
    y, scale = standardised(x, layer)
    count = sum_roundings(layer, y.shape[1])
    mean_square = (x.reshape(y.shape) * scale).square_().mean(1, keepdim=True)
    of_scale, of_mean = off(count * scale_variance(layer, mean_square)), off(count * mean_square)
    return y.mul_(1 + of_scale).add_(of_mean).view(node.shape)
