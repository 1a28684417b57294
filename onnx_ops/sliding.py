"""Sliding-window inference as one ONNX model, so that the deployed procedure can be verified as it is."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, reduce
from itertools import product
from math import ceil, prod
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnx_ops.errors import ModelError, one_line
from onnx_ops.lowering.registry import opset_of
from onnx_ops.model import Model
from onnx_ops.network import Network

Blending = Literal["constant", "gaussian", "nnunet"]
MOST_WINDOWS = 4096
OLDEST_OPSET = 11  # in which Slice and Pad take inputs
SIGMA = 1 / 8  # of the window's length, in both toolkits


def sliding_window(
    model: Model,
    shape: Sequence[int],
    window: Sequence[int],
    overlap: float | None = None,
    blending: Blending = "constant",
    mirror: Sequence[int] = (),
) -> Model:
    """A model that runs `model` on windows `[z, y, x]` of a volume `[channel, z, y, x]` and blends its outputs.

    `constant` and `gaussian` follow MONAI's `sliding_window_inference`, whose default overlap is 0.25. `nnunet` follows
    nnU-Net's predictor, whose default is 0.5. Each window is averaged over its flips along the `mirror` axes (0 is z).
    A lone Sigmoid channel, or each Sigmoid of a region, ends with 0.5 taken off, so that it is still cut at 0.
    """
    windows = Windows(shape[1:], window, overlap, blending, mirror)
    network = model.segmenter((shape[0], *window))
    assert network.labels
    check_blendable(network.labels.threshold is None, network.labels.tap.target.stored[1:], window)
    if windows.count > MOST_WINDOWS:
        raise ModelError(f"{windows.count} windows are more than the limit of {MOST_WINDOWS}; crop the volume")
    graph, padded, before, starts = _Assembly(network, mirror), windows.padded, windows.before, windows.starts
    weight, volume = graph.constant(windows.weights), graph.pad("image", before, padded - shape[1:] - before)

    def blend(corner: tuple[int, ...]) -> str:
        """The sum of the windows that share these first coordinates. Axis by axis, few tensors are volume-sized."""
        if (axis := len(corner)) == 3:
            return graph.node("Mul", graph.predict(graph.crop(volume, corner, window)), weight)
        unit, room = np.arange(3) == axis, padded[axis] - window[axis]
        parts = (graph.pad(blend((*corner, start)), unit * start, unit * (room - start)) for start in starts[axis])
        return reduce(lambda a, b: graph.node("Add", a, b), parts)

    scores = graph.crop(graph.node("Div", blend(()), graph.constant(windows.total)), before, shape[1:])
    if network.labels.threshold:
        scores = graph.node("Sub", scores, graph.constant(np.array(network.labels.threshold)))
    return graph.finish(scores, shape)


class Windows:
    """Where the windows of a `[z, y, x]` volume lie, and what each of their voxels weighs."""

    def __init__(
        self,
        size: Sequence[int],
        window: Sequence[int],
        overlap: float | None,
        blending: Blending,
        mirror: Sequence[int],
    ) -> None:
        overlap = (0.5 if blending == "nnunet" else 0.25) if overlap is None else overlap
        _check_settings(window, overlap, blending, mirror)
        self.window, self.blending, self.flips = tuple(window), blending, _flips(mirror)
        self.padded = np.maximum(size, window)
        self.before = (self.padded - size) // 2
        self.inside = tuple(map(slice, self.before, self.before + size))
        self.starts = [
            window_starts(n, length, overlap, blending) for n, length in zip(self.padded, window, strict=True)
        ]
        self.count = prod(map(len, self.starts)) * len(self.flips)

    @cached_property
    def weights(self) -> np.ndarray:
        return window_weights(self.window, self.blending)

    @cached_property
    def total(self) -> np.ndarray:
        total = np.zeros(self.padded)
        for place in self._places():
            total[place] += self.weights
        return total

    def blend(self, predict: Callable[[np.ndarray], np.ndarray], image: np.ndarray) -> np.ndarray:
        """What `sliding_window` builds into a graph, done one window at a time. All arrays are `[channel, z, y, x]`."""
        volume, scores = np.zeros((len(image), *self.padded), image.dtype), None
        volume[:, *self.inside] = image
        for place in self._places():
            turned = (np.flip(predict(np.flip(volume[:, *place], axes + 1)), axes + 1) for axes in self.flips)
            mean = reduce(np.add, turned) / len(self.flips)
            scores = np.zeros((len(mean), *self.padded), mean.dtype) if scores is None else scores
            scores[:, *place] += mean * self.weights.astype(mean.dtype)
        assert scores is not None
        scores /= self.total.astype(scores.dtype)
        return scores[:, *self.inside]

    def _places(self) -> Iterator[tuple[slice, ...]]:
        return (tuple(map(slice, corner, np.add(corner, self.window))) for corner in product(*self.starts))


def check_blendable(holds_labels: bool, size: Sequence[int], window: Sequence[int]) -> None:
    """Of a model's output on one window."""
    if holds_labels:
        raise ModelError("sliding windows blend scores, but the model ends in an ArgMax; export it without that")
    if tuple(size) != tuple(window):
        raise ModelError("sliding windows need a model whose output has the size of its input")


def _flips(mirror: Sequence[int]) -> list[np.ndarray]:
    return [np.compress(chosen, np.array(mirror, int)) for chosen in product((False, True), repeat=len(mirror))]


