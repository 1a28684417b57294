"""One object for equal layers, so that a network that runs on many windows holds its weights and kernels once."""

from collections import defaultdict
from dataclasses import is_dataclass
from typing import Any, TypeVar

import numpy as np

from onnx_ops.layers import Conv, ConvTranspose, Dense

AnyLayer = TypeVar("AnyLayer")
KEY_WEIGHTS = 16  # the first weights of a layer, which tell nearly all layers apart


class SharedLayers:
    """The distinct layers with weights that one graph has been given so far."""

    def __init__(self) -> None:
        self._seen: dict[bytes, list[Any]] = defaultdict(list)

    def share(self, layer: AnyLayer) -> AnyLayer:
        """An earlier layer that equals this one in every field, or else this one."""
        if not isinstance(layer, Conv | ConvTranspose | Dense):
            return layer
        alike: list[AnyLayer] = self._seen[layer.weight.flat[:KEY_WEIGHTS].tobytes()]
        for other in alike:
            if _are_equal(layer, other):
                return other
        alike.append(layer)
        return layer


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if not is_dataclass(first):
        return np.array_equal(first, second)
    return type(first) is type(second) and all(map(_are_equal, vars(first).values(), vars(second).values()))
