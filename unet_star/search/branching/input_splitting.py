"""When and where to cut a box of parameters, so that each part gets a star of its own."""

import itertools
import math
from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import Relu
from specs.input_set import Enclosure
from unet_star import tuning
from unet_star.bounds.relaxation import Relaxation
from unet_star.errors import NoEnclosure
from unet_star.properties.problem import Problem
from unet_star.search.unit import Unit
from unet_star.star import TensorStar, reach
from unet_star.star.cost import cone_passes


def may_help(problem: Problem, unit: Unit) -> bool:
    """Whether halving the unit's box is worth trying: it has few parameters, and has not been halved too often."""
    parameters = problem.input_set.parameters
    return parameters <= tuning.FEW_PARAMETERS and unit.depth < tuning.HALVINGS_PER_PARAMETER * parameters


def branches_inside(problem: Problem, net: Relaxation) -> bool:
    """Whether to branch within this star, and not halve the box for new stars.

    Error variables shrink only with a new star, so with few parameters new stars beat branching on the old one.
    """
    parameters = problem.input_set.parameters
    return problem.input_set.affine and (net.is_exact(parameters) or parameters > tuning.FEW_PARAMETERS)


def pieces(problem: Problem, unit: Unit) -> list[Unit]:
    """Cut a unit's box of parameters into smaller ones, if too many ReLUs change sign in it for one star.

    The list is empty if the unit can stay whole.
    """
    input_set = problem.input_set
    if input_set.affine and input_set.parameters == 1:
        return _pieces_of_a_line(problem, unit) if unit.depth < 2 else []
    if input_set.affine:
        return [] if unit.depth else _pieces_of_a_box(problem, unit)
    if unit.has_bound or not may_help(problem, unit):
        return []
    # With one parameter, halves cost little more than the whole, so they are made sooner.
    factor = tuning.MOVED_LINE_KINKS if input_set.parameters == 1 else tuning.MOVED_BOX_KINKS
    affordable = factor * cheap_kinks(problem)
    hopeless = max(tuning.HOPELESS_SHARE * problem.neurons, tuning.FEWEST_HOPELESS_KINKS)
    return _cut(problem, unit, problem.kinks(unit.low, unit.high).count / min(hopeless, affordable))


def pieces_if_crowded(problem: Problem, unit: Unit, enclosure: Enclosure) -> list[Unit]:
    """Smaller boxes for a non-affine set whose first ReLU alone has too many crossings for one star; else none.

    A star's cost grows faster than its crossings. The more parameters, the fewer crossings one cut saves.
    """
    graph = problem.graph
    parameters = problem.input_set.parameters
    first = next((node.inputs[0] for node in graph.nodes if isinstance(node.layer, Relu)), INPUT)
    most = tuning.CROWD * (parameters + 1) * cheap_kinks(problem)
    if (
        problem.input_set.affine
        or unit.has_bound
        or not may_help(problem, unit)
        or math.prod(graph.shape(first)) < most
    ):
        return []
    star = TensorStar.enclosing(enclosure, torch.float32, problem.resources.device)
    with suppress(NoEnclosure):
        star = reach(
            Graph(graph.input_shape, graph.nodes[: first + 1]), star, problem.algorithm, problem.resources.memory
        )
        return _cut(problem, unit, int((star.radius > star.anchor.abs()).count_nonzero()) / most)
    return []


def _cut(problem: Problem, unit: Unit, excess: float) -> list[Unit]:
    """Halve a box with `excess` times too many crossings until it has that many parts. Empty if it stays whole.

    A cut at best halves the crossings, so no fewer parts can do.
    """
    parts = [unit]
    while len(parts) < excess and all(cuts := [halves(problem, part, None) for part in parts]):
        parts = [half for pair in cuts for half in pair]
    return parts if len(parts) > 1 else []


def cheap_kinks(problem: Problem) -> float:
    """How many kinks one star should have: a sweep's cost, cubic in them, then matches the star's fixed cost."""
    return max(tuning.KINK_FACTOR * problem.neurons ** (1 / 3), tuning.FEW_KINKS)


def piece_count(problem: Problem, unit: Unit) -> int:
    """Into how many pieces to cut a one-parameter range before any star.

    Where cones are large, pieces are short: their previews decide more, and their generators fit.
    """
    kinks = problem.kinks(unit.low, unit.high)
    most = kinks.count / tuning.FEW_KINKS
    by_cones = min(cone_passes(problem.graph, kinks.by_node) / tuning.PIECE_PASSES, most) if most > 1 else 1
    return math.ceil(max(kinks.count / cheap_kinks(problem), by_cones))


def _pieces_of_a_line(problem: Problem, unit: Unit) -> list[Unit]:
    count = piece_count(problem, unit)
    edges = np.linspace(unit.low, unit.high, count + 1)
    return [replace(unit, low=edges[i], high=edges[i + 1], depth=2) for i in range(count if count > 1 else 0)]


def grid_of(problem: Problem, unit: Unit) -> list[int]:
    """Into how many parts to cut each of a few parameters, so that no cell has too many kinks for one star."""
    parameters = problem.input_set.parameters
    most = tuning.CELL_KINKS * cheap_kinks(problem)
    is_few = problem.input_set.affine and 1 < parameters <= tuning.GRID_PARAMETERS
    # The parameters' effects may partly cancel between the box's ends.
    if not (is_few and problem.neurons > most and problem.kinks(unit.low, unit.high).count > most / 4):
        return [1] * parameters
    ends = np.where(np.eye(parameters, dtype=bool), unit.high, unit.low)
    counts = np.array([problem.kinks(unit.low, end).count for end in ends])
    parts = np.ones(parameters, int)
    while (counts / parts).sum() > most and parts.prod() < tuning.MOST_CELLS:
        parts[(counts / parts).argmax()] += 1
    return parts.tolist()


def _pieces_of_a_box(problem: Problem, unit: Unit) -> list[Unit]:
    if math.prod(grid := grid_of(problem, unit)) == 1:
        return []
    edges = [np.linspace(unit.low[axis], unit.high[axis], parts + 1) for axis, parts in enumerate(grid)]
    cells = [np.array(sides).T for sides in itertools.product(*map(itertools.pairwise, edges))]
    return [replace(unit, low=low, high=high, depth=1) for low, high in cells]


def halves(problem: Problem, unit: Unit, influence: np.ndarray | None) -> list[Unit]:
    """The unit's box cut in two, or an empty list if it is too narrow.

    The input set may choose the cut. Otherwise it halves the parameter whose width times `influence` is largest.
    """
    width = unit.high - unit.low
    if not (width > tuning.NARROWEST).any():
        return []
    cut = problem.input_set.split(unit.low, unit.high)
    if cut is None:
        # Width counts too, so that no parameter is left whole for ever.
        weight = width if influence is None else width * (influence + tuning.LEAST_INFLUENCE * influence.mean() + 1e-30)
        parameter = int(np.where(width > tuning.NARROWEST, weight, -1).argmax())
        cut = parameter, (unit.low[parameter] + unit.high[parameter]) / 2
    parameter, at = cut
    if not unit.low[parameter] < at < unit.high[parameter] or width[parameter] <= tuning.NARROWEST:
        return []
    middle = np.arange(len(width)) == parameter
    child = replace(unit, depth=unit.depth + 1)
    return [replace(child, high=np.where(middle, at, unit.high)), replace(child, low=np.where(middle, at, unit.low))]
