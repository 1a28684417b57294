"""The values of `dynamo` that choose torch's two ONNX exporters."""

import pytest
import torch

_IS_EARLY = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="this torch's new exporter fails with today's onnxscript"
)
EXPORTERS = [False, pytest.param(True, marks=_IS_EARLY)]
