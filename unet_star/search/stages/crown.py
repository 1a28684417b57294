"""Refuting goals by CROWN (Zhang et al. 2018), with effort only on the neurons that the nearest open goals blame."""

import numpy as np
import torch
from torch import Tensor

from onnx_ops.layers import Relu
from unet_star import tuning
from unet_star.bounds.crown_ranges import BackwardRanges
from unet_star.properties import evidence
from unet_star.search.findings import Findings
from unet_star.search.stages.star import number_like, parallelogram_ranges
from unet_star.star.generators.block import Block
from unet_star.star.predicate import Predicate
from unet_star.star.tensor_star import TensorStar


def refute_by_crown(found: Findings) -> None:
    problem, clock, graph, like = (
        found.problem,
        found.clock,
        found.problem.graph,
        number_like(found.problem, found.unit),
    )
    ranges = BackwardRanges(graph, found.enclosure, like, clock)
    layers = {index: node.shape for index, node in enumerate(graph.nodes) if isinstance(node.layer, Relu)}
    ranges.ranges |= parallelogram_ranges(found)
    centre, lower, upper = ranges.update(
        dict.fromkeys(layers.keys() - ranges.ranges, like.new_ones((), dtype=torch.bool)), 0
    )
    radius, drift = torch.maximum(upper - centre, centre - lower), ranges.drift(problem.network.precision)
    box = TensorStar(centre, {}, Predicate(), like.dtype, radius, drift=drift)
    goals = found.screen(box)
    bounds = np.full(len(goals), -np.inf)

    def rows(chosen: np.ndarray) -> Block:
        return Block.of_rows(goals.matrix[goals.members[chosen].ravel()], box.shape, like)

    def batches(chosen: np.ndarray, steps: int) -> list[np.ndarray]:
        size = max(ranges.rows_at_once(graph.output, steps) // goals.members.shape[1], 1)
        return np.split(chosen, range(size, len(chosen), size)) if len(chosen) else []

    def bound(chosen: np.ndarray, steps: int) -> None:
        for part in batches(chosen, steps):
            clock.check()
            needed = torch.tensor((goals.slack - goals.centre)[goals.members[part]], device=like.device)
            margins = ranges.pull_back.bound(graph.output, rows(part), steps, needed.flatten()).view_as(needed) - needed
            bounds[part] = np.maximum(bounds[part], margins.amax(1).numpy(force=True))
        found.prove(evidence.margins(goals.questions, goals.slots, bounds))

    bound(np.arange(len(goals)), 0)
    rounds = np.zeros(len(goals), np.int64)
    spent = {index: torch.zeros(shape, dtype=torch.int8, device=like.device) for index, shape in layers.items()}
    while not found.is_settled and len(left := np.flatnonzero((bounds <= 0) & (rounds < len(tuning.CROWN_EFFORTS)))):
        # A goal that has had its turn makes way for others, unless it is very near.
        count = min(max(len(found.open) - problem.aim.allowed, 8), 32) if rounds.any() else len(left)
        queue = left[np.argsort(-bounds[left] * 3.0 ** rounds[left])[:count]]
        level = np.bincount(rounds[queue]).argmax()
        nearest, (share, steps) = queue[rounds[queue] == level], tuning.CROWN_EFFORTS[level]
        rounds[nearest] += 1
        blame = {index: centre.new_zeros(shape) for index, shape in layers.items()}
        for part in batches(nearest, 1):
            clock.check()
            ranges.pull_back.blame(rows(part), blame)
        wanted = _most_blamed(blame, ranges, share)
        for index, mask in wanted.items():
            mask &= spent[index] <= steps
            spent[index][mask] = steps + 1
        ranges.update(wanted, steps)
        bound(nearest, tuning.CROWN_GOAL_STEPS + steps)


def _most_blamed(blame: dict[int, Tensor], ranges: BackwardRanges, share: float) -> dict[int, Tensor]:
    """The neurons behind `share` of the gaps, leaving out the first layer, whose ranges are exact."""
    gaps = {
        index: blame[index] * (-lower * upper / (upper - lower)).nan_to_num().clamp(min=0) * (index > min(blame))
        for index, (lower, upper) in ranges.ranges.items()
    }
    return {index: (gap > 0) & (gap >= _least_of_share(gap[gap > 0], share)) for index, gap in gaps.items()}


def _least_of_share(gaps: Tensor, share: float) -> float:
    ordered = gaps.sort().values
    return float(ordered[torch.searchsorted(ordered.cumsum(0), (1 - share) * ordered.sum())]) if len(gaps) else 0
