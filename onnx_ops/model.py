"""An ONNX model, which is lowered to a network for each use and input size."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx_ops.errors import ModelError, SizeError
from onnx_ops.layers import Shape
from onnx_ops.loading import parse_proto, read_proto
from onnx_ops.lowering.registry import attributes_of
from onnx_ops.lowering.variable import Variable, four
from onnx_ops.lowering.walker import Walk
from onnx_ops.network import Network
from onnx_ops.outputs import end_at_outputs, end_at_scores
from onnx_ops.ports import Inputs, Port, declared_ports
from onnx_ops.runtime import Session

CHECKED_LENGTHS = (16, 32, 48, 64, 96, 128)  # a model with dynamic axes is checked at the first that it takes


class Model:
    """Picklable. `output` names the one to segment by; the default is the first of the largest."""

    def __init__(self, proto: onnx.ModelProto, output: str | None = None) -> None:
        self.proto, self.output = proto, output
        self.ports: tuple[Port, ...] = declared_ports(proto.graph)
        self.outputs = [declared.name for declared in proto.graph.output]
        if output is not None and output not in self.outputs:
            raise ModelError(f"the model has no output {output!r}; it has {', '.join(map(repr, self.outputs))}")
        self._checked: set[tuple[str, ...]] = set()
        self._sessions: dict[tuple[frozenset[str], int, bool], Session] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    @cached_property
    def precision(self) -> type[np.floating]:
        """float64 only if the model computes in nothing less."""
        casts = [attributes_of(node).get("to") for node in self.proto.graph.node if node.op_type == "Cast"]
        narrow = onnx.TensorProto.FLOAT in casts or any(port.precision is np.float32 for port in self.ports)
        return np.float32 if narrow else np.float64

    def session(self, tensors: frozenset[str], threads: int, arena: bool) -> Session:
        key = tensors.difference(self.outputs), threads, arena
        if key not in self._sessions:
            self._sessions[key] = Session(self.proto, sorted(key[0]), threads, arena)
        return self._sessions[key]

    def segmenter(self, shape: Sequence[int], threads: int = 1, output: str | None = None) -> Network:
        """The network from an image `[channel, z, y, x]` to class scores `[classes, z, y, x]`."""
        image = four(shape)

        def lower(shape: Shape) -> Network:
            return self._segmenter(Inputs.of_image(self.ports, shape), threads, output or self.output)

        network = lower(image)
        self._check(network, lower)
        return network

    def function(self, threads: int = 1, shapes: Sequence[Sequence[int]] | None = None) -> Network:
        """The network from all inputs to all outputs. `shapes`, one for each input, fixes dynamic axes."""
        inputs = Inputs.of_shapes(self.ports, shapes)
        walk = Walk(self.proto, inputs, self.outputs)
        end, taps, head = end_at_outputs(walk, self.outputs)
        network = Network(self, walk.graph(end), inputs, tuple(taps), threads, head=head)
        self._check(network)
        return network

    def _segmenter(self, inputs: Inputs, threads: int, output: str | None) -> Network:
        walk = Walk(self.proto, inputs, [output] if output else self.outputs)
        end, tap, labels = end_at_scores(walk, output or max(self.outputs, key=lambda name: _voxels(walk, name)))
        return Network(self, walk.graph(end), inputs, (tap,), threads, labels)

    def _check(self, network: Network, lower: Callable[[Shape], Network] | None = None) -> None:
        key = tuple(tap.name for tap in network.taps)
        if key in self._checked:
            return
        from onnx_ops.check import check_against_runtime  # imports torch, which is slow

        channels, *lengths = network.graph.input_shape
        for limit in CHECKED_LENGTHS:
            if lower and limit < max(lengths):
                try:
                    network = lower(four((channels, *(min(length, limit) for length in lengths))))
                    break
                except SizeError:
                    continue
        check_against_runtime(network)
        self._checked.add(key)


def _voxels(walk: Walk, output: str) -> int:
    value = walk.values.get(output)
    return prod(value.stored[1:]) if isinstance(value, Variable) else 0


def load_model(source: Any, output: str | None = None) -> Model:
    """From a path (`.onnx` or `.onnx.gz`), bytes or a `ModelProto`."""
    if isinstance(source, Model):
        return source if output is None else Model(source.proto, output)
    if isinstance(source, str | os.PathLike):
        return Model(read_proto(Path(source)), output)
    if isinstance(source, bytes | onnx.ModelProto):
        return Model(parse_proto(source if isinstance(source, bytes) else source.SerializeToString()), output)
    raise ModelError(
        f"a model must be a path, bytes, an ONNX ModelProto or a torch module, not {type(source).__name__}"
    )
