"""A model at one input size: its graph, and onnxruntime's values in the graph's layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Protocol

import numpy as np
import onnx

from onnx_ops.graph import Graph
from onnx_ops.labelling.outputs import Head, LabelRule, Labels, Tap
from onnx_ops.layers import Shape
from onnx_ops.lowering.ports import ModelInputs, Port
from onnx_ops.proto.runtime import Session

LARGE = 2**19  # input elements past which onnxruntime's arena, which never shrinks, would hold too much memory


class NetworkSource(Protocol):
    """What a network needs of the model that it was lowered from: to run it, and to lower it at other sizes.

    `Model` is the implementation, and describes each member.
    """

    proto: onnx.ModelProto
    ports: tuple[Port, ...]
    outputs: list[str]
    output: str | None
    stated_labels: LabelRule | None
    settled: bool

    @property
    def labels(self) -> LabelRule: ...
    @property
    def precision(self) -> type[np.floating]: ...
    def session(self, tensors: frozenset[str], threads: int, arena: bool) -> Session: ...
    def close_sessions(self) -> None: ...
    def free_axes(self, image: Shape) -> list[int]: ...
    def takes(self, image: Shape, output: str | None = None) -> bool: ...
    def lowered(self, image: Shape, threads: int = 1, output: str | None = None) -> "Network": ...
    def segmenter(self, shape: Sequence[int], threads: int = 1, output: str | None = None) -> "Network": ...
    def function(self, threads: int, shapes: Sequence[Sequence[int]] | None, peel: bool) -> "Network": ...
    def on_crop(self, network: "Network", shape: Sequence[int], threads: int = 1) -> "Network": ...
    def for_crops(self, network: "Network") -> "NetworkSource": ...
    def with_proto(self, proto: onnx.ModelProto, output: str) -> "NetworkSource": ...


@dataclass(frozen=True, eq=False)
class Network:
    """A model lowered at one input size: its graph of layers, and the means to run the original in onnxruntime."""

    model: NetworkSource
    graph: Graph
    inputs: ModelInputs
    taps: tuple[Tap, ...]  # joined along the channels, they are the graph's output
    threads: int = 1
    labels: Labels | None = None  # how labels are read, if the graph ends at class scores
    head: Head | None = None  # the final Softmax that was left out, if the graph ends at its logits
    exposed: tuple[str, ...] = ()  # other ONNX tensors that are read, so that one session serves; labels come first
    branches: tuple[bool, ...] = ()  # the branch that each If of a segmenter takes at this size

    @property
    def key(self) -> tuple[str, ...]:
        """The names of the ONNX tensors at which the graph ends, which tell networks of one model apart."""
        return tuple(tap.name for tap in self.taps)

    @property
    def precision(self) -> type[np.floating]:
        return self.model.precision

    @cached_property
    def input_order(self) -> np.ndarray:
        """Where each element of the model's inputs, flattened and joined, lies in the graph's flat input."""
        positions = np.arange(prod(self.inputs.shape)).reshape(self.inputs.shape)
        return np.concatenate([part.ravel() for part in self.inputs.split(positions)])

    @cached_property
    def output_order(self) -> np.ndarray:
        """Where each element of the model's outputs, flattened and joined, lies in the graph's flat output."""
        sizes = [tap.target.size for tap in self.taps]
        end = prod(self.graph.shape(self.graph.output))
        runs = np.split(np.arange(end - sum(sizes), end), np.cumsum(sizes)[:-1])
        return np.concatenate([tap.target.view(run).ravel() for tap, run in zip(self.taps, runs, strict=True)])

    def run(self, image: np.ndarray) -> np.ndarray:
        """onnxruntime's value of the graph's output for one `[channel, z, y, x]` input."""
        return self._graph_output(self.tensors(image, self.key))

    def segment(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels `[z, y, x]` that the model's real output gives an image, and the class scores, from one run."""
        assert self.labels, "only a segmenter has labels"
        tensors = self.tensors(image, [self.labels.tap.name, self.taps[0].name])
        return self.labels.read(tensors), self._graph_output(tensors)

    def outputs(self, image: np.ndarray) -> np.ndarray:
        """The model's real outputs for one input, flattened and joined."""
        return np.concatenate([array.ravel() for array in self.tensors(image, self.model.outputs).values()])

    def tensors(self, image: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
        """onnxruntime's values of the named ONNX tensors for one input, each in its ONNX layout."""
        exposed = frozenset(names).union(self.key, self.exposed)
        session = self.model.session(exposed, self.threads, arena=image.size <= LARGE)
        return session.run(names, self.inputs.feed(image))

    def _graph_output(self, tensors: dict[str, np.ndarray]) -> np.ndarray:
        parts = [tap.read(tensors) for tap in self.taps]
        if self.labels and len(parts[0]) == 1:
            parts.insert(0, np.zeros_like(parts[0]))
        return np.ascontiguousarray(parts[0]) if len(parts) == 1 else np.concatenate(parts)
