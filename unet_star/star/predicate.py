"""Which values a star's variables may take: `[-1, 1]` each, cut by blocks of constraints."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Rows:
    """A batch of affine functions of a star's variables: each is within `noise` of `anchor + weights @ variables`."""

    anchor: Tensor  # float64 [...]
    weights: Tensor  # [..., variables]
    noise: Tensor  # float64 [...]

    def __len__(self) -> int:
        return len(self.anchor)

    def __getitem__(self, which: Any) -> "Rows":
        return Rows(self.anchor[which], self.weights[which], self.noise[which])

    def __neg__(self) -> "Rows":
        return Rows(-self.anchor, -self.weights, self.noise)

    @cached_property
    def radius(self) -> Tensor:
        return torch.linalg.vector_norm(self.weights, 1, -1) + self.noise


class Parallelograms:
    """The slope and half height of the parallelogram around each crossing ReLU, from its input's range."""

    lower: Tensor
    upper: Tensor

    @cached_property
    def slope(self) -> Tensor:
        return self.upper / (self.upper - self.lower)

    @cached_property
    def half_gap(self) -> Tensor:
        return -self.slope * self.lower / 2


@dataclass(frozen=True, eq=False)
class Crossings(Parallelograms):
    """One layer's crossing ReLUs. Each has a variable `v` with `relu(x) = slope * x + half_gap * (1 + v)`.

    `v` in `[-1, 1]` is the parallelogram; the triangle adds `relu(x) >= 0` and `relu(x) >= x`. As `v` is a function of
    `x`, and `x` of earlier variables, the crossings are themselves a small network that is exact on the whole set.
    """

    inputs: Rows  # `x`, over all earlier variables
    lower: Tensor  # float64, below zero
    upper: Tensor  # float64, above zero
    node: int | None = None  # the ReLU's node in the graph
    neurons: Tensor | None = None  # the crossings' flat positions in that node's tensor

    @property
    def start(self) -> int:
        return self.inputs.weights.shape[1]

    @cached_property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.lower))


@dataclass(frozen=True, eq=False)
class Halfspaces:
    """Linear constraints `matrix @ v <= limit` on the first variables."""

    matrix: sparse.csr_array
    limit: np.ndarray

    @cached_property
    def projection(self) -> sparse.csr_array:
        """A matrix that turns the variables' absolute costs into a step size for each constraint's multiplier.

        Alone, a row would step as far as cancels its variables' costs. The steps of rows that share a variable add up
        like noise, so each is divided by the root of their number.
        """
        entries = self.matrix.data
        columns = self.matrix.indices
        starts = self.matrix.indptr
        rows = np.arange(len(self.limit)).repeat(np.diff(starts))
        norms = np.maximum(np.bincount(rows, entries**2)[rows], 1e-300)
        steps = abs(entries) / norms / np.sqrt(np.bincount(columns)[columns])
        return sparse.csr_array((steps, columns.copy(), starts.copy()), self.matrix.shape)


@dataclass(eq=False)
class Predicate:
    """The constraints on a star's variables: each lies in `[-1, 1]`, and may be bound by crossings and halfspaces.

    Variables that no crossing defines are free. Adding variables never changes what earlier ones may be.
    """

    variables: int = 0
    crossings: list[Crossings] = field(default_factory=list)
    halfspaces: Halfspaces | None = None

    def copy(self) -> "Predicate":
        return replace(self, crossings=list(self.crossings))

    @property
    def crossing_count(self) -> int:
        return sum(len(block.lower) for block in self.crossings)

    def add_free(self, count: int) -> np.ndarray:
        self.variables += count
        return np.arange(self.variables - count, self.variables)

    def add_crossings(self, block: Crossings) -> np.ndarray:
        assert block.start == self.variables
        if len(block.lower):
            self.crossings.append(block)
        return self.add_free(len(block.lower))

    def add_renamed(self, count: int) -> int:
        """Append an independent copy of the first `count` variables and their constraints; returns its offset."""
        offset = self.variables
        for block in [block for block in self.crossings if block.span.stop <= count]:
            weights = torch.nn.functional.pad(block.inputs.weights, (offset, 0))
            self.crossings.append(
                replace(block, inputs=replace(block.inputs, weights=weights), node=None, neurons=None)
            )
        if self.halfspaces and self.halfspaces.matrix.shape[1] <= count:
            matrix, limit = self.halfspaces.matrix, self.halfspaces.limit
            gap = sparse.csr_array((0, offset - matrix.shape[1]))
            self.halfspaces = Halfspaces(sparse.csr_array(sparse.block_diag([matrix, gap, matrix])), np.tile(limit, 2))
        self.variables += count
        return offset

    def restricted(self, used: Tensor) -> tuple["Predicate", Tensor]:
        """The predicate over only the `used` variables and those they depend on, and a mask of the variables kept."""
        kept = used.clone()
        if self.halfspaces:
            kept[: self.halfspaces.matrix.shape[1]] = True
        parts = []
        for block in reversed(self.crossings):
            if (own := kept[block.span]).any():
                neurons = None if block.neurons is None else block.neurons[own]
                parts.append(Crossings(block.inputs[own], block.lower[own], block.upper[own], block.node, neurons))
                kept[: block.start] |= parts[-1].inputs.weights.any(0)
        crossings = [
            replace(part, inputs=replace(part.inputs, weights=part.inputs.weights[:, kept[: part.start]]))
            for part in reversed(parts)
        ]
        return Predicate(int(kept.sum()), crossings, self.halfspaces), kept

    def inequalities(self) -> tuple[sparse.csr_array, np.ndarray]:
        """All constraints as `matrix @ v <= limit`: the halfspaces, then each triangle's two lower sides."""
        parts = [(sparse.csr_array((0, self.variables)), np.zeros(0))]
        if self.halfspaces:
            parts.append((self.halfspaces.matrix, self.halfspaces.limit))
        for block in self.crossings:
            parts += [_lower_side(block, side) for side in (0.0, 1.0)]
        widened = [sparse.csr_array((m.data, m.indices, m.indptr), (m.shape[0], self.variables)) for m, _ in parts]
        return sparse.csr_array(sparse.vstack(widened)), np.concatenate([limit for _, limit in parts])


def _lower_side(block: Crossings, side: float) -> tuple[sparse.csr_array, np.ndarray]:
    """The constraints `relu(x) >= side * x` of a layer's crossings, as `(matrix, limit)`, divided by `half_gap`."""
    factor = (side - block.slope) / block.half_gap
    weights = sparse.csr_array((factor[:, None] * block.inputs.weights).numpy(force=True))
    limit = 1 - factor * block.inputs.anchor + factor.abs() * block.inputs.noise
    return sparse.csr_array(sparse.hstack([weights, -sparse.eye_array(len(limit))])), limit.numpy(force=True)
