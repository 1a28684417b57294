"""An nnU-Net folder, a MONAI bundle or a stated recipe, whose input is perturbed on the scan's own grid."""

import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops import Network, load_model
from onnx_ops.errors import UnsupportedError
from onnx_ops.inference.black_box import BlackBox
from onnx_ops.loading import is_module
from specs.input_set import InputSet
from unet_star.errors import InputError
from unet_star.files.pipelines.networks import one_thread
from unet_star.files.pipelines.pipeline import Compiled, Inference, Pipeline, RawScan
from unet_star.files.pipelines.reading import read_pipeline
from unet_star.files.pipelines.recipe import Recipe
from unet_star.files.pipelines.volume import PipelineImage
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, is_array, read_subject
from unet_star.options import Options
from unet_star.study.deployment import ABOUT_STRUCTURES, FOR_PIPELINES, Deployment
from unet_star.study.hashes import digest_file, identify
from unet_star.study.segmenter.base import Cost, DeployedModel, ModelRecord, PipelineRecord, Segmentation, Segmenter
from unet_star.study.segmenter.blending import Blender, needed_places
from unet_star.study.segmenter.cores import Cores
from unet_star.study.segmenter.exports import middle_window, some_members
from unet_star.study.segmenter.network import MODEL_FILE
from unet_star.study.segmenter.planning import Planned, Planner, budget_of, check_provable_size, cost_of
from unet_star.study.segmenter.predictor import ModulePredictor
from unet_star.study.segmenter.way_back import Labelled
from unet_star.study.segmenter.window_networks import (
    BoxNetwork,
    CudaNetwork,
    ModuleNetwork,
    TorchNetwork,
    WindowNetwork,
)

FOLDER = "pipeline"


