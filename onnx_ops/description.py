"""What a model is made of, and all that keeps it from being verified."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import onnx

from onnx_ops import layers
from onnx_ops.building.variable import four, image_shape
from onnx_ops.crops.sizes import nearest_size
from onnx_ops.crops.tiling import tiling
from onnx_ops.errors import ModelError, UnsupportedError
from onnx_ops.layers import Shape
from onnx_ops.loading import load_model
from onnx_ops.lowering.ports import ModelInputs
from onnx_ops.model import Model
from onnx_ops.network import Network, NetworkSource
from onnx_ops.proto.nodes import opset_of

EXAMPLE_LENGTH = 64  # the length taken for a dynamic axis, if no shape is given


@dataclass(frozen=True)
class LayerRow:
    """One layer of a lowered graph, as `inspect` lists it."""

    name: str
    kind: str
    shape: Shape


@dataclass(frozen=True)
class Description:
    """What a network is made of. The fields after `unsupported` are filled only if that is empty.

    Attributes:
        inputs: Each input's declared shape by its name, such as `"[1, 1, any, any, any]"`.
        outputs: The same for the outputs.
        opset: The version of ONNX's operators.
        precision: The floating-point type in which the network runs.
        parameters: The number of weights.
        shape: The `[channel, z, y, x]` of the image for which the rest holds.
        unsupported: A line for each node that a proof does not support.
        output_shape: The shape of the class scores, or of the outputs if they are not scores.
        layers: The layers, as the engine sees them.
        neurons: The number of neurons in each kind of layer that is not linear.
        receptive_field: The `(z, y, x)` size of the input that one output voxel depends on. None if an output can
            depend on the whole input.
        alignment: The multiples at which tiles must start. None if the network cannot be tiled.
        tiling_obstacles: Why the network cannot be tiled.
        suggests_regions: Whether the network ends in a Sigmoid over several channels, and is not read as regions.

    Examples:
        >>> found = unet_star.inspect("demo/model.onnx", (32, 32, 32))
        >>> isinstance(found, unet_star.Description), found.output_shape
        (True, (2, 32, 32, 32))
    """

    inputs: dict[str, str]
    outputs: dict[str, str]
    opset: int
    precision: str
    parameters: int
    shape: Shape
    unsupported: tuple[str, ...] = ()
    output_shape: Shape | None = None
    layers: tuple[LayerRow, ...] = ()
    neurons: dict[str, int] = field(default_factory=dict)
    receptive_field: tuple[int, ...] | None = None
    alignment: tuple[int, ...] | None = None
    tiling_obstacles: tuple[str, ...] = ()
    suggests_regions: bool = False


def describe(model: Any, shape: Sequence[int] | None = None) -> Description:
    """The inputs, layers, receptive field and unsupported nodes of a model, on an image `[channel, z, y, x]`.

    `model` is anything that `load_model` takes. Without a `shape`, one that the model takes is chosen.
    """
    loaded = load_model(model, settled=True)
    size = four(shape) if shape else _example_shape(loaded)
    try:
        network = _network(loaded, size)
    except UnsupportedError as error:
        return replace(_outline(loaded, size), unsupported=error.problems)
    graph = network.graph
    found = tiling(network)
    neurons = dict[str, int]()
    for node in graph.nodes:
        if isinstance(node.layer, layers.Relu | layers.Smooth):
            kind = getattr(node.layer, "name", type(node.layer).__name__.lower())
            neurons[kind] = neurons.get(kind, 0) + prod(node.shape)
    return replace(
        _outline(network.model, size),
        output_shape=graph.shape(graph.output),
        layers=tuple(LayerRow(node.name, type(node.layer).__name__, node.shape) for node in graph.nodes),
        neurons=neurons,
        receptive_field=found.field if found.is_local else None,
        alignment=None if found.obstacles else found.alignment,
        tiling_obstacles=found.obstacles,
        suggests_regions=bool(network.labels and network.labels.suggests_regions),
    )


def _is_fixed(model: Model) -> bool:
    return not any(None in port.dims for port in model.ports)


def _example_shape(model: Model) -> Shape:
    """An image shape that the model takes, for a description that was asked for without one."""
    if _is_fixed(model):
        return ModelInputs.of_shapes(model.ports).shape
    port = model.ports[0]
    shapes = []
    for channels in range(1, 5):  # channel counts to try, if the model leaves that open too
        lengths = [port.dims[axis] or EXAMPLE_LENGTH for axis in port.order[2:]]
        shape = image_shape(sum(each.channels or channels for each in model.ports), lengths[-3:])
        shapes.append(shape)
        if model.takes(shape):
            return shape
    return nearest_size(shapes[0], model.free_axes(shapes[0]), model.takes) or shapes[0]


def _network(model: Model, shape: Shape) -> Network:
    """The model lowered as a segmenter if it takes an image and gives class scores, or else as a plain function."""
    if type(model) is Model and _is_fixed(model) and shape == ModelInputs.of_shapes(model.ports).shape:
        if counter := model.counter():
            return counter.network
        if prod(shape[1:]) == 1:
            return model.function()
        try:
            return model.segmenter(shape)
        except UnsupportedError:
            raise
        except ModelError:  # the model's outputs are not class scores
            return model.function()
    return model.segmenter(shape)


def _outline(model: NetworkSource, shape: Shape) -> Description:
    """The part of a description that can be read off the ONNX file without lowering it."""

    def declared(output: onnx.ValueInfoProto) -> str:
        return f"[{', '.join(str(d.dim_value or 'any') for d in output.type.tensor_type.shape.dim)}]"

    graph = model.proto.graph
    return Description(
        {port.name: str(port) for port in model.ports},
        {output.name: declared(output) for output in graph.output},
        opset_of(model.proto),
        model.precision.__name__,
        sum(prod(tensor.dims) for tensor in graph.initializer),
        shape,
    )
