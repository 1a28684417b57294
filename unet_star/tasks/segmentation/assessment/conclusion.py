"""A sample's figures, as the report states them."""

from typing import Any

import numpy as np

from unet_star.results.sample import Sample, pilot_in
from unet_star.study import standings
from unet_star.study.limits import judge
from unet_star.study.measures import (
    ADDED_PATH,
    FAR,
    HAUSDORFF,
    LEAST_MASK_DICE,
    LEAST_VOXELS,
    LESIONS_LOST,
    MEAN_DISTANCE,
    MOST_MASK_DICE,
    MOST_VOXELS,
    SURFACE_DICE,
    signed,
)
from unet_star.study.study import Study
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.guarantee import envelope_of, limits_of
from unet_star.verdict import Verdict


def conclude(experiment: Experiment, sample: Sample) -> tuple[dict[str, Any], np.ndarray]:
    """The report's figures and the envelope mask, from a sample. Without statistical bounds, the envelope is the whole
    volume.

    It also holds all voxels that are not asked about, since nothing is said of those. Its size leaves them out.
    """
    study, design = experiment.study, experiment.design
    structures = study.clean.structures
    has_mask = study.truth is not None
    clean = study.clean_figures[:, : sample.width]
    badness = signed(np.reshape(sample.figures, (-1, *clean.shape)))  # [draws, structures, figures]
    scores = scores_for(structures.parts, sample.width) if design.purpose == "bounds" else 1
    is_cut_short = bool(len(sample)) and not all_keep_limits(experiment, sample)
    risk = 1.0 if is_cut_short else _risk(experiment, len(sample), scores)
    envelope = np.ones(study.clean.reference.shape, bool)
    observed = None
    likely = None
    worst = None
    if len(sample):
        extremes = structures.extremes(signed(badness.max(0)), has_mask, "worst_dice")
        observed = {"inputs": len(sample), "flips": int(np.count_nonzero(sample.times)), **extremes}
        if new_labels := sum(has_new_label for _, _, has_new_label in sample.counts):
            observed["new_labels"] = new_labels
        worst = len(sample) - 1 if is_cut_short else sample.worst_draw()
    if risk < 1 and design.purpose == "bounds":
        flipped = sample.times > 0 if experiment.is_fixed else envelope_of(sample, study.clean.reference)
        envelope = study.subject.inside(flipped)
        table = sample.figures[0] if experiment.is_fixed else _limits(experiment, badness, clean, envelope)
        likely = {"envelope": int(np.count_nonzero(envelope)), **structures.extremes(table, has_mask, "dice_at_least")}
    figures = {
        "status": "complete" if is_cut_short or len(sample) >= experiment.inputs_for(scores) else "timeout",
        "draws": max(len(sample) - experiment.ends, 0) if design.purpose == "limits" else len(sample),
        "pilot": pilot_in(len(sample)) if design.purpose == "bounds" and not experiment.is_fixed else 0,
        "is_fixed": experiment.is_fixed,
        "scores": scores,
        "risk": risk,
        "risk_asked": design.sampling.risk,
        "confidence": design.sampling.confidence,
        "clean": structures.clean(clean, has_mask),
        "observed": observed,
        "likely": likely,
        "worst_draw": worst,
        "broken_draws": sum(broken > 0 for _, broken, _ in sample.counts),
    }
    asked = study.subject.asked
    return figures, envelope if asked is None else envelope | ~asked


def all_keep_limits(experiment: Experiment, sample: Sample, since: int = 0) -> bool:
    """Whether all draws from index `since` on kept the limits that were fixed beforehand; true if there are no
    limits."""
    if not (limits := experiment.design.limits):
        return True
    study = experiment.study
    structures = study.clean.structures
    has_mask = study.truth is not None
    worst = signed(signed(np.array(sample.figures[since:])).max(0))
    seen: Any = structures.extremes(worst, has_mask, "worst_dice")
    seen["new_labels"] = sum(has_new_label for _, _, has_new_label in sample.counts[since:])
    found = standings.of_draws(structures.clean(study.clean_figures, has_mask), seen, None, study.names)
    return judge(standings.bounded_by(found, limits), limits).outcome == "passed"


def scores_for(parts: int, width: int | None = None) -> int:
    """The number of scores that share the risk: one for the envelope, and one for each family of figures."""
    return 1 + len(_families(parts, width or MEAN_DISTANCE))


def _risk(experiment: Experiment, inputs: int, scores: int) -> float:
    """The risk that can be claimed after `inputs` runs: the share of inputs that may break the bounds; 1 if nothing is
    claimed."""
    design = experiment.design
    if design.purpose == "observed" or not inputs:
        return 1.0
    if experiment.is_fixed:
        return design.sampling.risk
    calibration = (inputs - experiment.ends) * design.scans if design.limits else inputs - pilot_in(inputs)
    return max(design.sampling.risk, design.sampling.risk_after(calibration, scores))


def _families(parts: int, width: int) -> list[np.ndarray]:
    """A `[structures, figures]` mask for each family of figures that share a score, so that an erratic family widens no
    other."""
    is_part, is_distance = np.broadcast_arrays((np.arange(1 + parts) > 0)[:, None], np.arange(width) >= HAUSDORFF)
    families = [~is_distance & is_part, ~is_distance & ~is_part] if parts > 1 else [~is_distance]
    return [*families, is_distance] if width > HAUSDORFF else families


def _limits(experiment: Experiment, badness: np.ndarray, clean: np.ndarray, envelope: np.ndarray) -> np.ndarray:
    """The statistical bounds as `[structures, figures]`. A class that the clean image lacks gets one on its volume
    alone."""
    study: Study = experiment.study
    structures = study.clean.structures
    reference = study.subject.inside(study.clean.reference)
    sizes = clean[:, LEAST_VOXELS]
    width = clean.shape[1]
    counts = [LEAST_VOXELS, MOST_VOXELS, *range(LESIONS_LOST, width)]
    lengths = [column for column in range(HAUSDORFF, min(ADDED_PATH + 1, width)) if column != SURFACE_DICE]
    step = np.repeat(1 / np.maximum(sizes, 1), width).reshape(clean.shape)  # about what one voxel changes
    step[:, counts] = 1
    step[:, lengths] = max(structures.spacing or [1])
    always = signed(np.array([0, 0, reference.size, 0, 1, FAR, FAR, FAR, 0, FAR, FAR, FAR]))
    limits = np.tile(always[:width], (len(clean), 1))
    stated = np.tile((sizes > 0)[:, None], width)
    stated[:, counts] = True
    stated[:, [LEAST_MASK_DICE, MOST_MASK_DICE]] &= study.truth is not None
    for chosen in filter(np.any, (stated & family for family in _families(structures.parts, width))):
        limits[chosen] = np.minimum(limits[chosen], limits_of(badness[:, chosen], step[chosen]))
    if not experiment.distribution.moves:  # an input that stays inside the envelope meets these too
        implied = structures.figures(reference, reference, envelope * np.uint8(Verdict.UNKNOWN), study.truth)
        limits = np.minimum(limits, signed(implied)[:, :width])
    limits[:, counts] = np.floor(limits[:, counts])
    limits[:, HAUSDORFF:][limits[:, HAUSDORFF:] > FAR / 1000] = FAR  # some part of a vanished class's
    return signed(limits) + 0.0  # no negative zero
