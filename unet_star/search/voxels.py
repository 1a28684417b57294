"""A verdict for every voxel."""

from collections.abc import Callable, Sequence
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
from unet_star.search.outcomes import ObservedRuns, Progress, ProofForecast, Verdict, VoxelVerdicts
from unet_star.search.part import TilePart, forget
from unet_star.search.proved_part import proved_part, share_done
from unet_star.search.scheduler import search
from unet_star.search.unit import WHOLE, Span, Unit
from unet_star.search.witness_cover import cover
from unet_star.tiling.inference import segment
from unet_star.tiling.planning import crowding, fits_one_inference, misfit, star_plan
from unet_star.tiling.scan import TileableScan
from unet_star.tiling.tiles import Tile, TilePlan

NO_ROOM = "the inputs that flip voxels did not fit in memory, so those voxels are unknown: raise --memory, and --resume"


def decide_voxels(
    network: Network,
    image: np.ndarray,
    input_set: InputSet,
    options: Options,
    on_progress: Callable[[Progress], None] | None = None,
    reference: np.ndarray | None = None,
    asked: np.ndarray | None = None,
    span: Span = WHOLE,
) -> VoxelVerdicts:
    """Decide for each voxel whether the perturbations can change its label, with proofs and replayed witnesses.

    One input, the baseline, is run first. That leaves each voxel one question: can another input give it another
    answer?

    `reference` spares the pass over the clean image, if its labels are known. With `asked`, only those voxels are in
    question: all others come back unknown, and count in no figure. With a `span`, the verdicts hold only for that part
    of each parameter's range; a checkpoint does not record it.
    """
    assert span == WHOLE or not options.checkpoint
    algorithm = options.seeded().algorithm
    algorithm.check()
    with pool_for(options.resources) as pool:
        clock = Clock(options.timeout)
        scan = TileableScan(network, image, input_set, algorithm, pool.resources, asked)
        # Without a star there is nothing to resume, and identifying a large moved set takes long.
        checkpoint = Checkpoint(options.checkpoint, scan, clock) if options.checkpoint and not misfit(scan) else None
        if resumed := checkpoint and checkpoint.load():
            labels, plan, frontiers = resumed
        else:
            if advice := crowding(scan):  # before the reference pass, which would be in vain
                raise InputError(advice)
            labels = segment(scan, pool) if reference is None else reference
            if (advice := misfit(scan)) and not fits_one_inference(scan):  # not even a real input can be tried
                return _unsearched(scan, labels, clock, finished=True, reasons=[advice])
            try:
                with alarm(max(clock.left, 0)):
                    plan = star_plan(scan)
                    frontiers = frontiers_of(scan, labels, plan.tiles, span=span)
            except Overdue:
                return _unsearched(scan, labels, clock, finished=False)
        of_interest = _foreground(scan, labels)
        due = 0.0  # the time of the next report of progress
        expected: ProofForecast | None = None

        def observe(stage: str) -> None:
            nonlocal due, expected
            if not expected and (expected := _forecast(frontiers)):
                due = 0.0
            if checkpoint:
                checkpoint.offer(labels, plan, frontiers)
            started = clock.elapsed
            if on_progress and started >= due and any(one.is_opened for one in frontiers):
                fragile, unknown = bracket(frontiers)
                runs = _observed(of_interest, frontiers)
                counts = Progress(of_interest, fragile, unknown, stage, forecast=expected, done=share_done(frontiers))
                on_progress(replace(counts, seconds=started, worst_dice=runs.worst_dice if runs else 1.0))
                pause = tuning.WORK_PER_REPORT * (clock.elapsed - started)
                due = clock.elapsed + max(tuning.SECONDS_BETWEEN_REPORTS, pause)

        if checkpoint and clock.left > 0:
            checkpoint.offer(labels, plan, frontiers)  # a slow reference pass is worth keeping
        finished = search(scan, frontiers, pool, clock, observe)
        forget(scan)
        if checkpoint and (not finished or checkpoint.is_worthwhile):
            checkpoint.save(labels, plan, frontiers)  # writing the result can still fail
        return _concluded(scan, labels, plan, frontiers, clock, finished=finished, span=span)


