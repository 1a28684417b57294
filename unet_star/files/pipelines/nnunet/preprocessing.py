"""nnU-Net's crop, normalisations and resampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy

from unet_star.errors import InputError
from unet_star.files.pipelines import matrices, statistics
from unet_star.files.pipelines.held import box_above, magnitude
from unet_star.files.pipelines.volume import Matrices, Volume

SCHEMES = (
    "CTNormalization",
    "ZScoreNormalization",
    "NoNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
)
LEAST_DEVIATION = 1e-8
Window = tuple[float, float] | None


def crop_to_nonzero(volume: Volume) -> Matrices:
    box = volume.hold("the box of voxels that are not zero", partial(box_above, 0), magnitude, crop=True)
    if not box.any():
        raise InputError("the scan is zero everywhere")
    spans = zip(volume.size, box[list(volume.order)], strict=True)
    return [matrices.run(length, start, stop - start) for length, (start, stop) in spans]


def nonzero_mask(cropped: Volume) -> np.ndarray:
    return cropped.hold("the mask of voxels that are not zero", _filled, magnitude, crop=True)


def _filled(magnitudes: np.ndarray) -> np.ndarray:
    """A voxel that reaches the crop's face also reaches the scan's, so the crop changes no hole."""
    return scipy.ndimage.binary_fill_holes(magnitudes.any(0))


def normalised(channel: Volume, scheme: str, mask: np.ndarray | None, intensities: Any) -> tuple[Volume, Window]:
    """With the ends of its values, if it clips them."""
    match scheme:
        case "CTNormalization":
            ends = np.array([intensities["percentile_00_5"], intensities["percentile_99_5"]], np.float32)
            mean, deviation = np.float32(intensities["mean"]), np.float32(max(intensities["std"], LEAST_DEVIATION))
            low, high = ((ends - mean) / deviation).tolist()
            return channel.clipped(*ends).by("Sub", mean).by("Div", deviation), (low, high)
        case "ZScoreNormalization":
            return statistics.z_score(channel, mask=mask), None
        case "RescaleTo01Normalization":
            return statistics.stretched(channel, (0, 100), statistics.EACH_CHANNEL, scheme), (0, 1)
        case "RGBTo01Normalization":
            return channel.by("Div", 255), None
    return channel, None


@dataclass(frozen=True)
class Resampling:
    """The arguments of `resample_data_or_seg_to_shape`."""

    is_seg: bool = False
    order: int = 3
    order_z: int = 0
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: float = 3

    @classmethod
    def of(cls, configuration: dict[str, Any], name: str) -> "Resampling":
        if (function := configuration[name]) != "resample_data_or_seg_to_shape":
            raise InputError(f"the resampling {function} is not supported")
        if (found := cls(**configuration[f"{name}_kwargs"])).is_seg:
            raise InputError(f"{name} with is_seg is not supported")
        return found

    def separate_axis(self, spacing: Sequence[float], target: Sequence[float]) -> int | None:
        """The one coarsest axis of an anisotropic grid."""
        grids = [one for one in (spacing, target) if max(one) / min(one) > self.separate_z_anisotropy_threshold]
        grids = grids if self.force_separate_z is None else [spacing] * self.force_separate_z
        coarsest = np.flatnonzero(np.equal(grids[0], max(grids[0]))).tolist() if grids else []
        return coarsest[0] if len(coarsest) == 1 else None

    def stages(self, size: Sequence[int], new: Sequence[int], apart: int | None) -> tuple[Matrices, Matrices]:
        """scikit-image's step, on the volume or on each slice, and then the step across the slices."""
        within = [matrices.zoomed(n, n if axis == apart else new[axis], self.order) for axis, n in enumerate(size)]
        across = [np.eye(length) for length in new]
        if apart is not None and size[apart] != new[apart]:
            positions = size[apart] / new[apart] * (np.arange(matrices.checked_length(new[apart])) + 0.5) - 0.5
            across[apart] = matrices.sampled(size[apart], positions, self.order_z)
        return within, across

    def applied(self, channel: Volume, new: Sequence[int], apart: int | None, window: Window) -> Volume:
        within, across = self.stages(channel.size, new, apart)
        result = channel.resampled(within)
        if self.order > 1 and result.size != channel.size:  # a spline overshoots
            axes = [stored for axis, stored in enumerate(channel.order) if axis != apart]
            result = statistics.within_range_of(result, channel, sorted(axes), window)
        return result.resampled(across)
