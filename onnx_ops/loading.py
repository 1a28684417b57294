"""A model from whatever the user has."""

import os
import sys
from pathlib import Path
from typing import Any

import onnx

from onnx_ops.errors import ModelError
from onnx_ops.labelling.ambiguity import with_threshold
from onnx_ops.labelling.outputs import LabelRule
from onnx_ops.model import Model
from onnx_ops.proto.files import parse_proto, read_proto


def load_model(
    source: Any,
    output: str | None = None,
    labels: LabelRule | None = None,
    threshold: float | None = None,
    settled: bool = False,
) -> Model:
    """Load a model from a path (`.onnx` or `.onnx.gz`), bytes, a `ModelProto` or a `torch.nn.Module`.

    `threshold` is where the output is cut, if it has one channel or regions. `Model` explains the other settings.
    A `Model` keeps whichever of its own settings is not given.
    """
    if isinstance(source, Model):
        settings = output or source.output, labels or source.stated_labels
        is_cut = threshold in (None, source.threshold)
        is_same = settings == (source.output, source.stated_labels) and is_cut and settled <= source.settled
        return source if is_same else source.read_as(*settings, threshold, settled)
    if is_module(source):
        from onnx_ops.exporting.torch_model import TorchModel

        return TorchModel(source, output, labels, threshold, settled)
    return Model(with_threshold(load_proto(source), output, threshold), output, labels, settled)


def is_module(source: Any) -> bool:
    """Whether `source` is a torch module. This does not import torch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(source, torch.nn.Module)


def load_proto(source: Any) -> onnx.ModelProto:
    """The ONNX proto of a path, bytes, a proto or a `Model`, whatever its operators and types."""
    if isinstance(source, Model):
        return source.proto
    if isinstance(source, str | os.PathLike):
        return read_proto(Path(source))
    if isinstance(source, bytes | onnx.ModelProto):
        return parse_proto(source if isinstance(source, bytes) else source.SerializeToString())
    raise ModelError(
        f"a model must be a path, bytes, an ONNX ModelProto or a torch module, not {type(source).__name__}"
    )
