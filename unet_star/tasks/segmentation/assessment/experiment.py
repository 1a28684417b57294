"""One model, one image and one distribution, from which numbered draws are made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from onnxruntime import RunOptions

from onnx_ops import Model, load_model
from onnx_ops.black_box import BlackBox, Output, ports_of
from onnx_ops.loading import is_module, load_proto
from onnx_ops.sliding import Windows
from specs.distribution import Distribution, Member
from specs.geometry.words import MOTIONS
from specs.perturbations import parse_phrases
from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.files.pipelines.held import Held
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, read_subject
from unet_star.options import Options
from unet_star.results.assessment import Assessment
from unet_star.results.sample import Draw, is_pilot
from unet_star.results.wording import Report
from unet_star.study.deployment import Deployment, regions_warning
from unet_star.study.segmenter.budget import Budget
from unet_star.study.segmenter.runner import Runner as Segmenter
from unet_star.tasks.segmentation.figures import Groups
from unet_star.tasks.segmentation.record import (
    check_mask,
    describe_inputs,
    describe_perturbations,
    output_spacing,
    size_advice,
    within,
)
from unet_star.tasks.segmentation.staging import Staged, doubts_among

CHECKED_DRAWS = 8


@dataclass(frozen=True, eq=False)
class Experiment:
    """Picklable. Draw `i` depends on the seed and on `i` alone, so it is the same wherever and whenever it runs."""

    subject: Subject
    segmenter: Segmenter
    budget: Budget
    distribution: Distribution
    reference: np.ndarray
    margins: np.ndarray  # of the clean image
    groups: Groups
    inputs: Report  # names, hashes and settings, with the perturbations and the seed
    warnings: tuple[str, ...]
    seconds: float  # of the reference pass
    held: tuple[Held, ...] = ()  # what a pipeline takes from the clean scan

    @classmethod
    def open(
        cls,
        model: Any,
        image: Source,
        texts: Sequence[str],
        seed: int,
        options: Options,
        preprocessing: Preprocessing | None = None,
        mask: Source | None = None,
        deployment: Deployment | None = None,
    ) -> "Experiment":
        staged = Staged.of(model, image, preprocessing, mask, deployment, options.memory, for_proof=False)
        deployment, loaded = deployment or Deployment(), load_model(model) if is_module(model) else model
        if isinstance(loaded, Model):
            deployment = deployment.completed_by(loaded)
        if staged:
            subject, proto, deployment = staged.subject, staged.proto, staged.deployment
        elif export := getattr(loaded, "exported", None):  # a torch module, which has no ports before it sees an image
            subject = read_subject(image, preprocessing, mask, memory=options.memory)
            proto = export((len(subject.image), *(deployment.window or subject.image.shape[1:]))).proto
        else:
            subject = read_subject(image, preprocessing, mask, ports_of(proto := load_proto(loaded))[0], options.memory)
        inputs = describe_inputs(model, proto.SerializeToString(), image, mask, subject, deployment)
        box = BlackBox(proto, deployment.output, deployment.labels, options.device != "cpu")
        inputs |= (staged.record if staged else {}) | describe_perturbations(texts, subject) | {"seed": seed}
        with size_advice(subject):
            opened = cls._of(subject, box, deployment, options, inputs)
        return replace(opened, warnings=staged.warnings, held=staged.held) if staged else opened

    @classmethod
    def of(cls, stored: Assessment) -> "Experiment":
        inputs, options = stored.report["inputs"], Options(memory=stored.report["options"]["memory"])
        deployment = Deployment(**inputs["deployment"])
        box = BlackBox(load_proto(stored.model), deployment.output, deployment.labels, stored.report["device"] != "cpu")
        return cls._of(stored.subject, box, deployment, options, inputs)

    @classmethod
    def _of(
        cls, subject: Subject, box: BlackBox, deployment: Deployment, options: Options, inputs: Report
    ) -> "Experiment":
        image, texts, windows = subject.image, inputs["perturbations"], None
        if deployment.window:
            mirror = ["zyx".index(axis) for axis in deployment.mirror]
            windows = Windows(image.shape[1:], deployment.window, deployment.overlap, deployment.blend, mirror)
        segmenter = Segmenter(box, subject.preprocessing, windows)
        moves = any(phrase.word in MOTIONS for phrase in parse_phrases(image, texts))
        budget, segmenter = Budget.of(segmenter, image, moves, options.memory).fitted(segmenter, image.shape)
        distribution = Distribution(image, texts, subject.spacing, subject.read_field)
        box.keeps_memory = budget.keeps_memory
        if options.device == "cuda" and box.session.device != "cuda":
            raise InputError("--device cuda: onnxruntime has no working CUDA provider; install onnxruntime-gpu")
        clock, clean = Clock(), segmenter.run(image)
        if broken := np.count_nonzero(clean.broken()):
            raise InputError(f"the model gives NaN or infinity for {broken:,} voxels of the clean image")
        reference = np.ascontiguousarray(clean.labels())
        check_mask(subject, reference.shape)
        if moves:
            distribution.draw(0, 0).moved(reference)  # refuses an output of another size
        parts = clean.channels if clean.regions else max(clean.channels - 1, int(reference.max()), 1)
        suggests_regions = box.endings[0].is_sigmoid and clean.channels > 1 and not clean.regions
        warnings = (regions_warning(clean.channels),) if suggests_regions else ()
        groups, margins = Groups(parts, clean.regions, output_spacing(subject, reference)), _margins(clean, reference)
        return cls(
            subject, segmenter, budget, distribution, reference, margins, groups, inputs, warnings, clock.elapsed
        )

    def within(self, region: Source | None) -> "Experiment":
        """The same experiment, asked only about the voxels of a box or a mask."""
        if region is None:
            return self
        subject, inputs = within(region, self.subject, self.inputs, self.reference.shape)
        return replace(self, subject=subject, inputs=inputs)

    def under(self, texts: Sequence[str], seed: int) -> "Experiment":
        """The same kinds of perturbation with other values."""
        distribution = Distribution(self.subject.image, texts, self.subject.spacing, self.subject.read_field)
        inputs = {key: value for key, value in self.inputs.items() if key != "fields"}  # these texts may name none
        inputs |= describe_perturbations(texts, self.subject) | {"seed": seed}
        return replace(self, distribution=distribution, inputs=inputs)

    @cached_property
    def doubts(self) -> list[str]:
        """Where a pipeline's result stops short of it, as far as the first draws show."""
        return doubts_among(self.held, (self.member(index).image for index in range(CHECKED_DRAWS)))

    def member(self, index: int) -> Member:
        return self.distribution.draw(self.inputs["seed"], index)

    def draw(self, index: int, switch: RunOptions | None = None) -> Draw:
        """A voxel without a finite score counts as flipped, and against every figure."""
        member, mask = self.member(index), self.subject.mask
        output, expected = self.segmenter.run(member.image, switch), member.moved(self.reference)
        margins, inside = _margins(output, expected) if is_pilot(index) else None, self.subject.inside
        labels, expected, broken = inside(output.labels()), inside(expected), inside(output.broken())
        figures = self.groups.figures(labels, expected, broken, None if mask is None else inside(member.moved(mask)))
        return Draw(np.flatnonzero((labels != expected) | broken), int(np.count_nonzero(broken)), figures, margins)


def _margins(output: Output, expected: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):
        return output.margins(expected)
