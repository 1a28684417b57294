"""What every kind of model offers to the tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from onnxruntime import RunOptions

from onnx_ops import Network
from specs.input_set import InputSet
from unet_star.files.pipelines.pipeline import Segmentation as Segmentation
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject
from unet_star.options import Options
from unet_star.study.deployment import Deployment
from unet_star.study.hashes import Named


class ModelRecord(Named):
    """How a report identifies the model."""

    content_sha256: str | None  # a hash of all weights and settings, wherever stored; None for the user's own code
    files: NotRequired[list[Named]]  # a model folder's files, by their paths within it


class PipelineRecord(TypedDict):
    """How a report describes a pipeline's steps on one scan."""

    kind: str
    sha256: str | None
    steps: list[str]  # the steps in words, with each setting that can change a label; part of the identity
    geometry: NotRequired[dict[str, Any]]  # what the framework's reader takes from this scan's header


@dataclass(frozen=True)
class Cost:
    """The time and memory needed to segment one input."""

    windows: int
    inferences: int  # runs of a network
    seconds: float  # the time on one core
    shared_bytes: float  # memory that is needed once, however many inputs run
    bytes_each: float  # memory for each input that runs at the same time
    most_at_once: int  # inputs that may run at the same time, within the memory


class DeployedModel(ABC):
    """A model with its settings, read once for any number of scans. Picklable, unless it is the user's own code."""

    preprocessing: Preprocessing
    deployment: Deployment
    record: ModelRecord
    channels: int | None = None  # the number of input channels, if the model states it
    is_users_code = False  # the user's code cannot be stored, sent to another process or held to a memory limit

    @abstractmethod
    def read(self, image: Source, mask: Source | None, memory: float) -> Subject:
        """Read the scan and its ground truth onto the grid on which this model's input is perturbed."""

    @abstractmethod
    def on(self, subject: Subject, options: Options, pipeline: PipelineRecord | None = None) -> "Segmenter":
        """The segmenter for one scan, without running or lowering anything yet.

        To reopen a stored result, give its record as `pipeline`.
        """

    @abstractmethod
    def save(self, folder: Path) -> str | None:
        """Store the model in a result folder, and return the name of its file or folder; None if it cannot be."""


class Segmenter(ABC):
    """The deployed function, from one scan's voxels to labels. Proofs and real runs are both about this object."""

    subject: Subject
    options: Options
    deployment: Deployment  # the settings, as a report records them
    pipeline: PipelineRecord | None = None
    # The post-processing that follows `run` and `network`; see `LabelSteps`.
    label_steps: tuple[dict[str, Any], ...] = ()
    ignore_label: int | None = None  # the label of a ground truth's voxels that are not scored
    warnings: tuple[str, ...] = ()  # notes for the user; their causes cannot make an answer wrong
    is_flat = False  # whether the model takes 2D images
    # Whether windows are summed in float16, so that `run` and `network` may break a near tie differently, within the
    # slack.
    sums_in_half = False

    @abstractmethod
    def run(
        self, image: np.ndarray, switch: RunOptions | None = None, wanted: np.ndarray | None = None
    ) -> Segmentation:
        """Segment a `[channel, z, y, x]` image. Threads may call this at once, after `clean`.

        Setting `switch.terminate` ends the run with an error. Outside the `wanted` voxels the result means nothing.
        """

    def clean(self) -> Segmentation:
        """Segment the subject's own image, and keep whatever makes later runs cheaper."""
        return self.run(self.subject.image)

    def prepare(self, moves: bool) -> None:  # noqa: B027
        """Plan real runs to fit the memory limit, or refuse. Call it before `cost` and any run.

        `moves` says whether the perturbation includes a motion, which takes more memory.
        """

    @abstractmethod
    def cost(self, touched: tuple[slice, ...] | None = None, wanted: np.ndarray | None = None) -> Cost:
        """Estimate, in a few seconds, the cost of an input that differs from the clean image only in the `touched`
        box."""

    @property
    @abstractmethod
    def device(self) -> str:
        """Where real runs take place: cpu or cuda."""

    @property
    @abstractmethod
    def network(self) -> Network:
        """The deployed function as one lowered network, for proofs. A model that has none is refused."""

    def check_provable(self, members: InputSet) -> None:  # noqa: B027
        """Refuse a set on which `network` may differ from the deployed function."""

    def known_output_size(self) -> tuple[int, ...] | None:
        """The output's `[z, y, x]`, if that can be told without running or lowering the model."""
        return self.subject.image.shape[1:] if self.pipeline or self.deployment.window else None
