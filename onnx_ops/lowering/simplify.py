"""Shorter graphs with the same function: constant scalings and reshapes go into the weights beside them."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from onnx_ops.arithmetic import Arithmetic
from onnx_ops.errors import ModelError
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Affine, Concat, Conv, ConvTranspose, Dense, Layer, Linear, Reindex, Resample, Shape
from onnx_ops.sharing import SharedLayers


def simplify(input_shape: Shape, nodes: dict[int, Node]) -> Graph:
    """The graph of these nodes, with slices merged and constant scalings and reshapes folded into their neighbours.

    `nodes` maps tensor to node in evaluation order, and all lead to the last one. It is changed in place. A weight that
    is NaN or infinite is refused.
    """
    with np.errstate(all="ignore"):
        _merge_slices(nodes)
        _fold_backward(nodes)
        _fold_forward(nodes, input_shape)
    for node in nodes.values():
        if not all(
            np.isfinite(value).all() for value in vars(node.layer).values() if isinstance(value, np.ndarray | float)
        ):
            raise ModelError(f"node {node.name!r} has a weight that is NaN or infinite")
    position = {INPUT: INPUT} | {tensor: i for i, tensor in enumerate(nodes)}
    return Graph(input_shape, tuple(replace(n, inputs=tuple(position[t] for t in n.inputs)) for n in nodes.values()))


def _readers(nodes: dict[int, Node]) -> dict[int, list[int]]:
    readers = defaultdict(list)
    for tensor, node in nodes.items():
        for source in node.inputs:
            readers[source].append(tensor)
    return readers


def _merge_slices(nodes: dict[int, Node]) -> None:
    """Replace each Concat of slices of one tensor by one Resample. Older Keras upsamples so, a slice at a time."""
    readers = _readers(nodes)
    for tensor, node in list(nodes.items()):
        if not isinstance(node.layer, Concat) or any(t == INPUT or set(readers[t]) != {tensor} for t in node.inputs):
            continue
        axis = node.layer.axis
        parts = [nodes[source] for source in node.inputs]
        slices = [part.layer for part in parts if isinstance(part.layer, Resample) and part.layer.axis == axis]
        if (
            len(slices) == len(parts)
            and len({(p.inputs, s.index.shape[1]) for p, s in zip(parts, slices, strict=True)}) == 1
        ):
            index, weight = np.vstack([s.index for s in slices]), np.vstack([s.weight for s in slices])
            layer = Resample(axis, index, weight, terms=max(s.terms for s in slices))
            nodes[tensor] = replace(node, layer=layer, inputs=parts[0].inputs)
            for source in set(node.inputs):
                del nodes[source]


def _fold_backward(nodes: dict[int, Node]) -> None:
    """Fold each node into the one before it, where that has no other reader and one layer can do both."""
    readers = _readers(nodes)
    shared = SharedLayers()
    for tensor, node in list(nodes.items()):
        source = node.inputs[0]
        if source != INPUT and len(readers[source]) == 1 and (layer := _absorb_next(nodes[source], node)):
            first = nodes.pop(source)
            nodes[tensor] = replace(first, layer=shared.share(layer), shape=node.shape, folded=_both(first, node))


def _fold_forward(nodes: dict[int, Node], input_shape: Shape) -> None:
    """Fold each node into its readers, where all of them can absorb it."""
    readers = _readers(nodes)
    shared = SharedLayers()
    for tensor in reversed(list(nodes)):
        node, source = nodes[tensor], nodes[tensor].inputs[0]
        shape = input_shape if source == INPUT else nodes[source].shape
        layers = {reader: shared.share(_absorb_previous(node, shape, nodes[reader])) for reader in readers[tensor]}
        if layers and all(layers.values()):
            for reader, layer in layers.items():
                assert layer
                nodes[reader] = replace(nodes[reader], layer=layer, inputs=(source,), folded=_both(node, nodes[reader]))
            readers[source].remove(tensor)
            readers[source] += layers
            del nodes[tensor]


def _both(first: Node, second: Node) -> Arithmetic:
    assert isinstance(second.layer, Linear)
    return first.arithmetic.then(second.arithmetic, second.layer)


def _absorb_next(first: Node, second: Node) -> Layer | None:
    """One layer that does `first` and then `second`, by changing the weights of `first`; None if there is none.

    No fold adds two weights, which could cancel and so hide the runtime's rounding.
    """
    match first.layer, second.layer:
        case Affine() as a, Affine(scale, shift):
            return Affine(a.scale * scale, a.shift * scale + shift)
        case Dense(weight, bias), Affine() as affine:
            scale, shift = _flat(affine, first.shape)
            return Dense(weight * scale[:, None], bias * scale + shift)
        case Dense() | Reindex() as layer, Reindex(None):
            return layer
        case Dense(weight, bias), Reindex(source):
            return Dense(weight[source], bias[source])
        case Conv() | ConvTranspose() as conv, Affine() as affine if _is_per_channel(affine):
            scale, shift = _flat(affine, (first.shape[0], 1, 1, 1))
            weight = _scale_channels(conv, scale, leading=isinstance(conv, Conv))
            return replace(conv, weight=weight, bias=conv.bias * scale + shift)
        case Conv(groups=1) as conv, Resample(0, index, mix) if (
            len(index) <= first.shape[0] + 1 and index.shape[1] == 1
        ):
            weight = np.einsum("ot,ot...->o...", mix, conv.weight[index])
            return replace(conv, weight=weight, bias=(mix * conv.bias[index]).sum(axis=1))
    return None


def _absorb_previous(first: Node, shape: Shape, second: Node) -> Layer | None:
    """One layer that does `first` and then `second`, by changing the weights of `second`; None if there is none.

    `shape` is that of the first node's input.
    """
    match first.layer, second.layer:
        case Reindex(None), Dense() as dense:
            return dense
        case Reindex(np.ndarray() as source), Dense(weight, bias) if np.bincount(source).max() == 1:
            moved = np.zeros((len(weight), np.prod(shape)))
            moved[:, source] = weight
            return Dense(moved, bias)
        case Affine() as affine, Dense(weight, bias):
            scale, shift = _flat(affine, shape)
            return Dense(weight * scale, bias + weight @ shift)
        case Affine() as affine, Conv() | ConvTranspose() as conv if _is_per_channel(affine):
            scale, shift = _flat(affine, (shape[0], 1, 1, 1))
            weight = _scale_channels(conv, scale, leading=isinstance(conv, ConvTranspose))
            if not shift.any():
                return replace(conv, weight=weight)
            if isinstance(conv, Conv) and not _reads_padding(conv, shape, second.shape):  # padding is not shifted
                gain = _scale_channels(conv, shift, leading=False).sum(axis=(1, 2, 3, 4))
                return replace(conv, weight=weight, bias=conv.bias + gain)
    return None


def _flat(affine: Affine, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    return np.broadcast_to(affine.scale, shape).ravel(), np.broadcast_to(affine.shift, shape).ravel()


def _is_per_channel(affine: Affine) -> bool:
    return affine.scale.shape[1:] == affine.shift.shape[1:] == (1, 1, 1)


def _scale_channels(conv: Conv | ConvTranspose, scale: np.ndarray, leading: bool) -> np.ndarray:
    """A convolution's weight times a factor for each channel.

    The channels are those of the weight's first axis if `leading`, or else of its second, which counts within groups.
    """
    if not leading:
        scale = scale.reshape(conv.groups, -1).repeat(len(conv.weight) // conv.groups, axis=0)
    return conv.weight * scale.reshape(len(conv.weight), -1, 1, 1, 1)


def _reads_padding(conv: Conv, shape: Shape, output: Shape) -> bool:
    last = (np.array(output[1:]) - 1) * conv.stride + (np.array(conv.weight.shape[2:]) - 1) * conv.dilation
    return any(conv.pad) or bool((last >= shape[1:]).any())
