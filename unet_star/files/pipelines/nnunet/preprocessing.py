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
from unet_star.files.pipelines.matrices import Matrices
from unet_star.files.pipelines.volume import PipelineImage

SCHEMES = (
    "CTNormalization",
    "ZScoreNormalization",
    "NoNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
)
LEAST_DEVIATION = 1e-8
_ONLY_SPEED = ("num_threads", "device", "memefficient_seg_resampling")
IntensityWindow = tuple[float, float] | None


def crop_to_nonzero(volume: PipelineImage) -> Matrices:
    box = volume.hold("the box of voxels that are not zero", partial(box_above, 0), magnitude)
    if not box.any():
        raise InputError("the scan is zero everywhere")
    spans = zip(volume.size, box[list(volume.order)], strict=True)
    return [matrices.run(length, start, stop - start) for length, (start, stop) in spans]


def nonzero_mask(cropped: PipelineImage) -> np.ndarray:
    return cropped.hold("the mask of voxels that are not zero", _filled, magnitude)


def _filled(magnitudes: np.ndarray) -> np.ndarray:
    """The mask of nonzero voxels with its holes filled.

    Cropping first changes no hole, since a voxel that reaches the crop's face also reaches the scan's.
    """
    return scipy.ndimage.binary_fill_holes(magnitudes.any(0))


def normalised(
    channel: PipelineImage, scheme: str, mask: np.ndarray | None, intensities: Any
) -> tuple[PipelineImage, IntensityWindow]:
    """A channel normalised by one of nnU-Net's schemes, and the fixed range of its new values if the scheme has one."""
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
    """One of nnU-Net's resamplings, as the arguments of `resample_data_or_seg_to_shape` or their equivalent for
    torch."""

    is_seg: bool = False
    order: int = 3
    order_z: int = 0
    force_separate_z: bool | None = False
    separate_z_anisotropy_threshold: float = 3
    in_torch: bool = False

    @classmethod
    def of(cls, configuration: dict[str, Any], name: str, is_seg: bool = False) -> "Resampling":
        function = configuration[name]
        arguments = dict(configuration[f"{name}_kwargs"])
        if function == "resample_torch_fornnunet":
            for key, usual in ("mode", "linear"), ("aniso_axis_mode", "nearest-exact"):
                if arguments.pop(key, usual) != usual:
                    raise InputError(f"{function} with another {key} than {usual} is not supported")
            kept = {key: value for key, value in arguments.items() if key not in _ONLY_SPEED}
            kept.setdefault("force_separate_z", None)
            found = cls(**kept, order=1, in_torch=True)
        elif function == "resample_data_or_seg_to_shape":
            found = cls(**arguments, in_torch=False)
        else:
            raise InputError(f"the resampling {function} is not supported")
        if found.is_seg != is_seg:
            raise InputError(f"{name} with is_seg={found.is_seg} is not supported")
        return found

    def separate_axis(self, spacing: Sequence[float], target: Sequence[float]) -> int | None:
        """The axis that nnU-Net resamples separately: the single coarsest one of an anisotropic grid, or None."""
        grids = [one for one in (spacing, target) if max(one) / min(one) > self.separate_z_anisotropy_threshold]
        grids = grids if self.force_separate_z is None else [spacing] * self.force_separate_z
        coarsest = np.flatnonzero(np.equal(grids[0], max(grids[0]))).tolist() if grids else []
        return coarsest[0] if len(coarsest) == 1 else None

    def stages(self, size: Sequence[int], new: Sequence[int], apart: int | None) -> tuple[Matrices, Matrices]:
        """The matrices of both stages of resampling to `new`: on the volume or within each slice, then across the axis
        `apart`."""
        lengths = [(length, length if axis == apart else new[axis]) for axis, length in enumerate(size)]
        if self.in_torch:
            within = [matrices.interpolated(*pair, "linear") for pair in lengths]
        else:
            within = [matrices.zoomed(*pair, self.order) for pair in lengths]
        across = [np.eye(length) for length in new]
        if apart is not None and size[apart] != new[apart]:
            across[apart] = self._across(size[apart], matrices.checked_length(new[apart]))
        return within, across

    def _across(self, length: int, count: int) -> np.ndarray:
        if self.in_torch:
            return matrices.interpolated(length, count, "nearest-exact")
        return matrices.sampled(length, length / count * (np.arange(count) + 0.5) - 0.5, self.order_z)

    def applied(
        self, channel: PipelineImage, new: Sequence[int], apart: int | None, window: IntensityWindow
    ) -> PipelineImage:
        within, across = self.stages(channel.size, new, apart)
        result = channel.resampled(within)
        if self.order > 1 and result.size != channel.size:  # a spline overshoots
            axes = [stored for axis, stored in enumerate(channel.order) if axis != apart]
            result = statistics.within_range_of(result, channel, sorted(axes), window)
        return result.resampled(across)
