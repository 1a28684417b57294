"""A model from whatever the user has."""

import os
import sys
from pathlib import Path
from typing import Any

import onnx

from onnx_ops.errors import ModelError
from onnx_ops.files import parse_proto, read_proto
from onnx_ops.model import Model
from onnx_ops.outputs import LabelRule


def load_model(source: Any, output: str | None = None, labels: LabelRule | None = None) -> Model:
    """From a path (`.onnx` or `.onnx.gz`), bytes, a `ModelProto` or a `torch.nn.Module`.

    A `Model` keeps whichever of its own settings is not given.
    """
    if isinstance(source, Model):
        settings = output or source.output, labels or source.labels
        return source if settings == (source.output, source.labels) else source.read_as(*settings)
    labels = labels or "largest"
    if is_module(source):
        from onnx_ops.torch_model import TorchModel

        return TorchModel(source, output, labels)
    return Model(load_proto(source), output, labels)


def is_module(source: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(source, torch.nn.Module)


def load_proto(source: Any) -> onnx.ModelProto:
    """The file alone, whatever its operators and types."""
    if isinstance(source, Model):
        return source.proto
    if isinstance(source, str | os.PathLike):
        return read_proto(Path(source))
    if isinstance(source, bytes | onnx.ModelProto):
        return parse_proto(source if isinstance(source, bytes) else source.SerializeToString())
    raise ModelError(
        f"a model must be a path, bytes, an ONNX ModelProto or a torch module, not {type(source).__name__}"
    )
