"""The TensorStar: the set of tensors that each layer's rule takes and returns."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from onnx_ops.layers import Shape
from specs.input_set import Enclosure, Fields, Voxels
from unet_star import rounding, tuning
from unet_star.clock import Clock
from unet_star.errors import InputError
from unet_star.lp import Polytope
from unet_star.star.drift import Drift
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Cache, Chunk
from unet_star.star.predicate import Halfspaces, Predicate, Rows


@dataclass(frozen=True, eq=False)
class TensorStar:
    """The set of all `anchor + sum_i v_i generators[i] + e` where `v` meets the predicate and `|e| <= remainder`.

    Tensors are `[channel, z, y, x]`, and each variable lies in `[-1, 1]`. Make one with `TensorStar.of`, and carry it
    through a model with `reach`.

    Attributes:
        anchor: The centre. It is float64, or of the generators' type if `drift` accounts for its rounding.
        chunks: The generators in blocks, keyed by the first variable that each block was made with.
        predicate: The variables and their linear constraints.
        dtype: The type of the generators.
        remainder: A box of errors around the set. None unless a smooth activation, a product or a normalisation left
            too many errors to give each a variable.
        clock: The deadline of computations on this star.
        drops_zeros: Whether generators that are zero are dropped.
        drift: How far the runtime's rounding can take its values from these real ones, if verdicts rest on them.

    Examples:
        >>> star = unet_star.TensorStar.of(np.array([1.0, 2.0]), np.array([[1, 0], [1, 1]]))
        >>> [end.flatten().tolist() for end in star.ranges()]
        [[-1.0, 1.0], [3.0, 3.0]]
        >>> star.contains(np.array([3.0, 3.0])), star.contains(np.array([3.0, 1.0]))
        (True, False)
    """

    anchor: Tensor
    chunks: dict[int, Chunk]
    predicate: Predicate
    dtype: torch.dtype
    remainder: Tensor | None = None
    clock: Clock = field(default_factory=Clock)
    drops_zeros: bool = True
    drift: Drift | None = None

    @staticmethod
    def of(
        anchor: np.ndarray, generators: np.ndarray, matrix: np.ndarray | None = None, limit: np.ndarray | None = None
    ) -> "TensorStar":
        """A star from dense generators `[n, *anchor.shape]` and, if given, the constraints `matrix @ v <= limit`.

        An anchor of fewer than four axes gets leading axes of 1. Each generator is broadcast to the anchor.
        """
        anchor, generators = np.asarray(anchor, float), np.asarray(generators, float)
        shape = (1, 1, 1, 1, *anchor.shape)[-4:]
        count = len(np.atleast_1d(generators))
        own = (1, 1, 1, 1, *generators.shape[1:])[-4:]
        is_whole = anchor.size and anchor.size == math.prod(shape) and generators.size == count * math.prod(own)
        if not (is_whole and generators.ndim and all(n in (1, length) for n, length in zip(own, shape, strict=True))):
            raise InputError(
                f"generators of shape {generators.shape} do not fit an anchor of shape {anchor.shape}; "
                "give [n, channel, z, y, x] and [channel, z, y, x], or their last axes"
            )
        rows = None if matrix is None else sparse.csr_array(matrix)
        if (None if rows is None else (*rows.shape,)) != (None if limit is None else (*np.shape(limit), count)):
            raise InputError(f"constraints need a matrix with {count} columns, and a limit for each of its rows")
        fields = Fields(np.broadcast_to(generators.reshape(count, *own), (count, *shape)))
        return TensorStar.enclosing(Enclosure(anchor.reshape(shape), (fields,), rows, limit))

    @staticmethod
    def enclosing(enclosure: Enclosure, dtype: torch.dtype = torch.float64, device: str = "cpu") -> "TensorStar":
        anchor = torch.tensor(enclosure.anchor, dtype=torch.float64, device=device).contiguous()
        channels, depth, height, width = anchor.shape
        predicate = Predicate()
        chunks = {}
        cache = Cache(math.inf)
        for term in enclosure.terms:
            values = torch.tensor(term.radius if isinstance(term, Voxels) else term.values, dtype=dtype, device=device)
            for first, make in _blocks_of(
                term, predicate.add_free(len(values)), values, (channels, depth, height, width)
            ):
                chunks[first] = Chunk(lambda _, make=make: make(), cache)  # type: ignore[misc]
        if enclosure.matrix is not None and enclosure.matrix.shape[0]:
            predicate.halfspaces = Halfspaces(enclosure.matrix, np.asarray(enclosure.limit, np.float64))
        return TensorStar(anchor, chunks, predicate, dtype)

    @property
    def shape(self) -> Shape:
        channels, depth, height, width = self.anchor.shape
        return channels, depth, height, width

    @property
    def generators(self) -> Tensor:
        """The generators as a dense `[variables, channel, z, y, x]`; a dropped generator reads as zero."""
        generators = self.anchor.new_zeros((self.predicate.variables, *self.shape), dtype=self.dtype)
        for chunk in self.chunks.values():
            block = chunk.get({})
            generators[block.variables] = kernels.dense(block)
        return generators

    @property
    def radius(self) -> Tensor:
        """How far each entry can be from the anchor, by the variables' bounds alone."""
        return self._measured[0]

    @property
    def generator_count(self) -> int:
        return self._measured[1]

    @property
    def stored_entries(self) -> int:
        """The number of values that are stored in all the generators' windows."""
        return self._measured[2]

    def slack(self) -> Tensor:
        """For each entry, how far rounding may move it: the runtime's drift, plus the generators' own rounding.

        A margin counts as proved only if it exceeds the slack of the entries in it.
        """
        assert self.drift, "only a star with a drift can give verdicts"
        own = rounding.GENERATOR_ULPS * torch.finfo(self.dtype).eps
        return (
            self.drift.within(self.radius).slack().double().add_(self.radius, alpha=own).nan_to_num_(math.inf, math.inf)
        )

    def ranges(self, solver: str | None = None) -> tuple[Tensor, Tensor]:
        """Bounds on each entry: `anchor ± radius`, or exact by two LPs each if `solver` is "highs" or "gurobi"."""
        lower, upper = self.anchor - self.radius, self.anchor + self.radius
        if solver:
            moving = self.radius.flatten().nonzero()[:, 0]
            rows = self.rows(moving)
            polytope = Polytope(solver, *self.predicate.inequalities())
            least, most = torch.tensor(polytope.ranges(rows.weights.numpy(force=True))).to(lower)
            lower.view(-1)[moving] = rows.anchor + least - rows.noise
            upper.view(-1)[moving] = rows.anchor + most + rows.noise
        return lower, upper

    def contains(self, tensor: np.ndarray | Tensor, tolerance: float | None = None, solver: str = "highs") -> bool:
        """Whether some member of the star is within `tolerance` of `tensor` at every entry, by one LP.

        By default each entry may be off by its rounding to float32, plus the star's slack if it has a drift.
        """
        offset = torch.as_tensor(tensor).to(self.anchor).reshape(self.shape) - self.anchor
        allowed = torch.zeros_like(offset)
        if tolerance is None:
            tolerance = 1e-6
            allowed = torch.finfo(torch.float32).eps * (self.anchor.abs() + self.radius)
            allowed += self.slack() if self.drift else 0
        if not (offset.abs() <= self.radius + allowed + tolerance).all():
            return False
        moving = self.radius.flatten().nonzero()[:, 0]
        rows = self.rows(moving)
        target = offset.flatten()[moving]
        misses = torch.cat([rows.weights, -rows.weights]).numpy(force=True)
        spare = rows.noise + allowed.flatten()[moving]
        limit = torch.cat([spare + target, spare - target]).numpy(force=True)
        return bool(Polytope(solver, *self.predicate.inequalities()).least_excess(misses, limit)[0] <= tolerance)

    def rows(self, neurons: Tensor) -> Rows:
        """The entries at the flat positions `neurons`, as affine functions of the variables."""
        weights = self.anchor.new_zeros((len(neurons), self.predicate.variables), dtype=self.dtype)
        if len(neurons):
            positions = np.stack(np.unravel_index(neurons.numpy(force=True), self.shape), 1)
            self.each_block(lambda block: kernels.read_rows(block, positions, weights))
        anchor = self.anchor.flatten()[neurons].double()
        noise = torch.zeros_like(anchor) if self.remainder is None else self.remainder.flatten()[neurons].double()
        return Rows(anchor, weights, noise)

    def each_block(self, visit: Callable[[Block], object]) -> None:
        for chunk in self.chunks.values():
            self.clock.check()
            chunk.reread = True
            visit(chunk.get({}))

    @cached_property
    def _measured(self) -> tuple[Tensor, int, int]:
        radius = torch.zeros_like(self.anchor, dtype=torch.float64)  # a long sum
        count = entries = 0
        for key, chunk in list(self.chunks.items()):
            self.clock.check()
            chunk.reread = True
            block = kernels.unscaled(chunk.get({}))
            alive = kernels.add_magnitudes(block, radius)
            # On a GPU, asking which generators are zero would wait for every block.
            if self.drops_zeros and alive.is_cpu and not alive.all():
                block = block.take(np.flatnonzero(alive.numpy()))
            if len(block):
                chunk.offer(block)
            else:
                del self.chunks[key]
            count = count + len(block)
            entries = entries + block.values.numel()
        radius = radius.to(self.anchor)
        return radius if self.remainder is None else radius.add_(self.remainder), count, entries


def _blocks_of(
    term: Voxels | Fields, variables: np.ndarray, values: Tensor, shape: Shape
) -> list[tuple[int, Callable[[], Block]]]:
    """Recipes for the blocks of one term of an enclosure, each with its first variable.

    A window holds every channel, so one block for all entries of a flat input would take the square of its size.
    """
    if isinstance(term, Voxels) or not len(values):
        step = max(tuning.POINT_ENTRIES // shape[0], 1)
        parts = (slice(start, start + step) for start in range(0, len(values), step))
        return [
            (int(variables[part][0]), partial(Block.points, variables[part], term.index[part], values[part], shape))
            for part in parts
            if isinstance(term, Voxels)
        ]
    origin = np.array(term.origin, np.int64)
    if (
        values.dim() != 5
        or values.shape[1] != shape[0]
        or (origin < 0).any()
        or (origin + values.shape[2:] > shape[1:]).any()
    ):
        raise ValueError(f"generators of shape {tuple(values.shape)} do not fit an anchor of shape {shape}")
    return [
        (int(variables[0]), partial(Block, variables, np.tile(origin, (len(values), 1)), values.contiguous(), shape))
    ]
