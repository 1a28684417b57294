"""The rules that every layer kind has. Each file of `layers/` registers all of one kind's; its footprint is in
`onnx_ops/footprint.py`. A kind without a rule is refused."""

from functools import singledispatch
from typing import TYPE_CHECKING, NoReturn

from torch import Tensor

from onnx_ops.errors import UnsupportedError
from onnx_ops.graph import Node
from onnx_ops.layers import Layer, Shape
from unet_star.star.tensor_star import TensorStar

if TYPE_CHECKING:
    from unet_star.star.walk import Walk


def refuse(layer: Layer) -> NoReturn:
    raise UnsupportedError(f"the layer kind {type(layer).__name__} has no rule")


@singledispatch
def value(layer: Layer, inputs: list[Tensor], shape: Shape) -> Tensor:
    """The output for one input, by the arithmetic that anchors go through."""
    refuse(layer)


@singledispatch
def transform(layer: Layer, stars: list[TensorStar], node: Node, walk: "Walk") -> TensorStar:
    """A star that holds the output for every member of the input stars, with its drift if they have one."""
    refuse(layer)


@singledispatch
def reached(layer: Layer, touched: list[Tensor], shape: Shape) -> Tensor:
    """Which outputs depend at all on the `touched` inputs."""
    refuse(layer)


@singledispatch
def gains(layer: Layer, inputs: list[Tensor], shape: Shape) -> list[float]:
    """About how much a box around each input grows in passing the layer. It only guides effort."""
    refuse(layer)
