"""Proving a limit on the Dice separately for the parameter's range below and above the clean image.

A bound from verdicts lets all fragile voxels flip at once. Under a signed artefact, such as an offset of ±5 HU, about
half of them flip on each side, so that bound loses twice as much Dice as any input does.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from specs.input_set import InputSet
from unet_star.clock import NO_TIME, Clock
from unet_star.errors import is_out_of_memory
from unet_star.execution.alarm import Overdue, alarm
from unet_star.options import Options
from unet_star.search.frontier import add_stages
from unet_star.search.outcomes import ObservedRuns, Progress, ProofForecast, ProvedPart, Verdict, VoxelVerdicts
from unet_star.study.figures import Proved, parts_in
from unet_star.study.limits import Limits, judge
from unet_star.study.standings import of_proof
from unet_star.tasks.segmentation.proof.engine import StudyEngine

CROWDED = 0.8  # the range is split if both ends' flips together use more than this share of the allowed Dice loss
ENDS_SHARE = 0.1  # the share of the time for running both ends; if they take longer, no proof would finish
FIRST_SHARE = 2 / 3  # the share of the time for the first side

OnProgress = Callable[[Progress], None]


def decide_for_limits(
    engine: StudyEngine, members: InputSet, limits: Limits, options: Options, on_progress: OnProgress | None
) -> tuple[VoxelVerdicts, np.ndarray]:
    """Decide every voxel, a side at a time if the limits need it. Returns the verdicts and each structure's least Dice.

    Sound, since every input lies on one of the sides, and so keeps the lower of their two bounds. Sides have no
    checkpoint.
    """
    clock = Clock(options.timeout)
    if not _needs_sides(engine, members, limits, ENDS_SHARE * clock.left):
        found = engine.decide(members, options.within(clock.left), on_progress)
        return found, np.zeros(1 + engine.structures.parts)
    cut = members.cleanest()
    options = replace(options.seeded(), checkpoint=None)
    watch = on_progress and partial(_of_whole, on_progress, 1 / cut)
    first = engine.decide(members, options.within(FIRST_SHARE * clock.left), watch, (0.0, cut))
    is_in_vain = first.status != "complete" and not _passes(engine, members, first, limits)
    watch = on_progress and partial(_of_whole, on_progress, 1 / (1 - cut))
    second = engine.decide(members, options.within(NO_TIME if is_in_vain else clock.left), watch, (cut, 1.0))
    floor = np.minimum(*(dice_of(engine, members, side.verdicts) for side in (first, second)))
    return replace(_joined(first, second, cut), seconds=clock.elapsed), floor


def dice_of(engine: StudyEngine, members: InputSet, verdicts: np.ndarray) -> np.ndarray:
    """The least Dice of each structure that some verdicts allow."""
    proved = engine.proved(members, engine.where_reference_holds(verdicts), distances=False)
    return np.array([own["dice_at_least"] for own in (proved, *parts_in(proved))])


def tighten(proved: Proved, dice_floor: np.ndarray) -> None:
    """Raise each structure's Dice to the one that every piece of the set keeps. Each input lies in some piece."""
    for own, floor in zip([proved, *parts_in(proved)], dice_floor, strict=True):
        own["dice_at_least"] = max(own["dice_at_least"], float(floor))


def _needs_sides(engine: StudyEngine, members: InputSet, limits: Limits, seconds: float) -> bool:
    """Whether each end of a signed range keeps the limits, while their flips together nearly break one on the Dice.

    Fragility counts the flips of all inputs together, so sides cannot settle a limit on it.
    """
    if members.parameters != 1 or not 0 < members.cleanest() < 1:
        return False
    if "min_dice" not in limits.names() or limits.max_fragility is not None:
        return False
    seen = engine.observations(members)
    try:
        with alarm(seconds):
            for end in 0.0, 1.0:
                seen.run(np.array([end]), partial(engine.labels_at, members))
    except (Exception, Overdue) as error:
        if isinstance(error, Overdue) or is_out_of_memory(error):
            return False
        raise
    best = np.where(seen.witness_of < 0, np.uint8(Verdict.ROBUST), np.uint8(Verdict.UNSTABLE))
    standings = of_proof(engine.proved(members, best, distances=False), seen.stated(), engine.study.names)
    segmented = (one for one in standings if "dice" in one.figures)
    pairs = ((one.figures["dice"].bound, limits.for_structure(one.name).get("min_dice")) for one in segmented)
    is_crowded = any(bound and limit and 1 - bound > CROWDED * (1 - limit) for bound, limit in pairs)
    return is_crowded and judge(standings, limits).outcome != "failed"


def _passes(engine: StudyEngine, members: InputSet, side: VoxelVerdicts, limits: Limits) -> bool:
    standings = of_proof(engine.proved(members, side.verdicts), None, engine.study.names)
    return judge(standings, limits).outcome == "passed"


def _of_whole(on_progress: OnProgress, factor: float, progress: Progress) -> None:
    """Report a side's progress, with a forecast for the whole range, which is `factor` times as long."""
    on_progress(replace(progress, forecast=_scaled(progress.forecast, factor)))


def _scaled(forecast: ProofForecast | None, factor: float) -> ProofForecast | None:
    return forecast and ProofForecast(round(factor * forecast.kinks), factor * forecast.seconds)


def _joined(first: VoxelVerdicts, second: VoxelVerdicts, cut: float) -> VoxelVerdicts:
    """The verdicts on the whole range: a proof needs both sides, and a flip needs a witness on either."""
    later = np.where(second.witness_of < 0, -1, second.witness_of.astype(np.int32) + len(first.witnesses))
    witness_of = np.where(first.witness_of < 0, later, first.witness_of)
    verdicts = np.where(witness_of < 0, np.uint8(Verdict.UNKNOWN), np.uint8(Verdict.UNSTABLE))
    for proof in Verdict.ROBUST, Verdict.MISCLASSIFIED:
        verdicts[(first.verdicts == proof) & (second.verdicts == proof)] = proof
    stages: dict[str, dict[str, float]] = {}
    for side in first, second:
        add_stages(stages, side.stages)
    return replace(
        first,
        verdicts=verdicts,
        witnesses=np.concatenate([first.witnesses, second.witnesses]),
        witness_of=witness_of,
        status=second.status if first.status == "complete" else first.status,
        final_generators=max(first.final_generators, second.final_generators),
        slack=max(first.slack, second.slack),
        stages=stages,
        advice=tuple(dict.fromkeys([*first.advice, *second.advice])),
        units=first.units + second.units,
        observed=_all_runs(first.observed, second.observed, int(np.count_nonzero(witness_of >= 0))),
        forecast=_scaled(first.forecast, 1 / cut),
        proved_part=_widest(first.proved_part, second.proved_part),
        error_probability=first.error_probability + second.error_probability,
    )


def _all_runs(first: ObservedRuns | None, second: ObservedRuns | None, flips: int) -> ObservedRuns | None:
    if not (first and second):
        return first or second
    sizes = *first.voxels, *second.voxels
    worst_dice = min(first.worst_dice, second.worst_dice)
    return ObservedRuns(first.inputs + second.inputs, flips, worst_dice, (min(sizes), max(sizes)))


def _widest(first: ProvedPart | None, second: ProvedPart | None) -> ProvedPart | None:
    """The proved parts of both sides joined if they meet, or else the longer one."""
    if first and second and first.high == second.low:
        return ProvedPart(first.low, second.high, np.union1d(first.ties, second.ties))
    return max(filter(None, (first, second)), key=lambda part: part.high - part.low, default=None)
