"""A network that is run on its own grid: an ONNX model, behind any intensity window and sliding windows."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops import Model, Network, load_model
from onnx_ops.inference.black_box import BlackBox, ports_of
from onnx_ops.labelling.ambiguity import with_threshold
from onnx_ops.loading import load_proto
from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, is_flat, read_subject
from unet_star.files.scans.window import with_window
from unet_star.options import Options
from unet_star.study.deployment import Deployment
from unet_star.study.hashes import digest, identify
from unet_star.study.segmenter.base import Cost, DeployedModel, PipelineRecord, Segmentation, Segmenter
from unet_star.study.segmenter.blending import needed_places
from unet_star.study.segmenter.budget import Budget
from unet_star.study.segmenter.cores import Cores
from unet_star.study.segmenter.runner import Runner, size_advice

MODEL_FILE = "model.onnx"


class OnnxModel(DeployedModel):
    """An ONNX model whose input is perturbed on the network's own grid."""

    def __init__(
        self, source: Any, preprocessing: Preprocessing, deployment: Deployment, settled: bool = False
    ) -> None:
        self.settled = settled  # whether it is a stored result's model, whose output is not checked for ambiguity again
        self.preprocessing = preprocessing
        self.deployment = deployment.completed_by(source) if isinstance(source, Model) else deployment
        self.proto = with_threshold(load_proto(source), self.deployment.output, deployment.threshold)
        self.port = ports_of(self.proto)[0]
        self.channels = self.port.image_channels
        content = digest(self.proto.SerializeToString())
        self.record = {**identify(source), "verified_sha256": content, "content_sha256": content}

    def read(self, image: Source, mask: Source | None, memory: float) -> Subject:
        return read_subject(image, self.preprocessing, mask, self.port, memory, **self.deployment.matching())

    def on(self, subject: Subject, options: Options, pipeline: PipelineRecord | None = None) -> Segmenter:
        return OnnxSegmenter(self, subject, options)

    def save(self, folder: Path) -> str:
        (folder / MODEL_FILE).write_bytes(self.proto.SerializeToString())
        return MODEL_FILE


class OnnxSegmenter(Segmenter):
    """Segments one scan with an ONNX model in onnxruntime: whole, by sliding windows, or in tiles."""

    def __init__(self, model: OnnxModel, subject: Subject, options: Options) -> None:
        self.model = model
        self.subject = subject
        self.options = options
        self.deployment = model.deployment
        self.is_flat = is_flat(model.port)
        self._clean: Segmentation | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "network"}

    def prepare(self, moves: bool) -> None:
        deployment = self.deployment
        image = self.subject.image
        box = BlackBox(
            self.model.proto, deployment.output, deployment.labels, self.options.device == "cuda", self.model.settled
        )
        runner = Runner(box, self.model.preprocessing, deployment.windows(image.shape[1:]))
        with size_advice(self.subject):
            self._budget, self._runner = Budget.of(runner, image, moves, self.options.memory).fitted(
                runner, image.shape
            )
        self._runner = replace(self._runner, cores=Cores(min(self.options.workers, self._budget.draws_at_once)))
        self._runner.box.keeps_memory = self._budget.keeps_memory
        self._runner.box.gpu_bytes = self.options.memory * 1e9
        if self.options.device == "cuda" and self.device != "cuda":
            raise InputError("--device cuda: onnxruntime has no working CUDA provider; install onnxruntime-gpu")

    def run(
        self, image: np.ndarray, switch: RunOptions | None = None, wanted: np.ndarray | None = None
    ) -> Segmentation:
        with size_advice(self.subject):
            return self._runner.run(image, switch, wanted)

    def clean(self) -> Segmentation:
        clean = self._clean
        self._clean = None
        with size_advice(self.subject):
            return clean or self._runner.run(self.subject.image, is_reference=True)

    def cost(self, touched: tuple[slice, ...] | None = None, wanted: np.ndarray | None = None) -> Cost:
        budget = self._budget
        count = inferences = 1
        if windows := self._runner.windows:
            numbers = set(needed_places(windows, None, wanted))
            if touched and budget.keeps_windows:
                box = np.zeros(windows.size, bool)
                box[touched[-3:]] = True
                numbers &= set(needed_places(windows, None, box))
            count = len(numbers)
            inferences = count * len(windows.flips)
        return Cost(
            count,
            inferences,
            max(inferences, 1) * self._seconds,
            budget.shared,
            budget.per_worker,
            budget.draws_at_once,
        )

    @cached_property
    def _seconds(self) -> float:
        """The time of one inference. Without windows that is the clean run, which is kept."""
        _ = self.device  # load the session first, so that loading is not timed
        clock = Clock()
        image = self.subject.image
        if windows := self._runner.windows:
            with size_advice(self.subject):
                self._runner.box.run(np.zeros((len(image), *windows.window), np.float32))
        else:
            self._clean = self.run(image)
        return clock.elapsed

    @property
    def device(self) -> str:
        return self._runner.box.session.device

    @cached_property
    def network(self) -> Network:
        loaded = load_model(
            self.model.proto, self.deployment.output, self.deployment.labels, settled=self.model.settled
        )
        return network_of(loaded, self.model, self.subject, self.options.workers)


def network_of(loaded: Model, model: DeployedModel, subject: Subject, threads: int) -> Network:
    """The lowered network, with the model's sliding windows and intensity window built in."""
    shape = subject.image.shape
    with size_advice(subject):
        network = model.deployment.applied(loaded, shape).segmenter(shape, threads)
    if model.preprocessing.hounsfield:
        return with_window(network.model, model.preprocessing).segmenter(shape, threads)
    return network
