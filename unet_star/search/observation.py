"""Real inputs, before any star. The costlier the proof looks, the more of them are tried."""

import itertools
import math

from onnx_ops.layers import Smooth
from unet_star import tuning
from unet_star.properties.problem import Problem
from unet_star.search.falsify.pgd import pgd
from unet_star.search.falsify.sampling import members
from unet_star.search.findings import Findings
from unet_star.search.methods import GAIN, choose


def is_quick(problem: Problem) -> bool:
    """Whether the proof is so cheap that counting kinks for a forecast would be a good part of it.

    A box of very few parameters does not count as cheap, since its kinks are counted anyway to cut it.
    """
    members = problem.input_set
    entries = sum(math.prod(node.shape) for node in problem.graph.nodes)
    is_linear = not any(isinstance(node.layer, Smooth) for node in problem.graph.nodes)
    is_few = members.affine and tuning.GRID_PARAMETERS < members.parameters < tuning.FEW_TO_OBSERVE
    return is_few and is_linear and entries < tuning.QUICK_NETWORK


def observe(found: Findings, has_star: bool = True) -> None:
    problem = found.problem
    count = found.problem.input_set.parameters
    points = members(count, tuning.MOVED_INPUTS)
    inputs = tuning.MOST_INPUTS
    runs = tuning.MOST_PGD_RUNS
    with found.stage("observed"):
        found.falsify(itertools.islice(points, 2))
        if not problem.input_set.affine:
            # The gain sees the margins along its whole line, and replays where they fall.
            is_for_gain = has_star and not found.is_settled and choose(problem, found.unit) is GAIN
            found.falsify(itertools.islice(points, tuning.LINE_INPUTS if is_for_gain else None))
            return
        if is_quick(problem):
            return
        if has_star and not found.is_settled and count < tuning.MANY_TO_OBSERVE:
            passes = choose(problem, found.unit).cost(problem, found.unit, found.open[:0])
            inputs = min(int(passes / tuning.PASSES_FOR_AN_INPUT), inputs)
            runs = min(int(passes / tuning.PASSES_FOR_A_PGD_RUN), runs)
        found.falsify(itertools.islice(points, min(inputs, tuning.LINE_INPUTS) if count == 1 else inputs))
        if count > 1:
            found.falsify(pgd(found, range(runs), tuning.FIRST_PGD_STEPS))
