"""A whole pipeline, which becomes one ONNX model from a scan's voxels to scores for the same voxels."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx_ops import Model
from onnx_ops.assembly import INPUT, Assembly
from onnx_ops.outputs import HEAD_FOLLOWS, LabelRule
from onnx_ops.runtime import Session
from onnx_ops.sliding import Windows, check_blendable
from unet_star.errors import InputError, bad_input_errors, is_out_of_memory, one_line
from unet_star.files.pipelines.held import Held
from unet_star.files.pipelines.labels import Labelling, scores_on_scan
from unet_star.files.pipelines.volume import Build, Matrices, Volume
from unet_star.files.scans.placement import Placement

OPSET, VERSION = 17, 8  # of the operators and of the file, as torch exports them
WITHOUT_POSTPROCESSING = "add --no-postprocessing to ask about the labels before it"
SMALL_WINDOWS = (32, 32, 32), (64, 32, 32), (64, 64, 64)


@dataclass(frozen=True, eq=False)
class Scan:
    image: np.ndarray  # [channel, z, y, x], as the file stores it
    placement: Placement
    path: Path | None = None
    mask: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class Compiled:
    proto: onnx.ModelProto
    labels: LabelRule
    held: tuple[Held, ...]
    left_out: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Example:
    network: Any  # a torch module; None if a file that describes it is missing, or if it is too costly to describe
    window: Sequence[int]  # of two or three axes
    missing: Path | None = None


class Pipeline(ABC):
    """Picklable."""

    kind: str
    steps: list[str]  # as they were understood
    left_out: list[str]  # sentences on what the verdicts stop short of
    names: tuple[str, ...] = ()  # of the labels from 1, or of the masks
    files: list[Path]  # all that it was read from, weights included
    label_steps: tuple[dict[str, Any], ...] = ()  # its post-processing, as `study.label_steps` takes it
    ignore_label: int | None = None  # marks the voxels of a mask that nobody annotated
    channels: int | None = None
    opsets: Sequence[onnx.OperatorSetIdProto] = (onnx.helper.make_opsetid("", OPSET),)
    precision: type[np.floating] = np.float32

    @abstractmethod
    def run(self, volume: Volume, scan: Scan) -> tuple[Volume, Matrices, Labelling]:
        """The networks' outputs, their way back by the file's axes, and how they give labels."""

    def example(self, size: Sequence[int]) -> Example:
        """For a scan of that size. It needs no weights, and refuses what a run would."""
        raise NotImplementedError

    @cached_property
    def sha256(self) -> str | None:
        whole = hashlib.sha256()
        for path in self.files:
            with path.open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.hexdigest() if self.files else None

    def compile(self, scan: Scan, for_proof: bool) -> Compiled:
        if self.channels not in (None, len(scan.image)):
            raise InputError(f"the {self.kind} takes {self.channels} channels, and the scan has {len(scan.image)}")
        build = Build(Assembly("pipeline", self.opsets, self.precision), scan.image, for_proof)
        scores, labels = scores_on_scan(*self.run(Volume.of(build, INPUT), scan))
        proto = build.graph.finish(scan.image.shape, scores.tensor, scores.shape, VERSION)
        proto.metadata_props.add(key=HEAD_FOLLOWS, value="true")  # a last activation keeps the order, and is left out
        return Compiled(proto, labels, tuple(build.held), (*self.left_out, *build.left_out))


def exported(network: Any, channels: int, window: Sequence[int]) -> Model:
    """A torch module at a window of two or three axes."""
    from onnx_ops.torch_model import TorchModel

    model = TorchModel(network).exported((channels, *(1, *window)[-3:]))
    if len(model.outputs) > 1:
        raise InputError(f"the network has {len(model.outputs)} outputs, and the pipeline takes one")
    return model


def least_window(network: Any, channels: int, window: Sequence[int]) -> Sequence[int]:
    """A smaller window that shows the same operators, since exporting at a clinical one takes gigabytes."""
    import torch

    def fits(size: Sequence[int]) -> bool:
        shapes = {name: tensor.to("meta") for name, tensor in (*network.named_parameters(), *network.named_buffers())}
        try:
            torch.func.functional_call(network.eval(), shapes, torch.empty(1, channels, *size, device="meta"))
        except (RuntimeError, ValueError, AssertionError):
            return False
        return True

    if max(window) <= max(SMALL_WINDOWS[-1]) or not fits(window):  # the export will then say what is wrong
        return window
    return next(filter(fits, (list(map(min, window, most)) for most in SMALL_WINDOWS)), window)


def in_windows(volume: Volume, networks: Sequence[Any], windows: Windows, flat: int | None) -> Volume:
    """The mean of the networks, blended over the windows. 2D networks see the slices across the axis `flat`."""
    graph, window = volume.build.graph, windows.window
    seen = [length for axis, length in enumerate(window) if axis != flat]
    models = [exported(network, volume.channels, seen).proto for network in networks]
    classes = _classes(models[0], volume.channels, seen)
    included = [graph.include(model, f"network{number}/") for number, model in enumerate(models)]

    def predict(x: str) -> str:
        x = graph.reshape(x, [1, volume.channels, *seen])
        outputs = [graph.copy(one, {one.input[0].name: x}, one.output[0].name) for one in included]
        return graph.reshape(graph.mean(outputs), [1, classes, *window])

    if volume.build.for_proof:
        return volume.through(partial(windows.assemble, graph, predict=predict), classes)
    sizes = volume.channels, classes
    return volume.through(partial(windows.assemble_loops, graph, predict=predict, channels=sizes), classes)


def _classes(model: onnx.ModelProto, channels: int, window: Sequence[int]) -> int:
    _, classes, *size = (dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim)
    if not (classes and all(size)):  # the exporter could not infer them
        feed = {model.graph.input[0].name: np.zeros((1, channels, *window), np.float32)}
        _, classes, *size = Session(model, []).run([name := model.graph.output[0].name], feed)[name].shape
    check_blendable(False, size, window)
    return classes


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Settings of the wrong type or shape fail in many ways, also inside the frameworks. All are bad input."""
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
