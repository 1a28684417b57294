"""One star for one unit: how precise, how tight, and in how much memory."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from unet_star import rounding, tuning
from unet_star.bounds.dual_ranges import dual_ranges
from unet_star.bounds.line_sweep import LineSweep, can_sweep
from unet_star.bounds.lp_ranges import lp_ranges
from unet_star.errors import NoEnclosure, TooWide
from unet_star.execution.budget import RUNTIME_BYTES
from unet_star.properties.labels import LabelProblem
from unet_star.properties.problem import Problem
from unet_star.search.findings import Findings
from unet_star.search.stages.effort import Effort
from unet_star.search.unit import Unit
from unet_star.star.drift import Drift
from unet_star.star.focus import Focus, focus_of_each
from unet_star.star.predicate import Predicate, Rows
from unet_star.star.propagation import walk_graph
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import TOO_WIDE, Tighten, Walk
from unet_star.tiling.memory import dense_bytes


def is_precise(problem: Problem, unit: Unit) -> bool:
    return unit.precise or problem.neurons <= tuning.SMALL_NETWORK or problem.network.precision == np.float64


def number_like(problem: Problem, unit: Unit) -> Tensor:
    """A scalar tensor with the type and device of this unit's generators."""
    return torch.zeros(
        (), dtype=torch.float64 if is_precise(problem, unit) else torch.float32, device=problem.resources.device
    )


def working_memory(problem: Problem) -> float:
    """The bytes of `--memory` that are left for generators and rows. Raises `TooWide` if one pass leaves none."""
    left = problem.resources.memory * 1e9 - RUNTIME_BYTES - dense_bytes(problem.graph)
    if left <= 0:
        raise TooWide("a proof for this network needs more memory: raise --memory")
    return tuning.STAR_MEMORY_SHARE * left


def output_star(found: Findings, effort: Effort) -> TensorStar:
    """Propagate the unit's star to the output.

    Previews prove questions on the way, and it holds only at those left open.
    """
    problem = found.problem
    algorithm = problem.algorithm
    star, walk = _start(found)
    radius = torch.tensor(found.enclosure.radius).to(star.anchor.device, star.dtype)
    anchor = star.anchor.to(star.dtype)
    precision = problem.network.precision
    star = replace(star, anchor=anchor, drift=Drift.of_input(anchor, radius, precision, found.enclosure.tolerance))
    if isinstance(problem, LabelProblem) and not algorithm.is_published and problem.questions > 1:
        walk.focus = focus_of_each(problem.graph, _focus(found))
        walk.on_preview = partial(_narrowed, found)
    # Past this many crossings the star proves nothing, or another method is faster.
    has_other_way = problem.neurons > tuning.CROWN_NEURON_FACTOR * tuning.MANY_CROSSINGS and problem.may_go_backward
    hopeless = max(problem.neurons / tuning.NEURONS_PER_CROSSING, tuning.ALWAYS_ALLOWED_CROSSINGS)
    walk.most_variables = star.predicate.variables + (tuning.MANY_CROSSINGS if has_other_way else hopeless)
    if algorithm.is_published:
        walk.tighten = partial(lp_ranges, algorithm.solver, problem.resources, found.clock)
    else:
        walk.tighten = _ranges(star, effort, found)
    try:
        out = walk_graph(star, walk)
    except (MemoryError, RecursionError):
        raise TooWide(TOO_WIDE) from None
    found.outcome.generators = found.enclosure.variables, walk.generators
    return out


def centre_slack(found: Findings) -> float:
    """About the largest slack that a goal would have on a tiny box at the unit's centre. It only guides effort."""
    star, walk = _start(found)
    anchor = star.anchor.to(star.dtype)
    drift = Drift.of_input(anchor, torch.zeros_like(anchor), found.problem.network.precision)
    point = walk_graph(TensorStar(anchor, {}, Predicate(), star.dtype, drift=drift), walk)
    return float(found.problem.largest_slack(point.slack().reshape(-1, 1).numpy(force=True))[0])


def _focus(found: Findings) -> Focus:
    graph = found.problem.graph
    return Focus.around(found.open, graph.shape(graph.output))


def _narrowed(found: Findings, preview: TensorStar) -> Focus | None:
    found.screen(preview)
    return None if found.is_settled else _focus(found)


def parallelogram_ranges(found: Findings) -> dict[int, tuple[Tensor, Tensor]]:
    """The range of each ReLU's input, by node, from a star that keeps no rows and so has room for more crossings."""
    ranges = {}
    star, walk = _start(found)

    def note(index: int, inputs: TensorStar) -> None:
        radius = inputs.radius * (1 + rounding.GENERATOR_ULPS * torch.finfo(inputs.dtype).eps)
        ranges[index] = inputs.anchor - radius, inputs.anchor + radius

    walk.algorithm = replace(walk.algorithm, relu="parallelogram", concat="preserve")
    walk.on_relu = note
    with suppress(NoEnclosure, MemoryError, RecursionError):  # the layers that were reached still count
        walk_graph(star, walk)
    return ranges


def _start(found: Findings) -> tuple[TensorStar, Walk]:
    problem = found.problem
    like = number_like(found.problem, found.unit)
    enclosure = found.enclosure
    if enclosure.matrix is not None and enclosure.limit is not None:  # rounding must cut no member off
        size = np.abs(enclosure.limit) + abs(enclosure.matrix).sum(axis=1)
        enclosure = replace(enclosure, limit=enclosure.limit + rounding.SUM_ULPS * torch.finfo(like.dtype).eps * size)
    star = replace(TensorStar.enclosing(enclosure, like.dtype, problem.resources.device), clock=found.clock)
    return star, Walk(problem.graph, star.anchor, problem.algorithm, working_memory(problem))


def _ranges(star: TensorStar, effort: Effort, found: Findings) -> Tighten:
    steps = None if found.problem.algorithm.certificate else effort.steps
    sweep = LineSweep(star.anchor.new_zeros((), dtype=star.dtype))

    def ranges(predicate: Predicate, rows: Rows) -> tuple[Tensor, Tensor]:
        if predicate.crossings and can_sweep(predicate):
            sweep.follow(predicate)
            return sweep.ranges(rows)
        work = len(rows) * sum(block.inputs.weights.numel() for block in predicate.crossings)
        if (predicate.halfspaces or predicate.crossing_count > tuning.FEW_CROSSINGS) and work < effort.most_work:
            return dual_ranges(predicate, rows, steps, found.clock)
        return rows.anchor - rows.radius, rows.anchor + rows.radius

    return ranges
