"""A rule for each ONNX operator. Its keyword parameters are the attributes that it knows. An `int` is a node."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from star_check import maps
from star_check.maps import Array, Map, Node, Window, along, matrix_of, moved, permuted, require, scaled

RULES: dict[str, tuple[Callable[..., int], float]] = {}  # with how many of the first operands may be nodes
EPSILON, LEAK, RAMP = np.array([1e-5, 0.01, 0.2], np.float32)  # the defaults of attributes, which are float32


class Builder:
    def __init__(self, dims: tuple[int, ...], opset: int) -> None:
        self.nodes = [Node(dims, [])]
        self.opset = opset
        self.orders = [np.arange(len(dims))]  # for each node: where its axes were before any Transpose

    def dims(self, x: int) -> tuple[int, ...]:
        return self.nodes[x].dims

    def emit(self, dims: Any, terms: list[tuple[int, Map]], bias: Any = 0.0, order: Array | None = None) -> int:
        """A new node. Its axes are in the order of its first source's, unless another is given."""
        node = Node(tuple(map(int, dims)), terms)
        require(len(dims) <= 5 and (len(dims) < 2 or dims[0] == 1), f"it makes a tensor of the shape {node.dims}")
        self.nodes.append(node._replace(bias=node.spread(bias)))
        self.orders.append(self.orders[terms[0][0]] if order is None else order)
        return len(self.nodes) - 1

    def relu(self, x: int) -> int:
        """It is taken with every Transpose undone, since that is how a certificate names its neurons."""
        order = self.orders[x]
        x = self.transpose(x, np.argsort(order))
        y = self.emit(self.dims(x), [(x, moved())])
        self.nodes[y] = self.nodes[y]._replace(is_relu=True)
        return self.transpose(y, order)

    def add(self, x: Any, y: Any) -> int:
        """One of the two may be a constant. Two nodes broadcast against each other."""
        x, y = (x, y) if isinstance(x, int) else (y, x)
        if not isinstance(y, int):
            return self.emit(self.dims(x), [(x, moved())], y)
        for axis, (m, n) in enumerate(zip(self.dims(x), self.dims(y), strict=True)):
            x = self.mix(x, axis, np.ones((n, 1))) if m < n else x
            y = self.mix(y, axis, np.ones((m, 1))) if n < m else y
        return self.emit(self.dims(x), [(x, moved()), (y, moved())])

    def affine(self, x: int, factor: Any, bias: Any = 0.0) -> int:
        return self.emit(self.dims(x), [(x, scaled(self.nodes[x].spread(factor)))], bias)

    def mix(self, x: int, axis: int, matrix: Array, bias: Any = 0.0) -> int:
        """A matrix times every line along an axis."""
        dims = self.dims(x)
        require(matrix.shape[1:] == (dims[axis],), "the shapes do not fit")
        require(axis or len(dims) == 1, "it changes the batch")
        step = along(self.nodes[x].axis(axis), matrix)
        return self.emit((*dims[:axis], len(matrix), *dims[axis + 1 :]), [(x, step)], bias)

    def pick(self, x: int, axis: int, index: Array, weight: Any = 1.0) -> int:
        """Weighted sums along an axis, where `index` is `[outputs, taps]`."""
        return self.mix(x, axis, matrix_of(index, weight, self.dims(x)[axis]))

    def reshape(self, x: int, dims: tuple[int, ...]) -> int:
        old, new = self.nodes[x].shape, Node(dims, []).shape
        step = Map(lambda _, window: Window(window.dense(old).reshape(new)), np.ones(()))
        return self.emit(dims, [(x, step)], order=np.arange(len(dims)))

    def transpose(self, x: int, permutation: Array) -> int:
        node = self.nodes[x]
        if np.array_equal(permutation, range(len(node.dims))):
            return x
        require(permutation[0] == 0 and sorted(permutation) == list(range(len(node.dims))), "it moves the batch")
        axes = np.arange(4)
        for new, old in enumerate(permutation[1:], 1):
            axes[node.axis(new)] = node.axis(old)
        return self.emit(np.take(node.dims, permutation), [(x, permuted(axes))], order=self.orders[x][permutation])


