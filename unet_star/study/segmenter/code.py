"""The user's own code as the model: a predictor function, or a torch module. Only a module can be proved."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops import ModelError, Network
from onnx_ops.loading import is_module
from specs.input_set import InputSet
from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, is_array, read_subject
from unet_star.options import Options
from unet_star.study.deployment import Deployment
from unet_star.study.hashes import identify
from unet_star.study.segmenter.base import Cost, DeployedModel, PipelineRecord, Segmentation, Segmenter
from unet_star.study.segmenter.exports import middle_window, some_members
from unet_star.study.segmenter.network import network_of
from unet_star.study.segmenter.predictor import ModulePredictor, Predictor
from unet_star.study.segmenter.runner import Runner

if TYPE_CHECKING:
    from onnx_ops.exporting.torch_model import TorchModel


class CodeModel(DeployedModel):
    """A model that is the user's own function or torch module."""

    is_users_code = True

    def __init__(self, code: Callable[..., Any], preprocessing: Preprocessing, deployment: Deployment) -> None:
        if preprocessing.is_on_scan:
            raise InputError("a function states its own steps, so it takes no grid, interpolation, z_score or back")
        self.code = code
        self.preprocessing = preprocessing
        self.deployment = deployment
        self.record = {**identify(code), "content_sha256": None}

    def read(self, image: Source, mask: Source | None, memory: float) -> Subject:
        """Read the scan and its mask. Unless steps are stated, a function gets the scan as stored, as from its own
        reader."""
        is_plain = not (is_module(self.code) or is_array(image) or self.preprocessing.stated())
        steps = replace(self.preprocessing, axes="stored") if is_plain else self.preprocessing
        return read_subject(image, steps, mask, memory=memory, **self.deployment.matching())

    def on(self, subject: Subject, options: Options, pipeline: PipelineRecord | None = None) -> Segmenter:
        return CodeSegmenter(self, subject, options)

    def save(self, folder: Path) -> None:
        return None


class CodeSegmenter(Segmenter):
    """Segments one scan by calling the user's code. For a proof, a module is exported to ONNX."""

    def __init__(self, model: CodeModel, subject: Subject, options: Options) -> None:
        self.model = model
        self.subject = subject
        self.options = options
        self.deployment = model.deployment
        self._predictor = (ModulePredictor if is_module(model.code) else Predictor)(model.code, model.deployment)
        self.is_flat = subject.image.shape[1] == 1 and not self._predictor.is_3d
        self._runner = Runner(self._predictor, model.preprocessing, model.deployment.windows(subject.image.shape[1:]))

    def run(
        self, image: np.ndarray, switch: RunOptions | None = None, wanted: np.ndarray | None = None
    ) -> Segmentation:
        return self._runner.run(image, switch)

    def clean(self) -> Segmentation:
        return self._timed_clean[0]

    @cached_property
    def _timed_clean(self) -> tuple[Segmentation, float]:
        clock = Clock()
        return self.run(self.subject.image), clock.elapsed

    def cost(self, touched: tuple[slice, ...] | None = None, wanted: np.ndarray | None = None) -> Cost:
        """The cost of one input, from timing the clean run.

        The code's own memory is unknown, and it may not be safe in threads, so inputs run one at a time.
        """
        windows = self._runner.windows
        output, seconds = self._timed_clean
        count = math.prod(map(len, windows.starts)) if windows else 1
        each = 2 * self.subject.image.nbytes + 4 * max(output.channels, 1) * output.labels().size
        return Cost(count, windows.count if windows else 1, seconds, each, each, most_at_once=1)

    @property
    def device(self) -> str:
        return self._predictor.device

    @cached_property
    def network(self) -> Network:
        self._check_export(self.subject.image)
        return network_of(self._exported, self.model, self.subject, self.options.workers)

    def check_provable(self, members: InputSet) -> None:
        for image in some_members(members):
            self._check_export(image)

    def _check_export(self, image: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            image = self._runner.prepared(image)
        self._exported.check_export([middle_window(image, self.deployment.window or image.shape[1:])])

    @cached_property
    def _exported(self) -> "TorchModel":
        from onnx_ops.exporting.torch_model import TorchModel

        module: Any = self.model.code
        if not is_module(module):
            raise ModelError("a function can only be run, and a proof must read the network; assess takes any function")
        return TorchModel(module, self.deployment.output, self.deployment.labels, self.deployment.threshold)
