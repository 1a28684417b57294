"""A model that is only run, never lowered. So it may have any operator and any number type that onnxruntime has."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper
from onnxruntime import RunOptions

from onnx_ops.building.variable import four
from onnx_ops.errors import ModelError
from onnx_ops.labelling.ambiguity import check_rule, finest_output
from onnx_ops.labelling.endings import Ending
from onnx_ops.labelling.outputs import LabelRule, check_regions, labels_of
from onnx_ops.lowering.ports import PRECISIONS, ModelInputs, Port, declared_ports
from onnx_ops.proto.runtime import Session, has_cuda

_NARROW = ("FLOAT16", "INT8", "UINT8", "INT16", "UINT16", "INT32", "INT64")
_PRECISIONS: dict[int, type[np.floating]] = PRECISIONS | {getattr(TensorProto, name): np.float32 for name in _NARROW}


def ports_of(proto: onnx.ModelProto) -> tuple[Port, ...]:
    """The model's declared inputs. Those of float16 and of integers are accepted too."""
    return declared_ports(proto.graph, _PRECISIONS)


@dataclass(frozen=True, eq=False)
class Output:
    """What one run of a model gives, and how its labels are read."""

    values: np.ndarray  # [channel, z, y, x], the model's real output
    threshold: float | None  # for one channel or for regions; None if the values are the labels themselves
    regions: bool
    scores: np.ndarray | None  # [channel, z, y, x]: the values, or what an ArgMax made them from; None if neither

    @property
    def channels(self) -> int:
        """The number of score channels; 0 if the model shows no scores."""
        return 0 if self.scores is None else len(self.scores)

    def labels(self) -> np.ndarray:
        return labels_of(self.values, self.threshold, self.regions)

    def broken(self) -> np.ndarray:
        """A mask of the voxels whose label means nothing, since their best score is NaN or infinite.

        A score of minus infinity only rules its class or region out.
        """
        if self.scores is None:
            return np.zeros(self.values.shape[1:], bool)
        best = self.scores.max(0)  # which is NaN if any is
        return ~(best < np.inf) if self.regions or self.channels == 1 else ~np.isfinite(best)

    def margins(self, expected: np.ndarray) -> np.ndarray:
        """How far each voxel is from losing its expected label: below 0 if it has. Without scores, 1 or -1."""
        if self.scores is None:
            return np.where(self.labels() == expected, np.float32(1), np.float32(-1))
        if self.regions or self.channels == 1:
            least = np.full(expected.shape, np.inf, np.float32)
            for bit, score in enumerate(self.scores):
                above = score - (self.threshold or 0.0)
                np.minimum(least, np.where(expected >> bit & 1, above, -above), out=least)
            return least
        own, rival = np.full((2, *expected.shape), -np.inf, np.float32)
        for label, score in enumerate(self.scores):
            np.copyto(own, score, where=(is_own := expected == label))
            np.maximum(rival, score, out=rival, where=~is_own)
        return own - rival


class BlackBox:
    """Runs any ONNX segmentation model in onnxruntime, and reads its labels and scores. It can be pickled.

    Each run takes one thread, since a sum that threads share is rounded by how many they are. Several threads may call
    `run` at once, after a first run has settled which output is read.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        output: str | None = None,
        labels: LabelRule | None = None,
        cuda: bool = False,
        settled: bool = False,  # has the meaning that it has for `Model`
    ) -> None:
        self.settled = settled
        self.proto = proto
        self.output = output
        self.labels = labels
        self.cuda = cuda
        self.ports = ports_of(proto)
        outputs = list(dict.fromkeys(declared.name for declared in proto.graph.output))
        if output and output not in outputs:
            raise ModelError(f"the model has no output {output!r}; it has {', '.join(map(repr, outputs))}")
        self._outputs = [output] if output else outputs
        self.endings = [Ending.of(proto.graph, name, self.ports[0]) for name in self._outputs]
        # Whether onnxruntime keeps its arena between runs, which is faster but larger; set it before the first run.
        self.keeps_memory = False
        self.gpu_bytes = 4e9  # the most GPU memory that the session may take; set it before the first run

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    @cached_property
    def session(self) -> Session:
        return Session(self.proto, self._tensors, 1, self.keeps_memory, self.cuda and has_cuda(), self.gpu_bytes)

    @property
    def _tensors(self) -> list[str]:
        return [name for ending in self.endings for name in (ending.tensor, ending.scores) if name]

    def run(self, image: np.ndarray, switch: RunOptions | None = None) -> Output:
        """The model's output for a `[channel, z, y, x]` image. Of several outputs, it is the one with most voxels."""
        tensors = self.session.run(self._tensors, self._feed(image), switch)
        if len(self.endings) > 1:
            endings = dict(zip(self._outputs, self.endings, strict=True))
            voxels = {name: self._voxels(ending, tensors, image) for name, ending in endings.items()}
            self._outputs = [finest_output(voxels, self.settled)]
            self.endings = [endings[self._outputs[0]]]
        (ending,) = self.endings
        values = self._arranged(ending, tensors, image)
        if ending.scores or (len(values) == 1 and values.dtype.kind in "iu"):
            return self._of_labels(ending, values, tensors)
        if regions := self.labels == "regions" and len(values) > 1:
            check_regions(ending.head if ending.picks_one else None, len(values))
        if not self.settled:
            check_rule(self.proto, self._outputs[0], self.ports[0], values.shape, self.labels)
            self.settled = True
        values = _as_real(values)
        return Output(values, 0.5 * ending.is_sigmoid, regions, values)

    def _of_labels(self, ending: Ending, values: np.ndarray, tensors: dict[str, np.ndarray]) -> Output:
        if self.labels == "regions":
            check_regions(ending.head, 1)
        if len(values) > 1 or not 0 <= values.min() <= values.max() < 2**15:
            raise ModelError(f"the output {ending.tensor!r} is not one label from 0 to 32,767 for each voxel")
        scores = ending.classes_first(_as_real(tensors[ending.scores]), values.shape[1:]) if ending.scores else None
        return Output(values, None, False, scores)

    def _feed(self, image: np.ndarray) -> dict[str, np.ndarray]:
        with np.errstate(over="ignore"):
            feed = ModelInputs.of_image(self.ports, four(image.shape)).feed(image)
            for declared in self.proto.graph.input:
                if declared.name in feed:
                    kind = helper.tensor_dtype_to_np_dtype(declared.type.tensor_type.elem_type)
                    feed[declared.name] = _stored_as(feed[declared.name], kind)
        return feed

    def _arranged(self, ending: Ending, tensors: dict[str, np.ndarray], image: np.ndarray) -> np.ndarray:
        array = tensors[ending.tensor]
        if not (isinstance(array, np.ndarray) and array.dtype.kind in "buif" and array.size):
            raise ModelError(f"the output {ending.tensor!r} is not a tensor of numbers")
        return ending.arranged(array, image.shape[1:], len(self.ports[0].dims))

    def _voxels(self, ending: Ending, tensors: dict[str, np.ndarray], image: np.ndarray) -> int:
        try:
            return prod(self._arranged(ending, tensors, image).shape[1:])
        except ModelError:  # this output is a side output
            return 0


def _as_real(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == np.float64 else array.astype(np.float32, copy=False)


def _stored_as(values: np.ndarray, kind: np.dtype) -> np.ndarray:
    """The values in an input's own type. For an integer type they are rounded and saturate, as a scanner's would."""
    if kind.kind in "iu":
        values = np.rint(values, dtype=np.float64).clip(np.iinfo(kind).min, min(np.iinfo(kind).max, 2**53))
    return values.astype(kind, copy=False)
