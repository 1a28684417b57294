"""Bounds from the semidefinite relaxation of a goal's weightiest crossings (Raghunathan et al. 2018).

An LP lets each crossing lie anywhere in its triangle. With many parameters, few crossings can be far from zero at once,
so much of a triangle's height is loss. This relaxation knows that, since it keeps `relu(x) * relu(-x) = 0`.

A heuristic finds multipliers, and only `_certified` turns them into a bound.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unet_star import rounding, tuning
from unet_star.clock import Clock
from unet_star.star.predicate import Parallelograms, Rows


@dataclass(frozen=True, eq=False)
class Program(Parallelograms):
    """One goal's semidefinite program: rows over variables in `[-1, 1]` for some crossings' inputs `x`, then the goal.

    Variable `i` is that of crossing `i`, so `relu(x) = slope * x + half_gap * (1 + v)`. The others are free.
    """

    rows: Rows
    lower: Tensor  # float64, of each crossing's input
    upper: Tensor

    @staticmethod
    def of(rows: Rows, own: Tensor, lower: Tensor, upper: Tensor) -> "Program":
        """The program for these rows, with the crossings' `own` variables first and unused variables dropped."""
        is_free = (rows.weights.abs().amax(0) != 0).index_fill_(0, own, False)
        weights = rows.weights.index_select(1, torch.cat([own, is_free.nonzero()[:, 0]]))
        return Program(Rows(rows.anchor, weights, rows.noise), lower, upper)

    def __len__(self) -> int:
        return len(self.lower)


def lower_bounds(programs: Sequence[Program], clock: Clock) -> list[float]:
    """A sound lower bound on each program's goal, or minus infinity where none was certified."""
    search = _Search(programs)
    bounds = []
    for step in range(tuning.SDP_STEPS):
        clock.check()
        search.descend(tuning.SDP_RATE * (1 - 0.8 * step / tuning.SDP_STEPS))
    for program, duals in zip(programs, search.duals(), strict=True):
        clock.check()
        bounds.append(_certified(program, *duals))
    return bounds


