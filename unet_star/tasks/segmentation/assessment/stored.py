"""The draws of a stored assessment, made again from its seed."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.results.assessment import Assessment
from unet_star.results.folder import stored_study
from unet_star.results.positions import place_in
from unet_star.revision import REVISION
from unet_star.study.measures import signed
from unet_star.study.perturbation import Perturbation
from unet_star.tasks.segmentation.assessment.conclusion import conclude
from unet_star.tasks.segmentation.assessment.design import Design, Sampling
from unet_star.tasks.segmentation.assessment.experiment import Experiment, member_of


def experiment_of(folder: Path, result: Assessment) -> Experiment:
    report = result.report
    sampling = Sampling(report["risk_asked"], report["confidence"], report["inputs"]["seed"])
    asked = len(result.sample) + (report["status"] != "complete")
    study = stored_study(folder, report, result.subject)
    return Experiment.of(study, _perturbation(result), Design.of(report["design"], sampling, asked))


def drawn_image(result: Assessment, index: int | None = None, voxel: Sequence[int] | None = None) -> np.ndarray:
    """The input of draw `index`, or of one that flips `voxel`, or else of the worst."""
    report = result.report
    if index is None and voxel is not None:
        index = int(result.sample.flipped_by[place_in(result.reference.shape, voxel)])
        if index < 0:
            raise InputError("no draw flipped that voxel")
    index = report["worst_draw"] if index is None else index
    if index is None or index not in range(len(result.sample)):
        raise InputError(f"there is no draw {index or 0}: the assessment made {len(result.sample)}, numbered from 0")
    distribution = _perturbation(result).distribution(result.subject)
    return member_of(distribution, report["inputs"]["seed"], report["design"]["ends"], index).image


def telling_draws(result: Assessment) -> list[int]:
    """The indices of the draws to replay: the worst, the one with most flips, and those with the foreground's extreme
    figures."""
    sample = result.sample
    worst = result.report["worst_draw"]
    if worst is None or result.report["not_repeatable"]:
        return []
    extremes = signed(np.array(sample.figures)[:, 0]).argmax(0).tolist()
    return sorted({worst, int(np.array(sample.counts)[:, 0].argmax()), *extremes})


def contradictions(folder: Path, result: Assessment) -> Iterator[str]:
    """Yield a message for each thing in a stored assessment that rerunning its key draws, or rederiving its figures,
    contradicts."""
    if result.report["not_repeatable"]:
        return
    experiment = experiment_of(folder, result)
    report = dict(result.report)
    sample = result.sample
    if differs := np.count_nonzero(experiment.study.clean.reference != result.reference):
        yield f"{differs} voxels have another label on the clean image"
        return
    for index in telling_draws(result):
        draw = experiment.draw(index)
        if outside := np.count_nonzero(~result.envelope.ravel()[draw.flips]):
            yield f"draw {index} flips {outside} voxels outside the envelope"
        has_figures = np.allclose(draw.figures[:, : sample.width], sample.figures[index])
        if (len(draw.flips), draw.broken) != sample.counts[index][:2] or not has_figures:
            yield f"draw {index} does not give the figures that are stored for it"
    figures, envelope = conclude(experiment, sample)
    if not np.array_equal(envelope, result.envelope):
        yield "the envelope does not follow from the stored sample"
    # Earlier revisions drew bounds from a sample by other rules, and say so.
    for name in figures if report["revision"] == REVISION else ("clean", "observed"):
        if _rounded(figures[name]) != _rounded(report[name]):
            yield f"the report's {name} does not follow from the stored sample"


def _perturbation(result: Assessment) -> Perturbation:
    return Perturbation(result.report["inputs"]["perturbations"], result.subject.fields)


def _rounded(value: object) -> object:
    """A JSON value with its floats rounded to 9 places, since another SciPy may differ in the last digits."""
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 9))
