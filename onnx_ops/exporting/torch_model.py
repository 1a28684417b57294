"""A torch module, which is exported once the image's shape is known, and compared with that export."""

import copy
import io
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from onnx_ops.check import OF_OUTPUT, SPREADS
from onnx_ops.errors import ModelError, one_line
from onnx_ops.exporting.torch_norms import ShortSums
from onnx_ops.exporting.torch_taint import Taint, tensors_in
from onnx_ops.labelling.ambiguity import with_threshold
from onnx_ops.labelling.outputs import LabelRule
from onnx_ops.model import Model, checked_rule
from onnx_ops.network import Network
from onnx_ops.precision import all_digits
from onnx_ops.proto.files import parse_proto

OF_INPUT = 1e-6  # the further difference allowed, as a share of the largest input, which may cancel
TIED_LABELS = 1e-3  # the share of an output of whole numbers that may differ, since rounding breaks ties


class TorchModel(Model):
    """A `Model` made from a torch module, with the attributes of its latest ONNX export.

    Each size is exported anew, since a trace holds only for the size that it saw.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        output: str | None = None,
        labels: LabelRule | None = None,
        threshold: float | None = None,
        settled: bool = False,
    ) -> None:
        if narrow := {weight.dtype for weight in module.parameters()} & {torch.float16, torch.bfloat16}:
            raise ModelError(f"the module computes in {narrow.pop()}, which no proof covers; give module.float()")
        with _running("copy the module"):
            self._module = copy.deepcopy(module).cpu().float()
        self.output = output
        self.stated_labels = checked_rule(labels)
        self.threshold = threshold
        self.settled = settled
        self._exports: dict[tuple[int, ...], Model] = {}
        self._compared: set[tuple[int, ...]] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not self._exports:
            raise ModelError("a torch module has no input shape of its own; give an image, or export it to ONNX")
        return getattr(next(reversed(self._exports.values())), name)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def read_as(
        self, output: str | None, labels: LabelRule | None, threshold: float | None = None, settled: bool = False
    ) -> Model:
        cut = self.threshold if threshold is None else threshold
        return TorchModel(self._module, output, labels, cut, settled or self.settled)

    def segmenter(self, shape: Sequence[int], threads: int = 1, output: str | None = None) -> Network:
        if tuple(shape) not in self._compared:
            noise = np.random.default_rng(0).standard_normal(shape, np.float32)
            self.check_export(noise * spread for spread in SPREADS)
        return self.exported(shape).segmenter(shape, threads, output)

    def exported(self, shape: Sequence[int]) -> Model:
        """The module's ONNX export for this image shape, in evaluation mode and not yet compared with the module."""
        key = tuple(shape)
        if not (model := self._exports.pop(key, None)):
            proto = with_threshold(parse_proto(self._export(key)), self.output, self.threshold)
            model = Model(proto, self.output, self.stated_labels, self.settled)
        self._exports[key] = model
        return model

    def check_export(self, images: Iterable[np.ndarray]) -> None:
        """Refuse the module unless its export computes what it does on each `[channel, z, y, x]` input."""
        for image in images:
            given = self._batch(torch.tensor(image, dtype=torch.float32))
            expected = self._run(given.clone())
            model = self.exported(image.shape)
            session = model.session(frozenset(), 1, arena=False)
            found = session.run(model.outputs, {port.name: given.numpy() for port in model.ports})
            if len(found) != len(expected):
                raise self._mismatch(f"it has {len(found)} outputs for the module's {len(expected)}")
            for (name, values), wanted in zip(found.items(), expected, strict=True):
                is_cut = self.output in (None, name) and values.dtype.kind == "f"
                uncut = values + self.threshold if self.threshold and is_cut else values
                if difference := _difference(uncut, wanted, float(np.abs(image).max())):
                    raise self._mismatch(difference)
            self._compared.add(image.shape)

    def _run(self, given: torch.Tensor) -> list[np.ndarray]:
        """The module's outputs, in the mode that it was given in. It is refused if the image's values leave torch."""
        with _running(f"export the module for the shape {list(given.shape)}"), torch.no_grad():
            with Taint(given) as taint:
                outputs = self._module(given)
            arrays = [tensor.numpy(force=True) for tensor in tensors_in(outputs)]
        if taint.exits:
            raise ModelError(
                f"the module passes the image's values to {taint.exits[0]}, which an export would freeze; "
                "write that step in torch operations, or use assess"
            )
        return arrays

    def _mismatch(self, difference: str) -> ModelError:
        is_training = any(part.training for part in self._module.modules())
        advice = "it is in training mode, so call eval() on it first" if is_training else "only assess can take it"
        return ModelError(f"the module's export is not the module, since {difference}; {advice}")

    def _batch(self, image: torch.Tensor) -> torch.Tensor:
        """A `[channel, z, y, x]` image as the module takes it."""
        is_3d = image.shape[1] > 1 or any(weight.ndim == 5 for weight in self._module.parameters())
        return image[None] if is_3d else image[None, :, 0]

    def _export(self, shape: tuple[int, ...]) -> bytes:
        example = self._batch(torch.zeros(shape))
        file = io.BytesIO()
        with _running(f"export the module for the shape {list(example.shape)}"), _without_stdout():
            module = copy.deepcopy(self._module).eval()
            with ShortSums():
                torch.onnx.export(module, (example,), file, opset_version=17, dynamo=False)  # type: ignore[arg-type]
        return file.getvalue()


@contextmanager
def _running(purpose: str) -> Iterator[None]:
    """Turn any error of the module's own code into a `ModelError` that says "cannot `purpose`"."""
    try:
        with warnings.catch_warnings(action="ignore"), all_digits():
            yield
    except Exception as error:
        raise ModelError(f"cannot {purpose}: {one_line(error)}") from error


@contextmanager
def _without_stdout() -> Iterator[None]:
    """Discard standard output in this block, since torch's C++ prints the whole graph when an export fails."""
    kept = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)
        os.close(nowhere)


def _difference(found: np.ndarray, expected: np.ndarray, largest_input: float) -> str | None:
    """How an output of the export differs from the module's by more than rounding, if it does."""
    if found.shape != expected.shape:
        return f"an output has the shape {list(found.shape)} for the module's {list(expected.shape)}"
    finite = np.isfinite(expected)  # a test input may leave a root's domain, and a ReLU need not pass a NaN on
    wanted = expected[finite].astype(np.float64)
    errors = np.abs(found[finite] - wanted)
    allowed = OF_OUTPUT * np.abs(wanted).max(initial=0) + OF_INPUT * largest_input
    ties = TIED_LABELS * wanted.size if (wanted == wanted.round()).all() else 0
    return f"an output differs by {errors.max():.3g}" if np.count_nonzero(~(errors <= allowed)) > ties else None
