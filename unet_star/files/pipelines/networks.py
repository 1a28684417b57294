"""A pipeline's torch networks: built within limits, tried on a small window, and exported for a proof."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnx_ops import Model
from onnx_ops.inference.sliding import Windows, check_blendable
from onnx_ops.proto.runtime import Session
from unet_star.errors import InputError
from unet_star.files.pipelines.volume import PipelineImage

SMALL_WINDOWS = (32, 32, 32), (64, 32, 32), (64, 64, 64), (128, 64, 64)
LARGEST_SIZE = 2**13  # the limit on any whole number among a network's arguments
MOST_LAYERS = 5000
MOST_WEIGHTS = 3 * 10**8  # the limit on a network's weights, unless their file has more bytes than this


def built_within_limits(kind: Callable[..., Any], arguments: dict[str, Any], stored_bytes: int) -> Any:
    """Build a network from arguments that a file states, and refuse early one with too many layers or weights."""
    for name, value in arguments.items():
        if any(abs(size) > LARGEST_SIZE for size in _whole_numbers(value)):
            raise InputError(f"{name} is too large; a network's sizes are at most {LARGEST_SIZE:,}")
    with _counting(max(MOST_WEIGHTS, stored_bytes)):
        return kind(**arguments).eval().requires_grad_(False)


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, int):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _whole_numbers(item)


@contextmanager
def _counting(most_weights: int) -> Iterator[None]:
    """A context that refuses a network as soon as it registers too many layers or weights, before those take any
    memory."""
    from torch.nn.modules import module

    counts = {"layers": 0, "weights": 0}
    builder = threading.get_ident()

    def count(what: str, most: int, _parent: Any, _name: str, added: Any) -> None:
        if threading.get_ident() == builder and added is not None:
            counts[what] += added.numel() if what == "weights" else 1
            if counts[what] > most:
                raise InputError(f"the network would have more than {most:,} {what}")

    with (
        module.register_module_module_registration_hook(partial(count, "layers", MOST_LAYERS)),
        module.register_module_parameter_registration_hook(partial(count, "weights", most_weights)),
    ):
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """A context in which torch uses one thread, since the rounding of a sum depends on how many threads share it."""
    import torch

    before = torch.get_num_threads()
    if before > 1:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if before > 1:
            torch.set_num_threads(before)


@one_thread()
def least_window(
    network: Any, channels: int, window: Sequence[int], sizes: Sequence[Sequence[int]] = SMALL_WINDOWS
) -> Sequence[int]:
    """The first of `sizes`, capped to `window`, that the network accepts, or else `window`. A clinical one is costly to
    try."""
    import torch

    for most in sizes:
        size = list(map(min, window, most))
        if size == list(window):
            break
        try:
            network(torch.zeros(1, channels, *size))
        except (RuntimeError, ValueError, AssertionError):
            continue
        return size
    return window


def exported(network: Any, channels: int, window: Sequence[int]) -> Model:
    """Export a torch module to ONNX for a window of two or three axes. Refuses one with several outputs."""
    from onnx_ops.exporting.torch_model import TorchModel

    model = TorchModel(network).exported((channels, *(1, *window)[-3:]))
    if len(model.outputs) > 1:
        raise InputError(f"the network has {len(model.outputs)} outputs, and the pipeline takes one")
    return model


class Exports:
    """The networks as ONNX graphs. Those of the latest window are kept, since the next scan mostly has the same."""

    def __init__(self, networks: Sequence[Any]) -> None:
        self._networks = networks
        self._latest: dict[tuple[int, ...], list[onnx.ModelProto]] = {}

    def in_windows(self, volume: PipelineImage, windows: Windows, flat: int | None) -> PipelineImage:
        """Add the nodes for the networks' mean, blended over the windows. 2D networks see the slices across the axis
        `flat`."""
        graph = volume.graph
        seen = [length for axis, length in enumerate(windows.window) if axis != flat]
        if (shape := (volume.channels, *seen)) not in self._latest:
            self._latest = {shape: [exported(network, volume.channels, seen).proto for network in self._networks]}
        classes = _classes(self._latest[shape][0], volume.channels, seen)

        def predict(network: onnx.GraphProto, x: str) -> str:
            output = graph.copy(network, {network.input[0].name: graph.reshape(x, [1, *shape])}, network.output[0].name)
            return graph.reshape(output, [1, classes, *windows.window])

        included = [graph.include(model, f"network{number}/") for number, model in enumerate(self._latest[shape])]
        return volume.through(
            partial(windows.assemble, graph, folds=[partial(predict, one) for one in included]), classes
        )


def _classes(model: onnx.ModelProto, channels: int, window: Sequence[int]) -> int:
    _, classes, *size = (dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim)
    if not (classes and all(size)):  # the exporter could not infer them
        feed = {model.graph.input[0].name: np.zeros((1, channels, *window), np.float32)}
        _, classes, *size = Session(model, []).run([name := model.graph.output[0].name], feed)[name].shape
    check_blendable(False, size, window)
    return classes