def frontiers_of(
    scan: TileableScan, labels: np.ndarray, tiles: list[Tile], aim: Aim = EACH, span: Span = WHOLE
) -> list[Frontier]:
    """A new frontier for each tile, with one unit: the set's `span`, and the tile's voxels that are asked about."""
    assert scan.input_set
    low, high = span
    # An end is tried anyway, but constraints may cut it off.
    baseline = low if scan.input_set.is_local else (low + high) / 2
    cleanest = scan.input_set.cleanest() if scan.input_set.parameters == 1 else 0.0
    parts = [TilePart(tile, labels[tile.core], aim, baseline=baseline, cleanest=cleanest) for tile in tiles]
    whole = Unit.whole(scan.input_set.parameters, 0, span)  # all tiles' units share one box
    units = (replace(whole, questions=np.flatnonzero(scan.asked_in(part.tile.core))) for part in parts)
    return [Frontier(Ledger(part.labels.size, aim, [unit]), part) for part, unit in zip(parts, units, strict=True)]


def bracket(frontiers: list[Frontier]) -> tuple[int, int]:
    """How many voxels some input is known to flip, and how many are still unknown."""
    fragile = unknown = 0
    for frontier in frontiers:
        is_open, lost = frontier.ledger.is_open, frontier.lost
        fragile += int(np.count_nonzero(frontier.ledger.reached) + np.count_nonzero(~frontier.ledger.reached[lost]))
        unknown += int(np.count_nonzero(is_open) - np.count_nonzero(is_open[lost]))
    return fragile, unknown


def _unsearched(
    scan: TileableScan, labels: np.ndarray, clock: Clock, *, finished: bool, reasons: Sequence[str] = ()
) -> VoxelVerdicts:
    """The result of an analysis that ended before its search began, so that every voxel is unknown."""
    return _concluded(scan, labels, TilePlan(tiles=[], cones=[]), [], clock, finished=finished, reasons=reasons)


def _concluded(
    scan: TileableScan,
    labels: np.ndarray,
    plan: TilePlan,
    frontiers: list[Frontier],
    clock: Clock,
    *,
    finished: bool,
    reasons: Sequence[str] = (),
    span: Span = WHOLE,
) -> VoxelVerdicts:
    """The result for the whole volume, from the plan's cones and the tiles' ledgers. `reasons` join its advice."""
    assert scan.input_set
    parameters = scan.input_set.parameters
    verdicts = _outside_cones(plan, labels.shape)
    is_planned = _is_planned(verdicts if scan.asked is None else verdicts * scan.asked, frontiers)
    advice = list(reasons)
    stages: dict[str, dict[str, float]] = {}
    for frontier in frontiers:
        part = frontier.part
        assert part
        is_open = frontier.ledger.is_open
        own = np.where(is_open, np.uint8(Verdict.UNKNOWN), np.uint8(Verdict.ROBUST))
        own[frontier.lost] = np.where(is_open[frontier.lost], Verdict.UNSTABLE, Verdict.MISCLASSIFIED)
        own[frontier.ledger.reached] = Verdict.UNSTABLE
        verdicts[part.tile.core] = own.reshape(part.labels.shape)
        add_stages(stages, frontier.stages)
        if is_open.any():
            advice += frontier.advice
    if scan.asked is not None:  # neither a ledger nor a cone was about these, so nothing has proved them
        verdicts[~scan.asked] = Verdict.UNKNOWN
    try:
        witnesses = cover(scan, frontiers)
        points = np.reshape([witness.point for witness in witnesses], (len(witnesses), parameters))
    except MemoryError:  # a voxel is unstable only with a stored witness
        witnesses = []
        points = np.zeros((0, parameters))
        verdicts[verdicts == Verdict.UNSTABLE] = Verdict.UNKNOWN
        advice.append(NO_ROOM)
        is_planned = False
    witness_of = np.full(labels.shape, -1, np.min_scalar_type(-len(witnesses) - 1))
    for index, witness in enumerate(witnesses):
        for tile, voxels in witness.flips:
            witness_of[tile.core].flat[voxels] = index
    hints = (one for frontier in frontiers for one in frontier.hints.values())
    certificate = packed(hints) if scan.algorithm.certificate else None
    return VoxelVerdicts(
        labels=labels,
        verdicts=verdicts,
        witnesses=points,
        witness_of=witness_of,
        status="complete" if finished else "timeout",
        initial_generators=max((frontier.generators[0] for frontier in frontiers), default=0),
        final_generators=max((frontier.generators[1] for frontier in frontiers), default=0),
        slack=max((frontier.slack for frontier in frontiers), default=0.0),
        seconds=clock.elapsed,
        stages=stages,
        advice=tuple(dict.fromkeys(advice)),
        units=sum(frontier.stars for frontier in frontiers),
        observed=_observed(_foreground(scan, labels), frontiers) if frontiers or plan.cones else None,
        forecast=_forecast(frontiers),
        proved_part=proved_part(frontiers, labels.shape, span) if parameters == 1 and is_planned else None,
        certificate=certificate,
        error_probability=sum(frontier.error_probability for frontier in frontiers),
        seed=scan.algorithm.seed,
    )


