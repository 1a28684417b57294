"""ONNX models as graphs of a few layer kinds."""

from onnx_ops.errors import ModelError
from onnx_ops.model import Model, load_model
from onnx_ops.network import Network

__all__ = ["Model", "ModelError", "Network", "load_model"]
