"""One model with one image: what `analyze`, `tolerance` and `cohort` share on either side of the engine."""

import hashlib
import platform
import shlex
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

import unet_star
from onnx_ops import Model, ModelError, Network, load_model
from onnx_ops.errors import SizeError
from onnx_ops.ports import Port
from specs import perturb
from specs.input_set import VARIES, InputSet
from specs.perturbations import WORDS
from specs.phrase import Phrase
from unet_star.errors import InputError
from unet_star.files.results.result import Report, Result
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, is_flat, read_subject
from unet_star.files.scans.window import with_window
from unet_star.options import Options
from unet_star.search import Scan
from unet_star.search.outcomes import Verdict, VoxelVerdicts
from unet_star.tasks.segmentation.deployment import Deployment, label_warnings
from unet_star.tasks.segmentation.measures import measure


@dataclass(frozen=True, eq=False)
class Case:
    subject: Subject
    network: Network
    onnx: bytes  # the model as it is verified, with any intensity window or sliding windows built in
    inputs: Report  # names, hashes and settings
    options: Options
    started: float = field(default_factory=time.perf_counter)
    warnings: tuple[str, ...] = ()  # that the question may not be the one that was meant

    @classmethod
    def open(
        cls,
        model: Any,
        image: Source,
        options: Options,
        preprocessing: Preprocessing | None,
        mask: Source | None,
        deployment: Deployment | None,
    ) -> "Case":
        started, loaded = time.perf_counter(), load_model(model)
        deployment = (deployment or Deployment()).completed_by(loaded)
        loaded = load_model(loaded, deployment.output, deployment.labels)
        subject = read_subject(image, preprocessing, mask, _port(loaded), options.memory)
        network = _network(deployment.applied(loaded, subject.image.shape), subject, options.workers)
        output = network.graph.shape(network.graph.output)[1:]
        if subject.mask is not None and subject.mask.shape != output:
            raise InputError(f"the mask has shape {subject.mask.shape}, and the segmentation {output}")
        onnx = network.model.proto.SerializeToString()
        inputs = {
            "model": identify(model) | {"verified_sha256": digest(onnx)},
            "image": identify(image) | {"verified_sha256": digest(subject.image), "shape": subject.image.shape},
            "mask": None if mask is None else identify(mask) | {"verified_sha256": digest(subject.mask)},
            "preprocessing": subject.preprocessing.stated(),
            "deployment": deployment.stated(),
            "spacing": subject.spacing,
        }
        # Blending hides how the model itself ends.
        own = loaded.segmenter((len(subject.image), *deployment.window)) if deployment.window else network
        return cls(subject, network, onnx, inputs, options, started, label_warnings(own))

    @classmethod
    def of(cls, result: Result) -> "Case":
        deployment = Deployment(**result.report["inputs"]["deployment"])
        model = load_model(result.model, None if deployment.window else deployment.output, deployment.labels)
        options = Options(memory=result.report["options"]["memory"])
        network = model.segmenter(result.subject.image.shape, options.workers)
        return cls(result.subject, network, result.model, result.report["inputs"], options)

    @property
    def has_regions(self) -> bool:
        """Whether a label is a mask with one bit for each channel."""
        return bool(self.network.labels and self.network.labels.regions)

    def input_set(self, texts: Sequence[str]) -> InputSet:
        return perturb(self.subject.image, texts, self.subject.spacing or (1, 1, 1))

    def segment(self) -> np.ndarray:
        """onnxruntime's labels of the clean image."""
        return Scan(self.network, self.subject.image, None, self.options).segment()

    def segment_at(self, input_set: InputSet, point: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """onnxruntime's labels of one member of a set, given those of the clean image."""
        return Scan(self.network, self.subject.image, input_set, self.options).segment_at(point, reference)

    def asked(self, texts: Sequence[str], options: Options) -> Report:
        """The part of a report that says what was asked."""
        inputs = self.inputs | {"perturbations": list(texts)}
        return {"warnings": list(self.warnings), "inputs": inputs, **provenance(options)}

    def conclude(self, texts: Sequence[str], input_set: InputSet, found: VoxelVerdicts, options: Options) -> Result:
        unstable = np.concatenate(
            [np.argwhere(plane[None] == Verdict.UNSTABLE) + (z, 0, 0) for z, plane in enumerate(found.verdicts)]
        )
        shape = found.verdicts.shape
        report = {
            "task": "analyze",
            "status": found.status,
            **self.measure(input_set, found),
            "observed": _observed(found),
            "generators": {"initial": int(found.initial_generators), "final": int(found.final_generators)},
            "seconds": {"analysis": found.seconds, "total": time.perf_counter() - self.started},
            "stages": found.stages,
            "units": found.units,
            "witnesses": len(found.witnesses),
            "strength_range": _strength_range(texts) if input_set.parameters == 1 else None,
            "slack": float(found.slack) if np.isfinite(found.slack) else None,
            "advice": [*found.advice, *self._placement_advice(found)],
            "output_shape": shape[1:] if is_flat(self.network.model.ports[0]) and shape[0] == 1 else shape,
            **self.asked(texts, options),
            "warnings": [*self.warnings, *self._placement_advice(found)],
        }
        witnesses = found.witnesses.reshape(len(found.witnesses), input_set.parameters)
        witness_of = found.witness_of[*unstable.T].astype(np.int32)
        return Result(report, found.verdicts, found.labels, witnesses, unstable, witness_of, self.subject, self.onnx)

    def measure(self, input_set: InputSet, found: VoxelVerdicts) -> Report:
        ends = (np.broadcast_to(end, input_set.parameters) for end in (0.0, 1.0))
        expected = input_set.expected_labels(found.labels, *ends)
        channels, spacing = self.network.graph.shape(self.network.graph.output)[0], self._output_spacing(found)
        return measure(found.labels, found.verdicts, channels, expected, self.subject.mask, spacing, self.has_regions)

    def _output_spacing(self, found: VoxelVerdicts) -> Sequence[float] | None:
        return self.subject.spacing if found.labels.shape == self.subject.image.shape[1:] else None

    def _placement_advice(self, found: VoxelVerdicts) -> list[str]:
        advice = []
        if self.subject.placement and not found.labels.any():
            advice.append("The model segments nothing. Check --axes, --clip and --scale against its training.")
        if self.subject.placement and not self._output_spacing(found):
            advice.append("The model's output has another size than its input, so it is not placed in the scan.")
        return advice


def _observed(found: VoxelVerdicts) -> Report | None:
    if not (seen := found.observed):
        return None
    counts = {"inputs": int(seen.inputs), "flips": int(seen.flips)}
    return counts | {"worst_dice": float(seen.worst_dice), "voxels": [int(end) for end in seen.voxels]}


def _port(model: Model) -> Port | None:
    with suppress(ModelError):  # a torch module has none until it has seen an image
        return model.ports[0]
    return None


def _network(model: Model, subject: Subject, threads: int) -> Network:
    try:
        network = model.segmenter(subject.image.shape, threads)
    except SizeError as error:
        if subject.placement and not subject.preprocessing.size:
            raise SizeError(f"{error}; fit the scan with --size and --spacing, or --preprocessing") from error
        raise
    if subject.preprocessing.hounsfield:
        return with_window(network.model, subject.preprocessing).segmenter(subject.image.shape, threads)
    return network


def changed(labels: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The voxels whose label is not the one expected of them."""
    return (labels != expected) & (expected != VARIES)


def as_texts(perturb: str | Sequence[str]) -> list[str]:
    return [perturb] if isinstance(perturb, str) else list(perturb)


def digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()


def identify(source: object) -> Report:
    """A file's name, without the folders above it, and its hash."""
    if not isinstance(source, Path | str):
        return {"name": type(source).__name__, "sha256": None}
    path = Path(source).absolute()
    if path.is_dir():
        return {"name": path.name, "sha256": None}
    with path.open("rb") as file:
        return {"name": path.name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def provenance(options: Options) -> Report:
    program = Path(sys.argv[0])
    ours = program.stem == "unet-star" or program.parent.name == "unet_star"
    versions = {"unet-star": unet_star.__version__, "python": platform.python_version()}
    versions |= {name: metadata.version(name) for name in ("onnx", "torch", "numpy")}
    return {
        "options": {name: value for name, value in asdict(options).items() if name != "checkpoint"},
        "versions": versions | {"onnxruntime": sys.modules["onnxruntime"].__version__},
        "command": shlex.join(["unet-star", *sys.argv[1:]]) if ours else None,
    }


def _strength_range(texts: Sequence[str]) -> tuple[float, float] | None:
    """The ends of a set's one parameter, in the units in which it was stated."""
    ranges = []
    for phrase in (Phrase.parse(text, WORDS) for text in texts):
        if "high" in phrase.settings:
            ranges.append(phrase.interval())
        for key in phrase.settings.keys() & {"eps", "degrees", "pixels", "percent", "contrast", "offset"}:
            sizes = phrase.numbers(key, 1, 2, 3)
            ranges += [(0 if phrase.word == "darkening" else -size, size) for size in sizes]
    moving = [(low, high) for low, high in ranges if low < high]
    return moving[0] if len(moving) == 1 else None
