"""One model with one image: what `analyze`, `tolerance` and `cohort` share on either side of the engine."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from onnx_ops import Model, ModelError, Network, load_model
from onnx_ops.ports import Port
from specs import perturb
from specs.input_set import VARIES, InputSet
from specs.perturbations import strength_range
from unet_star import native
from unet_star.files.pipelines.held import Held
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, is_flat, read_subject
from unet_star.files.scans.window import with_window
from unet_star.options import Options
from unet_star.results.result import Report, Result
from unet_star.search import Scan
from unet_star.search.outcomes import Verdict, VoxelVerdicts
from unet_star.study.deployment import Deployment, label_warnings
from unet_star.study.measures import measure
from unet_star.tasks.segmentation.figures import Groups
from unet_star.tasks.segmentation.observed import observed
from unet_star.tasks.segmentation.record import (
    check_mask,
    describe_inputs,
    describe_perturbations,
    output_spacing,
    placement_advice,
    provenance,
    size_advice,
    within,
)
from unet_star.tasks.segmentation.staging import Staged, doubts_over
from unet_star.tiling import inference
from unet_star.tiling.scan import SMALL


@dataclass(frozen=True, eq=False)
class Case:
    subject: Subject
    network: Network
    onnx: bytes  # the model as it is verified, with any intensity window or sliding windows built in
    inputs: Report  # names, hashes and settings
    options: Options
    started: float = field(default_factory=time.perf_counter)
    warnings: tuple[str, ...] = ()  # that the question may not be the one that was meant
    held: tuple[Held, ...] = ()  # what a pipeline takes from the clean scan
    _doubts: dict[tuple[str, ...], list[str]] = field(default_factory=dict)  # on those, for each set that was made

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
        started = time.perf_counter()
        staged = Staged.of(model, image, preprocessing, mask, deployment, options.memory, for_proof=True)
        loaded = load_model(staged.proto if staged else model)
        deployment = staged.deployment if staged else (deployment or Deployment()).completed_by(loaded)
        loaded = load_model(loaded, deployment.output, deployment.labels)
        subject = staged.subject if staged else read_subject(image, preprocessing, mask, _port(loaded), options.memory)
        if staged:
            network = staged.network(loaded, options.workers)
        else:
            network = _network(deployment.applied(loaded, subject.image.shape), subject, options.workers)
        check_mask(subject, network.graph.shape(network.graph.output)[1:])
        onnx = network.model.proto.SerializeToString()
        inputs = describe_inputs(model, onnx, image, mask, subject, deployment)
        if staged:
            warnings = *staged.warnings, *native.warnings()
            return cls(subject, network, onnx, inputs | staged.record, options, started, warnings, staged.held)
        # Blending hides how the model itself ends.
        own = loaded.segmenter((len(subject.image), *deployment.window)) if deployment.window else network
        return cls(subject, network, onnx, inputs, options, started, (*label_warnings(own), *native.warnings()))

    @classmethod
    def of(cls, result: Result) -> "Case":
        deployment = Deployment(**result.report["inputs"]["deployment"])
        model = load_model(result.model, None if deployment.window else deployment.output, deployment.labels)
        options = Options(memory=result.report["options"]["memory"])
        network = model.segmenter(result.subject.image.shape, options.workers)
        return cls(result.subject, network, result.model, result.report["inputs"], options)

    def within(self, region: Source | None) -> "Case":
        """The same case, asked only about the voxels of a box or a mask."""
        if region is None:
            return self
        graph = self.network.graph
        subject, inputs = within(region, self.subject, self.inputs, graph.shape(graph.output)[1:])
        return replace(self, subject=subject, inputs=inputs)

    @property
    def has_regions(self) -> bool:
        """Whether a label is a mask with one bit for each channel."""
        return bool(self.network.labels and self.network.labels.regions)

    def input_set(self, texts: Sequence[str]) -> InputSet:
        members = perturb(self.subject.image, texts, self.subject.spacing, self.subject.read_field)
        if self.held:
            self._doubts[tuple(texts)] = doubts_over(self.held, members)
        return members

    def doubts(self, texts: Sequence[str]) -> list[str]:
        """Where a pipeline's result stops short of it. A search's texts name no one set, and get those of all."""
        return self._doubts.get(tuple(texts), list(dict.fromkeys(chain(*self._doubts.values()))))

    def segment(self) -> np.ndarray:
        """onnxruntime's labels of the clean image."""
        return inference.segment(Scan(self.network, self.subject.image, None, self.options))

    def segment_at(self, input_set: InputSet, point: np.ndarray, reference: np.ndarray) -> np.ndarray:
        """onnxruntime's labels of one member of a set, given those of the clean image. Only those asked about hold."""
        return inference.segment_at(self._scan(input_set), point, reference)

    def _scan(self, input_set: InputSet) -> Scan:
        return Scan(self.network, self.subject.image, input_set, self.options, self.subject.asked)

    def asked(self, texts: Sequence[str], options: Options) -> Report:
        """The part of a report that says what was asked."""
        inputs = self.inputs | describe_perturbations(texts, self.subject)
        return {"warnings": [*self.warnings, *self.doubts(texts)], "inputs": inputs, **provenance(options)}

    def conclude(
        self, texts: Sequence[str], input_set: InputSet, found: VoxelVerdicts, options: Options, may_run: bool = True
    ) -> Result:
        """Unless it `may_run` the model, `observed` has only what the engine noted."""
        unstable = np.concatenate(
            [np.argwhere(plane[None] == Verdict.UNSTABLE) + (z, 0, 0) for z, plane in enumerate(found.verdicts)]
        )
        shape, part = found.verdicts.shape, found.proved_part
        ends = strength_range(texts) if input_set.parameters == 1 else None
        report = {
            "task": "analyze",
            "status": found.status,
            **self.measure(input_set, found),
            "observed": observed(self._scan(input_set), self.subject, self._groups(found), found, may_run),
            "generators": {"initial": int(found.initial_generators), "final": int(found.final_generators)},
            "seconds": {"analysis": found.seconds, "total": time.perf_counter() - self.started},
            "stages": found.stages,
            "units": found.units,
            "witnesses": len(found.witnesses),
            "strength_range": ends,
            "proved_range": [(1 - at) * ends[0] + at * ends[1] for at in (part.low, part.high)]
            if ends and part
            else None,
            "forecast": found.forecast and asdict(found.forecast),
            "rechecked": False,
            "slack": float(found.slack) if np.isfinite(found.slack) else None,
            "advice": [*self.doubts(texts), *found.advice, *placement_advice(self.subject, found.labels)],
            "output_shape": shape[1:] if is_flat(self.network.model.ports[0]) and shape[0] == 1 else shape,
            **self.asked(texts, options),
            "warnings": [*self.warnings, *self.doubts(texts), *placement_advice(self.subject, found.labels)],
        }
        witnesses = found.witnesses.reshape(len(found.witnesses), input_set.parameters)
        witness_of = found.witness_of[*unstable.T].astype(np.int32)
        arrays = found.verdicts, found.labels, witnesses, unstable, witness_of
        return Result(report, *arrays, self.subject, self.onnx, found.certificate)

    def measure(self, input_set: InputSet, found: VoxelVerdicts, distances: bool = True) -> Report:
        ends = (np.broadcast_to(end, input_set.parameters) for end in (0.0, 1.0))
        # Only robust voxels need theirs, and following a motion takes 300 bytes and a microsecond for each voxel.
        is_vain = not (input_set.is_local or found.labels.size <= SMALL or (found.verdicts == Verdict.ROBUST).any())
        expected = (
            np.broadcast_to(np.int8(VARIES), found.labels.shape)
            if is_vain
            else input_set.expected_labels(found.labels, *ends)
        )
        spacing, mask = output_spacing(self.subject, found.labels), self.subject.mask
        return measure(
            found.labels,
            found.verdicts,
            self._channels,
            expected,
            mask,
            spacing,
            self.has_regions,
            distances,
            self.subject.asked,
        )

    @property
    def _channels(self) -> int:
        return self.network.graph.shape(self.network.graph.output)[0]

    def _groups(self, found: VoxelVerdicts) -> Groups:
        parts = self._channels if self.has_regions else self._channels - 1
        return Groups(parts, self.has_regions, output_spacing(self.subject, found.labels))


def _port(model: Model) -> Port | None:
    with suppress(ModelError):  # a torch module has none until it has seen an image
        return model.ports[0]
    return None


def _network(model: Model, subject: Subject, threads: int) -> Network:
    with size_advice(subject):
        network = model.segmenter(subject.image.shape, threads)
    if subject.preprocessing.hounsfield:
        return with_window(network.model, subject.preprocessing).segmenter(subject.image.shape, threads)
    return network


def changed(labels: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The voxels whose label is not the one expected of them."""
    return (labels != expected) & (expected != VARIES)
