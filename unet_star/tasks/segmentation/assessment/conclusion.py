"""A sample's figures, as the report states them."""

import math

import numpy as np

from unet_star.files.results.sample import Sample, pilot_in
from unet_star.files.results.wording import Report
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.figures import (
    BADNESS,
    DICE,
    LEAST_MASK_DICE,
    LEAST_VOXELS,
    MOST_MASK_DICE,
    MOST_VOXELS,
)
from unet_star.tasks.segmentation.assessment.guarantee import Sampling, envelope_of, limits_of


def conclude(experiment: Experiment, sample: Sample, sampling: Sampling) -> tuple[Report, np.ndarray]:
    """The figures and the envelope. With too few draws for any statement, the envelope is the whole volume."""
    groups, reference, mask = experiment.groups, experiment.reference, experiment.subject.mask
    calibration = len(sample) - pilot_in(len(sample))
    risk = max(sampling.risk, sampling.risk_after(calibration, groups.scores))
    clean = groups.figures(reference, reference, np.zeros(reference.shape, bool), mask)
    badness = np.reshape(sample.figures, (-1, *clean.shape)) * BADNESS  # [draws, groups, figures]
    envelope, observed, likely, worst = np.ones(reference.shape, bool), None, None, None
    if len(sample):
        observed = {"inputs": len(sample), "flips": int(np.count_nonzero(sample.times))}
        observed |= _stated(experiment, badness.max(0) * BADNESS, "worst_dice")
        worst = max(range(len(sample)), key=lambda index: (badness[index, 0, DICE], sample.counts[index][0]))
    if risk < 1:
        envelope = envelope_of(sample, reference)
        likely = {"envelope": int(np.count_nonzero(envelope))}
        likely |= _stated(experiment, _limits(experiment, badness, clean, envelope), "dice_at_least")
    figures = {
        "status": "complete" if risk == sampling.risk else "timeout",
        "draws": len(sample),
        "pilot": pilot_in(len(sample)),
        "scores": groups.scores,
        "risk": risk,
        "risk_asked": sampling.risk,
        "confidence": sampling.confidence,
        "clean": _stated(experiment, clean, None),
        "observed": observed,
        "likely": likely,
        "worst_draw": worst,
        "broken_draws": sum(broken > 0 for _, broken in sample.counts),
    }
    return figures, envelope


def _limits(experiment: Experiment, badness: np.ndarray, clean: np.ndarray, envelope: np.ndarray) -> np.ndarray:
    """`[groups, figures]`. The Dice of a class that the clean image lacks is 0 or 1 by one voxel: it gets no limit."""
    sizes, groups, reference = clean[:, LEAST_VOXELS], experiment.groups, experiment.reference
    step = np.repeat(1 / np.maximum(sizes, 1), len(BADNESS)).reshape(clean.shape)  # about what one voxel changes
    step[:, [LEAST_VOXELS, MOST_VOXELS]] = 1
    limits = np.broadcast_to([0.0, 0.0, reference.size, 0.0, 1.0] * BADNESS, clean.shape).copy()  # always true
    asked = np.ones(clean.shape, bool)
    asked[np.ix_(sizes == 0, [DICE, LEAST_MASK_DICE, MOST_MASK_DICE])] = False
    asked[:, LEAST_MASK_DICE:] &= experiment.subject.mask is not None
    is_part = (np.arange(len(clean)) > 0)[:, None] & (groups.parts > 1)
    for chosen in filter(np.any, (asked & ~is_part, asked & is_part)):
        limits[chosen] = np.minimum(limits[chosen], limits_of(badness[:, chosen], step[chosen]))
    if not experiment.distribution.moves:  # an input that stays inside the envelope meets these too
        limits = np.minimum(limits, groups.figures(reference, reference, envelope, experiment.subject.mask) * BADNESS)
    limits[:, [LEAST_VOXELS, MOST_VOXELS]] = np.floor(limits[:, [LEAST_VOXELS, MOST_VOXELS]])
    return limits * BADNESS + 0.0  # no negative zero


def _stated(experiment: Experiment, figures: np.ndarray, dice: str | None) -> Report:
    """Each figure as a pair of ends; or, without a name for the Dice, as the clean image's one value."""
    subject, regions = experiment.subject, experiment.groups.regions
    spacing = subject.spacing if experiment.reference.shape == subject.image.shape[1:] else None

    def of(group: int) -> Report:
        ends: Report = {"voxels": [int(figures[group, end]) for end in (LEAST_VOXELS, MOST_VOXELS)]}
        if spacing:
            ends["ml"] = [voxels * math.prod(spacing) / 1000 for voxels in ends["voxels"]]
        if subject.mask is not None and not (regions and group):
            ends["dice_with_mask"] = figures[group, LEAST_MASK_DICE:].tolist()
        return {dice: float(figures[group, DICE])} | ends if dice else {name: both[0] for name, both in ends.items()}

    parts = range(1, len(figures))
    if regions:
        return of(0) | {"classes": [], "regions": [{"region": group - 1} | of(group) for group in parts]}
    return of(0) | {"classes": [{"label": group} | of(group) for group in parts]}
