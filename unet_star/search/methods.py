"""The ways to bound a unit, behind one interface, and the choice between them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx_ops.layers import Smooth
from unet_star import tuning
from unet_star.execution.budget import RUNTIME_BYTES
from unet_star.properties.problem import Problem
from unet_star.search import by_gain, cascade
from unet_star.search.findings import Findings
from unet_star.search.forecast import gain_passes, star_passes
from unet_star.search.unit import Unit
from unet_star.tiling.memory import dense_bytes, gain_bytes


@dataclass(frozen=True)
class BoundingMethod:
    """One method of bounding a unit: when it applies, what it costs, and how it is run."""

    applies: Callable[[Problem, Unit], bool]
    cost: Callable[[Problem, Unit, np.ndarray], float]  # in plain passes, given the voxels that were seen to flip
    memory: Callable[[Problem], float]  # the least bytes that it needs
    run: Callable[[Findings], None]  # enters evidence, and hands on what is left

    def can_run(self, problem: Problem, unit: Unit) -> bool:
        return self.applies(problem, unit) and self.memory(problem) < problem.resources.memory * 1e9 - RUNTIME_BYTES


def _run_star(found: Findings) -> None:
    cascade.run(found, may_hand_over=lambda: GAIN.can_run(found.problem, found.unit))


STAR = BoundingMethod(lambda problem, unit: True, star_passes, lambda problem: dense_bytes(problem.graph), _run_star)
GAIN = BoundingMethod(
    by_gain.applies, gain_passes, lambda problem: gain_bytes(problem.graph, problem.network), by_gain.run
)


def choose(problem: Problem, unit: Unit) -> BoundingMethod:
    """The bounding method for a unit: the cheaper of those that can run, or else the star, which says what it lacks.

    A unit that was cut from another keeps that one's method.
    """
    if (unit.depth and not unit.is_for_gain) or not GAIN.can_run(problem, unit):
        return STAR
    if unit.is_for_gain or not STAR.can_run(problem, unit):
        return GAIN
    star, gain = (method.cost(problem, unit, unit.questions[:0]) for method in (STAR, GAIN))
    is_exact = problem.input_set.affine and not any(isinstance(node.layer, Smooth) for node in problem.graph.nodes)
    return STAR if star <= gain * (tuning.EXACT_STAR if is_exact else 1) else GAIN