def rule(*kinds: str, nodes: float = 1) -> Callable:
    return lambda function: RULES.update(dict.fromkeys(kinds, (function, nodes))) or function


@rule("Identity", "Dropout")
def identity(b: Builder, x: int, rate: Any = None, is_training: Any = False) -> int:
    require(not is_training, "it is in training mode")
    return x


@rule("Mul", nodes=2)
def multiply(b: Builder, x: Any, y: Any) -> int:
    require(not (isinstance(x, int) and isinstance(y, int)), "it multiplies two tensors")
    return b.affine(x, y) if isinstance(x, int) else b.affine(y, x)


@rule("Gemm")
def gemm(b: Builder, x: int, y: Array, bias: Any = None, *, alpha: float = 1, beta: float = 1, transB: int = 0) -> int:
    matrix = alpha * (y if transB else y.T).astype(float)
    return b.mix(x, len(b.dims(x)) - 1, matrix, 0 if bias is None else beta * bias.astype(float))


@rule("MatMul", nodes=2)
def matmul(b: Builder, x: Any, y: Any) -> int:
    if not isinstance(y, int):
        return gemm(b, x, y)
    require(not isinstance(x, int) and len(b.dims(y)) == 1, "its second operand is computed")
    return b.mix(y, 0, x.astype(float))


@rule("BatchNormalization")
def batch_norm(b: Builder, x: int, *constants: Array, epsilon: Any = EPSILON) -> int:
    scale, bias, mean, variance = (one.astype(float).reshape(-1, *(1,) * len(b.dims(x)[2:])) for one in constants)
    return b.affine(b.add(x, -mean), scale / np.sqrt(variance + epsilon), bias)


@rule("Concat", nodes=np.inf)
def concat(b: Builder, *parts: int, axis: int) -> int:
    require(all(isinstance(part, int) for part in parts), "it joins a constant")
    dims = b.dims(parts[0])
    axis %= len(dims)
    *starts, length = np.cumsum([0] + [b.dims(part)[axis] for part in parts])
    moves = [moved(start * (np.arange(4) == b.nodes[parts[0]].axis(axis))) for start in starts]
    return b.emit((*dims[:axis], length, *dims[axis + 1 :]), list(zip(parts, moves, strict=True)))


