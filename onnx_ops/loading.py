"""A model from whatever the user has."""

import os
import sys
from pathlib import Path
from typing import Any

import onnx

from onnx_ops.errors import ModelError
from onnx_ops.files import parse_proto, read_proto
from onnx_ops.model import Model


def load_model(source: Any, output: str | None = None) -> Model:
    """From a path (`.onnx` or `.onnx.gz`), bytes, a `ModelProto` or a `torch.nn.Module`."""
    if isinstance(source, Model):
        return source if output is None else Model(source.proto, output)
    if isinstance(source, str | os.PathLike):
        return Model(read_proto(Path(source)), output)
    if isinstance(source, bytes | onnx.ModelProto):
        return Model(parse_proto(source if isinstance(source, bytes) else source.SerializeToString()), output)
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module):
        from onnx_ops.torch_model import TorchModel

        return TorchModel(source, output)
    raise ModelError(
        f"a model must be a path, bytes, an ONNX ModelProto or a torch module, not {type(source).__name__}"
    )
