"""A whole pipeline: the steps before its networks, their windows, and the steps back to labels on the scan's grid."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from onnx_ops.inference.sliding import Windows
from onnx_ops.labelling.outputs import HEAD_FOLLOWS, LabelRule
from onnx_ops.proto.assembly import Assembly
from unet_star.errors import InputError, bad_input_errors, is_out_of_memory, one_line
from unet_star.files.pipelines.held import Held
from unet_star.files.pipelines.labels import Labelling, scores_on_scan
from unet_star.files.pipelines.matrices import Matrices
from unet_star.files.pipelines.networks import Exports
from unet_star.files.pipelines.volume import PipelineImage
from unet_star.files.pipelines.weights import StoredWeights, digest_weights
from unet_star.files.scans.subject import Subject

OPSET = 17  # as torch exports it
VERSION = 8  # the ONNX IR version that goes with it
WITHOUT_POSTPROCESSING = "add --no-postprocessing to ask about the labels before it"
ON_A_CPU = "The result is about the network in float32, as {} runs it on a CPU. On a GPU it runs it in float16."
Settings = dict[str, Any]  # plain values, as JSON holds them


@dataclass(frozen=True, eq=False)
class RawScan:
    """A scan as its file stores it, before any step of a pipeline."""

    image: np.ndarray  # [channel, z, y, x], as the file stores it
    geometry: Settings  # from `Pipeline.geometry`


@dataclass(frozen=True, eq=False)
class Inference:
    """An image that is ready for a pipeline's networks, and what becomes of their blended mean."""

    pipeline: "Pipeline"
    volume: PipelineImage
    windows: Windows
    flat: int | None  # the axis across which 2D networks see slices
    back: Matrices  # from the volume's grid to the scan's, by the file's axes
    labelling: Labelling
    of_masks: Labelling | None = None  # replaces `labelling` if the network turns out to give masks

    @property
    def turned_back(self) -> Matrices:
        """The matrices of `back`, in the pipeline's order of axes."""
        return [self.back[axis] for axis in self.volume.order]


class Segmentation(Protocol):
    """One run's result on the output's `[z, y, x]` grid, before any label steps."""

    @property
    def channels(self) -> int:
        """The number of classes or regions; 0 if the model shows only its labels."""

    @property
    def regions(self) -> bool:
        """Whether a label is a mask with one bit for each channel."""

    def labels(self) -> np.ndarray: ...

    def broken(self) -> np.ndarray:
        """The voxels whose scores are not finite."""

    def margins(self, expected: np.ndarray) -> np.ndarray:
        """How far each voxel is from losing its expected label: below 0 if it has."""


# Runs a pipeline's networks, on the windows that a mask of wanted voxels needs.
NetworkRunner = Callable[[Inference, np.ndarray | None], Segmentation]


@dataclass(frozen=True, eq=False)
class Compiled:
    """One ONNX model from a scan's voxels to scores for the same voxels."""

    proto: onnx.ModelProto
    labels: LabelRule
    held: tuple[Held, ...]


@dataclass(frozen=True, eq=False)
class Example:
    """One of a pipeline's networks with a window for it, which `inspect` describes."""

    network: Any  # a torch module; None if a file that describes it is missing, or if it is too costly to describe
    channels: int  # that the network takes
    window: Sequence[int]  # of two or three axes
    missing: Path | None = None


class Pipeline(ABC):
    """A framework's whole inference, from a scan to labels.

    It is picklable. Reading one builds no network, and loads no more weights than its settings need.
    """

    kind: str
    steps: list[str]  # as they were understood
    files: list[Path]  # all that it was read from, weights included
    settings: Settings  # with `weights`, all that defines it, and no path
    weights: Sequence[StoredWeights] = ()
    labels: LabelRule = "largest"
    names: tuple[str, ...] = ()  # of the labels from 1, or of the masks
    label_steps: tuple[Settings, ...] = ()  # its post-processing, as `study.label_steps` takes it
    ignore_label: int | None = None  # marks the voxels of a mask that nobody annotated
    warnings: tuple[str, ...] = ()
    channels: int | None = None
    sums_in_half = False  # whether real runs blend in float16, where the graph for a proof has only a slack for it
    unprovable: str | None = None  # why no graph can stand for it
    opsets: Sequence[onnx.OperatorSetIdProto] = (onnx.helper.make_opsetid("", OPSET),)
    precision: type[np.floating] = np.float32

    @abstractmethod
    def geometry(self, subject: Subject) -> Settings:
        """The geometry that the pipeline takes from a scan's header, such as the spacing as its framework's reader
        finds it."""

    def prepare(self, volume: PipelineImage, scan: RawScan) -> Inference:
        """Apply the steps before the networks, in a real run or for a proof, and return the inference to run."""
        raise NotImplementedError

    @cached_property
    def networks(self) -> Sequence[Any]:
        """The networks whose outputs are averaged, such as the folds."""
        raise NotImplementedError

    def example(self, size: Sequence[int]) -> Example:
        """One network with a window to try it on, for inspecting the pipeline on a scan of this size. Refuses what a
        run would."""
        raise NotImplementedError

    @cached_property
    def sha256(self) -> str | None:
        """The hash of the settings and the weights, which is the same for a stored copy."""
        whole = hashlib.sha256(json.dumps(self.settings).encode())
        for weights in self.weights:
            whole.update(digest_weights(weights.tensors))
        return whole.hexdigest()

    def segment(self, scan: RawScan, run_networks: NetworkRunner, wanted: np.ndarray | None = None) -> Segmentation:
        """Segment a scan in a real run, through `run_networks`. Facts such as the crop come from this very
        scan."""
        return run_networks(self.prepare(PipelineImage.of(scan.image), scan), wanted)

    def compile(self, scan: RawScan) -> Compiled:
        """Compile the pipeline into one ONNX model, for a proof about scans near this one."""
        graph = Assembly("pipeline", self.opsets, self.precision)
        volume = PipelineImage.of(scan.image, graph)
        assert volume.build
        inference = self.prepare(volume, scan)
        outputs, labelling = self._outputs(inference)
        scores, labels = scores_on_scan(outputs, inference.back, labelling)
        proto = graph.finish(scan.image.shape, scores.tensor, scores.shape, VERSION)
        proto.metadata_props.add(key=HEAD_FOLLOWS, value="true")  # a last activation keeps the order, and is left out
        return Compiled(proto, labels, tuple(volume.build.held))

    def _outputs(self, inference: Inference) -> tuple[PipelineImage, Labelling]:
        """Add the nodes of the networks' blended mean, and return that with its labelling."""
        return self._exports.in_windows(inference.volume, inference.windows, inference.flat), inference.labelling

    @cached_property
    def _exports(self) -> Exports:
        return Exports(self.networks)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """A context that turns the many errors of malformed settings, also inside the frameworks, into an `InputError`
    about `what`."""
    try:
        yield
    except OSError:
        raise
    except bad_input_errors() as error:
        raise InputError(f"{what}: {error}") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise
        cause = f"the setting {error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise InputError(f"{what}: {cause or 'a setting is not valid'}") from error
