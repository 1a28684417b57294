"""An ONNX model as affine nodes and ReLUs. An operator or an attribute that is not spelt out here is refused."""

from math import prod
from typing import Any

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from star_check.maps import Array, Map, Node, Rejected, Window, along, convolution, matrix_of, moved, scaled, transposed

F = np.float32
IDLE = {"kernel_shape", "storage_order", "momentum", "ratio", "seed", "allowzero", "cubic_coeff_a"}  # attributes
PLAIN = {"auto_pad": "NOTSET", "spatial": 1, "keep_aspect_ratio_policy": "stretch"}  # any other must be 0
FOLDED = {"Constant", "ConstantOfShape", "Identity", "Cast", "Shape", "Gather", "Slice", "Concat", "Expand", "Reshape"}
FOLDED |= {"Squeeze", "Unsqueeze", "Transpose", "Add", "Sub", "Mul", "Div", "Neg", "Sqrt", "Floor", "Ceil", "Where"}


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


class Lowering:
    """An `int` names a node, and anything else is a constant."""

    def __init__(self, dims: tuple[int, ...], opset: int) -> None:
        self.nodes, self.opset, self.settings = [Node(dims, [])], opset, dict[str, Any]()

    def operator(self, kind: str, x: Any, y: Any = None, *more: Any) -> int:
        take, z = self.settings.pop, (*more, None)[0]
        x, y = (y, x) if kind in ("Add", "Mul") and not isinstance(x, int) else (x, y)
        dims = self.nodes[x if isinstance(x, int) else y].dims
        match kind:
            case "Identity" | "Dropout" if not z:
                return x
            case "Add":
                return self.add(x, y)
            case "Sub":
                return self.operator("Add", x, self.affine(y, -1) if isinstance(y, int) else -y)
            case "Mul" | "Div" if not isinstance(y, int):
                return self.affine(x, y if kind == "Mul" else 1 / y.astype(float))
            case "Gemm" | "MatMul" if isinstance(x, int) and not isinstance(z, int):
                matrix = take("alpha", 1) * (y if take("transB", 0) else y.T).astype(float)
                return self.mix(x, len(dims) - 1, matrix, take("beta", 1) * np.asarray(0 if z is None else z, float))
            case "MatMul" if len(dims) == 1:
                return self.mix(y, 0, x.astype(float))
            case "Conv" | "ConvTranspose":
                return self.convolve(x, y.astype(float), z, take("output_padding", 0) if kind != "Conv" else None)
            case "BatchNormalization":
                scale, bias, mean, var = (one.astype(float).reshape(-1, *(1,) * len(dims[2:])) for one in (y, *more))
                return self.affine(self.add(x, -mean), scale / np.sqrt(var + take("epsilon", F(1e-5))), bias)
            case "Concat" if all(isinstance(one, int) for one in (x, x if y is None else y, *more)):
                axis, parts = take("axis") % len(dims), [one for one in (x, y, *more) if one is not None]
                *starts, length = np.cumsum([0] + [self.nodes[one].dims[axis] for one in parts])
                moves = [moved(start * (np.arange(4) == self.nodes[x].axis(axis))) for start in starts]
                return self.emit((*dims[:axis], length, *dims[axis + 1 :]), list(zip(parts, moves, strict=True)))
            case "Slice" if self.opset > 9:
                for i, axis in enumerate(range(len(y)) if (axes := (*more, None, None)[1]) is None else axes):
                    index = np.arange(dims[axis])[y[i] : more[0][i] : more[2][i] if len(more) > 2 else 1]
                    x = x if dims[axis] == 1 == len(index) else self.pick(x, axis % len(dims), index[:, None])
                return x
            case "Flatten":
                return self.operator("Reshape", x, (prod(dims[: take("axis", 1)]), -1))
            case "Reshape":
                old = self.nodes[x]
                new = Node(np.empty(dims).reshape([n or dims[i] for i, n in enumerate(y)]).shape, [])
                step = Map(lambda _, window: Window(window.dense(old.shape).reshape(new.shape)), np.ones(()))
                return self.emit(new.dims, [(x, step)])
            case "Relu":
                return self.emit(dims, [(x, moved())], is_relu=True)
            case "PRelu" | "LeakyRelu" | "Abs" if not isinstance(y, int):
                leak = np.asarray(y if kind == "PRelu" else -1 if kind == "Abs" else take("alpha", F(0.01)), float)
                return self.add(self.affine(x, leak), self.affine(self.operator("Relu", x), 1 - leak))
            case "HardSigmoid":
                return self.operator("Clip", self.affine(x, take("alpha", F(0.2)), take("beta", 0.5)), 0.0, 1.0)
            case "Clip" if not isinstance(y := take("min", y), int) and not isinstance(z := take("max", z), int):
                need(y is None or z is None or y < z, "its ends are not in order")
                floored = x if y is None else self.add(self.operator("Relu", self.add(x, -y)), y)
                return floored if z is None else self.operator("Sub", floored, self.operator("Relu", self.add(x, -z)))
            case "MaxPool" | "AveragePool" | "GlobalAveragePool":
                return self.pool(x, take("kernel_shape", dims[2:]), kind == "MaxPool")
            case "Resize" if self.opset > 10:
                return self.resize(x, z if z is not None and z.size else None, more[-1])
        raise ValueError("the checker has no rule for it")

    def emit(self, dims: Any, terms: list[tuple[int, Map]], bias: Any = 0.0, is_relu: bool = False) -> int:
        node = Node(tuple(map(int, dims)), terms, is_relu=is_relu)
        need(len(dims) <= 5 and (len(dims) < 2 or dims[0] == 1), f"it makes a tensor of the shape {node.dims}")
        self.nodes.append(node._replace(bias=node.spread(bias)))
        return len(self.nodes) - 1

    def add(self, x: int, y: Any) -> int:
        if not isinstance(y, int):
            return self.emit(self.nodes[x].dims, [(x, moved())], y)
        for axis, (m, n) in enumerate(zip(self.nodes[x].dims, self.nodes[y].dims, strict=True)):
            x = self.mix(x, axis, np.ones((n, 1))) if m < n else x
            y = self.mix(y, axis, np.ones((m, 1))) if n < m else y
        return self.emit(self.nodes[x].dims, [(x, moved()), (y, moved())])

    def affine(self, x: int, factor: Any, bias: Any = 0.0) -> int:
        return self.emit(self.nodes[x].dims, [(x, scaled(self.nodes[x].spread(factor)))], bias)

    def mix(self, x: int, axis: int, matrix: Array, bias: Any = 0.0) -> int:
        dims, step = self.nodes[x].dims, along(self.nodes[x].axis(axis), matrix)
        need(matrix.shape[1:] == (dims[axis],), "the shapes do not fit")
        return self.emit((*dims[:axis], len(matrix), *dims[axis + 1 :]), [(x, step)], bias)

    def pick(self, x: int, axis: int, index: Array, weight: Any = 1.0) -> int:
        return self.mix(x, axis, matrix_of(index, weight, self.nodes[x].dims[axis]))

    def windows(self, x: int, kernel: Any) -> tuple[Array, ...]:
        """Along each spatial axis: the length, kernel, stride, dilation, and padding before and after."""
        take, lengths = self.settings.pop, self.nodes[x].dims[2:]
        pads = np.resize(take("pads", 0), (2, len(lengths)))
        return np.broadcast_arrays(lengths, kernel, take("strides", 1), take("dilations", 1), *pads)

    def convolve(self, x: int, weight: Array, bias: Any, output_padding: Any) -> int:
        length, kernel, stride, dilation, before, after = self.windows(x, weight.shape[2:])
        is_up, bias = output_padding is not None, 0.0 if bias is None else bias.reshape(-1, *(1,) * len(length))
        span, groups = (kernel - 1) * dilation + 1 - before - after, np.split(weight, self.settings.pop("group", 1))
        size = (length - 1) * stride + span + output_padding if is_up else (length - span) // stride + 1
        weight = np.concatenate([np.concatenate([other * (other is one) for other in groups], 1) for one in groups])
        weight = weight.reshape(*weight.shape[:2], *(1, 1, *kernel)[-3:])
        three = [np.array([n, n, *values][-3:]) for values, n in ((stride, 1), (dilation, 1), (before, 0), (size, 1))]
        terms = [(x, transposed(weight, *three[:3]) if is_up else convolution(weight, *three))]
        return self.emit((1, weight.shape[is_up], *size), terms, bias)

    def pool(self, x: int, kernel: Any, is_max: bool) -> int:
        """An axis at a time. A maximum is a knockout, in which `max(p, q) = p + relu(q - p)`."""
        is_ceil, counts_pads = self.settings.pop("ceil_mode", 0), self.settings.pop("count_include_pad", 0)
        for axis, (length, size, stride, step, before, after) in enumerate(np.transpose(self.windows(x, kernel)), 2):
            starts = np.arange(-before, length + after - (size - 1) * step + (stride - 1) * is_ceil, stride)
            index = starts[starts < length, None] + np.arange(size) * step
            need((inside := (index >= 0) & (index < length)).any(1).all(), "a window holds nothing but padding")
            weight = inside / (index < length + after if counts_pads else inside).sum(1, keepdims=True)
            index = index.clip(np.where(inside, index, length).min(1)[:, None], (inside * index).max(1)[:, None])
            while is_max and index.shape[1] > 1:
                pairs = np.pad(index, ((0, 0), (0, index.shape[1] % 2)), "edge").reshape(-1, 2)
                gain = self.operator("Relu", self.pick(x, axis, pairs, [-1, 1]))
                x = self.add(self.pick(x, axis, pairs[:, :1]), gain)
                index = np.arange(len(pairs)).reshape(len(index), -1)
            x = self.pick(x, axis, index, 1.0 if is_max else weight)
        return x

    def resize(self, x: int, scales: Any, sizes: Array) -> int:
        """Where each output lies in the input is rounded to float32, as in onnxruntime."""
        take, lengths = self.settings.pop, np.array(self.nodes[x].dims, F)
        rule, mode = take("coordinate_transformation_mode", "half_pixel"), take("mode", "nearest")
        way = take("nearest_mode", "round_prefer_floor")
        factors, counts = (F(sizes) / lengths, sizes) if scales is None else (scales, (scales * lengths).astype(int))
        for axis in np.flatnonzero((factors != 1) & (counts != lengths).any()).tolist():
            out, factor = np.arange(counts[axis], dtype=F), factors[axis]
            at = {"asymmetric": out / factor, "align_corners": out * (lengths[axis] - 1) / max(len(out) - 1, 1)}
            at |= {"half_pixel": (half := (out + 0.5) / factor - 0.5), "pytorch_half_pixel": half * (len(out) > 1)}
            place = at[rule].astype(float)[:, None]
            is_close = (place % 1 != 0.5) & (abs(place % 1 - 0.5) < 1e-5)  # runtimes differ on what is a tie
            need(mode != "nearest" or "round" not in way or not is_close.any(), "it samples next to a tie")
            half_way = {"round_prefer_ceil": np.floor(place + 0.5), "round_prefer_floor": np.ceil(place - 0.5)}
            near = (half_way | {"floor": np.floor(place), "ceil": np.ceil(place)})[way]
            index = {"nearest": near, "linear": np.floor(place) + [0, 1]}[mode]
            x = self.pick(x, axis, index, 1 - abs(index - place) * (mode == "linear"))
        return x

    def value(self, node: onnx.NodeProto, operands: list[Any]) -> Any:
        need(node.domain in ("", "ai.onnx") and len(node.output) < 3, "it is not plain")  # more are for training
        if node.op_type == "Constant" and (held := node.attribute[0]).type == held.TENSOR and not held.t.external_data:
            return to_array(held.t)
        if node.op_type == "Shape" and isinstance(operands[0], int):
            operands = [np.empty(self.nodes[operands[0]].dims)]
        if not any(isinstance(one, int) for one in operands):
            from onnx.reference import ReferenceEvaluator  # for constants; it is slow to load

            need(node.op_type in FOLDED and (operands or len(node.attribute) == 1), "the checker does not fold it")
            alone = ReferenceEvaluator(onnx.GraphProto(node=[node]), opsets={"": self.opset})  # a bare node has none
            return np.asarray(alone.run(node.output[:1], dict(zip(node.input, operands, strict=True)))[0])  # type: ignore[index]
        self.settings = {one.name: one.s.decode() or onnx.helper.get_attribute_value(one) for one in node.attribute}
        made = self.operator(node.op_type, *operands)
        for name in self.settings.keys() - IDLE:
            need(self.settings[name] == PLAIN.get(name, 0), f"it has {name}={self.settings[name]}")
        return made


