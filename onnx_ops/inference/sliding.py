"""Sliding-window inference as one ONNX model, so that the deployed procedure can be verified as it is."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from itertools import product
from math import ceil, prod
from typing import Literal

import numpy as np
import onnx

from onnx_ops.errors import ModelError, one_line
from onnx_ops.model import Model
from onnx_ops.network import Network
from onnx_ops.proto.assembly import INPUT, Assembly
from onnx_ops.proto.nodes import opset_of

Blending = Literal["constant", "gaussian", "nnunet"]
Place = tuple[slice, ...]
MOST_WINDOWS = 4096  # in one graph, mirrored ones included
MOST_PLACES = 10**6
OLDEST_OPSET = 11  # the first in which Slice and Pad take inputs
SIGMA = 1 / 8  # the deviation of the Gaussian weights, as a share of the window's length, in both nnU-Net and MONAI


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
    source = in_recent_opset(network.model.proto)
    classes = network.labels.tap.target.stored[0]
    graph = Assembly("sliding_window", source.opset_import, network.inputs.ports[0].precision)
    scores = windows.assemble(graph, INPUT, [partial(_copy, graph, network, graph.include(source, "net/"))])
    if network.labels.threshold:
        scores = graph.node("Sub", scores, graph.constant(np.array(network.labels.threshold)))
    return Model(graph.finish(shape, scores, (classes, *shape[1:]), source.ir_version), labels=network.model.labels)


class Windows:
    """Where the windows of a `[z, y, x]` volume lie, what each of their voxels weighs, and how they are summed."""

    sum_type: type[np.floating] | None = None  # by default that of the network's output

    def __init__(
        self,
        size: Sequence[int],
        window: Sequence[int],
        overlap: float | Sequence[float] | None,
        blending: Blending,
        mirror: Sequence[int],
        sigma: float | Sequence[float] = SIGMA,
    ) -> None:
        overlaps = np.broadcast_to((0.5 if blending == "nnunet" else 0.25) if overlap is None else overlap, 3).tolist()
        _check_settings(window, overlaps, blending, mirror)
        self.size = tuple(size)
        self.window = tuple(window)
        self.blending = blending
        self.sigma = sigma
        self.flips = _flips(mirror)
        self.padded = np.maximum(size, window)
        self.before = (self.padded - size) // 2
        self.inside = tuple(map(slice, self.before, self.before + size))
        self.starts = [window_starts(*axis, blending) for axis in zip(self.padded, window, overlaps, strict=True)]

    @property
    def count(self) -> int:
        """How often one network runs: once for each window and flip."""
        return prod(map(len, self.starts)) * len(self.flips)

    @cached_property
    def places(self) -> list[Place]:
        """The slices of each window in the padded volume, in the order in which the windows are summed."""
        if (count := prod(map(len, self.starts))) > MOST_PLACES:
            raise ModelError(f"{count:,} windows are more than the limit of {MOST_PLACES:,}")
        return [tuple(map(slice, corner, np.add(corner, self.window))) for corner in product(*self.starts)]

    @cached_property
    def weights(self) -> np.ndarray:
        return window_weights(self.window, self.blending, self.sigma)

    @cached_property
    def total(self) -> np.ndarray:
        """The sum of the weights at each voxel of the padded volume."""
        total = np.zeros(self.padded, self.sum_type or float)
        for place in self.places:
            self.add(total[place], self.weights)
        return total

    def against_underflow(self) -> np.ndarray | None:
        """A power of two for each voxel, to scale its terms and weights by so that their sums do not underflow.

        None if no scaling is needed.
        """
        return None

    def add(self, sums: np.ndarray, term: np.ndarray) -> None:
        """Add a window's term to the sums in place. A subclass may round as its toolkit does."""
        sums += term

    def divide(self, sums: np.ndarray, divisor: np.ndarray | int) -> None:
        """Divide the sums in place. A subclass may round as its toolkit does."""
        sums /= divisor

    def assemble(self, graph: Assembly, volume: str, folds: Sequence[Callable[[str], str]]) -> str:
        """Add nodes that blend the mean of the networks `folds` over `volume`, and return the result's name.

        Each window gets nodes of its own, as a proof needs them.
        """
        if self.count > MOST_WINDOWS:
            raise ModelError(f"{self.count} windows are more than the limit of {MOST_WINDOWS}; crop the volume")
        weight = graph.constant(self.weights)
        volume = graph.pad(volume, self.before, self.padded - self.size - self.before)

        def mirrored(window: str, predict: Callable[[str], str]) -> str:
            return graph.mean([graph.flip(predict(graph.flip(window, axes)), axes) for axes in self.flips])

        def blend(corner: tuple[int, ...]) -> str:
            """The sum of the windows that share these first coordinates. Axis by axis, few tensors are volume-sized."""
            if (axis := len(corner)) == 3:
                window = graph.crop(volume, corner, self.window)
                return self._weighted(graph, [mirrored(window, predict) for predict in folds], weight, corner)
            unit = np.arange(3) == axis
            room = self.padded[axis] - self.window[axis]
            parts = (graph.pad(blend((*corner, at)), unit * at, unit * (room - at)) for at in self.starts[axis])
            return reduce(lambda a, b: graph.node("Add", a, b), parts)

        return graph.crop(graph.node("Div", blend(()), graph.constant(self.total)), self.before, self.size)

    def _weighted(self, graph: Assembly, folds: Sequence[str], weight: str, corner: Sequence[int]) -> str:
        return graph.node("Mul", graph.mean(folds) if len(folds) > 1 else folds[0], weight)


