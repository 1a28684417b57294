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
    """Raise the error for a layer kind that has no rule."""
    raise UnsupportedError(f"the layer kind {type(layer).__name__} has no rule")


@singledispatch
def value(layer: Layer, inputs: list[Tensor], shape: Shape) -> Tensor:
    """A layer's output, of this shape, for plain input tensors, by the arithmetic that a star's anchor goes through."""
    refuse(layer)


@singledispatch
def reached(layer: Layer, touched: list[Tensor], shape: Shape) -> Tensor:
    """A mask of the layer's outputs that depend at all on the inputs in the masks `touched`."""
    refuse(layer)


@singledispatch
def gains(layer: Layer, inputs: list[Tensor], shape: Shape) -> list[float]:
    """For each input, about the factor by which an error box around it grows in this layer. It only guides effort."""
    refuse(layer)
