"""One function for each ONNX operator. Importing this package registers them."""

from onnx_ops.operators import (
    activations,
    arithmetic,
    convolution,
    dense,
    movement,
    normalisation,
    pooling,
    resize,
    sequences,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "convolution",
    "dense",
    "movement",
    "normalisation",
    "pooling",
    "resize",
    "sequences",
    "shapes",
]
