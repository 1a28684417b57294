"""The time and memory of a pipeline's run, estimated by running its steps without its networks."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnx_ops.inference.sliding import MOST_WINDOWS, Windows
from unet_star.errors import InputError
from unet_star.files.pipelines.matrices import Matrices
from unet_star.files.pipelines.pipeline import Inference
from unet_star.options import Options
from unet_star.study.segmenter.base import Cost
from unet_star.study.segmenter.blending import can_keep, fingerprints, kept_bytes, needed_places, padded_for
from unet_star.study.segmenter.budget import RUNTIME, TORCH, Budget
from unet_star.study.segmenter.stack import MOST_IN_MEMORY
from unet_star.study.segmenter.window_networks import InferenceSize, TorchNetwork, WindowNetwork

# Bytes for each voxel of the scan
KEPT = 22  # the scan's labels, margins and sample
PREPARED = 12  # one input's steps before the networks
JUDGED = 14  # one input's steps after the networks
MOVED = 16  # more for a motion

SECONDS_PER_SUM = 3e-9  # to add one score of a window to the blend
SECONDS_PER_SCORE = 8e-9  # to resample one score to the scan's grid and label it
PROOF_COPIES = 4  # a proof's memory, as a multiple of one inference's: two bounds in float64
MOST_PROVED_VALUES = 2**35  # the most values in all inferences' tensors, since each pass of a proof computes them all


@dataclass(frozen=True, eq=False)
class Planned:
    """What is needed to estimate the cost of an `Inference`, without its voxels."""

    networks: Sequence[WindowNetwork]
    shape: tuple[int, ...]  # the shape of one window, with its channels
    windows: Windows
    back: Matrices  # the resampling to the scan's grid, in the networks' axis order
    order: tuple[int, ...]
    takes_wanted: bool  # whether windows that a region does not need may be skipped
    fingerprints: list[bytes]  # the hash of each window's voxels
    seconds: float  # the time of the pipeline's steps since the previous inference

    @property
    def inference_size(self) -> InferenceSize:
        return self.networks[0].inference_size(self.shape)

    @property
    def window_bytes(self) -> float:
        """The bytes needed for one window: one inference, and the sum over its mirrored copies."""
        mirrored = (
            4 * self.inference_size.classes * math.prod(self.windows.window) if len(self.windows.flips) > 1 else 0
        )
        return self.inference_size.peak + mirrored

    @property
    def volume_bytes(self) -> float:
        """The bytes needed for the volume: the networks' input, the summed weights, and the summed scores that are in
        memory."""
        voxels = math.prod(self.windows.padded.tolist())
        each = np.dtype(self.windows.sum_type or np.float32).itemsize * voxels
        sums = self.inference_size.classes * each
        return (
            4 * self.shape[0] * voxels
            + 2 * each
            + min(len(self.networks), 2) * (sums if sums <= MOST_IN_MEMORY else each)
        )

    @property
    def shared_bytes(self) -> float:
        """The bytes that all inputs share: the weights, and the clean image's windows if they are cached in memory."""
        kept = kept_bytes(self.windows, len(self.networks), self.inference_size.classes)
        return sum(network.weight_bytes for network in self.networks) + (kept if kept <= MOST_IN_MEMORY else 0)


@dataclass(frozen=True, eq=False)
class _Background:
    """A `Segmentation` that segments nothing."""

    size: tuple[int, ...]
    channels = 2
    regions = False

    def labels(self) -> np.ndarray:
        return np.zeros(self.size, np.uint8)

    def broken(self) -> np.ndarray:
        return np.zeros(self.size, bool)

    def margins(self, expected: np.ndarray) -> np.ndarray:
        return np.ones(self.size, np.float32)


@dataclass(eq=False)
class Planner:
    """A `NetworkRunner` that runs nothing: it records each inference in `planned`, and returns background."""

    networks_for: Callable[[Inference], Sequence[WindowNetwork]]
    planned: list[Planned] = field(default_factory=list)
    _since: float = field(default_factory=time.thread_time)

    def __call__(self, inference: Inference, wanted: np.ndarray | None) -> _Background:
        volume = inference.volume
        windows = inference.windows
        prints = fingerprints(padded_for(windows, volume.turned_values), windows.places)
        seconds = time.thread_time() - self._since
        shape = (volume.channels, *windows.window)
        networks = self.networks_for(inference)
        back = inference.turned_back
        self.planned.append(Planned(networks, shape, windows, back, volume.order, wanted is not None, prints, seconds))
        self._since = time.thread_time()
        return _Background(tuple(map(len, inference.back)))


def budget_of(plan: Sequence[Planned], image: np.ndarray, moves: bool, options: Options) -> tuple[Budget, bool]:
    """The memory budget of a plan, and whether a lone input has room for a window on each core. Refuses what does not
    fit."""
    runtime = RUNTIME + TORCH if isinstance(plan[0].networks[0], TorchNetwork) else RUNTIME
    shared = runtime + sum(one.shared_bytes for one in plan) + image.nbytes + KEPT * image[0].size
    window = max(one.window_bytes for one in plan)
    volumes = sum(one.volume_bytes for one in plan)
    stages = PREPARED * image.size, volumes + window, volumes + (JUDGED + MOVED * moves) * image[0].size
    budget = Budget(options.memory * 1e9, shared, image.nbytes + max(stages), 0)
    if not budget.draws_at_once:
        raise budget.refusal("")
    return budget, budget.memory - shared - budget.per_worker >= options.workers * window


def cost_of(
    clean: Sequence[Planned], changed: Sequence[Planned] | None, wanted: np.ndarray | None, budget: Budget
) -> Cost:
    """Estimate the cost of an input whose plan is `changed`; with None, of an input that changes every window."""
    windows = inferences = 0
    seconds = 0.0
    for before, planned in zip(clean, changed or clean, strict=True):
        folds = len(planned.networks)
        classes = planned.inference_size.classes
        region = wanted.transpose(planned.order) if wanted is not None and planned.takes_wanted else None
        needed = needed_places(planned.windows, planned.back, region)
        is_kept = can_keep(before.windows, kept_bytes(before.windows, folds, classes))
        known = set(before.fingerprints) if changed and is_kept else set()
        count = sum(planned.fingerprints[number] not in known for number in needed)
        runs = count * len(planned.windows.flips) * folds
        windows += count
        inferences += runs
        seconds += planned.seconds + runs * planned.networks[0].seconds(planned.shape)
        seconds += SECONDS_PER_SUM * classes * folds * len(needed) * math.prod(planned.windows.window)
        seconds += SECONDS_PER_SCORE * classes * math.prod(map(len, planned.back))
    return Cost(windows, inferences, seconds, budget.shared, budget.per_worker, budget.draws_at_once)


def check_provable_size(planned: Planned, options: Options) -> None:
    """Refuse a pipeline that is too large to prove, before building its graph, which has nodes for each inference."""
    runs = planned.windows.count * len(planned.networks)
    window = " x ".join(map(str, planned.windows.window))
    if runs > MOST_WINDOWS or runs * planned.inference_size.values > MOST_PROVED_VALUES:
        raise InputError(f"{runs:,} inferences of {window} voxels are too many for a proof; assess takes any number")
    if (needed := PROOF_COPIES * planned.inference_size.peak / 1e9) > options.memory:
        raise InputError(f"a proof for a window of {window} needs more than --memory {needed:.1f}; assess needs less")