def check_blendable(holds_labels: bool, size: Sequence[int], window: Sequence[int]) -> None:
    """Refuse a model whose output on one window cannot be blended, since it holds labels or has another size."""
    if holds_labels:
        raise ModelError("sliding windows blend scores, but the model ends in an ArgMax; export it without that")
    if tuple(size) != tuple(window):
        raise ModelError("sliding windows need a model whose output has the size of its input")


def _flips(mirror: Sequence[int]) -> list[np.ndarray]:
    return [np.compress(chosen, np.array(mirror, int)) for chosen in product((False, True), repeat=len(mirror))]


def window_starts(length: int, size: int, overlap: float, blending: Blending) -> list[int]:
    """Where the windows of `size` start along an axis of `length`, as the toolkit behind `blending` places them."""
    if blending == "nnunet":
        return nnunet_starts(length, size, round(1 - overlap, 12))  # 1 - 0.7 is not the step 0.3 that it stands for
    room = int(length - size)
    interval = max(int(size * (1 - overlap)), 1)
    return [min(start, room) for start in range(0, room + interval, interval)]


def nnunet_starts(length: int, size: int, step: float) -> list[int]:
    """Where nnU-Net starts its windows along an axis: evenly spread, at most `step` of their size apart."""
    room = int(length - size)
    if room > MOST_PLACES * size * step:
        raise ModelError(f"steps of {step:g} of a window give more than the limit of {MOST_PLACES:,} windows")
    steps = ceil(room / (size * step)) if room else 0
    return [round(room / steps * i) for i in range(steps + 1)] if steps else [0]


def window_weights(window: Sequence[int], blending: Blending, sigma: float | Sequence[float] = SIGMA) -> np.ndarray:
    """The weight of each voxel of a window in the blend: all ones, or MONAI's or nnU-Net's Gaussian."""
    if blending == "constant":
        return np.ones(window)
    centres = [size // 2 if blending == "nnunet" else (size - 1) / 2 for size in window]
    axes = zip(window, centres, np.broadcast_to(sigma, 3), strict=True)
    bells = [np.exp(-0.5 * ((np.arange(n) - centre) / (share * n)) ** 2) for n, centre, share in axes]
    weights = np.einsum("z,y,x->zyx", *bells)
    return weights if blending == "nnunet" else weights.clip(min=1e-3)


def _check_settings(window: Sequence[int], overlaps: list[float], blending: str, mirror: Sequence[int]) -> None:
    if len(window) != 3 or min(window) < 1:
        raise ModelError(f"a window is three positive lengths (z, y, x), not {list(window)}")
    if wrong := [overlap for overlap in overlaps if not 0 <= overlap < 1]:
        raise ModelError(f"the overlap must be at least 0 and below 1, not {wrong[0]}")
    if blending not in ("constant", "gaussian", "nnunet"):
        raise ModelError(f"the blending must be constant, gaussian or nnunet, not {blending!r}")
    if len({0, 1, 2}.intersection(mirror)) != len(mirror):
        raise ModelError(f"mirrored axes are 0, 1 or 2, each once, not {list(mirror)}")


def in_recent_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    """The model, converted to `OLDEST_OPSET` if it is older."""
    try:
        return proto if opset_of(proto) >= OLDEST_OPSET else onnx.version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise ModelError(f"sliding windows need opset {OLDEST_OPSET} or later: {one_line(error)}") from None


def _copy(graph: Assembly, network: Network, included: onnx.GraphProto, window: str) -> str:
    """Add one run of the network on `window`, and return the name of its real output as `[1, channel, z, y, x]`."""
    assert network.labels
    inputs = {}
    channel = 0
    number = graph.count
    tap = network.labels.tap
    for port, part in zip(network.inputs.ports, network.inputs.parts, strict=True):
        x = graph.reshape(graph.crop(window, [channel], [part.stored[0]], [1]), [part.shape[a] for a in part.order])
        inputs[f"net/{port.name}"] = graph.node("Transpose", x, perm=np.argsort(part.order).tolist())
        channel += part.stored[0]
    scores = graph.node("Transpose", graph.copy(included, inputs, f"net/{tap.name}", number), perm=tap.target.order)
    return graph.reshape(scores, [1, *tap.target.stored])
