"""A verdict for every voxel."""

from collections.abc import Callable

import numpy as np

from onnx_ops import Network
from specs.input_set import InputSet
from unet_star.clock import Clock
from unet_star.execution.pool import pool_for
from unet_star.options import Options
from unet_star.search.checkpoint import Checkpoint
from unet_star.search.frontier import Frontier, add_stages
from unet_star.search.outcomes import Progress, Verdict, VoxelVerdicts
from unet_star.search.part import Part
from unet_star.search.scheduler import search
from unet_star.search.unit import Unit
from unet_star.search.witness_cover import cover
from unet_star.tiling.scan import Scan
from unet_star.tiling.tiles import Tile

SECONDS_BETWEEN_REPORTS = 0.25


def decide_voxels(
    network: Network,
    image: np.ndarray,
    input_set: InputSet,
    options: Options,
    on_progress: Callable[[Progress], None] | None = None,
    reference: np.ndarray | None = None,
) -> VoxelVerdicts:
    """The set's centre is replayed first, so each voxel has one question left: can it do otherwise than there?

    A voxel in no tile lies outside the perturbation's cone, and is robust because none of its inputs changes.
    `reference` spares the pass over the clean image, if its labels are known.
    """
    with pool_for(options) as pool:
        clock, scan = Clock(options.timeout), Scan(network, image, input_set, pool.options)
        checkpoint = Checkpoint(options.checkpoint, scan, clock) if options.checkpoint else None
        if resumed := checkpoint and checkpoint.load():
            labels, frontiers = resumed
        else:
            labels = scan.segment(pool) if reference is None else reference
            frontiers = frontiers_of(scan, labels, scan.tiles())
        of_interest, due = int(np.count_nonzero(labels)), 0.0

        def observe(stage: str) -> None:
            nonlocal due
            if checkpoint:
                checkpoint.offer(labels, frontiers)
            if on_progress and (started := clock.elapsed) >= due and any(one.is_opened for one in frontiers):
                on_progress(Progress(of_interest, *bracket(frontiers), stage))
                due = clock.elapsed + max(SECONDS_BETWEEN_REPORTS, 50 * (clock.elapsed - started))

        finished = search(scan, frontiers, pool, clock, observe)
        if checkpoint and (not finished or checkpoint.is_worthwhile):
            checkpoint.save(labels, frontiers)  # writing the result can still fail
        scan.latest = None
        return _concluded(scan, labels, frontiers, finished, clock)


def frontiers_of(scan: Scan, labels: np.ndarray, tiles: list[Tile], allowed: int | None = None) -> list[Frontier]:
    """Each starts with a unit without questions, which opens its part."""
    assert scan.input_set
    count, misfit = scan.input_set.parameters, scan.misfit
    units = [] if misfit else [Unit(np.zeros(count), np.ones(count), np.zeros(0, np.int64))]
    parts = [Part(tile, labels[tile.core], allowed) for tile in tiles]
    frontiers = [Frontier(part.labels.size, allowed, units, part) for part in parts]
    if misfit:
        frontiers[0].advice.append(misfit)
    return frontiers


def bracket(frontiers: list[Frontier]) -> tuple[int, int]:
    """How many voxels are known to be fragile, and how many are unknown."""
    fragile = unknown = 0
    for frontier in frontiers:
        is_open, lost = frontier.open, frontier.lost
        fragile += int(np.count_nonzero(frontier.reached) + np.count_nonzero(~frontier.reached[lost]))
        unknown += int(np.count_nonzero(is_open) - np.count_nonzero(is_open[lost]))
    return fragile, unknown


def _concluded(
    scan: Scan, labels: np.ndarray, frontiers: list[Frontier], finished: bool, clock: Clock
) -> VoxelVerdicts:
    assert scan.input_set
    verdicts, stages = np.full(labels.shape, Verdict.ROBUST, np.uint8), dict[str, dict[str, float]]()
    slacks, advice = [0.0], list[str]()
    for frontier in frontiers:
        part, is_open, lost = frontier.part, frontier.open, frontier.lost
        assert part
        own = np.where(is_open, np.uint8(Verdict.UNKNOWN), np.uint8(Verdict.ROBUST))
        own[lost] = np.where(is_open[lost], Verdict.UNSTABLE, Verdict.MISCLASSIFIED)
        own[frontier.reached] = Verdict.UNSTABLE
        verdicts[part.tile.core] = own.reshape(part.labels.shape)
        add_stages(stages, frontier.stages)
        slacks += [part.baseline.slack] if part.baseline else []
        advice += frontier.advice if is_open.any() else []
    witnesses = cover(scan, frontiers)
    witness_of = np.full(labels.shape, -1, np.min_scalar_type(-len(witnesses) - 1))
    for index, witness in enumerate(witnesses):
        for tile, voxels in witness.flips:
            witness_of[tile.core].flat[voxels] = index
    return VoxelVerdicts(
        labels,
        verdicts,
        np.reshape([witness.point for witness in witnesses], (len(witnesses), scan.input_set.parameters)),
        witness_of,
        "complete" if finished else "timeout",
        max((frontier.generators[0] for frontier in frontiers), default=0),
        max((frontier.generators[1] for frontier in frontiers), default=0),
        max(slacks),
        clock.elapsed,
        stages,
        tuple(dict.fromkeys(advice)),
        sum(frontier.stars for frontier in frontiers),
    )
