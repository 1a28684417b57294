"""An nnU-Net folder, a MONAI bundle or a stated recipe, whose input is perturbed on the scan's own grid."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops import Model, Network, load_model
from onnx_ops.errors import UnsupportedError
from onnx_ops.sliding import sliding_window
from specs.input_set import InputSet
from unet_star.errors import InputError
from unet_star.files.pipelines.pipeline import Compiled, Pipeline, Scan
from unet_star.files.pipelines.reading import read_pipeline
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, is_array, read_subject
from unet_star.options import Options
from unet_star.study.deployment import ABOUT_STRUCTURES, FOR_PIPELINES, Deployment
from unet_star.study.hashes import digest, digest_file, identify
from unet_star.study.segmenter.base import Cost, DeployedModel, ModelRecord, PipelineRecord, Segmentation, Segmenter
from unet_star.study.segmenter.network import OnnxModel


class PipelineModel(DeployedModel):
    def __init__(self, pipeline: Pipeline, record: ModelRecord, steps: Preprocessing, deployment: Deployment) -> None:
        self.pipeline = pipeline
        self.record = record
        self.preprocessing = Preprocessing(axes="stored", hounsfield=True, channels=steps.channels)
        self.deployment = deployment
        self.channels = pipeline.channels
        self._paths: dict[int, Path] = {}

    @classmethod
    def of_folder(cls, path: Path, steps: Preprocessing, deployment: Deployment) -> "PipelineModel":
        pipeline = pipeline_in(path, steps, deployment)
        root = path.absolute() if path.is_dir() else path.absolute().parents[1]
        record: ModelRecord = {**identify(path), "content_sha256": pipeline.sha256}
        record["files"] = [
            {"name": str(file.absolute().relative_to(root)) if file.absolute().is_relative_to(root) else file.name}
            | {"sha256": digest_file(file)}  # type: ignore[misc]
            for file in pipeline.files
        ]
        return cls(pipeline, record, steps, deployment)

    @classmethod
    def of_recipe(cls, source: Any, steps: Preprocessing, deployment: Deployment) -> "PipelineModel":
        from unet_star.files.pipelines.recipe import Recipe

        loaded = load_model(source)
        recipe = Recipe(loaded, steps, partial(_deployed, loaded, deployment))
        recipe.steps += [f"{name} = {value}" for name, value in deployment.stated().items()]
        content = None if callable(source) else digest(loaded.proto.SerializeToString())
        return cls(recipe, {**identify(source), "content_sha256": content}, steps, deployment)

    @classmethod
    def of_stored(cls, path: Path, steps: Preprocessing, deployment: Deployment) -> "PipelineModel":
        raise InputError(f"{path} is not a stored pipeline")

    def read(self, image: Source, mask: Source | None, memory: float) -> Subject:
        if is_array(image):
            raise InputError(f"a {self.pipeline.kind} takes a scan, since an array has no spacing or orientation")
        subject = read_subject(
            image,
            self.preprocessing,
            mask,
            memory=memory,
            channels=self.channels,
            **self.deployment.matching(self.pipeline.names),
        )
        self._paths[id(subject.image)] = Path(str(image))
        return subject

    def on(self, subject: Subject, options: Options, pipeline: PipelineRecord | None = None) -> Segmenter:
        return PipelineSegmenter(self, subject, options, self._paths.get(id(subject.image)))

    def save(self, folder: Path) -> str | None:
        return None


class PipelineSegmenter(Segmenter):
    def __init__(self, model: PipelineModel, subject: Subject, options: Options, path: Path | None) -> None:
        assert subject.placement
        self.model = model
        self.subject = subject
        self.options = options
        self.pipeline = {"kind": model.pipeline.kind, "sha256": model.pipeline.sha256, "steps": model.pipeline.steps}
        self.label_steps = getattr(model.pipeline, "label_steps", ())
        self.ignore_label = getattr(model.pipeline, "ignore_label", None)
        self._scan = Scan(subject.image, subject.placement, path, subject.mask)
        compiled = model.pipeline.compile(self._scan, for_proof=False)
        self.deployment = Deployment(
            labels=compiled.labels, names=model.deployment.names or model.pipeline.names or None
        )
        self.warnings = compiled.left_out
        self._whole = OnnxModel(compiled.proto, Preprocessing(), replace(self.deployment, names=None)).on(
            subject, options
        )

    def prepare(self, moves: bool) -> None:
        self._whole.prepare(moves)

    def run(
        self, image: np.ndarray, switch: RunOptions | None = None, wanted: np.ndarray | None = None
    ) -> Segmentation:
        return self._whole.run(image, switch)

    def clean(self) -> Segmentation:
        return self._whole.clean()

    def cost(self, touched: tuple[slice, ...] | None = None, wanted: np.ndarray | None = None) -> Cost:
        return self._whole.cost()

    @property
    def device(self) -> str:
        return self._whole.device

    @cached_property
    def _compiled(self) -> Compiled:
        return self.model.pipeline.compile(self._scan, for_proof=True)

    @cached_property
    def network(self) -> Network:
        try:
            model = load_model(self._compiled.proto, labels=self._compiled.labels)
            return model.segmenter(self.subject.image.shape, self.options.workers)
        except UnsupportedError as error:  # every window repeats the same nodes
            problems = (re.sub(r"window\d+/(network\d+/|model/)", "", problem) for problem in error.problems)
            raise InputError(f"{UnsupportedError(*dict.fromkeys(problems))}; assess takes any network") from None

    def check_provable(self, members: InputSet) -> None:
        """The network holds facts of the clean scan fixed, such as its crop, so no member may change one."""
        if not self._compiled.held:
            return
        enclosure = members.enclose(np.zeros(members.parameters), np.ones(members.parameters))
        radius = enclosure.radius
        radius += enclosure.doubt * (radius > 0)  # a voxel that nothing moves, such as a zero under a gain, stays
        for held in self._compiled.held:
            if not held.is_kept(enclosure.anchor - radius, enclosure.anchor + radius):
                raise InputError(f"this perturbation may change {held.what}, which a proof cannot follow; assess can")


def pipeline_in(path: Path, steps: Preprocessing, deployment: Deployment) -> Pipeline:
    """A pipeline's perturbations are in the scan's units anyway, so `hounsfield` may be set."""
    stated = steps.stated().keys() | deployment.stated().keys()
    if needless := sorted(stated - {"hounsfield", "channels", *ABOUT_STRUCTURES, *FOR_PIPELINES}):
        raise InputError(f"an nnU-Net folder or a MONAI bundle states its own steps, so it takes no {needless[0]}")
    folds = [str(fold) for fold in deployment.folds or ()]
    return read_pipeline(path, deployment.weights, folds, deployment.step_size, not deployment.disable_tta)


def _deployed(model: Model, deployment: Deployment, shape: Sequence[int]) -> Model:
    applied = deployment.applied(model, shape)
    return applied if deployment.window else sliding_window(applied, shape, shape[1:])