class _Search:
    """An augmented Lagrangian on a short vector for each variable (Burer and Monteiro 2003), for a batch of programs.

    A vector's first entry is the variable's mean, and its length is at most 1. Tensors are `[program, entry, ...]`.
    """

    def __init__(self, programs: Sequence[Program]) -> None:
        self.programs = programs
        self.count = count = max(map(len, programs))
        like = programs[0].rows.weights.float()
        free = max(one.rows.weights.shape[1] - len(one) for one in programs)
        weights = like.new_zeros((len(programs), count + 1, count + free))
        table = like.new_zeros((6, len(programs), 1, count))
        for place, one in enumerate(programs):
            own, others = one.rows.weights.tensor_split([len(one)], 1)
            for rows, part in (slice(len(one)), slice(-1)), (-1, -1):
                weights[place, rows, : len(one)] = own[part]
                weights[place, rows, count : count + others.shape[1]] = others[part]
            height = 1 / one.half_gap
            share = own[-1].abs()
            penalty = tuning.SDP_PENALTY * (share + 0.3 * share.mean())
            columns = (
                one.rows.anchor[:-1],
                one.slope,
                one.half_gap,
                height,
                4 * height / (one.upper - one.lower),
                penalty,
            )
            table[:, place, 0, : len(one)] = torch.stack(columns)
        self.inputs, self.goal = weights[:, :-1], weights[:, -1]
        self.anchor, self.slope, self.half_gap, height, area, self.penalty = table
        self.scale = torch.cat([height, height, area], 1)  # brings each constraint to about 1
        self.random = torch.Generator().manual_seed(0)
        self.vectors = 0.1 * torch.randn((len(programs), tuning.SDP_RANK, count + free), generator=self.random).to(like)
        self.multipliers, self.momentum = torch.zeros_like(self.scale), torch.zeros_like(self.vectors)
        self.size: Tensor | None = None

    def descend(self, rate: float) -> None:
        above, below = self._sides(self.vectors)
        excess = torch.cat([-above[:, :1], -below[:, :1], (above * below).sum(1, keepdim=True)], 1) * self.scale
        pressure = self.multipliers.addcmul(self.penalty, excess).relu_()
        self.multipliers.lerp_(pressure, tuning.SDP_DUAL_RATE)
        gradient = self._gradient(pressure * self.scale, above, below)
        size = _lengths(gradient)
        self.size = size if self.size is None else self.size.lerp_(size, 0.1)
        self.vectors.addcdiv_(self.momentum.lerp_(gradient, 0.2), self.size + 1e-20, value=-rate)
        self.vectors /= _lengths(self.vectors).clamp_(min=1)

    def duals(self) -> list[tuple[Tensor, Tensor]]:
        """For each program, the multipliers of its crossings' constraints, and those of the constraints `v² <= 1`.

        The latter are read from the vectors that minimise the Lagrangian under the former.
        """
        multipliers = self.multipliers * self.scale
        spare = torch.randn(self.vectors.shape, generator=self.random)
        vectors = torch.cat([self.vectors, 0.1 * spare.to(self.vectors)], 1)
        stiffness = torch.nn.functional.pad(
            2 * multipliers[:, 2:] * self.half_gap**2, (0, vectors.shape[2] - self.count)
        )
        for _ in range(tuning.SDP_POLISH):
            gradient = self._gradient(multipliers, *self._sides(vectors))
            vectors.addcdiv_(gradient, _lengths(gradient) + stiffness + 1e-20, value=-1)
            vectors /= _lengths(vectors).clamp_(min=1)
        gradient = self._gradient(multipliers, *self._sides(vectors))
        pulls = (gradient * vectors).sum(1).neg_().relu_() / 2
        lengths = _lengths(gradient)[:, 0] / 2
        ends = [self.count + one.rows.weights.shape[1] - len(one) for one in self.programs]
        return [
            (own[:, : len(one)].double(), torch.cat([pull[: len(one)], length[self.count : end]]).double())
            for one, own, pull, length, end in zip(self.programs, multipliers, pulls, lengths, ends, strict=True)
        ]

    def _sides(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors that stand for `relu(x)` and for `relu(-x)` of each crossing, given those of the variables."""
        inputs = vectors @ self.inputs.mT
        lift = self.half_gap * vectors[..., : self.count]
        inputs[:, :1] += self.anchor
        lift[:, :1] += self.half_gap
        return lift.addcmul_(self.slope, inputs), lift - inputs

    def _gradient(self, multipliers: Tensor, above: Tensor, below: Tensor) -> Tensor:
        by_above, by_below = multipliers[:, 2:] * below, multipliers[:, 2:] * above
        by_above[:, 0] -= multipliers[:, 0]
        by_below[:, 0] -= multipliers[:, 1]
        by_both = by_above + by_below
        gradient = (self.slope * by_both - by_below) @ self.inputs
        gradient[..., : self.count].addcmul_(self.half_gap, by_both)
        gradient[:, 0] += self.goal
        return gradient


def _lengths(vectors: Tensor) -> Tensor:
    return vectors.square().sum(1, keepdim=True).sqrt_()


def _certified(program: Program, multipliers: Tensor, weights: Tensor) -> float:
    """A sound lower bound on the program's goal, from any `multipliers` and `weights` of at least 0.

    Each crossing has `relu(x) >= 0`, `relu(-x) >= 0` and `relu(x) * relu(-x) = 0`, and each variable `v² <= 1`. Adding
    multiples of these only lowers the goal. The sum is a quadratic, and where Cholesky's method shows it to be convex,
    its least value is the bound. A row's noise `d` moves the three by at most `slope d`, `(1 - slope) d` and
    `2 half_gap d`.
    """
    rows = program.rows
    count = len(program)
    slope, half_gap = program.slope, program.half_gap
    own, free = rows.weights.double().tensor_split([count], 1)
    if (ellipsoid := _ellipsoid(free, weights[count:])) is None:
        return -torch.inf
    axes, room = ellipsoid
    table = torch.cat([own, axes, rows.anchor[:, None]], 1)  # the last variable is 1
    above = slope[:, None] * table[:-1]
    above.diagonal().add_(half_gap)
    above[:, -1] += half_gap
    below = above - table[:-1]
    first, second, third = multipliers
    form = above.T @ (third[:, None] * below)
    form[-1] += table[-1] - first @ above - second @ below
    form = (form + form.T) / 2
    noise = rows.noise[-1] + (first * slope + second * (1 - slope) + 2 * third * half_gap) @ rows.noise[:-1]
    terms = above.abs().sum(1) + table[:-1].abs().sum(1)
    size = table[-1].abs().sum() + (first + second + third * terms) @ terms

    pulls = weights[:count]
    best = -torch.inf
    spare = pulls + third * half_gap**2 + 0.01 * own[-1].abs()
    for surplus in tuning.SDP_SURPLUSES:  # the heuristic's weights leave the form only about convex
        diagonal = torch.cat([pulls + surplus * spare, ((1 + surplus) * room).expand(axes.shape[1])])
        factor, failure = torch.linalg.cholesky_ex(matrix := form[:-1, :-1] + diagonal.diag())
        if failure:
            continue
        depth = torch.linalg.solve_triangular(factor, form[:-1, -1:], upper=False).square().sum()
        spent = diagonal[:count].sum() + (1 + surplus) * room
        # The factor is exact for a matrix that is off by `n eps` of the roots of its diagonal (Higham, theorem 10.3).
        error = rounding.sum_room(len(form), float(size + spent + (count + 2) * (matrix.trace() + depth)))
        if not (bound := float(form[-1, -1] - depth - spent - noise) - float(error)) > best:
            break
        if (best := bound) > 0:
            break
    return best


def _ellipsoid(free: Tensor, weights: Tensor) -> tuple[Tensor, Tensor] | None:
    """An ellipsoid around all that the `free` variables can add to the rows: its axes, and the sum of the weights.

    Returns None if the factorisation fails.

    The variables meet `Σ weight v² <= Σ weight`, which is a ball once they are scaled. Where they outnumber the rows,
    a root of the Gram matrix has the same image, and that of a larger matrix holds more.
    """
    weights = weights + 1e-3 * free.abs().mean(0) * weights.sum() / free.abs().mean(0).sum().clamp(min=1e-300) + 1e-100
    room = weights.sum() + 1e-100
    if (axes := free * (room / weights).sqrt()).shape[1] <= len(axes):
        return axes, room
    gram = axes @ axes.T
    share = float(rounding.sum_room(sum(free.shape), len(free)))
    axes, failure = torch.linalg.cholesky_ex(gram + (share * gram.diagonal() + 1e-100).diag())
    return None if failure else (axes, room)
