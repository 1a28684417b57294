"""A verdict for every voxel."""

from collections.abc import Callable

import numpy as np
import torch

from onnx_ops import Network
from specs.input_set import InputSet
from unet_star.clock import Clock
from unet_star.options import Options
from unet_star.search.frontier import Frontier, search
from unet_star.search.outcomes import Progress, Verdict, VoxelVerdicts
from unet_star.search.problem import LabelProblem
from unet_star.search.runtime import runtime
from unet_star.search.unit import Unit
from unet_star.star.passes import cone
from unet_star.star.tensor_star import TensorStar


def decide_voxels(
    network: Network,
    image: np.ndarray,
    input_set: InputSet,
    options: Options,
    on_progress: Callable[[Progress], None] | None = None,
) -> VoxelVerdicts:
    """The set's centre is replayed first, so each voxel has one question left: can it do otherwise than there?"""
    clock = Clock(options.timeout)
    with runtime(options) as options:
        labels, scores = network.segment(image)
        problem = LabelProblem(network, input_set, options, labels, allowed=None)
        questions = np.flatnonzero(~_unmoved_ties(problem, image, scores))
        frontier = Frontier(problem, Unit(np.zeros(input_set.parameters), np.ones(input_set.parameters), questions))
        of_interest = int(np.count_nonzero(labels))

        def observe(reached: np.ndarray, is_open: np.ndarray, stage: str) -> None:
            assert on_progress
            fragile = reached | problem.lost
            on_progress(Progress(of_interest, int(fragile.sum()), int((is_open & ~fragile).sum()), stage))

        finished = search(problem, frontier, clock, observe if on_progress else None)
    verdicts = np.full(labels.size, Verdict.ROBUST, np.uint8)
    verdicts[frontier.open] = Verdict.UNKNOWN
    verdicts[problem.lost] = Verdict.MISCLASSIFIED
    verdicts[frontier.reached | (frontier.open & problem.lost)] = Verdict.UNSTABLE
    witnesses, witness_of = _cover(problem, frontier, verdicts)
    return VoxelVerdicts(
        labels,
        verdicts.reshape(labels.shape),
        witnesses,
        witness_of.reshape(labels.shape),
        "complete" if finished else "timeout",
        *frontier.generators,
        problem.slack,
        clock.elapsed,
        frontier.stages,
        tuple(frontier.advice) if frontier.open.any() else (),
    )


def _unmoved_ties(problem: LabelProblem, image: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Voxels too near a tie for any bound, but robust because no input that they depend on ever changes."""
    best = scores.max(0)
    tied = ((scores >= best - 4 * problem.slack).sum(0) > 1).ravel() & ~problem.lost
    input_set = problem.input_set
    if not (input_set.affine and tied.any() and np.isfinite(problem.slack)):
        return np.zeros_like(tied)
    star = TensorStar.enclosing(input_set.enclose(np.zeros(input_set.parameters), np.ones(input_set.parameters)))
    touched = (star.radius > 0) | (star.anchor != torch.tensor(image))
    return tied & ~cone(problem.network.graph, touched).any(0).flatten().numpy()


def _cover(problem: LabelProblem, frontier: Frontier, verdicts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Few witnesses that together flip every fragile voxel, and the one for each voxel."""
    fragile = np.flatnonzero((verdicts == Verdict.UNSTABLE) | (verdicts == Verdict.MISCLASSIFIED))
    points = [problem.centre, *(witness.point for witness in frontier.witnesses)]
    flips = np.tile(problem.lost[fragile], (len(points), 1))
    for row, witness in zip(flips[1:], frontier.witnesses, strict=True):
        row[np.searchsorted(fragile, witness.reached)] ^= True
    chosen, witness_of = list[np.ndarray](), np.full(len(verdicts), -1, np.int32)
    while flips.any():
        best = int(flips.sum(1).argmax())
        witness_of[fragile[flips[best]]] = len(chosen)
        chosen.append(points[best])
        flips &= ~flips[best]
    return np.reshape(chosen, (len(chosen), problem.input_set.parameters)), witness_of
