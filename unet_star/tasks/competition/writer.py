"""An ONNX graph that is written node by node."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


class Writer:
    def __init__(self, precision: type[np.floating]) -> None:
        self.precision = precision
        self.element = helper.np_dtype_to_tensor_dtype(np.dtype(precision))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Append a node and return its output's name. Inputs that are not names become constants."""
        names = [value if isinstance(value, str) else self._constant(np.asarray(value)) for value in inputs]
        name = name or f"unet_star/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name=name, **attributes))
        return name

    def mix_channels(self, tensor: str, matrix: np.ndarray, bias: float, shape: tuple[int, ...]) -> str:
        """Add a 1 x 1 convolution that multiplies each voxel's channels by a matrix. `shape` is the spatial shape."""
        ones = [1] * len(shape)
        window = {"kernel_shape": ones, "strides": ones, "dilations": ones, "pads": [0, 0] * len(ones), "group": 1}
        return self.add(
            "Conv", tensor, matrix.reshape(*matrix.shape, *ones), np.full(len(matrix), bias), name="", **window
        )

    def total(self, tensor: str, weights: np.ndarray) -> str:
        """The sum of a tensor's entries times weights `[channel, *voxels]`, as `[1, 1]`."""
        return self.add("Gemm", self.add("Flatten", tensor, axis=1), weights.reshape(1, -1), [0.0], transB=1)

    def _constant(self, value: np.ndarray) -> str:
        value = value.astype(np.int64 if value.dtype.kind in "iu" else self.precision)
        self.constants.append(numpy_helper.from_array(value, f"unet_star/constant_{len(self.constants)}"))
        return self.constants[-1].name
