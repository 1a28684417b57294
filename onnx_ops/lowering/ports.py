"""How a model's inputs make up the graph's one `[channel, z, y, x]` input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import onnx

from onnx_ops.building.builder import Builder
from onnx_ops.building.variable import Dims, Variable, four, image_shape
from onnx_ops.errors import ModelError, SizeError
from onnx_ops.graph import INPUT
from onnx_ops.layers import Shape
from onnx_ops.proto.nodes import attributes_of

PRECISIONS: dict[int, type[np.floating]] = {onnx.TensorProto.FLOAT: np.float32, onnx.TensorProto.DOUBLE: np.float64}


@dataclass(frozen=True)
class Port:
    """An input as the model declares it."""

    name: str
    precision: type[np.floating]
    dims: tuple[int | None, ...]  # None for a dynamic axis other than the batch's, which is 1
    channels_last: bool
    image_channels: int | None = None  # of all the model's inputs together, if it declares them

    def __str__(self) -> str:
        return f"[{', '.join(str(length or 'any') for length in self.dims)}]"

    @property
    def order(self) -> Dims:
        """The input's ONNX axes in the order batch, channel, space."""
        rank = len(self.dims)
        return (0, rank - 1, *range(1, rank - 1)) if self.channels_last else tuple(range(rank))

    @property
    def channels(self) -> int | None:
        return self.dims[self.order[1]] if len(self.dims) > 2 else None

    def accepts(self, shape: Dims) -> bool:
        """Whether this ONNX shape fits the declared one."""
        return len(shape) == len(self.dims) and all(d in (None, n) for d, n in zip(self.dims, shape, strict=True))

    def variable(self, shape: Dims) -> Variable:
        """This input's variable at an ONNX shape, stored as an image if it has an image's shape, else as a vector."""
        lengths = [shape[axis] for axis in self.order]
        is_image = 3 <= len(shape) <= 5 and shape[0] == 1
        stored = image_shape(lengths[1], lengths[2:]) if is_image else (prod(shape), 1, 1, 1)
        return Variable(INPUT, stored, shape, self.order)

    def holding(self, image: Shape) -> Variable | None:
        """The variable of this input when it holds a `[channel, z, y, x]` image; None if it cannot.

        The input may hold it with or without axes of length 1, or flattened.
        """
        channels, *spatial = image
        size = prod(image)
        forms = [(1, *image), (1, channels, *spatial[1:]), image, (channels, *spatial[1:]), tuple(spatial)]
        for lengths in [*forms, (1, size), (1, size, 1), (1, 1, size), (size,)]:
            if prod(lengths) == size and len(lengths) == len(self.dims):
                shape = tuple(lengths[self.order.index(axis)] for axis in range(len(lengths)))
                if self.accepts(shape):
                    return Variable(INPUT, image, shape, self.order)
        return None


