"""A pipeline compiled for one scan, so that every task can treat it as a plain model on the scan's own grid."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnx_ops import Model, Network, load_model
from onnx_ops.errors import UnsupportedError
from onnx_ops.sliding import sliding_window
from specs.input_set import InputSet
from unet_star.errors import InputError
from unet_star.files.pipelines.held import Held
from unet_star.files.pipelines.pipeline import Pipeline, Scan
from unet_star.files.pipelines.reading import is_saved_pipeline, read_pipeline
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source, Subject, is_array, read_subject
from unet_star.results.wording import Report
from unet_star.study.deployment import FOR_PIPELINES, Deployment

_RESAMPLED = (
    "The verdicts are about the pipeline run on the resampled scan. Given the scan as it is stored, it would write "
    "other labels."
)


@dataclass(frozen=True, eq=False)
class Staged:
    subject: Subject
    proto: onnx.ModelProto
    deployment: Deployment  # how that model's output is read
    held: tuple[Held, ...]
    record: Report  # for the report's inputs

    @classmethod
    def of(
        cls,
        model: Any,
        image: Source,
        preprocessing: Preprocessing | None,
        mask: Source | None,
        deployment: Deployment | None,
        memory: float,
        for_proof: bool,
    ) -> "Staged | None":
        """None for a model that is verified on its own grid."""
        steps, deployment = preprocessing or Preprocessing(), deployment or Deployment()
        if not (pipeline := saved_pipeline(model, steps, deployment) or _recipe(model, steps, deployment)):
            return None
        if is_array(image):
            raise InputError(f"a {pipeline.kind} takes a scan, since an array has no spacing or orientation")
        as_stored = Preprocessing(axes="stored", hounsfield=True, channels=steps.channels)
        subject = read_subject(image, as_stored, mask, memory=memory, channels=pipeline.channels)
        assert subject.placement
        path = Path(str(image))
        own_notes = (note for note in subject.notes if note.startswith(f"{path.absolute().name} "))
        is_resampled = pipeline.kind != "recipe" and any("was resampled" in note for note in own_notes)
        scan = Scan(subject.image, subject.placement, None if is_resampled else path, subject.mask)
        compiled = pipeline.compile(scan, for_proof)
        record = {
            "kind": pipeline.kind,
            "sha256": pipeline.sha256,
            "steps": pipeline.steps,
            "held": list(dict.fromkeys(held.what for held in compiled.held)),
            "left_out": [*compiled.left_out, *[_RESAMPLED] * is_resampled],
        }
        reading = Deployment(labels=compiled.labels, names=deployment.names or pipeline.names or None)
        return cls(subject, compiled.proto, reading, compiled.held, {"pipeline": record})

    def network(self, model: Model, threads: int) -> Network:
        try:
            return model.segmenter(self.subject.image.shape, threads)
        except UnsupportedError as error:  # every window repeats the same nodes
            problems = (re.sub(r"window\d+/(network\d+/|model/)", "", problem) for problem in error.problems)
            raise InputError(f"{UnsupportedError(*dict.fromkeys(problems))}; assess takes any network") from None

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(self.record["pipeline"]["left_out"])


def saved_pipeline(model: Any, steps: Preprocessing | None, deployment: Deployment) -> Pipeline | None:
    """None for an ONNX model. A pipeline's perturbations are in the scan's units anyway, so `hounsfield` may be set."""
    if not (isinstance(model, Pipeline) or is_saved_pipeline(model)):
        if needless := sorted(deployment.stated().keys() & FOR_PIPELINES):
            raise InputError(f"{needless[0]} is for an nnU-Net folder or a MONAI bundle, not for an ONNX model")
        return None
    stated = (steps or Preprocessing()).stated().keys() | deployment.stated().keys()
    if needless := sorted(stated - {"hounsfield", "channels", "names", *FOR_PIPELINES}):
        raise InputError(f"an nnU-Net folder or a MONAI bundle states its own steps, so it takes no {needless[0]}")
    if isinstance(model, Pipeline):
        return model
    folds = [str(fold) for fold in deployment.folds or ()]
    return read_pipeline(Path(model), deployment.weights, folds, deployment.step_size, not deployment.disable_tta)


def _recipe(model: Any, steps: Preprocessing, deployment: Deployment) -> Pipeline | None:
    if not steps.is_on_scan:
        return None
    from unet_star.files.pipelines.recipe import Recipe

    loaded = load_model(model)

    def deployed(shape: tuple[int, ...]) -> Model:
        applied = deployment.applied(loaded, shape)
        return applied if deployment.window else sliding_window(applied, shape, shape[1:])

    recipe = Recipe(loaded, steps, deployed)
    recipe.steps += [f"{name} = {value}" for name, value in deployment.stated().items()]
    return recipe


def doubts_over(held: Iterable[Held], input_set: InputSet) -> list[str]:
    """Warnings for the crops that are not proved to stay as they are. Anything else that may move is refused."""
    if not held:
        return []
    enclosure = input_set.enclose(np.zeros(input_set.parameters), np.ones(input_set.parameters))
    radius = enclosure.radius
    radius += enclosure.doubt * (radius > 0)  # a voxel that nothing moves, such as a zero under a gain, is its anchor
    moving = [one for one in held if not one.is_kept(enclosure.anchor - radius, enclosure.anchor + radius)]
    if strict := next((one for one in moving if not one.is_crop), None):
        raise InputError(f"this perturbation may change {strict.what}, which a proof cannot follow; assess can")
    return [_doubt(one, "may") for one in moving]


def doubts_among(held: Iterable[Held], images: Iterable[np.ndarray]) -> list[str]:
    """Warnings for the crops that one of these scans changes."""
    moving = {one: None for image in (images if held else ()) for one in held if not one.is_kept(image, image)}
    return [_doubt(one, "does") for one in moving]


def _doubt(held: Held, verb: str) -> str:
    return (
        f"This perturbation {verb} change {held.what}. The result keeps that of the clean scan, so it stops short of "
        "what the pipeline would write."
    )
