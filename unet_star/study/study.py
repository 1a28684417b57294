"""One deployed function on one scan: what every task opens first."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from unet_star.errors import InputError
from unet_star.execution.budget import task_memory
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.region import is_box, read_region
from unet_star.files.scans.subject import Source, Subject
from unet_star.options import Options
from unet_star.study.deployment import Deployment
from unet_star.study.figures import name_of
from unet_star.study.hashes import digest, digest_array, identify_scan
from unet_star.study.identity import Inputs
from unet_star.study.label_steps import LabelSteps
from unet_star.study.limits import Limits
from unet_star.study.measures import Structures
from unet_star.study.perturbation import Perturbation
from unet_star.study.segmenter import DeployedModel, Segmenter, open_model
from unet_star.study.truth import Truth


@dataclass(frozen=True, eq=False)
class CleanRun:
    """The deployed function's result on the clean image."""

    raw: np.ndarray  # the labels before post-processing
    reference: np.ndarray  # the labels after post-processing
    margins: np.ndarray  # of the raw labels
    structures: Structures


@dataclass(eq=False)
class Study:
    """A model on one scan, with any mask and region. Opening one neither runs nor lowers the model, unless a mask or a
    region needs its output size."""

    model: DeployedModel
    segmenter: Segmenter
    subject: Subject
    inputs: Inputs
    started: float = field(default_factory=time.perf_counter)
    _moves: bool | None = None  # whether the perturbation that real runs were last prepared for moves the anatomy

    @classmethod
    def open(
        cls,
        model: DeployedModel,
        image: Source,
        options: Options,
        mask: Source | None = None,
        region: Source | None = None,
        proves: bool = False,
    ) -> "Study":
        """Read a scan, with any mask and region, for a model.

        If the output's size is needed, `proves` takes it from the lowered network, and otherwise from a real run.
        """
        started = time.perf_counter()
        subject = model.read(image, mask, options.memory)
        segmenter = model.on(subject, options)
        study = cls(model, segmenter, subject, _describe(model, segmenter, image, mask), started)
        if mask is None and region is None:
            return study
        if not (size := segmenter.known_output_size()):
            size = study.network_output if proves else study.clean.raw.shape
        if subject.mask is not None and subject.mask.shape != size:
            raise InputError(f"the mask has shape {subject.mask.shape}, and the segmentation {size}")
        if region is not None:
            asked = read_region(region, size, subject.placement, subject.underlay, model.deployment.region_names or ())
            source = {"name": str(region), "sha256": None} if is_box(region) else identify_scan(region)
            study.inputs["region"] = {
                **source,
                "verified_sha256": digest(asked),
                "voxels": int(np.count_nonzero(asked)),
            }  # type: ignore[typeddict-item]
            study.subject = replace(subject, asked=asked)
        return study

    @property
    def options(self) -> Options:
        return self.segmenter.options

    @property
    def names(self) -> list[str] | None:
        return self.inputs["deployment"].get("names")

    @cached_property
    def label_steps(self) -> LabelSteps:
        return LabelSteps.of(
            self.inputs.get("postprocessing", ()), self.inputs["deployment"].get("labels") == "regions"
        )

    @property
    def wanted(self) -> np.ndarray | None:
        """The mask of voxels whose raw labels are needed, or None for all. Post-processing needs all, whatever the
        region."""
        return None if self.label_steps else self.subject.asked

    @property
    def network_output(self) -> tuple[int, ...]:
        graph = self.segmenter.network.graph
        return graph.shape(graph.output)[1:]

    def prepare(self, moves: bool = False) -> None:
        """Plan real runs to fit the memory limit, unless that is done. A plan for motion suits all other
        perturbations."""
        if self._moves is None or (moves and not self._moves):
            self.segmenter.prepare(moves)
            self._moves = moves

    @cached_property
    def clean(self) -> CleanRun:
        """The labels and margins of the clean image, computed once. NaN or infinity in its scores is refused."""
        self.prepare()
        found = self.segmenter.clean()
        if broken := np.count_nonzero(found.broken()):
            raise InputError(f"the model gives NaN or infinity for {broken:,} voxels of the clean image")
        raw = np.ascontiguousarray(found.labels())
        parts = found.channels if found.regions else max(found.channels - 1, int(raw.max()), 1)
        if not found.channels:
            parts = max(parts, len(self.names or ()))
        with np.errstate(over="ignore", invalid="ignore"):
            margins = found.margins(raw)
        structures = self.structures(parts, found.regions, raw.shape)
        return CleanRun(raw, self.label_steps.apply(raw), margins, structures)

    @property
    def has_clean(self) -> bool:
        return "clean" in vars(self)

    @cached_property
    def clean_figures(self) -> np.ndarray:
        """The table of figures of the clean segmentation, within the region."""
        reference = self.subject.inside(self.clean.reference)
        return self.clean.structures.figures(reference, reference, None, self.truth)

    def structures(self, parts: int, regions: bool, output: tuple[int, ...]) -> Structures:
        """The `Structures` that measure an output of this shape. They have a spacing only on the input's own grid, if
        that is not sheared."""
        subject = self.subject
        has_lengths = output == subject.image.shape[1:] and (not subject.placement or subject.placement.is_square)
        plain = Structures(parts, regions, subject.spacing if has_lengths else None, self.inputs.get("drawn_labels"))
        if "tolerances" not in self.inputs:
            return plain
        names = [name_of(plain.part(number), self.names) for number in range(1, parts + 1)]
        tolerances = map(Limits.of(self.inputs["tolerances"]).tolerance_for, [names[0] if parts == 1 else None, *names])
        axes = subject.axes if output[0] > 1 else "S"
        return replace(plain, tolerances=list(tolerances), slice_axis=axes.replace("I", "S").index("S"))

    def with_contours(self, limits: Limits) -> "Study":
        """A copy of the study that also takes the contour measures, at the tolerances that the limits state."""
        study = replace(self, inputs={**self.inputs, "tolerances": limits.tolerances()})
        if self.has_clean:
            clean = self.clean
            known = self.clean.structures
            study.clean = replace(clean, structures=study.structures(known.parts, known.regions, clean.raw.shape))
        return study

    @cached_property
    def truth(self) -> Truth | None:
        subject = self.subject
        ignore = self.inputs.get("ignore_label")
        if subject.mask is None:
            return None
        if subject.placement and subject.truth is not None:
            return Truth.of(subject.truth, subject.mask.shape, subject.placement.nearest(), ignore, subject.asked)
        return Truth.of(subject.mask, subject.mask.shape, None, ignore, subject.asked)

    def inputs_under(self, perturbation: Perturbation) -> Inputs:
        """The record of the inputs, with the perturbations and the hash of each field as it is used."""
        inputs = self.inputs.copy()
        inputs["perturbations"] = perturbation.texts
        if fields := perturbation.fields:
            inputs["fields"] = [{"file": name, "verified_sha256": digest_array(one)} for name, one in fields.items()]
        return inputs

    def warnings(self, reference: np.ndarray) -> list[str]:
        """Warnings that the question may not be the one that was meant. None of them can make an answer wrong."""
        subject = self.subject
        found = [*self.segmenter.warnings, *subject.notes]
        if subject.placement and not reference.any():
            is_framework = self.segmenter.pipeline and self.segmenter.pipeline["kind"] != "recipe"
            suspects = "the scan's anatomy and units" if is_framework else "--axes, --clip and --scale"
            found.append(f"The model segments nothing. Check {suspects} against its training.")
        if subject.placement and reference.shape != subject.image.shape[1:]:
            found.append("The model's output has another size than its input, so it is not placed in the scan.")
        return found

    def shape_in_report(self, output: tuple[int, ...]) -> tuple[int, ...]:
        """The output's shape as a report states it: without the z axis for a 2D model."""
        return output[1:] if self.segmenter.is_flat and output[0] == 1 else output

    def nothing_segmented(self) -> InputError:
        where = "the clean image" if self.subject.asked is None else "the region"
        return InputError(f"the model segments nothing in {where}, so no limit can be kept")


