"""Networks that are run on one window at a time: torch modules, and ONNX models or the user's own code."""

import copy
import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops.building.variable import four
from onnx_ops.inference.peak_memory import peak_memory
from onnx_ops.inference.sliding import check_blendable
from onnx_ops.lowering.ports import ModelInputs
from unet_star.errors import InputError
from unet_star.files.pipelines.networks import SMALL_WINDOWS, least_window, one_thread
from unet_star.files.pipelines.pipeline import blaming
from unet_star.options import Options
from unet_star.study.segmenter.cores import ParallelMap

BATCH_VOXELS = 2**18  # the most voxels in one CPU batch of a window's mirrored copies
SLABBED_VOXELS = 2**18  # from this window size on, threads share one window's slabs instead of taking a window each
TIMED_WINDOWS = SMALL_WINDOWS[2:]  # in smaller windows, reading the weights outweighs the convolutions
MODEL_COPIES = 5  # copies of an ONNX model in memory: the message, its bytes, and onnxruntime's while it loads
LARGEST_GPU_BATCH = 16
# The peak memory of one inference, as a multiple of its largest tensor
ALIVE_IN_SLABS = 4.5
ALIVE_IN_TORCH = 8


@dataclass(frozen=True)
class InferenceSize:
    """The number of classes and the memory use of one inference."""

    classes: int
    peak: float  # bytes
    values: float = 0  # the number of values in all its tensors; 0 if that is unknown


class WindowNetwork(ABC):
    """A network that is run on sliding windows. Threads may call it at once. Shapes are `[channel, z, y, x]`."""

    is_mask = False  # whether its outputs so far were masks, which are cut at 0
    windows_at_once = 1
    weight_bytes: float = 0

    @abstractmethod
    def run(
        self, images: Sequence[np.ndarray], switch: RunOptions | None, parallel_map: ParallelMap
    ) -> Iterator[np.ndarray]:
        """The scores of each image, which the caller may overwrite. `parallel_map` may use other threads."""

    @abstractmethod
    def inference_size(self, shape: tuple[int, ...]) -> InferenceSize: ...

    @abstractmethod
    def seconds(self, shape: tuple[int, ...]) -> float:
        """The estimated seconds of one inference on one core. Measuring takes a few seconds at most."""

    def uses_all_cores(self, shape: tuple[int, ...]) -> bool:
        """Whether one inference can keep several cores busy."""
        return False

    def _clock(self) -> float:
        return time.thread_time()

    def _timed(self, shape: tuple[int, ...], copies: int = 1) -> float:
        """The seconds for one random input, as the best of up to three runs, since a first run also prepares
        kernels."""
        images = list(np.random.default_rng(0).standard_normal((copies, *shape), np.float32))
        times: list[float] = []
        while len(times) < 3 and sum(times) < 1:
            start = self._clock()
            list(self.run(images, None, map))
            times.append(self._clock() - start)
        return min(times) / copies


class BoxNetwork(WindowNetwork):
    """An ONNX model that onnxruntime runs on each window, through a `BlackBox`."""

    def __init__(self, box: Any) -> None:
        self.box = box
        self.weight_bytes = MODEL_COPIES * box.proto.ByteSize() if hasattr(box, "proto") else 0
        self._seconds: dict[tuple[int, ...], float] = {}

    def run(
        self, images: Sequence[np.ndarray], switch: RunOptions | None, parallel_map: ParallelMap
    ) -> Iterator[np.ndarray]:
        for image in images:
            output = self.box.run(image, switch)
            check_blendable(output.threshold is None, output.values.shape[1:], image.shape[1:])
            self.is_mask = output.regions or len(output.values) == 1
            yield output.values - (output.threshold if self.is_mask else 0)

    def inference_size(self, shape: tuple[int, ...]) -> InferenceSize:
        one = peak_memory(self.box.proto, ModelInputs.of_image(self.box.ports, four(shape)))
        return InferenceSize(max(round(one.output / 4 / math.prod(shape[1:])), 1), one.peak)

    def seconds(self, shape: tuple[int, ...]) -> float:
        if shape not in self._seconds:
            _ = self.box.session  # load the session first, so that loading is not timed
            self._seconds[shape] = self._timed(shape)
        return self._seconds[shape]


class ModuleNetwork(BoxNetwork):
    """The user's own torch module, as a `ModulePredictor`. It may not be thread-safe, so a lock guards it."""

    def __init__(self, box: Any) -> None:
        super().__init__(box)
        self._turn = threading.Lock()
        self._tried: dict[tuple[int, ...], tuple[int, float]] = {}

    def run(
        self, images: Sequence[np.ndarray], switch: RunOptions | None, parallel_map: ParallelMap
    ) -> Iterator[np.ndarray]:
        with self._turn:
            return iter(list(super().run(images, switch, parallel_map)))

    def inference_size(self, shape: tuple[int, ...]) -> InferenceSize:
        """The size of one inference, counting only its input and output, since the module's own memory is unknown."""
        classes = self._trial(shape)[0]
        return InferenceSize(classes, 4 * (shape[0] + classes) * math.prod(shape[1:]))

    def seconds(self, shape: tuple[int, ...]) -> float:
        return self._trial(shape)[1]

    def _trial(self, shape: tuple[int, ...]) -> tuple[int, float]:
        """The number of classes and the seconds of one run on zeros. This run does not decide how outputs are read."""
        if shape not in self._tried:
            start = time.perf_counter()
            self._tried[shape] = len(self.box.values(np.zeros(shape, np.float32))), time.perf_counter() - start
        return self._tried[shape]


