"""nnU-Net's sliding windows, with its float16 weights and sums."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from onnx_ops.inference.sliding import Windows, nnunet_starts, window_weights
from onnx_ops.proto.assembly import Assembly
from onnx_ops.proto.half_sums import weighted_term
from unet_star.files.pipelines.networks import one_thread


class HalfWindows(Windows):
    """Sliding windows with nnU-Net's float16 Gaussian weights and sums. torch does the sums, since NumPy is slow in
    that type."""

    sum_type = np.float16

    def __init__(self, size: Sequence[int], window: Sequence[int], steps: Sequence[float], mirror: Sequence[int]):
        super().__init__(size, window, 0, "nnunet", mirror)
        self.starts = [nnunet_starts(*axis) for axis in zip(self.padded, window, steps, strict=True)]

    @cached_property
    def weights(self) -> np.ndarray:
        weights = (10 * window_weights(self.window, "nnunet")).astype(np.float32).astype(np.float16)
        return weights.clip(min=weights[weights > 0].min()).astype(np.float32)

    def against_underflow(self) -> np.ndarray | None:
        """A factor for each voxel's terms that keeps their float16 sum from underflowing.

        Along the edges of the volume the weights are so small that logits up to 1 apart round to the same sum.
        """
        least = np.finfo(np.float16).smallest_normal
        return np.where(self.total < least, 1 / least, np.float16(1))

    @one_thread()
    def add(self, sums: np.ndarray, term: np.ndarray) -> None:
        import torch

        torch.from_numpy(sums).add_(torch.from_numpy(term))

    @one_thread()
    def divide(self, sums: np.ndarray, divisor: np.ndarray | int) -> None:
        import torch

        torch.from_numpy(sums).div_(torch.as_tensor(divisor))

    def _weighted(self, graph: Assembly, folds: Sequence[str], weight: str, corner: Sequence[int]) -> str:
        return weighted_term(graph, folds, weight, self.starts, corner, self.window, float(self.total.max()))


@lru_cache(2)
def half_windows(size: tuple[int, ...], patch: tuple[int, ...], step: float, mirror: tuple[int, ...]) -> HalfWindows:
    """nnU-Net's sliding windows over a volume, cached. A patch of two axes lies in each slice across the first axis."""
    flat = 3 - len(patch)
    steps = (1.0,) * flat + (step,) * len(patch)
    return HalfWindows(size, (1,) * flat + patch, steps, [axis + flat for axis in mirror])