@dataclass(frozen=True)
class ModelInputs:
    """All of a model's inputs at one size. Each takes consecutive channels of the graph's one input."""

    ports: tuple[Port, ...]
    parts: tuple[Variable, ...]

    @classmethod
    def of_image(cls, ports: Sequence[Port], image: Shape) -> "ModelInputs":
        """The inputs that together hold a `[channel, z, y, x]` image, or a `SizeError`."""
        channels = [image[0]] if len(ports) == 1 else [port.channels or 1 for port in ports]
        parts = [port.holding(four((count, *image[1:]))) for port, count in zip(ports, channels, strict=True)]
        if sum(channels) != image[0] or not all(parts):
            taken = " and ".join(map(str, ports)) + (" with channels last" if ports[0].channels_last else "")
            raise SizeError(f"the model takes the shape {taken}, but the image is {list(image)} (channel, z, y, x)")
        return cls(tuple(ports), tuple(filter(None, parts)))

    @classmethod
    def accept(cls, ports: Sequence[Port], image: Shape) -> bool:
        """Whether the ports can together hold an image of this shape."""
        try:
            cls.of_image(ports, image)
        except SizeError:
            return False
        return True

    @classmethod
    def of_shapes(cls, ports: Sequence[Port], shapes: Sequence[Sequence[int]] | None = None) -> "ModelInputs":
        """The inputs at these ONNX shapes, one for each port, or by default at their declared shapes."""
        if shapes is None:
            if free := next((port for port in ports if None in port.dims), None):
                raise ModelError(f"the input {free.name!r} has no fixed size: its shape is {free}")
            shapes = [tuple(filter(None, port.dims)) for port in ports]
        if len(shapes) != len(ports) or not all(p.accepts(tuple(s)) for p, s in zip(ports, shapes, strict=True)):
            given = " and ".join(str(list(shape)) for shape in shapes)
            raise SizeError(f"the model takes the shape {' and '.join(map(str, ports))}, not {given}")
        parts = [port.variable(tuple(shape)) for port, shape in zip(ports, shapes, strict=True)]
        if len({part.stored[1:] for part in parts}) > 1:
            parts = [replace(part, stored=(part.size, 1, 1, 1)) for part in parts]
        return cls(tuple(ports), tuple(parts))

    @property
    def names(self) -> list[str]:
        return [port.name for port in self.ports]

    @property
    def shape(self) -> Shape:
        return four((sum(part.stored[0] for part in self.parts), *self.parts[0].stored[1:]))

    def split(self, image: np.ndarray) -> list[np.ndarray]:
        """An array of the graph's input, split into views that are the model's inputs."""
        ends = np.cumsum([part.stored[0] for part in self.parts])
        return [part.view(image[end - part.stored[0] : end]) for part, end in zip(self.parts, ends, strict=True)]

    def feed(self, image: np.ndarray) -> dict[str, np.ndarray]:
        """onnxruntime's inputs by name, for an array of the graph's input."""
        arrays = self.split(image.reshape(self.shape))
        return {port.name: np.asarray(a, port.precision, order="C") for port, a in zip(self.ports, arrays, strict=True)}

    def variables(self, builder: Builder) -> dict[str, Variable]:
        """Each input's variable by name. For several inputs it emits the layers that slice them from the graph's."""
        whole = Variable(INPUT, self.shape, self.shape, (0, 1, 2, 3))
        start = 0
        variables = {}
        for name, part in zip(self.names, self.parts, strict=True):
            builder.node = onnx.NodeProto(name=name)
            variables[name] = replace(part, tensor=builder.resample(whole, 0, start + np.arange(part.stored[0])).tensor)
            start += part.stored[0]
        return variables


def declared_ports(graph: onnx.GraphProto, precisions: dict[int, type[np.floating]] = PRECISIONS) -> tuple[Port, ...]:
    """The inputs that a graph declares, weights aside.

    `precisions` maps each ONNX type that an input may have to the type in which its values are prepared.
    """
    weights = {tensor.name for tensor in graph.initializer}
    ports = []
    for declared in graph.input:
        if declared.name in weights:
            continue
        tensor = declared.type.tensor_type
        if tensor.elem_type not in precisions:
            kind = {number: name for name, number in onnx.TensorProto.DataType.items()}.get(tensor.elem_type, "unknown")
            raise ModelError(f"the input {declared.name!r} has the type {kind.lower()}, not float32 or float64")
        if not tensor.HasField("shape"):
            raise ModelError(f"the input {declared.name!r} has no declared shape")
        dims = tuple(d.dim_value if d.dim_value > 0 else None if i else 1 for i, d in enumerate(tensor.shape.dim))
        ports.append(
            Port(declared.name, precisions[tensor.elem_type], dims, _is_channels_last(graph, declared.name, dims))
        )
    if not ports:
        raise ModelError("the model has no input")
    counts = [port.channels or 0 if len(port.dims) > 3 else 0 for port in ports]
    return tuple(replace(port, image_channels=sum(counts) if all(counts) else None) for port in ports)


def _is_channels_last(graph: onnx.GraphProto, name: str, dims: Sequence[int | None]) -> bool:
    """Whether an input has its channels last, seen from their move to the front before the first convolution.

    For one channel, a Reshape does that move.
    """
    if len(dims) not in (4, 5):
        return False
    reached = {name}
    for node in graph.node:
        if node.op_type == "Shape" or not reached.intersection(node.input):
            continue
        if node.op_type == "Transpose":
            return list(attributes_of(node).get("perm", ())) == [0, len(dims) - 1, *range(1, len(dims) - 1)]
        if node.op_type == "Reshape":
            return dims[-1] == 1 and dims[1] != 1
        if "Conv" in node.op_type or "Pool" in node.op_type:
            return False
        reached.update(node.output)
    return False
