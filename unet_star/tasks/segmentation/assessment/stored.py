"""The draws of a stored assessment, made again from its seed."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from specs.distribution import Distribution
from unet_star.errors import InputError
from unet_star.results.assessment import Assessment
from unet_star.tasks.segmentation.assessment.conclusion import conclude
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.guarantee import Sampling
from unet_star.tasks.segmentation.figures import BADNESS
from unet_star.tasks.segmentation.record import place_in


def drawn_image(result: Assessment, index: int | None = None, voxel: Sequence[int] | None = None) -> np.ndarray:
    """The input of draw `index`, or of one that flips `voxel`, or else of the worst."""
    if index is None and voxel is not None:
        index = int(result.sample.flipped_by[place_in(result.reference.shape, voxel)])
        if index < 0:
            raise InputError("no draw flipped that voxel")
    index, inputs = result.report["worst_draw"] if index is None else index, result.report["inputs"]
    if index not in range(len(result.sample)):
        raise InputError(f"there is no draw {index or 0}: the assessment made {len(result.sample)}, numbered from 0")
    subject = result.subject
    distribution = Distribution(subject.image, inputs["perturbations"], subject.spacing, subject.read_field)
    return distribution.draw(inputs["seed"], index).image


def telling_draws(result: Assessment) -> list[int]:
    """The worst draw, the one with most flips, and those with the foreground's extreme figures."""
    if not len(sample := result.sample):
        return []
    extremes = (np.array(sample.figures)[:, 0] * BADNESS[: sample.width]).argmax(0).tolist()
    return sorted({result.report["worst_draw"], int(np.array(sample.counts)[:, 0].argmax()), *extremes})


def contradictions(result: Assessment) -> Iterator[str]:
    """Runs the telling draws, and derives the report and the envelope from the stored sample again."""
    experiment, report, sample = Experiment.of(result), result.report, result.sample
    if differs := np.count_nonzero(experiment.reference != result.reference):
        yield f"{differs} voxels have another label on the clean image"
        return
    for index in telling_draws(result):
        draw = experiment.draw(index)
        if outside := np.count_nonzero(~result.envelope.ravel()[draw.flips]):
            yield f"draw {index} flips {outside} voxels outside the envelope"
        if (len(draw.flips), draw.broken) != sample.counts[index] or not np.allclose(
            draw.figures[:, : sample.width], sample.figures[index]
        ):
            yield f"draw {index} does not give the figures that are stored for it"
    figures, envelope = conclude(experiment, sample, Sampling(report["risk_asked"], report["confidence"]))
    if not np.array_equal(envelope, result.envelope):
        yield "the envelope does not follow from the stored sample"
    for name, value in figures.items():
        if _rounded(value) != _rounded(report[name]):
            yield f"the report's {name} does not follow from the stored sample"


def _rounded(value: object) -> object:
    """Another SciPy may differ in the last digits."""
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 9))
