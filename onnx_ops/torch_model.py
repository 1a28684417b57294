"""A torch module, which is exported once the image's shape is known."""

import copy
import io
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from onnx_ops.errors import ModelError, one_line
from onnx_ops.files import parse_proto
from onnx_ops.model import Model, checked_rule
from onnx_ops.network import Network
from onnx_ops.outputs import LabelRule
from onnx_ops.precision import all_digits
from onnx_ops.torch_norms import ShortSums


class TorchModel(Model):
    """Stands for its latest export. Each size is exported anew, since a trace holds only for the size that it saw."""

    def __init__(self, module: torch.nn.Module, output: str | None = None, labels: LabelRule = "largest") -> None:
        self._module, self.output = copy.deepcopy(module).cpu().float().eval(), output
        self.labels = checked_rule(labels)
        self._exports: dict[tuple[int, ...], Model] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not self._exports:
            raise ModelError("a torch module has no input shape of its own; give an image, or export it to ONNX")
        return getattr(next(reversed(self._exports.values())), name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def read_as(self, output: str | None, labels: LabelRule) -> Model:
        return TorchModel(self._module, output, labels)

    def segmenter(self, shape: Sequence[int], threads: int = 1, output: str | None = None) -> Network:
        return self.exported(shape).segmenter(shape, threads, output)

    def exported(self, shape: Sequence[int]) -> Model:
        key = tuple(shape)
        model = self._exports.pop(key, None) or Model(parse_proto(self._export(key)), self.output, self.labels)
        self._exports[key] = model
        return model

    def _export(self, shape: tuple[int, ...]) -> bytes:
        is_3d = shape[1] > 1 or any(weight.ndim == 5 for weight in self._module.parameters())
        example, file = torch.zeros(1, *shape) if is_3d else torch.zeros(1, shape[0], *shape[2:]), io.BytesIO()
        try:
            with warnings.catch_warnings(action="ignore"), all_digits(), ShortSums():
                torch.onnx.export(self._module, (example,), file, opset_version=17, dynamo=False)  # type: ignore[arg-type]
        except Exception as error:  # the module's own code runs here
            raise ModelError(
                f"cannot export the module for the shape {list(example.shape)}: {one_line(error)}"
            ) from error
        return file.getvalue()