class PipelineModel(DeployedModel):
    """A model with its own steps from the scan to the labels: an nnU-Net folder, a MONAI bundle or a recipe."""

    module: Any = None  # the user's torch module in a recipe: real runs call it, and proofs read its export

    def __init__(self, pipeline: Pipeline, record: ModelRecord, steps: Preprocessing, deployment: Deployment) -> None:
        self.pipeline = pipeline
        self.record = record
        self.preprocessing = Preprocessing(axes="stored", hounsfield=True, channels=steps.channels)
        self.deployment = deployment
        self.channels = pipeline.channels
        self._networks: dict[tuple[Any, ...], list[WindowNetwork]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_networks": {}}

    @classmethod
    def of_folder(cls, path: Path, steps: Preprocessing, deployment: Deployment) -> "PipelineModel":
        pipeline = pipeline_in(path, steps, deployment)
        record: ModelRecord = {**identify(path), "content_sha256": pipeline.sha256}
        record["files"] = [{"name": _name_in(path, file), "sha256": digest_file(file)} for file in pipeline.files]
        return cls(pipeline, record, steps, deployment)

    @classmethod
    def of_recipe(
        cls, source: Any, steps: Preprocessing, deployment: Deployment, settled: bool = False
    ) -> "PipelineModel":
        """Wrap a model and its stated preprocessing as a pipeline.

        A `settled` model is a stored one: its threshold is built in, and its output is not checked for ambiguity.
        """
        threshold = None if settled else deployment.threshold
        loaded = load_model(source, deployment.output, deployment.labels, threshold, settled)
        recipe = Recipe(loaded, steps, deployment.windows, replace(deployment, threshold=None).applied)
        run_with = {name: value for name, value in deployment.stated().items() if name not in ABOUT_STRUCTURES}
        recipe.settings = {"preprocessing": steps.stated(), "deployment": run_with}
        recipe.steps += [f"{name} = {value}" for name, value in run_with.items()]
        model = cls(recipe, {**identify(source), "content_sha256": recipe.sha256}, steps, deployment)
        if is_module(source):
            model.module = source
            model.is_users_code = True
        return model

    @classmethod
    def of_stored(cls, path: Path, steps: Preprocessing, deployment: Deployment) -> "PipelineModel":
        from unet_star.files.pipelines.stored import read_stored, stored_pipeline

        stored = read_stored(path)
        if stored["kind"] == Recipe.kind:
            stated = stored["settings"]
            own = Preprocessing(**stated["preprocessing"]), Deployment(**stated["deployment"])
            pipeline = cls.of_recipe(path / MODEL_FILE, *own, settled=True).pipeline
            pipeline.steps = stored["steps"]
        else:
            pipeline = stored_pipeline(path, stored)
        if pipeline.sha256 != stored["sha256"]:
            raise InputError(f"{path} has changed since it was written")
        return cls(pipeline, stored["record"], steps, deployment)

    def read(self, image: Source, mask: Source | None, memory: float) -> Subject:
        """Read the scan and its mask. For nnU-Net and MONAI, a tilted or unevenly spaced scan is taken as it is
        stored."""
        if is_array(image):
            raise InputError(f"a {self.pipeline.kind} takes a scan, since an array has no spacing or orientation")
        as_stored = not isinstance(self.pipeline, Recipe)
        return read_subject(
            image,
            self.preprocessing,
            mask,
            memory=memory,
            channels=self.channels,
            as_stored=as_stored,
            **self.deployment.matching(self.pipeline.names),
        )

    def on(self, subject: Subject, options: Options, pipeline: PipelineRecord | None = None) -> Segmenter:
        geometry = pipeline.get("geometry") if pipeline else None
        return PipelineSegmenter(self, subject, options, geometry or self.pipeline.geometry(subject))

    def save(self, folder: Path) -> str | None:
        from unet_star.files.pipelines.stored import write_stored

        pipeline = self.pipeline
        if self.is_users_code:
            return None
        write_stored(folder / FOLDER, pipeline, {"steps": pipeline.steps, "record": self.record})
        if isinstance(pipeline, Recipe):
            (folder / FOLDER / MODEL_FILE).write_bytes(pipeline.model.proto.SerializeToString())
        return FOLDER

    def networks(
        self, pipeline: Pipeline, shape: tuple[int, ...], flat: int | None, options: Options
    ) -> list[WindowNetwork]:
        """The runnable networks of the pipeline, or of one of its stages, for windows of `shape`. All scans share
        them."""
        key = pipeline, options.device == "cuda"
        if key not in self._networks:
            self._networks[key] = (
                [ModuleNetwork(ModulePredictor(self.module, self.deployment))]
                if self.is_users_code
                else [_runnable(network, shape, flat, options) for network in pipeline.networks]
            )
        return self._networks[key]


def _name_in(folder: Path, file: Path) -> str:
    """A file's path relative to the model's folder. A file outside gets only its name, to keep the user's folders
    private."""
    folder, file = folder.absolute(), file.absolute()
    return file.relative_to(folder).as_posix() if file.is_relative_to(folder) else file.name


def _runnable(network: Any, shape: tuple[int, ...], flat: int | None, options: Options) -> WindowNetwork:
    is_cuda = options.device == "cuda"
    if is_module(network):
        return CudaNetwork(network, flat, shape, options) if is_cuda else TorchNetwork(network, flat)
    box = BlackBox(network.proto, network.output, network.stated_labels, is_cuda, network.settled)
    box.gpu_bytes = options.memory * 1e9
    if is_cuda and box.session.device != "cuda":
        raise InputError("--device cuda: onnxruntime has no working CUDA provider; install onnxruntime-gpu")
    return BoxNetwork(box)


class PipelineSegmenter(Segmenter):
    """Segments one scan by a pipeline's steps. For a proof, those steps are compiled into one graph."""

    def __init__(self, model: PipelineModel, subject: Subject, options: Options, geometry: dict[str, Any]) -> None:
        pipeline = model.pipeline
        self.model = model
        self.subject = subject
        self.options = options
        self.pipeline = {
            "kind": pipeline.kind,
            "sha256": pipeline.sha256,
            "steps": pipeline.steps,
            "geometry": geometry,
        }
        self.deployment = Deployment(labels=pipeline.labels, names=model.deployment.names or pipeline.names or None)
        self.label_steps = pipeline.label_steps
        self.ignore_label = pipeline.ignore_label
        self.warnings = pipeline.warnings
        self.sums_in_half = pipeline.sums_in_half
        self._scan = RawScan(subject.image, geometry)
        self._cores = Cores(options.workers)
        self._blenders: dict[Pipeline, Blender] = {}
        self._side_by_side = False  # whether there is memory for a window on each core

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle, without the graph, which other processes do not need, and caches, whose files they
        cannot read."""
        kept = {
            name: value for name, value in vars(self).items() if name not in ("network", "_compiled", "_clean_plan")
        }
        return kept | {"_blenders": {}, "_cores": Cores(1)}

    def run(
        self, image: np.ndarray, switch: RunOptions | None = None, wanted: np.ndarray | None = None
    ) -> Segmentation:
        return self._segment(image, switch, None if self.label_steps else wanted, is_reference=False)

    def clean(self) -> Segmentation:
        return self._segment(self.subject.image, None, None, is_reference=True)

    def _segment(
        self, image: np.ndarray, switch: RunOptions | None, wanted: np.ndarray | None, is_reference: bool
    ) -> Segmentation:
        pipeline = self.model.pipeline
        # Changing torch's number of threads clears its cached kernels, so that is done once, and not for each window.
        threads = nullcontext() if isinstance(pipeline, Recipe) else one_thread()
        with np.errstate(all="ignore"), threads, self._cores.mapping():
            return pipeline.segment(
                replace(self._scan, image=image), partial(self._infer, switch, is_reference), wanted
            )

    def _infer(
        self, switch: RunOptions | None, is_reference: bool, inference: Inference, wanted: np.ndarray | None
    ) -> Labelled:
        volume = inference.volume
        windows = inference.windows
        back = inference.turned_back
        networks = self._networks_for(inference)
        blender = self._blenders.setdefault(inference.pipeline, Blender(networks))
        needed = needed_places(windows, back, None if wanted is None else wanted.transpose(volume.order))
        with self._cores.mapping() as parallel_map:
            scores = blender.blend(
                volume.turned_values, windows, needed, parallel_map, switch, is_reference, self._side_by_side
            )
        labelling = inference.of_masks if networks[0].is_mask and inference.of_masks else inference.labelling
        return Labelled(scores, windows.inside, back, volume.order, labelling, self._cores)

    def prepare(self, moves: bool) -> None:
        self._budget, self._side_by_side = budget_of(self._clean_plan, self.subject.image, moves, self.options)

    def cost(self, touched: tuple[slice, ...] | None = None, wanted: np.ndarray | None = None) -> Cost:
        image = self.subject.image
        is_part = touched is not None and image[:, *touched[-3:]].size < image.size
        changed = self._plan(_disturbed(image, touched)) if touched and is_part else None
        return cost_of(self._clean_plan, changed, None if self.label_steps else wanted, self._budget)

    @cached_property
    def _clean_plan(self) -> list[Planned]:
        return self._plan(self.subject.image)

    def _plan(self, image: np.ndarray) -> list[Planned]:
        planner = Planner(self._networks_for)
        with np.errstate(all="ignore"):
            self.model.pipeline.segment(replace(self._scan, image=image), planner, np.ones((1, 1, 1), bool))
        return planner.planned

    def _networks_for(self, inference: Inference) -> list[WindowNetwork]:
        shape = (inference.volume.channels, *inference.windows.window)
        return self.model.networks(inference.pipeline, shape, inference.flat, self.options)

    @property
    def device(self) -> str:
        return "cuda" if self.options.device == "cuda" else "cpu"

    @cached_property
    def _compiled(self) -> Compiled:
        if cause := self.model.pipeline.unprovable:
            raise InputError(f"{cause}, which a proof cannot follow; assess can")
        if not isinstance(self.model.pipeline, Recipe):
            check_provable_size(self._clean_plan[0], self.options)
        if self.model.is_users_code:
            self._check_export(self.subject.image)
        return self.model.pipeline.compile(self._scan)

    def _check_export(self, image: np.ndarray) -> None:
        recipe: Any = self.model.pipeline
        with np.errstate(all="ignore"):
            inference = recipe.prepare(PipelineImage.of(image), replace(self._scan, image=image))
        recipe.model.check_export([middle_window(inference.volume.turned_values, inference.windows.window)])

    @cached_property
    def network(self) -> Network:
        try:
            model = load_model(self._compiled.proto, labels=self._compiled.labels, settled=True)
            return model.segmenter(self.subject.image.shape, self.options.workers)
        except UnsupportedError as error:  # every window repeats the same nodes
            problems = (re.sub(r"window\d+/(network\d+/|model/)", "", problem) for problem in error.problems)
            raise InputError(f"{UnsupportedError(*dict.fromkeys(problems))}; assess takes any network") from None

    def check_provable(self, members: InputSet) -> None:
        """Refuse an input set that may change what the lowered network holds fixed from the clean scan, such as its
        crop."""
        if self.model.is_users_code:
            for image in some_members(members):
                self._check_export(image)
        if not self._compiled.held:
            return
        enclosure = members.enclose(np.zeros(members.parameters), np.ones(members.parameters))
        radius = enclosure.radius
        radius += enclosure.tolerance * (radius > 0)  # a voxel that nothing moves, such as a zero under a gain, stays
        for held in self._compiled.held:
            if not held.is_kept(enclosure.anchor - radius, enclosure.anchor + radius):
                raise InputError(f"this perturbation may change {held.what}, which a proof cannot follow; assess can")


def _disturbed(image: np.ndarray, touched: Sequence[slice]) -> np.ndarray:
    """A copy of the image whose `touched` box is filled with values drawn at random from the whole image."""
    image = image.copy()
    box = image[:, *touched[-3:]]
    box[:] = np.random.default_rng(0).choice(image.ravel(), box.shape)
    return image


def pipeline_in(path: Path, steps: Preprocessing, deployment: Deployment) -> Pipeline:
    """Read an nnU-Net folder or a MONAI bundle, and refuse any setting that it states by itself.

    `hounsfield` may be set, since a pipeline's perturbations are in the scan's units anyway.
    """
    stated = steps.stated().keys() | deployment.stated().keys()
    if needless := sorted(stated - {"hounsfield", "channels", *ABOUT_STRUCTURES, *FOR_PIPELINES}):
        raise InputError(f"an nnU-Net folder or a MONAI bundle states its own steps, so it takes no {needless[0]}")
    if steps.hounsfield is False:
        raise InputError("an nnU-Net folder or a MONAI bundle is perturbed in the scan's units; drop --no-hounsfield")
    return read_pipeline(
        path,
        weights=deployment.weights,
        folds=[str(fold) for fold in deployment.folds or ()],
        step=deployment.step_size,
        mirrors=not deployment.disable_tta,
        postprocessing=not deployment.no_postprocessing,
        trainer=deployment.trainer,
    )
