"""An ONNX model as affine nodes and ReLUs. Whatever is not spelt out here is refused."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy import ndarray as Array

from star_check import Rejected
from star_check.maps import CORNER, Map, Window, along, convolution, matrix_of, moved, scaled, total, transposed

Dims = tuple[int, ...]


class Node(NamedTuple):
    """`bias` plus a map of each source; or the ReLU of its one source. Node 0 is the input."""

    dims: Dims  # as ONNX has them, with a batch of 1
    terms: list[tuple[int, Map]]
    bias: Any = 0.0
    is_relu: bool = False

    @property
    def shape(self) -> Dims:
        return (prod(self.dims), 1, 1, 1) if len(self.dims) < 3 else (self.dims[1], *(1, 1, *self.dims[2:])[-3:])

    def linear(self, tensors: dict[int, Window], absolute: bool = False) -> Window | None:
        parts = [m.apply(abs(m.weight) if absolute else m.weight, tensors[at]) for at, m in self.terms if at in tensors]
        parts = [part for one in parts if (part := one.within(CORNER, self.shape)).values.size]
        return total(parts) if parts else None

    def dense(self, tensors: dict[int, Array], absolute: bool = False) -> Array:
        window = self.linear({at: Window(tensors[at]) for at, _ in self.terms}, absolute)
        return window.dense(self.shape) if window else np.zeros(self.shape)


def need(condition: object, what: str) -> None:
    if not condition:
        raise ValueError(what)


class Operators:
    """A method for each operator. An `int` names a node, an array is a constant, and keywords are attributes."""

    def __init__(self, dims: Dims, opset: int) -> None:
        self.nodes, self.opset = [Node(dims, [])], opset

    def emit(self, dims: Any, terms: list[tuple[int, Map]], bias: Any = 0.0, is_relu: bool = False) -> int:
        node = Node(tuple(map(int, dims)), terms, is_relu=is_relu)
        need(len(dims) <= 5 and (len(dims) < 2 or dims[0] == 1), f"a tensor has the shape {node.dims}")
        self.nodes.append(node._replace(bias=np.broadcast_to(np.asarray(bias, float), node.dims).reshape(node.shape)))
        return len(self.nodes) - 1

    def affine(self, x: int, factor: Any, bias: Any = 0.0) -> int:
        dims, shape = self.nodes[x].dims, self.nodes[x].shape
        return self.emit(dims, [(x, scaled(np.broadcast_to(np.asarray(factor, float), dims).reshape(shape)))], bias)

    def axis(self, x: int, axis: int) -> int:
        rank = len(self.nodes[x].dims)
        need(axis % rank or rank == 1, "it acts along the batch")
        return axis % rank + 4 - rank if axis % rank > 1 else 0

    def mix(self, x: int, axis: int, matrix: Array, bias: Any = 0.0) -> int:
        dims = list(self.nodes[x].dims)
        need(matrix.shape[1:] == (dims[axis],), "the shapes do not fit")
        dims[axis] = len(matrix)
        return self.emit(dims, [(x, along(self.axis(x, axis), matrix.astype(float)))], bias)

    def pick(self, x: int, axis: int, index: Array, weight: Any = 1.0) -> int:
        return self.mix(x, axis, matrix_of(index, weight, self.nodes[x].dims[axis]))

    def windows(self, x: int, kernel: Any, strides: Any = 1, dilations: Any = 1, pads: Any = 0, **more: Any) -> Any:
        """Along each spatial axis: the length, kernel, stride, dilation, and padding before and after."""
        lengths = self.nodes[x].dims[2:]
        need(more.pop("auto_pad", "NOTSET") in ("NOTSET", "VALID") and not more, f"it has auto_pad or {[*more]}")
        return np.broadcast_arrays(lengths, kernel, strides, dilations, *np.resize(pads, (2, len(lengths))))

    def Conv(self, x: int, w: Array, b: Any = None, *, group: int = 1, kernel_shape: Any = 0, **settings: Any) -> int:
        extra = settings.pop("output_padding", None)  # ConvTranspose always has it
        length, kernel, stride, dilation, before, after = self.windows(x, w.shape[2:], **settings)
        span, blocks = (kernel - 1) * dilation + 1 - before - after, np.split(w.astype(float), group)
        size = (length - span) // stride + 1 if extra is None else (length - 1) * stride + span + extra
        weight = np.concatenate([np.concatenate([k * (k is one) for k in blocks], 1) for one in blocks])
        weight = weight.reshape(*weight.shape[:2], *(1, 1, *kernel)[-3:])
        three = [np.array([n, n, *v][-3:]) for v, n in ((stride, 1), (dilation, 1), (before, 0), (size, 1))]
        terms = [(x, convolution(weight, *three) if extra is None else transposed(weight, *three[:3]))]
        need(weight.shape[extra is None] == self.nodes[x].dims[1], "its channels do not fit")
        bias = 0.0 if b is None else b.reshape(-1, *(1,) * len(size))
        return self.emit((1, weight.shape[extra is not None], *size), terms, bias)

    def ConvTranspose(self, x: int, w: Array, b: Any = None, **settings: Any) -> int:
        return self.Conv(x, w, b, **{"output_padding": 0} | settings)

    def Gemm(self, x: int, w: Array, b: Any = None, *, alpha: float = 1, beta: float = 1, **flips: int) -> int:
        matrix, bias = w if flips.pop("transB", 0) else w.T, 0.0 if b is None else beta * b.astype(float)
        need(not any(flips.values()), "it transposes its input")
        return self.mix(x, -1, alpha * matrix.astype(float), bias)

    def MatMul(self, x: Any, w: Any) -> int:
        return self.Gemm(x, w) if isinstance(x, int) else self.mix(w, max(len(self.nodes[w].dims) - 2, 0), x)

    def BatchNormalization(self, x: int, *constants: Array, epsilon: float = 9.999999747378752e-06, **more: Any) -> int:
        need(not more.get("training_mode") and more.get("spatial", 1), "it is in training mode, or not spatial")
        scale, bias, mean, var = (c.astype(float).reshape(-1, *(1,) * len(self.nodes[x].dims[2:])) for c in constants)
        return self.affine(self.Add(x, -mean), scale / np.sqrt(var + epsilon), bias)

    def Add(self, *operands: Any) -> int:
        nodes, constants = [x for x in operands if isinstance(x, int)], [c for c in operands if not isinstance(c, int)]
        need(len({self.nodes[x].dims for x in nodes}) == 1, "it broadcasts a tensor")
        return self.emit(self.nodes[nodes[0]].dims, [(x, moved()) for x in nodes], *constants)

    def Sub(self, x: Any, y: Any) -> int:
        return self.Add(x, self.affine(y, -1) if isinstance(y, int) else -y)

    def Mul(self, x: Any, y: Any) -> int:
        need(isinstance(x, int) != isinstance(y, int), "it multiplies two tensors")
        return self.affine(x, y) if isinstance(x, int) else self.affine(y, x)

    def Div(self, x: int, y: Array) -> int:
        return self.Mul(x, y if isinstance(y, int) else 1 / y.astype(float))

    def Concat(self, *parts: int, axis: int) -> int:
        dims, own = list(self.nodes[parts[0]].dims), np.arange(4) == self.axis(parts[0], axis)
        *starts, dims[axis] = np.cumsum([0] + [self.nodes[x].dims[axis] for x in parts])
        return self.emit(dims, [(x, moved(own * start)) for x, start in zip(parts, starts, strict=True)])

    def Slice(self, x: int, starts: Array, ends: Array, axes: Any = None, steps: Any = None) -> int:
        for i, axis in enumerate(range(len(starts)) if axes is None else axes):
            index = np.arange(self.nodes[x].dims[axis])[starts[i] : ends[i] : 1 if steps is None else steps[i]]
            x = x if list(index) == list(range(self.nodes[x].dims[axis])) else self.pick(x, axis, index[:, None])
        return x

    def Reshape(self, x: int, shape: Any, *, allowzero: int = 0) -> int:
        old = self.nodes[x]
        new = Node(np.broadcast_to(0, old.dims).reshape([n or old.dims[i] for i, n in enumerate(shape)]).shape, [])
        return self.emit(new.dims, [(x, Map(lambda _, w: Window(w.dense(old.shape).reshape(new.shape)), np.ones(())))])

    def Flatten(self, x: int, *, axis: int = 1) -> int:
        return self.Reshape(x, (prod(self.nodes[x].dims[:axis]), -1))

    def Identity(self, x: int) -> int:
        return x

    def Dropout(self, x: int, ratio: Any = 0, training: Any = False, **settings: Any) -> int:
        need(not training, "it is in training mode")
        return x

    def Relu(self, x: int) -> int:
        return self.emit(self.nodes[x].dims, [(x, moved())], is_relu=True)

    def PRelu(self, x: int, slope: Array) -> int:
        return self.Add(self.affine(x, slope), self.affine(self.Relu(x), 1 - slope.astype(float)))

    def LeakyRelu(self, x: int, *, alpha: float = 0.009999999776482582) -> int:
        return self.PRelu(x, np.array(alpha))

    def Abs(self, x: int) -> int:
        return self.LeakyRelu(x, alpha=-1)

    def Clip(self, x: int, min: Any = None, max: Any = None) -> int:
        need(min is None or max is None or min < max, "its ends are not in order")
        low = x if min is None else self.Add(self.Relu(self.Add(x, -min)), min)
        return low if max is None else self.Sub(low, self.Relu(self.Add(x, -max)))

    def HardSigmoid(self, x: int, *, alpha: float = 0.20000000298023224, beta: float = 0.5) -> int:
        return self.Clip(self.affine(x, alpha, beta), 0.0, 1.0)

    def taps(self, x: int, kernel_shape: Any, ceil_mode: int = 0, storage_order: int = 0, **settings: Any) -> Any:
        """For each axis of a pool: `[outputs, taps]` positions, and the ends of the input and of its padding."""
        for length, size, stride, step, before, after in zip(*self.windows(x, kernel_shape, **settings), strict=True):
            starts = np.arange(-before, length + after - (size - 1) * step + (stride - 1) * ceil_mode, stride)
            index = starts[starts < length, None] + np.arange(size) * step
            need(((index >= 0) & (index < length)).any(1).all(), "a window holds nothing but padding")
            yield index, (index >= 0) & (index < length), index < length + after

    def MaxPool(self, x: int, **settings: Any) -> int:
        """A knockout along each axis, in which `max(p, q) = p + relu(q - p)`."""
        for axis, (index, inside, _) in enumerate(list(self.taps(x, **settings)), 2):
            held = np.ma.array(index, mask=~inside)
            index = index.clip(held.min(1).data[:, None], held.max(1).data[:, None])
            while index.shape[1] > 1:
                pairs = np.pad(index, ((0, 0), (0, index.shape[1] % 2)), "edge").reshape(-1, 2)
                x = self.Add(self.pick(x, axis, pairs[:, :1]), self.Relu(self.pick(x, axis, pairs, [-1, 1])))
                index = np.arange(len(pairs)).reshape(len(index), -1)
            x = self.pick(x, axis, index)
        return x

    def AveragePool(self, x: int, *, count_include_pad: int = 0, **settings: Any) -> int:
        for axis, (index, inside, padded) in enumerate(list(self.taps(x, **settings)), 2):
            x = self.pick(x, axis, index, inside / (padded if count_include_pad else inside).sum(1, keepdims=True))
        return x

    def GlobalAveragePool(self, x: int) -> int:
        return self.AveragePool(x, kernel_shape=self.nodes[x].dims[2:])

    def Resize(
        self, x: int, roi: Any, scales: Any = None, sizes: Any = None, mode: str = "nearest", **more: Any
    ) -> int:
        """Where each output lies in the input is rounded to float32, as in onnxruntime."""
        lengths, rule = np.float32(self.nodes[x].dims), more.pop("coordinate_transformation_mode", "half_pixel")
        rounding = more.pop("nearest_mode", "round_prefer_floor")
        stated = {key for key, value in more.items() if value not in (0, "stretch")} - {"cubic_coeff_a"}
        need(self.opset > 10 and mode in ("nearest", "linear") and not stated, f"it is {mode} or has {stated}")
        factors = np.float32(sizes) / lengths if scales is None or not scales.size else scales
        counts = sizes if scales is None or not scales.size else (scales * lengths).astype(int)
        for axis in np.flatnonzero(factors != 1) if (counts != lengths).any() else ():
            out, last = np.arange(counts[axis], dtype=np.float32), lengths[axis] - 1  # type: ignore[index]
            at = {"asymmetric": out / factors[axis], "align_corners": out * last / max(len(out) - 1, 1)}
            at["half_pixel"] = (out + 0.5) / factors[axis] - 0.5
            place = (at | {"pytorch_half_pixel": at["half_pixel"] * (len(out) > 1)})[rule].astype(float)[:, None]
            near = {"floor": np.floor(place), "ceil": np.ceil(place), "round_prefer_ceil": np.floor(place + 0.5)}
            index = np.floor(place) + [0, 1] if mode == "linear" else near.get(rounding, np.ceil(place - 0.5))
            x = self.pick(x, axis, index, 1 - abs(index - place) if mode == "linear" else 1.0)
        return x


def read_network(model: bytes, image: Dims | None = None, output: str | None = None) -> list[Node]:
    """For an `image` of that shape it ends at the scores, before a last step that keeps their order."""
    proto = onnx.load_from_string(model)
    graph, opset = proto.graph, max(one.version for one in proto.opset_import if one.domain in ("", "ai.onnx"))
    if any(map(onnx.external_data_helper.uses_external_data, graph.initializer)) or opset < 7:
        raise Rejected("the model has weights in other files, or an opset before 7")
    values: dict[str, Any] = {"": None} | {one.name: onnx.numpy_helper.to_array(one) for one in graph.initializer}
    inputs, outputs = [one for one in graph.input if one.name not in values], [output] if output else graph.output
    if len(inputs) != 1 or len(outputs) != 1:
        raise Rejected(f"the model has {len(inputs)} inputs and {len(outputs)} outputs, not one of each")
    dims = tuple(max(one.dim_value, 1) for one in inputs[0].type.tensor_type.shape.dim)
    ops = Operators((1, image[0], *image[6 - len(dims) :]) if image else dims, opset)
    if image and ops.nodes[0].shape != image:
        raise Rejected("the model's input is not [batch, channel, ...]")
    makers, end = {name: node for node in graph.node for name in node.output}, output or graph.output[0].name
    for kinds in (("ArgMax",), ("Softmax", "LogSoftmax", "Sigmoid")) if image else ():
        if (last := makers[end]).op_type in kinds and settings_of(last).get("axis", last.op_type == "Sigmoid") == 1:
            end = last.input[0]
    needed, values[inputs[0].name] = {end}, 0
    for node in reversed(graph.node):
        needed |= set(node.input) if needed & set(filter(None, node.output)) else set()
    for node in (node for node in graph.node if needed & set(filter(None, node.output))):
        try:
            values[node.output[0]] = _lowered(ops, node, [values[name] for name in node.input])
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Rejected(f"{node.op_type} {node.name or node.output[0]!r} is out of scope: {error}") from error
    return ops.nodes[: ops.Add(values[end]) + 1]


def settings_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {one.name: one.s.decode() or onnx.helper.get_attribute_value(one) for one in node.attribute}


def _lowered(ops: Operators, node: onnx.NodeProto, operands: list[Any]) -> Any:
    need(node.domain in ("", "ai.onnx") and not any(a.HasField("g") for a in node.attribute), "it is no plain operator")
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        return onnx.numpy_helper.to_array(node.attribute[0].t)
    if node.op_type == "Shape" and isinstance(operands[0], int):
        operands = [np.broadcast_to(0.0, ops.nodes[operands[0]].dims)]
    if any(isinstance(one, int) for one in operands):
        need(node.op_type[0].isupper() and hasattr(ops, node.op_type), "the checker has no rule for it")
        return getattr(ops, node.op_type)(*operands, **settings_of(node))
    from onnx.reference import ReferenceEvaluator  # for shapes and other constants; it is slow to load

    feed = dict(zip(node.input, operands, strict=True))
    return np.asarray(ReferenceEvaluator(node, opsets={"": ops.opset}).run(None, feed)[0])