class TorchNetwork(WindowNetwork):
    """A pipeline's module on the CPU. A 2D one sees the slices across the axis `flat`."""

    def __init__(self, module: Any, flat: int | None) -> None:
        from unet_star.study.segmenter.slabs import in_slabs

        self.module = module
        self.flat = flat
        self.weight_bytes = sum(weight.nbytes for weight in module.parameters())
        self._fast = in_slabs(module)
        self._footprints: dict[tuple[int, ...], InferenceSize] = {}
        self._seconds: dict[tuple[int, ...], float] = {}

    def run(
        self, images: Sequence[np.ndarray], switch: RunOptions | None, parallel_map: ParallelMap
    ) -> Iterator[np.ndarray]:
        count = self._batch_size(images[0].shape)
        for start in range(0, len(images), count):
            if switch and switch.terminate:
                raise InterruptedError("the run was ended")
            batch = np.stack(images[start : start + count])
            with blaming("the network"):
                scores = self._scores(batch if self.flat is None else batch.squeeze(self.flat + 2), parallel_map)
            scores = scores if self.flat is None else np.expand_dims(scores, self.flat + 2)
            check_blendable(False, scores.shape[2:], batch.shape[2:])
            yield from scores
            del scores

    def _batch_size(self, shape: tuple[int, ...]) -> int:
        return max(BATCH_VOXELS // math.prod(shape[1:]), 1)

    def _scores(self, batch: np.ndarray, parallel_map: ParallelMap) -> np.ndarray:
        import torch

        from onnx_ops.precision import all_digits
        from unet_star.study.segmenter.slabs import slabs_run_by

        def on_one_thread(function: Callable[[Any], Any], items: Any) -> Any:
            return parallel_map(one_thread()(function), items)

        with one_thread(), all_digits(), slabs_run_by(on_one_thread):
            return _only(self._fast(torch.from_numpy(batch))).numpy()

    def uses_all_cores(self, shape: tuple[int, ...]) -> bool:
        return self._fast is not self.module and math.prod(shape[1:]) >= SLABBED_VOXELS

    def inference_size(self, shape: tuple[int, ...]) -> InferenceSize:
        """Estimate the size of one inference by scaling up the tensors of a smaller window."""
        if shape not in self._footprints:
            small = self._smaller(shape, SMALL_WINDOWS)
            classes, sizes = self._tensor_sizes(small)
            scale = math.prod(shape) / math.prod(small)
            alive = ALIVE_IN_TORCH if self._fast is self.module else ALIVE_IN_SLABS
            peak = 4 * scale * self._batch_size(shape) * (alive * max(sizes[:-1], default=0) + sizes[-1])
            self._footprints[shape] = InferenceSize(classes, peak, scale * sum(sizes))
        return self._footprints[shape]

    def _tensor_sizes(self, shape: tuple[int, ...]) -> tuple[int, list[int]]:
        """Run the module on zeros, and return the number of classes and the number of values in each layer's output."""
        import torch

        sizes: list[int] = []
        watched = copy.deepcopy(self.module, {id(weight): weight for weight in self.module.parameters()})
        for layer in watched.modules():
            if not any(layer.children()):
                layer.register_forward_hook(lambda _, __, out: sizes.append(out.numel() if torch.is_tensor(out) else 0))
        with blaming("the network"), one_thread():
            scores = _only(watched(torch.zeros(1, shape[0], *self._seen(shape))))
        return scores.shape[1], sizes

    def seconds(self, shape: tuple[int, ...]) -> float:
        if shape not in self._seconds:
            small = self._smaller(shape, TIMED_WINDOWS)
            self._seconds[shape] = (
                self._timed(small, min(self._batch_size(small), 4)) * math.prod(shape) / math.prod(small)
            )
        return self._seconds[shape]

    def _seen(self, shape: tuple[int, ...]) -> list[int]:
        return [length for axis, length in enumerate(shape[1:]) if axis != self.flat]

    def _smaller(self, shape: tuple[int, ...], sizes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        if self.flat is not None:  # a slice is small anyway
            return shape
        return shape[0], *least_window(self._fast, shape[0], shape[1:], sizes)


class CudaNetwork(TorchNetwork):
    """A pipeline's module on a GPU, in float32. All batches have one size, so that cuDNN treats every window alike."""

    def __init__(self, module: Any, flat: int | None, shape: tuple[int, ...], options: Options) -> None:
        from unet_star.execution.device import started_card

        super().__init__(module, flat)
        started_card()
        self._fast = module
        one = self.inference_size(shape).peak
        self.windows_at_once = int(np.clip(options.memory * 1e9 // one, 1, LARGEST_GPU_BATCH))
        self._on_card = copy.deepcopy(module).to("cuda")
        self._turn = threading.Lock()

    def _batch_size(self, shape: tuple[int, ...]) -> int:
        return self.windows_at_once

    def _scores(self, batch: np.ndarray, parallel_map: ParallelMap) -> np.ndarray:
        import torch

        from onnx_ops.precision import all_digits

        whole = np.resize(batch, (self.windows_at_once, *batch.shape[1:]))
        with self._turn, all_digits("cuda"):
            # A real run needs no bound on rounding, and without cuDNN a window takes gigabytes.
            torch.backends.cudnn.enabled = True
            return _only(self._on_card(torch.from_numpy(whole).to("cuda")))[: len(batch)].cpu().numpy()

    def uses_all_cores(self, shape: tuple[int, ...]) -> bool:
        return True

    def _clock(self) -> float:
        return time.perf_counter()


def _only(output: Any) -> Any:
    if isinstance(output, list | tuple) and len(output) != 1:
        raise InputError(f"it has {len(output)} outputs, and the pipeline takes one")
    return output[0] if isinstance(output, list | tuple) else output
