"""Refuting goals by CROWN (Zhang et al. 2018), tightening only the neurons that matter most to the nearest goals."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from onnx_ops.layers import Relu
from unet_star import tuning
from unet_star.bounds.cones import BackwardCones, Cone
from unet_star.bounds.crown_ranges import BackwardRanges
from unet_star.properties import evidence
from unet_star.search.findings import Findings
from unet_star.search.stages.semidefinite import refute_by_programs
from unet_star.search.stages.star import number_like, parallelogram_ranges
from unet_star.star.generators.block import Block
from unet_star.star.predicate import Predicate
from unet_star.star.tensor_star import TensorStar


def refute_by_crown(found: Findings) -> None:
    crown = _Crown(found)
    crown.bound(np.arange(len(crown.goals)), 0)
    if not found.is_settled and len(left := crown.left()):
        crown.narrow(left, 0)
    if not found.is_settled:
        refute_by_programs(found, crown.goals, crown.cones())
    while not found.is_settled and len(left := crown.left()):
        # A goal that has had its turn makes way for others, unless it is very near.
        count = min(
            max(len(found.open) - found.problem.aim.allowed, tuning.FEWEST_CROWN_GOALS), tuning.MOST_CROWN_GOALS
        )
        queue = left[np.argsort(-crown.bounds[left] * tuning.CROWN_ROUND_PENALTY ** crown.rounds[left])[:count]]
        level = int(np.bincount(crown.rounds[queue]).argmax())
        crown.narrow(queue[crown.rounds[queue] == level], level)


class _Crown:
    """CROWN's state on one unit: neurons' ranges and goals' bounds. A goal's place is its index in `goals`."""

    def __init__(self, found: Findings) -> None:
        self.found = found
        self.graph = found.problem.graph
        self.like = number_like(found.problem, found.unit)
        self.ranges = BackwardRanges(self.graph, found.enclosure, self.like, found.clock)
        layers = {index: node.shape for index, node in enumerate(self.graph.nodes) if isinstance(node.layer, Relu)}
        self.ranges.ranges |= parallelogram_ranges(found)
        unbounded = dict.fromkeys(layers.keys() - self.ranges.ranges, self.like.new_ones((), dtype=torch.bool))
        centre, lower, upper = self.ranges.update(unbounded, 0)
        radius = torch.maximum(upper - centre, centre - lower)
        drift = self.ranges.drift(found.problem.network.precision)
        self.box = TensorStar(centre, {}, Predicate(), self.like.dtype, radius, drift=drift)
        self.goals = found.screen(self.box)
        self.bounds = np.full(len(self.goals), -np.inf)
        self.rounds = np.zeros(len(self.goals), np.int64)
        self.spent = {index: self.like.new_zeros(shape, dtype=torch.int8) for index, shape in layers.items()}

    def left(self) -> np.ndarray:
        return np.flatnonzero(self.found.is_wanted(self.goals) & (self.rounds < len(tuning.CROWN_EFFORTS)))

    def bound(self, places: np.ndarray, steps: int) -> None:
        for part in self._batches(places, steps):
            needed = self._needed(part)
            lower = self.ranges.pull_back.bound(self.graph.output, self._rows(part), steps, needed.flatten())
            margins = (lower.view_as(needed) - needed).amax(1)
            self.bounds[part] = np.maximum(self.bounds[part], margins.numpy(force=True))
        self.found.prove(evidence.margins(self.goals.questions, self.goals.slots, self.bounds))

    def narrow(self, places: np.ndarray, level: int) -> None:
        """Tighten the neurons that cost the goals at `places` most, with effort `level`, and bound them again."""
        share, steps = tuning.CROWN_EFFORTS[level]
        self.rounds[places] += 1
        blame = {index: self.box.anchor.new_zeros(spent.shape) for index, spent in self.spent.items()}
        for part in self._batches(places, 1):
            self.ranges.pull_back.blame(self._rows(part), blame)
        wanted = _most_blamed(blame, self.ranges, share)
        for index, mask in wanted.items():
            mask &= self.spent[index] <= steps
            self.spent[index][mask] = steps + 1
        self.ranges.update(wanted, steps)
        self.bound(places, tuning.CROWN_GOAL_STEPS + steps)

    def cones(self) -> Iterator[tuple[int, Cone]]:
        """Yield each open goal's place, and the `Cone` of its row with the best bound."""
        backward = BackwardCones(self.ranges)
        width = self.goals.members.shape[1]
        for part in self._batches(np.flatnonzero(self.found.is_wanted(self.goals)), 0):
            each = backward.of(self._rows(part), -self._needed(part).flatten())
            for place in part:
                yield int(place), max(itertools.islice(each, width), key=lambda cone: cone.bound)

    def _rows(self, places: np.ndarray) -> Block:
        return Block.of_rows(self.goals.matrix[self.goals.members[places].ravel()], self.box.shape, self.like)

    def _needed(self, places: np.ndarray) -> Tensor:
        """For each row of these goals, what a lower bound on its deviation from the centre must exceed."""
        return torch.tensor((self.goals.slack - self.goals.centre)[self.goals.members[places]], device=self.like.device)

    def _batches(self, places: np.ndarray, steps: int) -> Iterator[np.ndarray]:
        size = max(self.ranges.rows_at_once(self.graph.output, steps) // self.goals.members.shape[1], 1)
        for start in range(0, len(places), size):
            self.found.clock.check()
            yield places[start : start + size]


def _most_blamed(blame: dict[int, Tensor], ranges: BackwardRanges, share: float) -> dict[int, Tensor]:
    """For each layer, a mask of the neurons that cause this `share` of its relaxation gaps.

    The first layer gets none, since its ranges are exact.
    """
    gaps = {
        index: blame[index] * (-lower * upper / (upper - lower)).nan_to_num().clamp(min=0) * (index > min(blame))
        for index, (lower, upper) in ranges.ranges.items()
    }
    return {index: (gap > 0) & (gap >= _least_of_share(gap[gap > 0], share)) for index, gap in gaps.items()}


def _least_of_share(gaps: Tensor, share: float) -> float:
    ordered = gaps.sort().values
    return float(ordered[torch.searchsorted(ordered.cumsum(0), (1 - share) * ordered.sum())]) if len(gaps) else 0
