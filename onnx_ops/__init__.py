"""ONNX models as graphs of a few layer kinds."""

from onnx_ops.description import Description, describe
from onnx_ops.errors import ModelError, UnsupportedError
from onnx_ops.idioms.counter import Counter
from onnx_ops.loading import load_model
from onnx_ops.model import Model
from onnx_ops.network import Network

__all__ = ["Counter", "Description", "Model", "ModelError", "Network", "UnsupportedError", "describe", "load_model"]