@contextmanager
def opened_model(
    model: Any, options: Options, preprocessing: Preprocessing | None, deployment: Deployment | None, proves: bool
) -> Iterator[DeployedModel]:
    """Read a model, and hold the task inside to `--memory`, unless it runs the user's own code."""
    with nullcontext() if callable(model) and not proves else task_memory(options.resources):
        yield open_model(model, preprocessing, deployment)


def _describe(model: DeployedModel, segmenter: Segmenter, image: Source, mask: Source | None) -> Inputs:
    subject = segmenter.subject
    inputs: Inputs = {
        "model": model.record,
        "image": {**identify_scan(image), "verified_sha256": digest(subject.image), "shape": subject.image.shape},
        "mask": None
        if mask is None
        else {**identify_scan(mask), "verified_sha256": digest(np.ascontiguousarray(subject.truth))},
        "region": None,
        "preprocessing": subject.preprocessing.stated(),
        "deployment": segmenter.deployment.stated(),
        "spacing": subject.spacing,
    }
    if subject.placement:
        inputs["image"]["placement_sha256"] = digest(json.dumps(asdict(subject.placement)).encode())
    if drawn := subject.structures:
        inputs["drawn_labels"] = sorted(drawn)
        inputs["deployment"].setdefault(
            "names", [drawn.get(label, f"class {label}") for label in range(1, max(drawn) + 1)]
        )
    if segmenter.pipeline:
        inputs["pipeline"] = segmenter.pipeline
    if segmenter.label_steps:
        inputs["postprocessing"] = list(segmenter.label_steps)
    if segmenter.ignore_label is not None:
        inputs["ignore_label"] = segmenter.ignore_label
    return inputs
