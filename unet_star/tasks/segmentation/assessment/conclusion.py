"""A sample's figures, as the report states them."""

import numpy as np

from unet_star.results.sample import Sample, pilot_in
from unet_star.results.wording import Report
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.guarantee import Sampling, envelope_of, limits_of
from unet_star.tasks.segmentation.figures import (
    BADNESS,
    DICE,
    FAR,
    HAUSDORFF,
    LEAST_MASK_DICE,
    LEAST_VOXELS,
    MOST_MASK_DICE,
    MOST_VOXELS,
)


def conclude(experiment: Experiment, sample: Sample, sampling: Sampling) -> tuple[Report, np.ndarray]:
    """The figures and the envelope. With too few draws for any statement, the envelope is the whole volume.

    It also holds all voxels that are not asked about, since nothing is said of those. Its size leaves them out.
    """
    groups, (reference, mask), asked = experiment.groups, _in_region(experiment), experiment.subject.asked
    calibration = len(sample) - pilot_in(len(sample))
    clean = groups.figures(reference, reference, np.zeros(reference.shape, bool), mask)[:, : sample.width]
    signs, scores = BADNESS[: sample.width], scores_of(experiment, sample)
    risk = max(sampling.risk, sampling.risk_after(calibration, scores))
    badness = np.reshape(sample.figures, (-1, *clean.shape)) * signs  # [draws, groups, figures]
    envelope, observed, likely, worst = np.ones(reference.shape, bool), None, None, None
    if len(sample):
        observed = {"inputs": len(sample), "flips": int(np.count_nonzero(sample.times))}
        observed |= groups.stated(badness.max(0) * signs, mask is not None, "worst_dice")
        worst = max(range(len(sample)), key=lambda index: (badness[index, 0, DICE], sample.counts[index][0]))
    if risk < 1:
        envelope = experiment.subject.inside(envelope_of(sample, experiment.reference))
        likely = {"envelope": int(np.count_nonzero(envelope))}
        likely |= groups.stated(_limits(experiment, badness, clean, envelope), mask is not None, "dice_at_least")
    figures = {
        "status": "complete" if risk == sampling.risk else "timeout",
        "draws": len(sample),
        "pilot": pilot_in(len(sample)),
        "scores": scores,
        "risk": risk,
        "risk_asked": sampling.risk,
        "confidence": sampling.confidence,
        "clean": groups.stated(clean, mask is not None, None),
        "observed": observed,
        "likely": likely,
        "worst_draw": worst,
        "broken_draws": sum(broken > 0 for _, broken in sample.counts),
    }
    return figures, envelope if asked is None else envelope | ~asked


def _in_region(experiment: Experiment) -> tuple[np.ndarray, np.ndarray | None]:
    """The reference and the ground truth."""
    subject = experiment.subject
    return subject.inside(experiment.reference), None if subject.mask is None else subject.inside(subject.mask)


def scores_of(experiment: Experiment, sample: Sample) -> int:
    """The envelope's, and one for each family of figures."""
    return 1 + len(_families(experiment, sample.width or len(BADNESS)))


def _families(experiment: Experiment, width: int) -> list[np.ndarray]:
    """`[groups, figures]` masks of those that share a score. Apart, an erratic class or distance widens no other."""
    parts = experiment.groups.parts
    is_part, is_distance = np.broadcast_arrays((np.arange(1 + parts) > 0)[:, None], np.arange(width) >= HAUSDORFF)
    families = [~is_distance & is_part, ~is_distance & ~is_part] if parts > 1 else [~is_distance]
    return families + [is_distance] * (width > HAUSDORFF)


def _limits(experiment: Experiment, badness: np.ndarray, clean: np.ndarray, envelope: np.ndarray) -> np.ndarray:
    """`[groups, figures]`. One voxel decides the Dice and distance of a class that the clean image lacks: no limit."""
    sizes, groups, (reference, mask) = clean[:, LEAST_VOXELS], experiment.groups, _in_region(experiment)
    signs, counts = BADNESS[: (width := clean.shape[1])], [LEAST_VOXELS, MOST_VOXELS]
    step = np.repeat(1 / np.maximum(sizes, 1), width).reshape(clean.shape)  # about what one voxel changes
    step[:, counts], step[:, HAUSDORFF:] = 1, max(groups.spacing or [1])
    always = np.array([0, 0, reference.size, 0, 1, FAR, FAR]) * BADNESS
    limits, stated = np.tile(always[:width], (len(clean), 1)), np.tile((sizes > 0)[:, None], width)
    stated[:, counts] = True
    stated[:, [LEAST_MASK_DICE, MOST_MASK_DICE]] &= mask is not None
    for chosen in filter(np.any, (stated & family for family in _families(experiment, width))):
        limits[chosen] = np.minimum(limits[chosen], limits_of(badness[:, chosen], step[chosen]))
    if not experiment.distribution.moves:  # an input that stays inside the envelope meets these too
        implied = groups.figures(reference, reference, envelope, mask) * BADNESS
        limits = np.minimum(limits, implied[:, :width])
    limits[:, counts] = np.floor(limits[:, counts])
    limits[:, HAUSDORFF:][limits[:, HAUSDORFF:] > FAR / 1000] = FAR  # some part of a vanished class's
    return limits * signs + 0.0  # no negative zero