def window_starts(length: int, size: int, overlap: float, blending: Blending) -> list[int]:
    room = int(length - size)
    if blending == "nnunet":
        steps = ceil(room / (size * (1 - overlap)))
        return [round(room / steps * i) for i in range(steps + 1)] if room else [0]
    interval = max(int(size * (1 - overlap)), 1)
    return [min(start, room) for start in range(0, room + interval, interval)]


def window_weights(window: Sequence[int], blending: Blending) -> np.ndarray:
    if blending == "constant":
        return np.ones(window)
    centres = [size // 2 if blending == "nnunet" else (size - 1) / 2 for size in window]
    bells = [
        np.exp(-0.5 * ((np.arange(n) - centre) / (SIGMA * n)) ** 2) for n, centre in zip(window, centres, strict=True)
    ]
    weights = np.einsum("z,y,x->zyx", *bells)
    return weights if blending == "nnunet" else weights.clip(min=1e-3)


def _check_settings(window: Sequence[int], overlap: float, blending: str, mirror: Sequence[int]) -> None:
    if len(window) != 3 or min(window) < 1:
        raise ModelError(f"a window is three positive lengths (z, y, x), not {list(window)}")
    if not 0 <= overlap < 1:
        raise ModelError(f"the overlap must be at least 0 and below 1, not {overlap}")
    if blending not in ("constant", "gaussian", "nnunet"):
        raise ModelError(f"the blending must be constant, gaussian or nnunet, not {blending!r}")
    if len({0, 1, 2}.intersection(mirror)) != len(mirror):
        raise ModelError(f"mirrored axes are 0, 1 or 2, each once, not {list(mirror)}")


class _Assembly:
    """An ONNX graph of `[1, channel, z, y, x]` tensors with copies of one network, which share its weights."""

    def __init__(self, network: Network, mirror: Sequence[int]) -> None:
        self.network, self.mirror, self.source = network, mirror, network.model.proto
        if opset_of(self.source) < OLDEST_OPSET:
            try:
                self.source = onnx.version_converter.convert_version(self.source, OLDEST_OPSET)
            except (RuntimeError, onnx.version_converter.ConvertError) as error:
                raise ModelError(f"sliding windows need opset {OLDEST_OPSET} or later: {one_line(error)}") from None
        self.source = onnx.compose.add_prefix(self.source, "net/")
        self.graph = onnx.GraphProto(name="sliding_window", initializer=self.source.graph.initializer)
        self.precision = network.inputs.ports[0].precision

    def constant(self, value: Any) -> str:
        array, name = np.asarray(value), f"constant{len(self.graph.initializer)}"
        kind = self.precision if array.dtype.kind == "f" else np.int64
        self.graph.initializer.append(numpy_helper.from_array(array.astype(kind), name))
        return name

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"sliding/{kind}{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def pad(self, x: str, before: np.ndarray, after: np.ndarray) -> str:
        return self.node("Pad", x, self.constant([0, 0, *before, 0, 0, *after])) if before.any() or after.any() else x

    def crop(self, x: str, corner: Any, size: Sequence[int], axes: Sequence[int] = (2, 3, 4)) -> str:
        return self.node("Slice", x, *map(self.constant, (corner, np.add(corner, size), axes)))

    def predict(self, window: str) -> str:
        flips = _flips(self.mirror)
        total = self.node("Sum", *(self._flip(self._copy(self._flip(window, axes)), axes) for axes in flips))
        return self.node("Div", total, self.constant(float(len(flips))))

    def finish(self, scores: str, shape: Sequence[int]) -> Model:
        assert self.network.labels
        kind, classes = (
            helper.np_dtype_to_tensor_dtype(np.dtype(self.precision)),
            self.network.labels.tap.target.stored[0],
        )
        self.graph.input.append(helper.make_tensor_value_info("image", kind, [1, *map(int, shape)]))
        self.graph.output.append(helper.make_tensor_value_info(scores, kind, [1, classes, *map(int, shape[1:])]))
        version = max(self.source.ir_version, 4)  # from which weights need not be inputs
        proto = onnx.ModelProto(graph=self.graph, opset_import=self.source.opset_import, ir_version=version)
        return Model(proto, labels=self.network.model.labels)

    def _flip(self, x: str, axes: np.ndarray) -> str:
        ones = np.ones(len(axes), int)
        return self.node("Slice", x, *map(self.constant, (-ones, -ones * 2**62, axes + 2, -ones))) if len(axes) else x

    def _copy(self, window: str) -> str:
        assert self.network.labels
        prefix, channel = f"window{len(self.graph.node)}/", 0
        names = {"": ""} | {tensor.name: tensor.name for tensor in self.source.graph.initializer}
        for port, part in zip(self.network.inputs.ports, self.network.inputs.parts, strict=True):
            x = self.crop(window, [channel], [part.stored[0]], [1])
            x = self.node("Reshape", x, self.constant([part.shape[axis] for axis in part.order]))
            names[f"net/{port.name}"] = self.node("Transpose", x, perm=np.argsort(part.order).tolist())
            channel += part.stored[0]
        for original in self.source.graph.node:
            node = self.graph.node.add()
            node.CopyFrom(original)
            node.name = node.name and prefix + node.name
            node.input[:] = [names.get(name, prefix + name) for name in original.input]
            node.output[:] = [names.get(name, prefix + name) for name in original.output]
        tap = self.network.labels.tap
        scores = self.node("Transpose", names.get(f"net/{tap.name}", f"{prefix}net/{tap.name}"), perm=tap.target.order)
        return self.node("Reshape", scores, self.constant([1, *tap.target.stored]))
