"""An ONNX model, which is lowered to a network for each use and input size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any, get_args

import numpy as np
import onnx

from onnx_ops.building.variable import four
from onnx_ops.crops.receptive_field import receptive_field
from onnx_ops.crops.sizes import nearest_size
from onnx_ops.crops.twin import has_same_layers, is_large, twin_of
from onnx_ops.errors import ModelError, SizeError
from onnx_ops.idioms.counter import Counter, find_tail
from onnx_ops.labelling.ambiguity import check_rule, finest_output, with_threshold
from onnx_ops.labelling.outputs import HEAD_FOLLOWS, LabelRule, end_at_outputs, end_at_scores, output_voxels
from onnx_ops.layers import Shape
from onnx_ops.lowering.lowerer import Lowerer
from onnx_ops.lowering.ports import ModelInputs, Port, declared_ports
from onnx_ops.network import Network, NetworkSource
from onnx_ops.proto.nodes import attributes_of
from onnx_ops.proto.runtime import Session

# A model with dynamic axes is checked at the first of these lengths that it takes.
CHECKED_LENGTHS = (16, 32, 48, 64, 96, 128)


def checked_rule(labels: LabelRule | None) -> LabelRule | None:
    """`labels` unchanged, or a `ModelError` if it names no label rule."""
    if labels not in (None, *get_args(LabelRule)):
        raise ModelError(f"labels must be {' or '.join(get_args(LabelRule))}, not {labels!r}")
    return labels


class Model:
    """An ONNX model with the rule by which its output gives labels. It can be pickled.

    `output` names the output to segment by; the default is the one with most voxels.

    With `labels="regions"` each of its channels is a mask of its own; otherwise the largest channel is the label.
    `segmenter` refuses an output that these leave ambiguous, unless the model is `settled`: its labels were accepted
    before, as a stored result's were, or are not asked for.
    """

    threshold: float | None = None  # set only for a torch module; a file's threshold is built into its `proto`

    def __init__(
        self, proto: onnx.ModelProto, output: str | None = None, labels: LabelRule | None = None, settled: bool = False
    ) -> None:
        self.proto = proto
        self.output = output
        self.stated_labels = checked_rule(labels)
        self.settled = settled
        self.ports: tuple[Port, ...] = declared_ports(proto.graph)
        self.outputs = list(dict.fromkeys(declared.name for declared in proto.graph.output))
        self._checked: set[tuple[str, ...]] = set()
        self._twins: dict[tuple[str, Shape], NetworkSource | str] = {}  # a text says why there is no twin
        self._sessions: dict[tuple[frozenset[str], int, bool], Session] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sessions": {}}

    @property
    def labels(self) -> LabelRule:
        """The label rule in force: the stated one, or else that the largest channel wins."""
        return self.stated_labels or "largest"

    def read_as(
        self, output: str | None, labels: LabelRule | None, threshold: float | None = None, settled: bool = False
    ) -> "Model":
        """The same network, segmented by another output, rule or threshold."""
        return Model(with_threshold(self.proto, output, threshold), output, labels, settled or self.settled)

    def with_proto(self, proto: onnx.ModelProto, output: str) -> "Model":
        """A model of a rewritten copy of this one's graph. It takes over the label rule without checking it again."""
        return Model(proto, output, self.labels, settled=True)

    @cached_property
    def precision(self) -> type[np.floating]:
        """The floating-point type whose rounding applies: float64 only if the model computes in nothing narrower."""
        casts = [attributes_of(node).get("to") for node in self.proto.graph.node if node.op_type == "Cast"]
        narrow = onnx.TensorProto.FLOAT in casts or any(port.precision is np.float32 for port in self.ports)
        return np.float32 if narrow else np.float64

    def session(self, tensors: frozenset[str], threads: int, arena: bool) -> Session:
        """A cached onnxruntime session that gives these inner tensors as well as the model's outputs."""
        key = tensors.difference(self.outputs), threads, arena
        if key not in self._sessions:
            self._sessions[key] = Session(self.proto, sorted(key[0]), threads, arena)
        return self._sessions[key]

    def close_sessions(self) -> None:
        """Free the cached sessions, with their copies of the weights and their arenas."""
        self._sessions.clear()

    def segmenter(self, shape: Sequence[int], threads: int = 1, output: str | None = None) -> Network:
        """The model as a network from an image `[channel, z, y, x]` of this shape to scores `[classes, z, y, x]`.

        The first time, its label rule is checked and its graph is compared with onnxruntime.
        """
        image = four(shape)
        output = output or self.output
        if output and output not in self.outputs:
            raise ModelError(f"the model has no output {output!r}; it has {', '.join(map(repr, self.outputs))}")
        try:
            network = self.lowered(image, threads, output)
        except SizeError as error:
            raise self._with_advice(error, image, output) from None
        if network.key not in self._checked:
            self._check_rule(network)
            self._check_cheaply(network)
            self._checked.add(network.key)
        return network

    def lowered(self, image: Shape, threads: int = 1, output: str | None = None) -> Network:
        """The network that `segmenter` gives, but not compared with onnxruntime."""
        return self._segmenter(ModelInputs.of_image(self.ports, image), threads, output or self.output)

    def for_crops(self, network: Network) -> NetworkSource:
        """The model to run on crops of this network's image: itself, or its twin with dynamic axes if it fixes some.

        A `ModelError` says why a model of one fixed size has none. Whole images still run on the model itself.
        """
        image = network.graph.input_shape
        free = self.free_axes(network.graph.input_shape)
        if all(axis in free or image[axis] == 1 for axis in (1, 2, 3)) and free:
            return self
        if not (network.labels and network.exposed[0] in self.outputs):
            raise ModelError("the model takes one fixed size")
        if (key := (network.exposed[0], image)) not in self._twins:
            try:
                self._twins[key] = twin_of(network)
            except ModelError as error:
                self._twins[key] = self if free else f"the model takes one fixed size: {error}"
        if isinstance(found := self._twins[key], str):
            raise ModelError(found)
        return found

    def on_crop(self, network: Network, shape: Sequence[int], threads: int = 1) -> Network:
        """The segmenter `network` at the `shape` of a crop. It is refused if an If takes another branch there."""
        part = self.for_crops(network).segmenter(shape, threads, network.exposed[0])
        if part.branches != network.branches:
            raise ModelError("an If takes another branch on a tile than on the volume; export the model without it")
        return part

    def function(
        self,
        threads: int = 1,
        shapes: Sequence[Sequence[int]] | None = None,
        peel: bool = True,
        is_checked: bool = True,
    ) -> Network:
        """The network from all inputs to all outputs, or to the logits of a final Softmax if `peel` is set.

        `shapes`, one for each input, fixes dynamic axes. Only a Softmax of two classes can do without peeling.
        """
        inputs = ModelInputs.of_shapes(self.ports, shapes)
        lowerer = Lowerer(self.proto, inputs, self.outputs)
        end, taps, head = end_at_outputs(lowerer, self.outputs, peel)
        network = Network(self, lowerer.graph(end), inputs, tuple(taps), threads, head=head)
        return self._check(network) if is_checked else network

    def counter(self, threads: int = 1, shapes: Sequence[Sequence[int]] | None = None) -> Counter | None:
        """The parts of a model whose one output counts correctly labelled pixels; None for any other model."""
        if len(self.outputs) > 1 or not any(node.op_type == "Equal" for node in self.proto.graph.node):
            return None
        inputs = ModelInputs.of_shapes(self.ports, shapes)
        if not (tail := find_tail(Lowerer(self.proto, inputs, self.outputs), self.outputs[0])):
            return None
        also = [tail.mask] if isinstance(tail.mask, str) else []
        counter = Counter(self._check(self._segmenter(inputs, threads, tail.labels, also)), tail.mask)
        counter.check()
        return counter

    def takes(self, image: Shape, output: str | None = None) -> bool:
        """Whether the model's tensors fit each other for an image of this shape."""
        try:
            Lowerer(self.proto, ModelInputs.of_image(self.ports, image), [output] if output else self.outputs)
        except SizeError:
            return False
        return True

    def free_axes(self, image: Shape) -> list[int]:
        """The spatial axes of an image, from 1 to 3, whose length the model's inputs leave open."""
        longer = {axis: four(np.add(image, np.arange(4) == axis)) for axis in (1, 2, 3)}
        return [axis for axis, shape in longer.items() if ModelInputs.accept(self.ports, shape)]

    def _segmenter(self, inputs: ModelInputs, threads: int, output: str | None, also: Sequence[str] = ()) -> Network:
        if not output and len(self.outputs) > 1:
            whole = Lowerer(self.proto, inputs, self.outputs)
            output = finest_output({name: output_voxels(whole, name) for name in self.outputs}, self.settled)
        output = output or self.outputs[0]
        lowerer = Lowerer(self.proto, inputs, [output])
        end, tap, labels = end_at_scores(lowerer, output, self.labels)
        if any(entry.key == HEAD_FOLLOWS for entry in self.proto.metadata_props):
            labels = replace(labels, has_head=True)
        exposed = (output, *also)
        branches = tuple(lowerer.branches)
        return Network(self, lowerer.graph(end), inputs, (tap,), threads, labels, exposed=exposed, branches=branches)

    def _check_rule(self, network: Network) -> None:
        """Refuse a segmenter whose scores could give labels in more than one way."""
        assert network.labels
        if not self.settled and network.labels.threshold is not None:
            scores = network.labels.tap
            check_rule(self.proto, scores.name, self.ports[0], scores.target.stored, self.stated_labels)

    def _check_cheaply(self, network: Network) -> None:
        """Compare the lowering with onnxruntime, at a smaller size if the model or its twin takes one."""
        small = next((one for one in _at_smaller_sizes(self, network) if one.branches == network.branches), network)
        if is_large(small):
            with suppress(ModelError):  # if the twin fails, the model itself is checked
                twin = self.for_crops(network)
                alike = (one for one in _at_smaller_sizes(twin, network) if has_same_layers(network, one))
                if stand_in := next(alike, None):
                    self._check(stand_in)
                    return
        self._check(small)

    def _with_advice(self, error: SizeError, image: Shape, output: str | None) -> SizeError:
        """The size error, extended by the nearest size that the model takes if there is one."""
        free = self.free_axes(image)
        if not (free and (nearest := nearest_size(image, free, lambda shape: self.takes(shape, output)))):
            return error
        given, advised = (" x ".join(map(str, shape[1:])) for shape in (image, nearest))
        return SizeError(f"the model cannot take {given} voxels; the nearest size that it can is {advised} ({error})")

    def _check(self, network: Network) -> Network:
        from onnx_ops.check import check_against_runtime  # imports torch, which is slow

        check_against_runtime(network)
        return network


def _at_smaller_sizes(model: NetworkSource, network: Network) -> Iterator[Network]:
    """The model lowered at sizes below the network's: cubes, then for a large one crops aligned with its stride."""
    image = network.graph.input_shape
    if not model.free_axes(image):
        return
    for is_cube, length in product((True, False) if is_large(network) else (True,), CHECKED_LENGTHS):
        unit = 1 if is_cube else np.array(receptive_field(network.graph).alignment)
        size = four(np.subtract(image, (0, *np.subtract(image[1:], length).clip(0) // unit * unit)))
        if size != image:
            with suppress(SizeError):
                yield model.lowered(size, network.threads, network.exposed[0])
