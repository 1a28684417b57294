"""What a model is made of."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnx_ops import Description, describe, load_model
from onnx_ops.building.variable import image_shape
from onnx_ops.errors import UnsupportedError
from unet_star.errors import InputError
from unet_star.files.pipelines.networks import exported
from unet_star.files.pipelines.pipeline import Pipeline
from unet_star.files.pipelines.reading import is_saved_pipeline
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.study.deployment import Deployment
from unet_star.study.segmenter import check_not_for_pipelines
from unet_star.study.segmenter.pipeline import pipeline_in

EXAMPLE_SIZE = (96, 96, 96)  # of a scan in voxels of 1 mm, if no shape is given


@dataclass(frozen=True)
class PipelineDescription:
    """A pipeline's steps, and what keeps it from being run or proved."""

    kind: str
    channels: int
    steps: tuple[str, ...]
    left_out: tuple[str, ...]
    missing: str | None  # a file without which it cannot be run
    parameters: int | None = None  # the number of weights in one network
    unsupported: tuple[str, ...] = ()  # what `assess` takes and a proof does not


def inspect(
    model: Any, shape: Sequence[int] | None = None, *, output: str | None = None, deployment: Deployment | None = None
) -> Description | PipelineDescription:
    """Describe a model: its shapes, neuron counts and receptive field, and every node that a proof does not support.

    For an nnU-Net folder or a MONAI bundle, describe the steps that were understood.

    Args:
        model: As for `analyze`.
        shape: The size of an image, as `(z, y, x)` or `(channel, z, y, x)`, for a model with dynamic axes.
        output: The output to segment by, if the model has several.
        deployment: The weights, folds and other choices for an nnU-Net folder or a bundle.

    Examples:
        >>> unet_star.inspect("demo/model.onnx", (32, 32, 32)).unsupported
        ()
    """
    if shape and len(shape) not in (3, 4):
        raise InputError(
            f"a shape is z,y,x or channel,z,y,x, with z = 1 for a 2D image; this one has {len(shape)} axes"
        )
    deployment = deployment or Deployment()
    if is_saved_pipeline(model):
        return _described(pipeline_in(Path(model), Preprocessing(), deployment), shape[-3:] if shape else EXAMPLE_SIZE)
    check_not_for_pipelines(deployment)
    loaded = load_model(model, output)
    if shape and len(shape) == 3:
        shape = (sum(port.channels or 1 for port in loaded.ports), *shape)
    return describe(loaded, shape)


def _described(pipeline: Pipeline, size: Sequence[int]) -> PipelineDescription:
    example = pipeline.example(size)
    channels = example.channels
    missing = str(example.missing) if example.missing else None
    outline = pipeline.kind, pipeline.channels or 1, tuple(pipeline.steps), pipeline.warnings, missing
    if example.network is None:
        return PipelineDescription(*outline)
    parameters = sum(weight.numel() for weight in example.network.parameters())
    if pipeline.unprovable:
        return PipelineDescription(*outline, parameters, (pipeline.unprovable,))
    try:
        exported(example.network, channels, example.window).lowered(image_shape(channels, example.window))
    except UnsupportedError as error:
        return PipelineDescription(*outline, parameters, error.problems)
    return PipelineDescription(*outline, parameters)
