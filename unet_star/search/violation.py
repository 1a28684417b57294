"""Whether any one input breaks a property."""

from dataclasses import replace

import numpy as np

from onnx_ops import Network
from specs.conditions import AnyOf, Condition, LabelsChanged
from specs.input_set import InputSet
from unet_star.clock import Clock, OutOfTime
from unet_star.execution.opening import pool_for
from unet_star.execution.pool import Pool
from unet_star.options import Algorithm, Options
from unet_star.properties.labels import LabelProblem
from unet_star.properties.outputs import OutputProblem
from unet_star.properties.problem import EACH, Aim, Problem
from unet_star.search.frontier import Frontier
from unet_star.search.ledger import Ledger
from unet_star.search.outcomes import Answer
from unet_star.search.scheduler import search
from unet_star.search.unit import Unit
from unet_star.search.voxels import bracket, frontiers_of
from unet_star.search.witness_cover import cover
from unet_star.tiling.planning import crowding, fits_one_inference, misfit, star_plan
from unet_star.tiling.scan import TileableScan

BY_VOXEL = (
    "the volume was analysed in parts, which bounds the number of changed voxels only loosely; more --memory may allow "
    "one part"
)


def find_violation(
    network: Network,
    input_set: InputSet,
    condition: Condition,
    options: Options,
    box: tuple[np.ndarray, np.ndarray] | None = None,
) -> Answer:
    """Decide whether some input of the set meets the condition: sat with a witness, unsat, unknown or timeout.

    With `box`, only those parameters are searched, and the caller must have tried real inputs already.
    """
    algorithm = options.seeded().algorithm
    algorithm.check()
    with pool_for(options.resources) as pool:
        clock = Clock(options.timeout)
        resources = pool.resources
        if isinstance(condition, LabelsChanged) and condition.clean is not None and not box:
            scan = TileableScan(network, condition.clean, input_set, algorithm, resources)
            if advice := crowding(scan) or (not fits_one_inference(scan) and misfit(scan)):
                return Answer("unknown", advice=(advice,))
            if scan.is_tiled or misfit(scan):
                return _in_tiles(scan, condition, pool, clock)
        problem: Problem = (
            OutputProblem(network, input_set, algorithm, resources, condition)
            if isinstance(condition, AnyOf)
            else LabelProblem(
                network, input_set, algorithm, resources, condition.labels, Aim(allowed=condition.allowed)
            )
        )
        whole = Unit.whole(input_set.parameters, problem.questions)
        frontier = Frontier(Ledger(problem.questions, problem.aim, [Unit(*box, whole.questions) if box else whole]))
        finished = search(problem, [frontier], pool, clock)
    return _with_risk(_answer(frontier, finished, isinstance(condition, LabelsChanged)), [frontier], algorithm)


def _with_risk(answer: Answer, frontiers: list[Frontier], algorithm: Algorithm) -> Answer:
    return replace(answer, error_probability=sum(one.error_probability for one in frontiers), seed=algorithm.seed)


def _answer(frontier: Frontier, finished: bool, counts: bool) -> Answer:
    ledger = frontier.ledger
    if ledger.violation:
        return Answer("sat", ledger.violation.point)
    seen = max((len(witness.reached) for witness in ledger.witnesses), default=0)
    ends = (seen, ledger.most_reachable) if counts else None
    if ledger.most_reachable <= ledger.aim.allowed:
        return Answer("unsat", None, ends, hints=tuple(frontier.hints.values()))
    return Answer("unknown" if finished else "timeout", None, ends, tuple(frontier.advice))


def _in_tiles(scan: TileableScan, condition: LabelsChanged, pool: Pool, clock: Clock) -> Answer:
    """Decide on a tiled scan whether one input can change more labels than are allowed.

    One tile counts exactly. Several only bound the count, since each voxel may then have an input of its own.
    """
    plan = star_plan(scan)
    tiles = plan.tiles
    allowed = condition.allowed
    frontiers = frontiers_of(scan, condition.labels, tiles, Aim(allowed=allowed) if len(tiles) == 1 else EACH)
    # Voxels in no tile, which stay unknown.
    untiled = plan.voxels(scan.output) - sum(len(frontier.ledger.reached) for frontier in frontiers)
    if len(tiles) == 1 and not untiled:
        finished = search(scan, frontiers, pool, clock)
        return _with_risk(_answer(frontiers[0], finished, counts=True), frontiers, scan.algorithm)

    def stop_if_settled(stage: str) -> None:
        fragile, unknown = bracket(frontiers)
        if fragile + unknown + untiled <= allowed or (fragile > allowed and _worst(scan, frontiers)[0] > allowed):
            raise OutOfTime

    finished = search(scan, frontiers, pool, clock, stop_if_settled)
    seen, point = _worst(scan, frontiers)
    possible = sum(bracket(frontiers)) + untiled
    if seen > allowed:
        return Answer("sat", point)
    if possible <= allowed:
        return _with_risk(Answer("unsat", None, (seen, possible)), frontiers, scan.algorithm)
    answer = Answer("unknown" if finished else "timeout", None, (seen, possible), (BY_VOXEL,))
    return _with_risk(answer, frontiers, scan.algorithm)


def _worst(scan: TileableScan, frontiers: list[Frontier]) -> tuple[int, np.ndarray | None]:
    """The most labels that one input was seen to change, and that input."""
    worst = max(cover(scan, frontiers), key=lambda witness: witness.changed, default=None)
    return (worst.changed, worst.point) if worst else (0, None)