def _outside_cones(plan: TilePlan, shape: tuple[int, ...]) -> np.ndarray:
    """Verdicts that are robust outside the plan's cones, where no input of a voxel ever changes, and else unknown."""
    verdicts = np.full(shape, Verdict.UNKNOWN, np.uint8)
    for window, cone in plan.cones:
        hole = cone or (slice(0),) * 3
        inside = verdicts[hole].copy()
        verdicts[window] = Verdict.ROBUST
        verdicts[hole] = inside
    return verdicts


def _foreground(scan: TileableScan, labels: np.ndarray) -> int:
    return int(np.count_nonzero(labels if scan.asked is None else labels[scan.asked]))


def _forecast(frontiers: list[Frontier]) -> ProofForecast | None:
    """The sum of the tiles' forecasts, or None until every tile has one."""
    parts = [frontier.forecast for frontier in frontiers if frontier.forecast]
    if not parts or len(parts) < len(frontiers):
        return None
    return ProofForecast(sum(part.kinks for part in parts), sum(part.seconds for part in parts))


def _is_planned(verdicts: np.ndarray, frontiers: list[Frontier]) -> bool:
    """Whether every voxel that is not yet robust lies in some tile's core. The cores do not overlap."""
    held = sum(np.count_nonzero(verdicts[one.part.tile.core]) for one in frontiers if one.part)
    return bool(held == np.count_nonzero(verdicts))


def _observed(size: int, frontiers: list[Frontier]) -> ObservedRuns | None:
    """The flips, worst Dice and foreground sizes of the inputs that every tile has run; None if there is no such input.

    `size` is the number of foreground voxels in the reference.
    """
    if not frontiers:  # every member is the clean image
        return ObservedRuns(inputs=1, flips=0, worst_dice=1.0, voxels=(size, size))
    if not (inputs := set.intersection(*(set(frontier.replays) for frontier in frontiers))):
        return None
    expected, seen, shared = size + np.sum([[one.replays[key] for key in inputs] for one in frontiers], 0).T
    dice = np.where(expected + seen > 0, 2 * shared / np.maximum(expected + seen, 1), 1)
    fragile, _ = bracket(frontiers)
    return ObservedRuns(
        inputs=len(inputs), flips=fragile, worst_dice=float(dice.min()), voxels=(int(seen.min()), int(seen.max()))
    )
