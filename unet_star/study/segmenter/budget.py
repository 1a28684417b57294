"""How the memory is spent: how many draws run at once, and whether one needs tiles."""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnx_ops import Model, ModelError
from onnx_ops.building.variable import four
from onnx_ops.crops.tiling import tiling
from onnx_ops.inference.black_box import BlackBox
from onnx_ops.inference.peak_memory import peak_memory
from onnx_ops.lowering.ports import ModelInputs
from unet_star.errors import InputError
from unet_star.study.segmenter.blending import can_keep
from unet_star.study.segmenter.runner import Runner, Tiles
from unet_star.study.segmenter.stack import MOST_IN_MEMORY
from unet_star.study.segmenter.window_networks import MODEL_COPIES

RUNTIME = 0.25e9  # bytes that Python, NumPy, SciPy, SimpleITK and onnxruntime take
TORCH = 0.45e9  # bytes that torch takes, which exact tiles need for reading the graph
SMALL_INFERENCE = 5e7  # bytes of an inference, below which onnxruntime keeps its memory arena
LARGE_INFERENCE = 1e9  # bytes of an inference, from which `MOST_REPEATS` applies
# Small tiles are nearly all halo. A large volume is refused if its tiles would cover it more often than this.
MOST_REPEATS = 2.5
LOWERED_COPIES = 6  # further copies of the model, while its graph is read in float64 and checked
# Bytes for each voxel
KEPT = 40  # the sample of all draws, and ranking it
DRAWN = 28  # one draw's image, with its noise or parameters
JUDGED = 24  # comparing one draw's labels with the expected ones
MOVED = 16  # more for a motion


@dataclass(frozen=True)
class Budget:
    """The memory that real runs need, and how many fit at once.

    Tiles never depend on the number of workers, so the result cannot.
    """

    memory: float  # the limit, in bytes like the next three fields
    shared: float  # memory that is needed once, however many draws run
    draw: float  # memory for each running draw, beside its inference
    inference: float
    keeps_windows: bool = False  # whether the clean image's windows are cached, so that only changed ones run again

    @classmethod
    def of(cls, runner: Runner, image: np.ndarray, moves: bool, gigabytes: float) -> "Budget":
        box = runner.box
        windows = runner.windows
        voxels = image[0].size
        shape = four((len(image), *windows.window) if windows else image.shape)
        one = peak_memory(box.proto, ModelInputs.of_image(box.ports, shape))
        shared = RUNTIME + MODEL_COPIES * box.proto.ByteSize() + image.nbytes + 8 * image.size + KEPT * voxels
        scores = one.output * voxels / math.prod(shape[1:])
        kept = one.output * len(windows.places) if windows else 0
        if windows and scores > MOST_IN_MEMORY:
            scores = 4 * voxels  # the scores are in a file, except for the class that is being summed
        draw = DRAWN * image.size + (JUDGED + MOVED * moves) * voxels + scores
        keeps = windows is not None and can_keep(windows, kept)
        return cls(gigabytes * 1e9, shared + (kept if kept <= MOST_IN_MEMORY else 0), draw, one.peak, keeps)

    @property
    def per_worker(self) -> float:
        return self.draw + self.inference * (1 + self.keeps_memory)

    @property
    def draws_at_once(self) -> int:
        """How many draws fit at once."""
        return int(max(self.memory - self.shared, 0) // self.per_worker)

    @property
    def keeps_memory(self) -> bool:
        """Whether onnxruntime keeps its memory arena. That saves page faults but grows by doubling, so only small runs
        use it."""
        return self.inference < min(SMALL_INFERENCE, (self.memory - self.shared - self.draw) / 2)

    def fitted(self, runner: Runner, shape: tuple[int, ...]) -> tuple["Budget", Runner]:
        """The budget and the runner, switched to tiles if one draw does not fit in memory. Refuses if tiles do not
        help."""
        if self.draws_at_once:
            return self, runner
        room = self.memory - self.shared - self.draw - TORCH
        if runner.windows or room <= LOWERED_COPIES * runner.box.proto.ByteSize():
            raise self.refusal(f", or {'a smaller' if runner.windows else 'a'} --window, or a smaller volume")
        box, tiles = self._tiles(runner, shape, room / self.inference)
        largest = max(math.prod(span.stop - span.start for span in crop) for crop, _, _ in tiles.places)
        tiled = replace(self, shared=self.shared + TORCH, inference=self.inference * largest / math.prod(shape[1:]))
        if not tiled.draws_at_once:
            raise min(self, tiled, key=Budget._needed).refusal(", even in tiles")
        return tiled, replace(runner, box=box, tiles=tiles)

    def _tiles(self, runner: Runner, shape: tuple[int, ...], share: float) -> tuple[BlackBox, Tiles]:
        """The model for crops, and exact tiles of about this `share` of the volume. Refuses if there are none."""
        from unet_star.tiling.tiles import Tiling, shape_of, window_of

        box = runner.box
        try:
            model = Model(box.proto, box.output, box.labels, box.settled)
            network = model.lowered(four(shape))  # unchecked, since a check might run the whole volume
            if (field := tiling(network)).obstacles:
                raise ModelError(field.obstacles[0])
        except ModelError as error:
            raise self.refusal(f", or a --window, since the volume cannot be tiled exactly: {error}") from None
        output = network.graph.shape(network.graph.output)
        while True:
            cover = Tiling(field, shape[1:]).cover(window_of(output), share * math.prod(shape[1:]))
            repeats = sum(math.prod(shape_of(tile.crop)) for tile in cover) / math.prod(shape[1:])
            if repeats <= MOST_REPEATS or self.inference < LARGE_INFERENCE:
                break
            share *= 1.25
        for size in {shape_of(tile.crop) for tile in cover} if network.branches else ():
            network.model.on_crop(network, (shape[0], *size))  # refuses a tile that would be another network
        on_crops = BlackBox(network.model.for_crops(network).proto, box.output, box.labels, box.cuda, box.settled)
        return on_crops, Tiles(output[1:], [(tile.crop, tile.core, tile.inner) for tile in cover])

    def _needed(self) -> float:
        return self.shared + self.per_worker

    def refusal(self, rest: str) -> InputError:
        """The error that names the --memory that one draw needs, followed by the text `rest`."""
        return InputError(f"one draw needs --memory {math.ceil(self._needed() / 1e8) / 10:g}{rest}")
