"""What each bounding method will cost, in passes of one tensor. Near ties can take any time, and are left out."""

import math

import numpy as np
import torch

from onnx_ops.graph import INPUT
from onnx_ops.layers import Smooth
from unet_star import tuning
from unet_star.gain.branches import Branch, branches_of
from unet_star.gain.pools import pools_of
from unet_star.properties.problem import Problem
from unet_star.search.branching.input_splitting import cheap_kinks, grid_of, piece_count
from unet_star.search.unit import Unit
from unet_star.star.cost import cone_passes
from unet_star.star.focus import Focus


def gain_pieces(problem: Problem, unit: Unit) -> int:
    """Into how many pieces the certified gain should cut the parameter's range.

    The gain grows with the share of the ReLUs that switch within a piece. Those of pools switch at every tie, and are
    left out.
    """
    pooling = {index for pool in pools_of(problem.graph).values() for index in pool.inner}
    kinks = {at: count for at, count in problem.kinks(unit.low, unit.high).by_node.items() if at not in pooling}
    neurons = sum(math.prod(problem.graph.shape(index)) for index in kinks)
    return max(math.ceil(sum(kinks.values()) / max(neurons, tuning.FEW_NEURONS) / tuning.PIECE_SHARE), 1)


def needed_branches(problem: Problem, questions: np.ndarray) -> tuple[list[Branch], list[Branch]]:
    """The branches of the graph, such as windows, on which these questions depend; and the others."""
    branches = branches_of(problem.graph)
    if len(branches) == 1:
        return branches, []
    voxels = torch.from_numpy(problem.voxels_read(questions))
    needed = [branch for branch in branches if branch.reaches(voxels)] or branches[:1]
    return needed, [branch for branch in branches if branch not in needed]


def gain_passes(problem: Problem, unit: Unit, flips: np.ndarray) -> float:
    """The forecast cost of the certified gain, in plain passes. Each piece costs about the same, whatever its kinks."""
    needed, others = needed_branches(problem, unit.questions)
    return gain_pieces(problem, unit) * tuning.GAIN_PASSES * len(needed) / (len(needed) + len(others))


def star_passes(problem: Problem, unit: Unit, flips: np.ndarray) -> float:
    """The forecast cost of stars, in plain passes: a generator for each parameter and each kink, through its cone.

    Previews save less the more widely the voxels in `flips` are spread.
    """
    graph = problem.graph
    members = problem.input_set
    kinks = problem.kinks(unit.low, unit.high)
    smooth = sum(isinstance(node.layer, Smooth) for node in graph.nodes)
    if members.affine:
        stars = piece_count(problem, unit) if members.parameters == 1 else 1
    else:
        stars = max(math.ceil(kinks.count / cheap_kinks(problem)), 1)
    spread = math.prod(line.mean() for line in Focus.around(flips, graph.shape(graph.output)).lines)
    generators = cone_passes(graph, kinks.by_node | {INPUT: members.parameters})
    kept = tuning.KEPT_ON_A_LINE if members.parameters == 1 else tuning.KEPT_IN_A_BOX
    if (cells := math.prod(grid_of(problem, unit))) > 1:
        stars = cells
        kept = tuning.KEPT_ON_A_LINE
        generators *= cells * tuning.CELL_KINKS * cheap_kinks(problem) / kinks.count
    fixed = tuning.FIRST_STAR_PASSES + stars * tuning.STAR_PASSES + smooth * tuning.SMOOTH_PASSES
    return fixed + generators * max(kept, tuning.KEPT_AMONG_FLIPS * spread)
