"""The published way to find ranges: two LPs for each neuron, spread over processes that share the rows."""

import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.pool import Pool
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from unet_star.clock import Clock, OutOfTime
from unet_star.options import Options
from unet_star.solvers import Polytope
from unet_star.star.predicate import Predicate, Rows
from unet_star.star.walk import Tighten

ROWS_PER_TASK = 512


@contextmanager
def solver_ranges(options: Options, clock: Clock) -> Iterator[Tighten]:
    resource_tracker.ensure_running()  # before the workers start, so that they share it
    with multiprocessing.Pool(options.workers) as pool:
        yield partial(_ranges, pool, options.solver, clock)


def _ranges(pool: Pool, solver: str, clock: Clock, predicate: Predicate, rows: Rows) -> tuple[Tensor, Tensor]:
    weights = rows.weights.numpy(force=True)
    memory = SharedMemory(create=True, size=max(weights.nbytes, 1))
    try:
        np.ndarray(weights.shape, weights.dtype, memory.buf)[:] = weights
        task = partial(_solve_part, solver, *predicate.inequalities(), memory.name, weights.shape, weights.dtype)
        parts = pool.map_async(task, range(0, len(rows), ROWS_PER_TASK), 1).get(min(max(clock.left, 0), 1e6))
    except multiprocessing.TimeoutError:
        pool.terminate()
        raise OutOfTime from None
    finally:
        memory.close()
        memory.unlink()
    least, most = torch.tensor(np.concatenate(parts, 1)).to(rows.anchor)
    return rows.anchor + least - rows.noise, rows.anchor + most + rows.noise


def _solve_part(
    solver: str,
    matrix: sparse.csr_array,
    limit: np.ndarray,
    name: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    start: int,
) -> np.ndarray:
    memory = SharedMemory(name)
    rows: np.ndarray = np.ndarray(shape, dtype, memory.buf)[start : start + ROWS_PER_TASK].copy()
    memory.close()
    return Polytope(solver, matrix, limit).ranges(rows)
