"""MONAI's resampling leaks about 1e-16 of a voxel into the zeros next to it, which a test for zero then sees."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines.held import box_above
from unet_star.files.pipelines.monai.forms import threshold_of
from unet_star.files.pipelines.monai.preprocessing import Step
from unet_star.files.pipelines.volume import Volume
from unet_star.files.pipelines.weights import extra


def check_zeros(step: Step, earlier: Sequence[Step], volume: Volume, affine: np.ndarray) -> None:
    """`volume` is what we give to the step. MONAI's own `earlier` steps must give it the same box or mask."""
    if not ((fact := _fact_of(step)) and {"Spacingd", "Resized"} & {one.name for one in earlier}):
        return
    build, transforms = volume.build, extra("monai.transforms", "monai")
    scan = np.array(build.scan.transpose(0, 3, 2, 1), np.float32, order="C")
    data = {"image": extra("monai.data", "monai").MetaTensor(scan, affine=affine)}
    for one in earlier:
        if one.has_effect:
            data = getattr(transforms, one.name)("image", **_arguments_of(one))(data)
    if np.array_equal(fact(data["image"].numpy()), fact(volume.clean.transpose(0, *np.add(volume.order, 1)))):
        return
    cause = f"MONAI's rounding, as it resamples this scan, changes which voxels {step.name} takes as background"
    if build.for_proof:
        raise InputError(f"{cause}, which a proof cannot follow")
    build.left_out.append(f"{cause}. The result is about exact resampling, so the pipeline's labels may differ widely.")


def _fact_of(step: Step) -> Callable[[np.ndarray], np.ndarray] | None:
    if step.name == "CropForegroundd":
        return lambda values: box_above(_threshold(step), values)
    if step.name == "NormalizeIntensityd" and step.arguments.get("nonzero"):
        return lambda values: values != 0
    return None


def _threshold(crop: Step) -> float:
    return 0.0 if (given := crop.arguments.get("select_fn")) is None else threshold_of(given)


def _arguments_of(step: Step) -> dict[str, Any]:
    if step.name == "CropForegroundd":
        return step.arguments | {"source_key": "image", "select_fn": lambda values: values > _threshold(step)}
    if "dtype" in step.arguments:
        return step.arguments | {"dtype": np.dtype(step.arguments["dtype"] or "float32").type}
    return step.arguments
