"""One function for each ONNX operator. Importing this package registers them."""

from onnx_ops.operators import (
    activations,
    arithmetic,
    attention,
    convolution,
    dense,
    movement,
    normalisation,
    norms,
    pooling,
    resize,
    sequences,
    shapes,
)

__all__ = [
    "activations",
    "arithmetic",
    "attention",
    "convolution",
    "dense",
    "movement",
    "normalisation",
    "norms",
    "pooling",
    "resize",
    "sequences",
    "shapes",
]
