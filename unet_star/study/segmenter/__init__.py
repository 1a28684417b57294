"""The deployed function from a scan to its labels, for each kind of model."""

from pathlib import Path
from typing import Any

from onnx_ops.loading import is_module
from unet_star.errors import InputError
from unet_star.files.pipelines.reading import is_saved_pipeline
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.study.deployment import FOR_PIPELINES, Deployment
from unet_star.study.segmenter.base import Cost, DeployedModel, Segmentation, Segmenter
from unet_star.study.segmenter.code import CodeModel
from unet_star.study.segmenter.network import OnnxModel
from unet_star.study.segmenter.pipeline import PipelineModel

__all__ = ["Cost", "DeployedModel", "Segmentation", "Segmenter", "open_model", "open_stored_model"]


def open_model(
    model: Any, preprocessing: Preprocessing | None = None, deployment: Deployment | None = None
) -> DeployedModel:
    """Read an ONNX model, a pipeline's folder, a torch module or a function, with the settings that it is run with."""
    steps = preprocessing or Preprocessing()
    deployment = deployment or Deployment()
    if is_saved_pipeline(model):
        return PipelineModel.of_folder(Path(model), steps, deployment)
    check_not_for_pipelines(deployment)
    is_function = callable(model) and not is_module(model)
    if steps.is_on_scan and not is_function:
        return PipelineModel.of_recipe(model, steps, deployment)
    return CodeModel(model, steps, deployment) if callable(model) else OnnxModel(model, steps, deployment)


def check_not_for_pipelines(deployment: Deployment) -> None:
    if needless := sorted(deployment.stated().keys() & FOR_PIPELINES):
        raise InputError(f"{needless[0]} is for an nnU-Net folder or a MONAI bundle, not for an ONNX model")


def open_stored_model(path: Path, preprocessing: Preprocessing, deployment: Deployment) -> DeployedModel:
    """Read what `DeployedModel.save` wrote, with the settings that its report records."""
    if path.is_dir():
        return PipelineModel.of_stored(path, preprocessing, deployment)
    return OnnxModel(path, preprocessing, deployment, settled=True)
