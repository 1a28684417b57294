"""MONAI's resampling leaks about 1e-16 of a voxel into the zeros next to it, which a test for zero then sees."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unet_star.files.pipelines.monai.forms import threshold_of
from unet_star.files.pipelines.monai.preprocessing import RESAMPLING, Transform
from unet_star.files.pipelines.monai.spatial import quietly
from unet_star.files.pipelines.volume import PipelineImage
from unet_star.files.pipelines.weights import extra


def with_leaks(
    step: Transform, earlier: Sequence[Transform], volume: PipelineImage, scan: np.ndarray, affine: np.ndarray
) -> PipelineImage:
    """The volume that `step` gets: recomputed by MONAI's own `earlier` steps, if it tests for zeros after a resampling.

    That is only for real runs. A proof's rule for a resampling allows for MONAI's rounding leaks, so a fact that they
    could change is not held.
    """
    tests_zeros = step.name == "CropForegroundd" or step.arguments.get("nonzero")
    if volume.build or not (tests_zeros and any(one.name in RESAMPLING for one in earlier)):
        return volume
    with quietly():
        image = np.array(scan.transpose(0, 3, 2, 1), np.float32, order="C")
        data = {"image": extra("monai.data", "monai").MetaTensor(image, affine=affine)}
        for one in earlier:
            if one.has_effect:
                data = getattr(extra("monai.transforms", "monai"), one.name)("image", **_arguments_of(one))(data)
    return volume.after(data["image"].numpy().transpose(0, *np.argsort(volume.order) + 1))


def _threshold(crop: Transform) -> float:
    return 0.0 if (given := crop.arguments.get("select_fn")) is None else threshold_of(given)


def _arguments_of(step: Transform) -> dict[str, Any]:
    if step.name == "CropForegroundd":
        return step.arguments | {"source_key": "image", "select_fn": lambda values: values > _threshold(step)}
    if "dtype" in step.arguments:
        return step.arguments | {"dtype": np.dtype(step.arguments["dtype"] or "float32").type}
    return step.arguments