def read_network(model: bytes, image: tuple = (), output: str | None = None, is_cut: bool = False) -> list[Node]:
    """For an `image` of that shape it ends at the scores, before any last steps that keep their order."""
    graph = (proto := onnx.load_from_string(model)).graph
    opset = max(one.version for one in proto.opset_import if one.domain in ("", "ai.onnx"))
    values: dict[str, Any] = {one.name: to_array(one) for one in graph.initializer if not one.external_data}
    port, *others = (one for one in graph.input if one.name not in values)
    end = graph.output[0].name if len(graph.output) == 1 else output
    stated = [one.dim_value for one in port.type.tensor_type.shape.dim]  # 0 or less, where any length will do
    dims = (1, image[0], *image[6 - len(stated) :]) if image else tuple(max(n, 1) for n in stated)
    if others or not end or opset < 7 or port.type.tensor_type.elem_type not in (1, 10, 11):  # the types of float
        raise Rejected("a model with several inputs or outputs, on integers, or of an opset before 7, is out of scope")
    if image and (prod(dims) != prod(image) or any(0 < n != m for n, m in zip(stated, dims, strict=False))):
        raise Rejected("a model that does not take one image with its channels first is out of scope")
    lowering, picks_one = Lowering(dims, opset), False
    for kinds in (("ArgMax",), ("Softmax", "LogSoftmax", "Sigmoid")) if image else ():
        last = next((node for node in graph.node if end in node.output and not node.domain), onnx.NodeProto())
        is_over_classes = last.op_type == "Sigmoid" or any((one.name, one.i) == ("axis", 1) for one in last.attribute)
        if last.op_type in kinds and is_over_classes:
            end, picks_one = last.input[0], picks_one or last.op_type != "Sigmoid"
    needed, values[""], values[port.name] = {end}, None, 0
    for node in reversed(graph.node):
        needed |= set(node.input) - {""} if needed & set(node.output) else set()
    for node in (node for node in graph.node if needed & set(node.output)):
        try:
            values[node.output[0]] = lowering.value(node, [values[name] for name in node.input])
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Rejected(f"{node.op_type} {node.name or node.output[0]!r} is out of scope: {error}") from error
    if picks_one and (is_cut or lowering.nodes[values[end]].shape[0] == 1):
        raise Rejected("a Softmax or an ArgMax over one channel, or over regions, is out of scope")
    if image and 2 < len(lowering.nodes[values[end]].dims) != len(dims):
        raise Rejected("an output without an axis for classes, or of another rank than the input, is out of scope")
    return lowering.nodes[: lowering.add(values[end], 0.0) + 1]
