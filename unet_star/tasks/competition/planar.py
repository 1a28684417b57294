"""A 3D network written with 2D convolutions alone, for tools that have no others.

It is written from the lowered graph, so it is the same function in real arithmetic, and rounds a little otherwise.
"""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from onnx_ops import layers
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Conv, ConvTranspose, Shape
from unet_star.errors import InputError
from unet_star.tasks.competition.writer import Writer

OPSET = 13
MOST_WEIGHTS = 2**27  # of one convolution


class PlanarWriter(Writer, ABC):
    """Writes a 3D graph with 2D operators: each `[channel, z, y, x]` tensor becomes an ONNX `[batch, channel, y,
    x]`."""

    @abstractmethod
    def laid_out(self, array: np.ndarray) -> np.ndarray:
        """A `[channel, z, y, x]` array as its ONNX tensor."""

    @abstractmethod
    def _through_depth(self, x: str, kernel: np.ndarray, reads: np.ndarray) -> tuple[str, np.ndarray]:
        """A tensor and a 2D kernel `[out, in, y, x]` that do the work of a 3D kernel `[out, in, z, y, x]`.

        `reads` is `[the kernel's z, output slice, input slice]`: the weight of each slice under each of its planes.
        """

    def add_graph(self, graph: Graph, x: str, first: int) -> str:
        """Add the graph's nodes from index `first` on, reading the tensor `x`, and return the output's name."""
        names = {first - 1: x}
        for index, node in enumerate(graph.nodes[first:], first):
            names[index] = self._node(node, [names[source] for source in node.inputs], graph.shape(node.inputs[0]))
        return names[graph.output]

    def mix_channels(self, tensor: str, matrix: np.ndarray, bias: float, shape: tuple[int, ...]) -> str:
        layer = Conv(matrix[..., None, None, None], np.full(len(matrix), bias))
        return self._convolution(layer, tensor, shape, shape)

    def _node(self, node: Node, inputs: list[str], source: Shape) -> str:
        x = inputs[0]
        match layer := node.layer:
            case Conv() | ConvTranspose():
                return self._convolution(layer, x, source[1:], node.shape[1:])
            case layers.Relu(None):
                return self.add("Relu", x)
            case layers.Relu(leak) if leak is not None and leak.size == 1:
                return self.add("LeakyRelu", x, alpha=leak.item())
            case layers.Relu(leak) if leak is not None:
                return self.add("PRelu", x, self._spread(leak, source))
            case layers.Affine(scale, shift):
                x = x if (scale == 1).all() else self.add("Mul", x, self._spread(scale, source))
                return self.add("Add", x, self._spread(shift, source)) if shift.any() else x
            case layers.Add() | layers.Product():
                return self.add("Add" if isinstance(layer, layers.Add) else "Mul", *inputs)
            case layers.Concat(axis) if axis != 1:
                return self.add("Concat", *inputs, axis=axis or 1)
            case layers.Resample():
                return self._resample(layer, x, source)
            case layers.Curve("sigmoid" | "tanh" as name):
                return self.add(name.capitalize(), x)
            case layers.Curve("silu"):
                return self.add("Mul", x, self.add("Sigmoid", x))
            case layers.Curve("elu", alpha):
                return self.add("Elu", x, alpha=alpha)
            case layers.Normalise(groups, epsilon):
                return self._normalise(x, source, groups, epsilon)
        raise InputError(f"--planar has no 2D form for node {node.name!r} ({type(layer).__name__})")

    def _spread(self, constant: np.ndarray, shape: Shape) -> np.ndarray:
        return self.laid_out(np.broadcast_to(constant, (*shape[:2], *constant.shape[2:])))

    def _convolution(self, layer: Conv | ConvTranspose, x: str, before: tuple[int, ...], after: tuple[int, ...]) -> str:
        """Add a 3D convolution as a 2D one. `before` and `after` are the z, y and x lengths of its input and output."""
        is_transposed = isinstance(layer, ConvTranspose)
        groups = np.split(layer.weight, layer.groups)
        kernel = np.concatenate([np.concatenate([own * (own is other) for other in groups], 1) for own in groups])
        # The smaller tensor's slice `i` meets the larger one's slice `i * stride + tap * dilation - pad`.
        small, large = (before, after) if is_transposed else (after, before)
        taps = np.arange(kernel.shape[2])[:, None] * layer.dilation[0] - layer.pad[0]
        meets = 1.0 * ((taps + np.arange(small[0]) * layer.stride[0])[..., None] == np.arange(large[0]))
        if is_transposed:
            x, kernel = self._through_depth(x, kernel.swapaxes(0, 1), meets.swapaxes(1, 2))
        else:
            x, kernel = self._through_depth(x, kernel, meets)
        bias = layer.bias.repeat(len(kernel) // len(layer.bias))
        stride = np.array(layer.stride[1:])
        span = (np.array(kernel.shape[2:]) - 1) * layer.dilation[1:] + 1
        leading = np.array(layer.pad[1:])
        trailing = (np.array(small[1:]) - 1) * stride + span - leading - large[1:]
        # A last step that falls short leaves voxels over, so the padding can mostly be symmetric, as tools like it.
        padding = np.where((trailing <= leading) & (leading - trailing < stride), leading, trailing.clip(0))
        if (leading < 0).any() or (padding - trailing >= stride).any():
            raise InputError("--planar has no 2D form for a convolution that crops by more than its stride")
        window: dict[str, Any] = {"kernel_shape": kernel.shape[2:], "pads": [*leading.tolist(), *padding.tolist()]}
        window |= {"strides": layer.stride[1:], "dilations": layer.dilation[1:], "group": 1}
        if not is_transposed:
            return self.add("Conv", x, kernel, bias, **window)
        window |= {"output_padding": (padding - trailing).tolist()} if (padding != trailing).any() else {}
        return self.add("ConvTranspose", x, kernel.swapaxes(0, 1), bias, **window)

    def _resample(self, layer: layers.Resample, x: str, source: Shape) -> str:
        matrix = np.zeros((len(layer.index), source[layer.axis]))
        np.add.at(matrix, (np.arange(len(matrix))[:, None], layer.index), layer.weight)
        match layer.axis:
            case 0:
                return self.mix_channels(x, matrix, 0.0, source[1:])
            case 1:
                return self._along_depth(x, matrix, source)
            case 2:
                return self.add("MatMul", matrix, x)
        return self.add("MatMul", x, matrix.T)

    @abstractmethod
    def _along_depth(self, x: str, matrix: np.ndarray, source: Shape) -> str:
        """Add nodes that multiply every line along z by a matrix."""

    def _normalise(self, x: str, shape: Shape, groups: int, epsilon: float) -> str:
        """Add a group normalisation, for a tensor whose entries lie in the graph's own order."""
        runs = self.add("Reshape", x, [1, groups, -1])
        runs = self.add("InstanceNormalization", runs, np.ones(groups), np.zeros(groups), epsilon=epsilon)
        return self.add("Reshape", runs, [1, shape[0] * shape[1], *shape[2:]])


class DepthInChannels(PlanarWriter):
    """Lays tensors out as `[1, channel * z, y, x]`, which every tool takes. A kernel then spans all slices, mostly with
    zeros."""

    def laid_out(self, array: np.ndarray) -> np.ndarray:
        return array.reshape(1, -1, *array.shape[2:])

    def _through_depth(self, x: str, kernel: np.ndarray, reads: np.ndarray) -> tuple[str, np.ndarray]:
        outputs, inputs = np.multiply(kernel.shape[:2], reads.shape[1:])
        if outputs * inputs * kernel[0, 0, 0].size > MOST_WEIGHTS:
            raise InputError(f"a kernel from {inputs:,} to {outputs:,} channels is too large; try --planar-slices")
        return x, np.einsum("oikyx,kpq->opiqyx", kernel, reads).reshape(outputs, inputs, *kernel.shape[3:])

    def _along_depth(self, x: str, matrix: np.ndarray, source: Shape) -> str:
        return Writer.mix_channels(self, x, block_diag(*[matrix] * source[0]), 0.0, source[2:])


class SlicesInBatch(PlanarWriter):
    """Lays tensors out as `[z, channel, y, x]`. That costs no more work than in 3D, but needs a tool that takes a
    batch."""

    def laid_out(self, array: np.ndarray) -> np.ndarray:
        return array.swapaxes(0, 1)

    def total(self, tensor: str, weights: np.ndarray) -> str:
        return super().total(self.add("Reshape", tensor, [1, -1]), self.laid_out(weights))

    def _through_depth(self, x: str, kernel: np.ndarray, reads: np.ndarray) -> tuple[str, np.ndarray]:
        """Gather the slices that each plane of the kernel reads as further channels, and return that tensor with the 2D
        kernel."""
        parts = [self._picked(x, plane.argmax(1), plane.max(1), plane.shape[1]) for plane in reads]
        x = self.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]
        return x, kernel.swapaxes(1, 2).reshape(len(kernel), -1, *kernel.shape[3:])

    def _along_depth(self, x: str, matrix: np.ndarray, source: Shape) -> str:
        index = np.argsort(matrix == 0, axis=1, kind="stable")[:, : max(np.count_nonzero(matrix, axis=1).max(), 1)]
        total, *others = (self._picked(x, tap, matrix[np.arange(len(tap)), tap], source[1]) for tap in index.T)
        for other in others:
            total = self.add("Add", total, other)
        return total

    def _picked(self, x: str, slices: np.ndarray, weights: np.ndarray, depth: int) -> str:
        x = x if np.array_equal(slices, range(depth)) else self.add("Gather", x, slices, axis=0)
        return x if (weights == 1).all() else self.add("Mul", x, weights.reshape(-1, 1, 1, 1))

    def _normalise(self, x: str, shape: Shape, groups: int, epsilon: float) -> str:
        x = super()._normalise(self.add("Transpose", x, perm=[1, 0, 2, 3]), shape, groups, epsilon)
        return self.add("Transpose", self.add("Reshape", x, shape), perm=[1, 0, 2, 3])


LAYOUTS: dict[str, type[PlanarWriter]] = {"channels": DepthInChannels, "slices": SlicesInBatch}


def leading_scaling(graph: Graph) -> tuple[np.ndarray, np.ndarray, int]:
    """The scale and shift that the graph's first nodes apply to the image, and how many those nodes are."""
    scale = np.ones(graph.input_shape)
    shift = np.zeros(graph.input_shape)
    for count, node in enumerate(graph.nodes):
        is_read_later = any(INPUT + count in other.inputs for other in graph.nodes[count + 1 :])
        if is_read_later or not isinstance(node.layer, layers.Affine):
            return scale, shift, count
        scale, shift = scale * node.layer.scale, shift * node.layer.scale + node.layer.shift
    return scale, shift, len(graph.nodes)
