"""A predicate in the layout for batched bounds, and the domains that branching cuts it into."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from unet_star.star.predicate import Predicate


@dataclass(frozen=True, eq=False)
class Domains:
    """A batch of subproblems of branch and bound. Each tensor is `[variables, domains]`.

    For a free variable, `lower` and `upper` bound the variable itself; for a crossing, they bound its ReLU's input.
    """

    lower: Tensor
    upper: Tensor
    side: Tensor | None = None  # +1 or -1 where a ReLU was split, and 0 elsewhere

    def __len__(self) -> int:
        return self.lower.shape[1]

    def __getitem__(self, which: Tensor | slice) -> "Domains":
        return Domains(self.lower[:, which], self.upper[:, which], None if self.side is None else self.side[:, which])


class Relaxation:
    """A predicate's crossing ReLUs as one small network. Each column of its tensors is a separate problem."""

    def __init__(self, predicate: Predicate, like: Tensor) -> None:
        self.predicate = predicate
        self.layers = [(block.span, block.inputs.weights) for block in predicate.crossings]
        table = like.new_zeros((6, predicate.variables, 1))
        table[4], table[5] = -1, 1
        for block in predicate.crossings:
            columns = block.inputs.anchor, block.inputs.noise, block.slope, 1 / block.half_gap, block.lower, block.upper
            table[:, block.span, 0] = torch.stack(columns)
        self.anchor, self.noise, self.slope, self.inverse_gap = table[:4]
        self.root = Domains(table[4], table[5])
        self.is_crossing = self.inverse_gap > 0
        self.is_noisy = bool(self.noise.any())

    @cached_property
    def halfspaces(self) -> "_HalfspaceTensors | None":
        return _HalfspaceTensors(self.predicate, self.slope) if self.predicate.halfspaces else None

    def is_exact(self, parameters: int) -> bool:
        """Whether the first `parameters` variables determine all others, with no error variables and no noise."""
        return not self.is_noisy and parameters + self.predicate.crossing_count == self.predicate.variables

    def unstable(self, domains: Domains) -> Tensor:
        return self.is_crossing & (domains.lower < 0) & (domains.upper > 0)

    def evaluate(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The values of all variables and ReLU inputs at `[parameters, points]`, with error variables at zero."""
        variables = parameters.new_zeros((self.predicate.variables, parameters.shape[1]))
        inputs = torch.zeros_like(variables)
        variables[: len(parameters)] = parameters
        for span, weights in self.layers:
            x = torch.addmm(self.anchor[span], weights, variables[: span.start], out=inputs[span])
            variables[span] = x.relu().addcmul_(x, self.slope[span], value=-1).mul_(self.inverse_gap[span]).sub_(1)
        return variables, inputs

    def gradient(self, cost: Tensor, inputs: Tensor) -> Tensor:
        """The gradient of `cost @ variables` at the points that have these ReLU `inputs`.

        It is computed in place, in `cost`.
        """
        rate = ((inputs > 0).to(cost) - self.slope) * self.inverse_gap
        for span, weights in reversed(self.layers):
            cost[: span.start].addmm_(weights.T, cost[span] * rate[span])
        return cost

    def inequalities(self, domain: Domains) -> tuple[sparse.csr_array, np.ndarray, np.ndarray, np.ndarray]:
        """One domain as an LP's `(matrix, limit, low, high)`: the predicate, plus a chord for each narrowed ReLU."""
        matrix, limit = self.predicate.inequalities()
        matrices = [matrix]
        limits = [limit]
        lower, upper = domain.lower[:, 0].double(), domain.upper[:, 0].double()
        is_cut = ((domain.lower > self.root.lower) | (domain.upper < self.root.upper))[:, 0]
        for block in self.predicate.crossings:
            cut = is_cut[block.span].nonzero()[:, 0]
            below, above = lower[block.span][cut].clamp(max=0), upper[block.span][cut].clamp(min=0)
            chord = torch.where(above > 0, above / (above - below), 0)
            rate = (chord - block.slope[cut]) / block.half_gap[cut]
            inputs = block.inputs[cut]
            rows = lower.new_zeros((len(cut), len(lower)))
            rows[:, : block.start] = -rate[:, None] * inputs.weights
            rows[torch.arange(len(cut)), block.start + cut] = 1
            top = rate * inputs.anchor + rate.abs() * inputs.noise - chord * below / block.half_gap[cut] - 1
            matrices.append(sparse.csr_array(rows.numpy(force=True)))
            limits.append(top.numpy(force=True))
        free = ~self.is_crossing[:, 0]
        low, high = lower.where(free, -1).numpy(force=True), upper.where(free, 1).numpy(force=True)
        return sparse.csr_array(sparse.vstack(matrices)), np.concatenate(limits), low, high


class _HalfspaceTensors:
    def __init__(self, predicate: Predicate, like: Tensor) -> None:
        assert predicate.halfspaces
        matrix, limit = predicate.halfspaces.matrix, predicate.halfspaces.limit
        self.width = matrix.shape[1]
        self.limit = torch.tensor(limit).to(like)[:, None]
        self.matrix, self.transposed = _tensor(matrix, like), _tensor(matrix.T, like)
        self.projection = _tensor(predicate.halfspaces.projection, like)


def _tensor(matrix: sparse.sparray, like: Tensor) -> Tensor:
    """A sparse matrix as a tensor, which is dense if more than a twentieth of its entries are set."""
    entries = sparse.coo_array(matrix)
    if entries.nnz * 20 > np.prod(entries.shape):
        return torch.tensor(entries.toarray()).to(like)
    coords = torch.tensor(np.array(entries.coords))
    return torch.sparse_coo_tensor(coords, entries.data, entries.shape, check_invariants=False).coalesce().to(like)