@rule("Slice")
def cut(b: Builder, x: int, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> int:
    dims = b.dims(x)
    for i, axis in enumerate(range(len(starts)) if axes is None else axes):
        index = np.arange(dims[axis])[max(starts[i], -dims[axis]) : ends[i] : 1 if steps is None else steps[i]]
        x = x if dims[axis] == 1 == len(index) else b.pick(x, axis % len(dims), index[:, None])
    return x


@rule("Pad")
def pad(b: Builder, x: int, widths: Any, fill: Any = None, axes: Any = None, *, mode: Any = "constant") -> int:
    """A negative width crops, before the rest is padded."""
    require(mode in ("constant", "edge", "reflect", "wrap"), f"it has mode={mode}")
    rank = len(b.dims(x))
    sides = np.reshape(widths, (2, -1)).T
    for axis, (before, after) in zip(range(rank) if axes is None else axes % rank, sides, strict=True):
        kept = np.arange(max(-before, 0), b.dims(x)[axis] + min(after, 0))
        added = max(before, 0), max(after, 0)
        require(mode in ("constant", "edge") or max(added) < len(kept), "it pads by more than it has")
        weight = np.pad(np.ones(len(kept)), added, constant_values=mode != "constant")
        if before or after:
            x = b.pick(x, axis, np.pad(kept, added, mode)[:, None], weight[:, None])
            x = b.add(x, (1 - weight).reshape(-1, *(1,) * (rank - 1 - axis)) * (0 if fill is None else fill))
    return x


@rule("Reshape")
def reshape(b: Builder, x: int, shape: Any) -> int:
    return b.reshape(x, np.empty(b.dims(x)).reshape([length or b.dims(x)[i] for i, length in enumerate(shape)]).shape)


@rule("PRelu", "LeakyRelu")
def leaky_relu(b: Builder, x: int, slope: Any = None, *, alpha: Any = LEAK) -> int:
    leak = np.asarray(alpha if slope is None else slope, float)
    return b.add(b.affine(x, leak), b.affine(b.relu(x), 1 - leak))


@rule("Clip")
def clip(b: Builder, x: int, low: Any = None, high: Any = None) -> int:
    require(low is None or high is None or low < high, "its ends are not in order")
    floored = x if low is None else b.add(b.relu(b.add(x, -low)), low)
    return floored if high is None else b.add(floored, b.affine(b.relu(b.add(x, -high)), -1))


rule("Relu")(Builder.relu)
rule("Add", nodes=2)(Builder.add)
rule("Neg")(lambda b, x: b.affine(x, -1))
rule("Sub", nodes=2)(lambda b, x, y: b.add(x, b.affine(y, -1) if isinstance(y, int) else -y))
rule("Div")(lambda b, x, y: b.affine(x, 1 / y.astype(float)))
rule("Abs")(lambda b, x: leaky_relu(b, x, -1))
rule("HardSigmoid")(lambda b, x, *, alpha=RAMP, beta=0.5: clip(b, b.affine(x, alpha, beta), 0.0, 1.0))
rule("Flatten")(lambda b, x, *, axis=1: reshape(b, x, (prod(b.dims(x)[:axis]), -1)))
rule("Transpose")(lambda b, x, *, perm: b.transpose(x, np.array(perm)))


def _windows(dims: tuple, kernel: Any, given: dict[str, Any]) -> Array:
    """Six rows, with a column for each spatial axis: length, kernel, stride, dilation, and padding before and after."""
    strides, dilations = given.get("strides", 1), given.get("dilations", 1)
    length, kernel, stride, dilation = np.broadcast_arrays(dims[2:], kernel, strides, dilations)
    before, after = np.resize(given.get("pads", 0), (2, len(length)))
    if (auto_pad := given.get("auto_pad", "NOTSET")) not in ("NOTSET", "VALID"):
        total = (-(-length // stride) - 1) * stride + kernel - length  # for `ceil(length / stride)` outputs
        is_plain = (dilation == 1).all() and (total >= 0).all()  # or else runtimes differ
        require(is_plain and auto_pad in ("SAME_UPPER", "SAME_LOWER"), f"it has auto_pad={auto_pad} with such windows")
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        after = total - before
    require(auto_pad == "NOTSET" or not np.any(given.get("pads")), "it has both pads and auto_pad")
    return np.array([length, kernel, stride, dilation, before, after])


def _ungrouped(weight: Array, groups: int) -> Array:
    """A kernel with three spatial axes, and with zeros between the channels of different groups."""
    parts = np.split(weight.astype(float), groups)
    whole = np.concatenate([np.concatenate([other * (other is part) for other in parts], 1) for part in parts])
    return whole.reshape(*whole.shape[:2], *(1, 1, *weight.shape[2:])[-3:])


@rule("Conv")
def conv(b: Builder, x: int, weight: Array, bias: Any = None, *, group: int = 1, **window: Any) -> int:
    length, kernel, stride, dilation, before, after = _windows(b.dims(x), weight.shape[2:], window)
    size = (length + before + after - (kernel - 1) * dilation - 1) // stride + 1
    step = maps.convolution(_ungrouped(weight, group), stride, dilation, before, size)
    bias = 0.0 if bias is None else bias.reshape(-1, *(1,) * len(size))
    return b.emit((1, len(weight), *size), [(x, step)], bias, np.arange(2 + len(size)))


@rule("ConvTranspose")
def conv_transpose(b: Builder, x: int, weight: Array, bias: Any = None, *, group: int = 1, **window: Any) -> int:
    require(window.get("auto_pad", "NOTSET") in ("NOTSET", "VALID"), f"it has auto_pad={window.get('auto_pad')}")
    length, kernel, stride, dilation, before, after = _windows(b.dims(x), weight.shape[2:], window)
    size = (length - 1) * stride + (kernel - 1) * dilation + 1 - before - after + window.get("output_padding", 0)
    step = maps.transposed(_ungrouped(weight, group), stride, dilation, before)
    bias = 0.0 if bias is None else bias.reshape(-1, *(1,) * len(size))
    return b.emit((1, weight.shape[1] * group, *size), [(x, step)], bias, np.arange(2 + len(size)))


def _pool_taps(window: Array, ceil_mode: int) -> tuple[Array, Array, Array]:
    """Along one axis, as `[outputs, taps]`: positions, which are inside the input, and which inside its padding."""
    length, kernel, stride, dilation, before, after = window
    starts = np.arange(-before, length + after - (kernel - 1) * dilation + (stride - 1) * ceil_mode, stride)
    index = starts[starts < length, None] + np.arange(kernel) * dilation
    is_inside = (index >= 0) & (index < length)
    require(is_inside.any(1).all(), "a window holds nothing but padding")
    return index, is_inside, index < length + after


@rule("AveragePool", "GlobalAveragePool")
def average_pool(b: Builder, x: int, *, kernel_shape: Any = None, count_include_pad: int = 0, **window: Any) -> int:
    for axis, sizes in enumerate(_windows(b.dims(x), kernel_shape or b.dims(x)[2:], window).T, 2):
        index, is_inside, is_padded = _pool_taps(sizes, window.get("ceil_mode", 0))
        x = b.pick(x, axis, index, is_inside / (is_padded if count_include_pad else is_inside).sum(1, keepdims=True))
    return x


@rule("MaxPool")
def max_pool(b: Builder, x: int, *, kernel_shape: list[int], **window: Any) -> int:
    """An axis at a time, as a knockout in which `max(p, q) = p + relu(q - p)`. A tap in the padding repeats another."""
    for axis, sizes in enumerate(_windows(b.dims(x), kernel_shape, window).T, 2):
        index, is_inside, _ = _pool_taps(sizes, window.get("ceil_mode", 0))
        index = index.clip(np.where(is_inside, index, sizes[0]).min(1)[:, None], (is_inside * index).max(1)[:, None])
        while index.shape[1] > 1:
            pairs = np.pad(index, ((0, 0), (0, index.shape[1] % 2)), "edge").reshape(-1, 2)
            gain = b.relu(b.pick(x, axis, pairs, [-1, 1]))
            x = b.add(b.pick(x, axis, pairs[:, :1]), gain)
            index = np.arange(len(pairs)).reshape(len(index), -1)
        x = b.pick(x, axis, index)
    return x


@rule("Resize")
def resize(
    b: Builder, x: int, roi: Any, scales: Any, sizes: Any = None, *, mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel", nearest_mode: str = "round_prefer_floor",
) -> int:  # fmt: skip
    """Where each output lies in the input is rounded to float32, as in onnxruntime."""
    require(mode in ("nearest", "linear"), f"it has mode={mode}")
    lengths = np.array(b.dims(x), np.float32)
    has_scales = scales is not None and scales.size
    factors, counts = (scales, (scales * lengths).astype(int)) if has_scales else (np.float32(sizes) / lengths, sizes)
    for axis in np.flatnonzero((factors != 1) & (counts != lengths).any()).tolist():
        outputs = np.arange(counts[axis], dtype=np.float32)
        centred = (outputs + 0.5) / factors[axis] - 0.5
        places = {
            "half_pixel": centred,
            "pytorch_half_pixel": centred * (len(outputs) > 1),
            "asymmetric": outputs / factors[axis],
            "align_corners": outputs * (lengths[axis] - 1) / max(len(outputs) - 1, 1),
        }[coordinate_transformation_mode].astype(float)[:, None]
        index = np.floor(places) + [0, 1] if mode == "linear" else _nearest(places, nearest_mode)
        x = b.pick(x, axis, index, 1 - abs(index - places) if mode == "linear" else 1.0)
    return x


def _nearest(places: Array, way: str) -> Array:
    if way in ("floor", "ceil"):
        return getattr(np, way)(places)
    is_close = (places % 1 != 0.5) & (abs(places % 1 - 0.5) < 1e-5)  # runtimes differ on what is a tie
    require(not is_close.any(), "it samples next to a tie")
    return {"round_prefer_ceil": np.floor(places + 0.5), "round_prefer_floor": np.ceil(places - 0.5)}[way]
