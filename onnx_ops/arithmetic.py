"""How onnxruntime computes a linear node, which decides its rounding error.

Folding two nodes into one keeps their function, but not the way in which they round. So that is recorded here.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnx_ops.layers import Affine, Conv, ConvTranspose, Dense, Linear, Reindex, Resample, Shape


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """The sizes of the sums that the runtime takes for one linear layer, from which its rounding error is bounded."""

    stretch: float  # no partial sum or step exceeds this, times the larger of 1 and the largest input
    constants: np.ndarray  # broadcasts to the output: the sum of the squares of all constants that are added
    terms: int  # the products in one output; 0 if values are only moved

    @staticmethod
    def of(layer: Linear, shape: Shape) -> "Arithmetic":
        """The arithmetic of a layer with this output shape that the runtime computes as one step."""
        match layer:
            case Conv() | ConvTranspose():
                bias = layer.bias.reshape(-1, 1, 1, 1)
            case Dense():
                bias = layer.bias.reshape(shape)
            case Affine():
                bias = layer.shift
            case Resample() | Reindex():
                bias = np.zeros((1, 1, 1, 1))
        rows = weight_rows(layer)
        terms = int(np.count_nonzero(rows, axis=1).max())
        if isinstance(layer, ConvTranspose):  # each output meets only some of the taps
            phases = zip(layer.weight.shape[2:], layer.stride, layer.dilation, strict=True)
            taps = math.prod(math.ceil(k * math.gcd(stride, dilation) / stride) for k, stride, dilation in phases)
            terms = min(terms, taps * len(layer.weight) // layer.groups)
        moves = terms <= 1 and not bias.any() and bool(np.isin(rows, (-1, 0, 1)).all())
        terms = max(terms, 1, layer.terms if isinstance(layer, Resample) else 0)
        stretch = max(1.0, float(np.abs(rows).sum(1).max() + np.abs(bias).max()))
        if isinstance(layer, Resample) and layer.terms:  # a mean is divided only at the end
            stretch *= layer.terms
        return Arithmetic(stretch, np.square(bias), 0 if moves else terms)

    def then(self, other: "Arithmetic", layer: Linear) -> "Arithmetic":
        """The arithmetic of these steps followed by those of `layer`, whose own arithmetic is `other`."""
        if isinstance(layer, Affine):
            carried = self.constants * np.square(layer.scale)
        else:
            carried = self.constants.max() * np.square(weight_rows(layer)).sum(1).max()
        return replace(
            other,
            stretch=self.stretch * other.stretch,
            constants=carried + other.constants,
            terms=self.terms + other.terms,
        )


def weight_rows(layer: Linear) -> np.ndarray:
    """A linear layer's weights as a matrix, in which each output's weights are one row or a part of one."""
    match layer:
        case Conv() | Dense() | Resample():
            return layer.weight.reshape(len(layer.weight), -1)
        case ConvTranspose():
            grouped = layer.weight.reshape(layer.groups, -1, *layer.weight.shape[1:])
            return grouped.swapaxes(1, 2).reshape(len(layer.bias), -1)
        case Affine():
            return layer.scale.reshape(-1, 1)
        case Reindex():
            return np.ones((1, 1))
