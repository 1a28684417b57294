"""A verdict for every voxel."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from onnx_ops import Network
from specs.input_set import InputSet
from unet_star import tuning
from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.execution.alarm import Overdue, alarm
from unet_star.execution.opening import pool_for
from unet_star.options import Options
from unet_star.properties.problem import EACH, Aim
from unet_star.search.certificate import packed
from unet_star.search.checkpoint import Checkpoint
from unet_star.search.frontier import Frontier, add_stages
from unet_star.search.ledger import Ledger
from unet_star.search.outcomes import Forecast, Observed, Progress, Verdict, VoxelVerdicts
from unet_star.search.part import Part, forget
from unet_star.search.proved_part import proved_part, share_done
from unet_star.search.scheduler import search
from unet_star.search.unit import Unit
from unet_star.search.witness_cover import cover
from unet_star.tiling.inference import segment
from unet_star.tiling.planning import crowding, fits_one_inference, misfit, star_plan
from unet_star.tiling.scan import Scan
from unet_star.tiling.tiles import Plan, Tile

NO_ROOM = "the witnesses did not fit in memory, so their voxels are unknown: raise --memory, and --resume"


def decide_voxels(
    network: Network,
    image: np.ndarray,
    input_set: InputSet,
    options: Options,
    on_progress: Callable[[Progress], None] | None = None,
    reference: np.ndarray | None = None,
    asked: np.ndarray | None = None,
) -> VoxelVerdicts:
    """One member, the baseline, is replayed first, so each voxel has one question left: can it do otherwise than there?

    `reference` spares the pass over the clean image, if its labels are known. With `asked`, only those voxels are in
    question: all others come back unknown, and count in no figure.
    """
    with pool_for(options.seeded()) as pool:
        clock, scan = Clock(options.timeout), Scan(network, image, input_set, pool.options, asked)
        # Without a star there is nothing to resume, and identifying a large moved set takes long.
        checkpoint = Checkpoint(options.checkpoint, scan, clock) if options.checkpoint and not misfit(scan) else None
        if resumed := checkpoint and checkpoint.load():
            labels, plan, frontiers = resumed
        else:
            if advice := crowding(scan):  # before the reference pass, which would be in vain
                raise InputError(advice)
            labels = segment(scan, pool) if reference is None else reference
            if (advice := misfit(scan)) and not fits_one_inference(scan):  # not even a real input can be tried
                return _concluded(scan, labels, Plan([], []), [], True, clock, advice)
            try:
                with alarm(max(clock.left, 0)):
                    plan = star_plan(scan)
                    frontiers = frontiers_of(scan, labels, plan.tiles)
            except Overdue:
                return _concluded(scan, labels, Plan([], []), [], False, clock)
        of_interest, due = _foreground(scan, labels), 0.0
        expected: Forecast | None = None

        def observe(stage: str) -> None:
            nonlocal due, expected
            if not expected and (expected := _forecast(frontiers)):
                due = 0.0
            if checkpoint:
                checkpoint.offer(labels, plan, frontiers)
            if on_progress and (started := clock.elapsed) >= due and any(one.is_opened for one in frontiers):
                on_progress(Progress(of_interest, *bracket(frontiers), stage, expected, share_done(frontiers), started))
                due = clock.elapsed + max(tuning.SECONDS_BETWEEN_REPORTS, 50 * (clock.elapsed - started))

        if checkpoint and clock.left > 0:
            checkpoint.offer(labels, plan, frontiers)  # a slow reference pass is worth keeping
        finished = search(scan, frontiers, pool, clock, observe)
        forget(scan)
        if checkpoint and (not finished or checkpoint.is_worthwhile):
            checkpoint.save(labels, plan, frontiers)  # writing the result can still fail
        return _concluded(scan, labels, plan, frontiers, finished, clock)


def frontiers_of(scan: Scan, labels: np.ndarray, tiles: list[Tile], aim: Aim = EACH) -> list[Frontier]:
    assert scan.input_set
    baseline = 0.0 if scan.input_set.is_local else 0.5  # an end is tried anyway, but constraints may cut it off
    cleanest = scan.input_set.cleanest() if scan.input_set.parameters == 1 else 0.0
    parts = [Part(tile, labels[tile.core], aim, baseline=baseline, cleanest=cleanest) for tile in tiles]
    whole = Unit.whole(scan.input_set.parameters, 0)  # they share one box
    units = (replace(whole, questions=np.flatnonzero(scan.asked_in(part.tile.core))) for part in parts)
    return [Frontier(Ledger(part.labels.size, aim, [unit]), part) for part, unit in zip(parts, units, strict=True)]


def bracket(frontiers: list[Frontier]) -> tuple[int, int]:
    """How many voxels are known to be fragile, and how many are unknown."""
    fragile = unknown = 0
    for frontier in frontiers:
        is_open, lost = frontier.ledger.is_open, frontier.lost
        fragile += int(np.count_nonzero(frontier.ledger.reached) + np.count_nonzero(~frontier.ledger.reached[lost]))
        unknown += int(np.count_nonzero(is_open) - np.count_nonzero(is_open[lost]))
    return fragile, unknown


def _concluded(
    scan: Scan, labels: np.ndarray, plan: Plan, frontiers: list[Frontier], finished: bool, clock: Clock, *reasons: str
) -> VoxelVerdicts:
    assert scan.input_set
    verdicts, stages = np.full(labels.shape, Verdict.UNKNOWN, np.uint8), dict[str, dict[str, float]]()
    for window, cone in plan.cones:  # outside its cone, no input of a voxel ever changes
        hole = cone or (slice(0),) * 3
        inside, verdicts[window] = verdicts[hole].copy(), Verdict.ROBUST
        verdicts[hole] = inside
    advice = list(reasons)
    is_planned = _is_planned(verdicts if scan.asked is None else verdicts * scan.asked, frontiers)
    for frontier in frontiers:
        part, is_open, lost = frontier.part, frontier.ledger.is_open, frontier.lost
        assert part
        own = np.where(is_open, np.uint8(Verdict.UNKNOWN), np.uint8(Verdict.ROBUST))
        own[lost] = np.where(is_open[lost], Verdict.UNSTABLE, Verdict.MISCLASSIFIED)
        own[frontier.ledger.reached] = Verdict.UNSTABLE
        verdicts[part.tile.core] = own.reshape(part.labels.shape)
        add_stages(stages, frontier.stages)
        advice += frontier.advice if is_open.any() else []
    if scan.asked is not None:  # no ledger owed these, and no cone was about them: nothing has proved them
        verdicts[~scan.asked] = Verdict.UNKNOWN
    try:
        witnesses = cover(scan, frontiers)
        points = np.reshape([witness.point for witness in witnesses], (len(witnesses), scan.input_set.parameters))
    except MemoryError:  # a voxel is unstable only with a stored witness
        witnesses, points = [], np.zeros((0, scan.input_set.parameters))
        verdicts[verdicts == Verdict.UNSTABLE] = Verdict.UNKNOWN
        advice.append(NO_ROOM)
        is_planned = False
    witness_of = np.full(labels.shape, -1, np.min_scalar_type(-len(witnesses) - 1))
    for index, witness in enumerate(witnesses):
        for tile, voxels in witness.flips:
            witness_of[tile.core].flat[voxels] = index
    hints = (one for frontier in frontiers for one in frontier.hints.values())
    certificate = packed(hints) if scan.options.certificate else None
    return VoxelVerdicts(
        labels,
        verdicts,
        points,
        witness_of,
        "complete" if finished else "timeout",
        max((frontier.generators[0] for frontier in frontiers), default=0),
        max((frontier.generators[1] for frontier in frontiers), default=0),
        max((frontier.slack for frontier in frontiers), default=0.0),
        clock.elapsed,
        stages,
        tuple(dict.fromkeys(advice)),
        sum(frontier.stars for frontier in frontiers),
        _observed(_foreground(scan, labels), frontiers) if frontiers or plan.cones else None,
        _forecast(frontiers),
        proved_part(frontiers, labels.shape) if scan.input_set.parameters == 1 and is_planned else None,
        certificate,
        sum(frontier.error_probability for frontier in frontiers),
        scan.options.seed,
    )


def _foreground(scan: Scan, labels: np.ndarray) -> int:
    return int(np.count_nonzero(labels if scan.asked is None else labels[scan.asked]))


def _forecast(frontiers: list[Frontier]) -> Forecast | None:
    """Once every tile has its own."""
    parts = [frontier.forecast for frontier in frontiers if frontier.forecast]
    if not parts or len(parts) < len(frontiers):
        return None
    return Forecast(sum(part.kinks for part in parts), sum(part.seconds for part in parts))


def _is_planned(verdicts: np.ndarray, frontiers: list[Frontier]) -> bool:
    """Whether the tiles hold all that the cones leave unknown. Their cores do not overlap."""
    held = sum(np.count_nonzero(verdicts[one.part.tile.core]) for one in frontiers if one.part)
    return bool(held == np.count_nonzero(verdicts))


def _observed(size: int, frontiers: list[Frontier]) -> Observed | None:
    """Of the inputs that every tile has run. `size` is the reference's foreground."""
    if not frontiers:  # every member is the clean image
        return Observed(1, 0, 1.0, (size, size))
    if not (inputs := set.intersection(*(set(frontier.replays) for frontier in frontiers))):
        return None
    expected, seen, shared = size + np.sum([[one.replays[key] for key in inputs] for one in frontiers], 0).T
    dice = np.where(expected + seen > 0, 2 * shared / np.maximum(expected + seen, 1), 1)
    return Observed(len(inputs), bracket(frontiers)[0], float(dice.min()), (int(seen.min()), int(seen.max())))
