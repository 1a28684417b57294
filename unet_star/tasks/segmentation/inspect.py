"""What a model is made of."""

from collections.abc import Sequence
from typing import Any

from onnx_ops import Description, describe, load_model
from unet_star.errors import InputError


def inspect(model: Any, shape: Sequence[int] | None = None, *, output: str | None = None) -> Description:
    """Shapes, neuron counts, the receptive field and every unsupported node. `shape` is `(channel,) z, y, x`."""
    loaded = load_model(model, output)
    if shape and len(shape) not in (3, 4):
        raise InputError(
            f"a shape is z,y,x or channel,z,y,x, with z = 1 for a 2D image; this one has {len(shape)} axes"
        )
    if shape and len(shape) == 3:
        shape = (sum(port.channels or 1 for port in loaded.ports), *shape)
    return describe(loaded, shape)
