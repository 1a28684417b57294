"""One star for one unit: how precise, how tight, and in how much memory."""

import math
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from specs.input_set import Enclosure
from unet_star.bounds.paper import solver_ranges
from unet_star.bounds.sweep import Sweep, can_sweep
from unet_star.bounds.tighten import dual_ranges
from unet_star.clock import Clock
from unet_star.errors import NoEnclosure
from unet_star.search.problem import Problem
from unet_star.search.unit import Unit
from unet_star.star.predicate import Predicate, Rows
from unet_star.star.reach import walk_graph
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import TOO_WIDE, Tighten, Walk

SMALL_NETWORK = 2500  # neurons: float64 costs little here, and such networks are asked about very wide sets
LOOSE_CROSSINGS = 2000  # past this many, tighter ranges save more generators than they cost
RUNTIME_BYTES = 0.6e9  # Python, torch and onnxruntime


def is_precise(problem: Problem, unit: Unit) -> bool:
    return unit.precise or problem.neurons <= SMALL_NETWORK or problem.network.precision == np.float64


def working_memory(problem: Problem) -> float:
    """The bytes left for blocks and rows beside the anchors, radii and slopes, which are dense."""
    largest = max(math.prod(problem.graph.shape(tensor)) for tensor in range(-1, len(problem.graph.nodes)))
    left = problem.options.memory * 1e9 - RUNTIME_BYTES - 48 * largest - 4 * problem.neurons
    if left <= 0:
        raise NoEnclosure("one pass of this network needs more memory: raise --memory")
    return 0.6 * left  # the allocator's gaps and each step's temporaries take the rest


def output_star(problem: Problem, unit: Unit, enclosure: Enclosure, clock: Clock) -> TensorStar:
    options = problem.options
    dtype = torch.float64 if is_precise(problem, unit) else torch.float32
    star = replace(TensorStar.enclosing(enclosure, dtype, options.device), clock=clock)
    walk = Walk(problem.graph, options, working_memory(problem), ceiling=float(np.finfo(problem.network.precision).max))
    # Past this, most neurons cross zero and the star proves nothing.
    walk.most_variables = star.predicate.variables + max(problem.neurons / 5, 20_000)
    with ExitStack() as stack:
        walk.tighten = (
            stack.enter_context(solver_ranges(options, clock))
            if options.method == "paper"
            else _ranges(unit, star, clock)
        )
        try:
            return walk_graph(star, walk)
        except (MemoryError, RecursionError, torch.OutOfMemoryError):
            raise NoEnclosure(TOO_WIDE) from None


def _ranges(unit: Unit, star: TensorStar, clock: Clock) -> Tighten:
    sweep = Sweep(star.anchor.new_zeros((), dtype=star.dtype))

    def ranges(predicate: Predicate, rows: Rows) -> tuple[Tensor, Tensor]:
        if predicate.crossings and can_sweep(predicate):
            sweep.follow(predicate)
            return sweep.ranges(rows)
        if (predicate.crossings or predicate.halfspaces) and (unit.tight or predicate.crossing_count > LOOSE_CROSSINGS):
            return dual_ranges(predicate, rows, 20 if predicate.halfspaces else 2, clock)
        return rows.anchor - rows.radius, rows.anchor + rows.radius

    return ranges
