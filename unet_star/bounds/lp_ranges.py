"""The published way to find ranges: two LPs for each neuron, spread over processes that share the rows."""

from contextlib import closing

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from unet_star import tuning
from unet_star.clock import Clock
from unet_star.execution.pool import Pool, one_by_one
from unet_star.execution.processes import Processes
from unet_star.lp import Polytope
from unet_star.options import Resources, Solver
from unet_star.star.predicate import Predicate, Rows


def lp_ranges(
    solver: Solver, resources: Resources, clock: Clock, predicate: Predicate, rows: Rows
) -> tuple[Tensor, Tensor]:
    """Lower and upper bounds on each row under the predicate, by two LPs.

    The rows of a worker that dies stay unbounded.
    """
    weights = rows.weights.numpy(force=True)
    ranges = np.tile([[-np.inf], [np.inf]], len(rows))
    parts = [slice(start, start + tuning.LP_ROWS_PER_JOB) for start in range(0, len(rows), tuning.LP_ROWS_PER_JOB)]
    pool = Processes(resources, resources.workers) if min(resources.workers, len(parts)) > 1 else Pool(resources)
    with closing(pool.each(_solve, (solver, *predicate.inequalities(), weights), one_by_one(parts))) as done:
        for part, found in done:
            clock.check()
            if found is not None:
                ranges[:, part] = found
    least, most = torch.tensor(ranges).to(rows.anchor)
    return rows.anchor + least - rows.noise, rows.anchor + most + rows.noise


def _solve(problem: tuple[str, sparse.csr_array, np.ndarray, np.ndarray], part: slice) -> np.ndarray:
    solver, matrix, limit, weights = problem
    return Polytope(solver, matrix, limit).ranges(weights[part])
