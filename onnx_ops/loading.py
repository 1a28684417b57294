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
    if isinstance(source, str | os.PathLike):
        return Model(read_proto(Path(source)), output, labels)
    if isinstance(source, bytes | onnx.ModelProto):
        return Model(parse_proto(source if isinstance(source, bytes) else source.SerializeToString()), output, labels)
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from onnx_ops.torch_model import TorchModel

        return TorchModel(source, output, labels)
    raise ModelError(
        f"a model must be a path, bytes, an ONNX ModelProto or a torch module, not {type(source).__name__}"
    )
