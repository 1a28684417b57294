"""The rules on plain tensors that every layer kind has.

Each file of `layers/` registers these for one kind, and its rule on stars, `walk.transform`. The kind's footprint is in
`onnx_ops/footprint.py`. A kind without a rule is refused.
"""

from functools import singledispatch
from typing import NoReturn

from torch import Tensor

from onnx_ops.errors import UnsupportedError
from onnx_ops.layers import Layer, Shape


def refuse(layer: Layer) -> NoReturn:
    raise UnsupportedError(f"the layer kind {type(layer).__name__} has no rule")


@singledispatch
def value(layer: Layer, inputs: list[Tensor], shape: Shape) -> Tensor:
    """The output for one input, by the arithmetic that anchors go through."""
    refuse(layer)


@singledispatch
def reached(layer: Layer, touched: list[Tensor], shape: Shape) -> Tensor:
    """Which outputs depend at all on the `touched` inputs."""
    refuse(layer)


@singledispatch
def gains(layer: Layer, inputs: list[Tensor], shape: Shape) -> list[float]:
    """About how much a box around each input grows in passing the layer. It only guides effort."""
    refuse(layer)
