"""The Lagrangian dual of the LPs over a predicate, and one step of gradient ascent on it.

`native/ascent.cpp` takes the same steps.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from unet_star import rounding
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.star.predicate import Rows


@dataclass(frozen=True, eq=False)
class Multipliers:
    """The dual variables of a batch of LPs. Each tensor is `[..., domains, rows]`."""

    slopes: Tensor  # α, in [0, 1]: the slope of the line under each ReLU
    splits: Tensor  # β, at least 0: the multiplier of each split ReLU's sign
    halfspaces: Tensor  # at least 0
    shares: Tensor  # the weight of each row in a conjunction; they add up to 1

    def tensors(self) -> tuple[Tensor, ...]:
        return self.slopes, self.splits, self.halfspaces, self.shares


@dataclass(frozen=True, eq=False)
class Bound:
    """Dual ascent's result: lower bounds `[domains, rows]`, and the last step's state `[variables, domains, rows]`."""

    value: Tensor  # float64: the best bound of any step
    last: Tensor  # the last step's bound
    cost: Tensor  # of each variable, once all later ones are substituted
    point: Tensor  # where the last step's bound is attained
    inputs: Tensor  # of the ReLUs at that point
    multipliers: Multipliers


class Dual:
    """The dual function of a batch of LPs: `backward` evaluates it, and `forward` and `ascend` take a gradient step.

    Its value at any multipliers is a lower bound on the goals. Going back through the layers, a variable with a
    positive cost is replaced by a line under its ReLU and one with a negative cost by the chord, so the sum only falls.
    Adding a multiple of a constraint that holds only lowers it too, as does taking an average of a conjunction's rows
    for their largest.

    All steps work in the same buffers. Choices are made by `lerp` with weights of 0 or 1, which is exact, and on a CPU
    some twenty times faster than `where`.
    """

    def __init__(self, net: Relaxation, domains: Domains, goals: Rows, start: Multipliers | None) -> None:
        *batch, conjuncts, width = goals.weights.shape  # later variables have no part in these goals
        self.net = net
        self.width = width
        self.weights = goals.weights.permute(2, 3, 0, 1)  # [conjunct, variables, domains, rows]
        if goals.weights.stride(0):  # otherwise all domains share the goals
            self.weights = goals.weights.reshape(-1, conjuncts * width).T.contiguous().view(self.weights.shape)
        self.offsets = (goals.anchor - goals.noise).permute(2, 0, 1).double()
        self.anchor, self.noise, self.inverse_gap = net.anchor[:width], net.noise[:width], net.inverse_gap[:width]
        self.lines = _Lines(net, domains, width, rows=batch[1])
        self.cost, self.point, self.inputs, self.rate, self.pull, self.scratch = (
            self.weights.new_empty((width, *batch)) for _ in range(6)
        )
        self.zero = self.cost.new_zeros(())  # a Python number would be made into a tensor for each comparison
        self.layers = self._layers()
        self.multipliers = self._first_multipliers(domains, start)
        self.splits = _Splits.of(domains, self.multipliers.splits)
        self.optimiser = _Adam()
        self.halfspace_unit: Tensor | None = None  # the multiplier that would cancel the first cost

    def _layers(self) -> list["_Layer"]:
        cost, point = self.cost.flatten(1), self.point.flatten(1)
        others = self.inputs, self.rate, self.pull, self.scratch, self.lines.chord_rate
        buffers = cost, point, *(tensor.flatten(1) for tensor in others)
        return [
            _Layer(weights, weights.T, cost[: span.start], point[: span.start], *[tensor[span] for tensor in buffers])
            for span, weights in self.net.layers
            if span.stop <= self.width
        ]

    def _first_multipliers(self, domains: Domains, start: Multipliers | None) -> Multipliers:
        if start:
            return Multipliers(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in start.tensors()))
        cost, batch = self.cost, self.cost.shape[1:]
        return Multipliers(
            self.lines.chord.expand_as(cost).contiguous(),
            cost.new_zeros((0 if domains.side is None else self.width, *batch)),
            cost.new_zeros((len(self.net.halfspaces.limit) if self.net.halfspaces else 0, *batch)),
            cost.new_full(self.offsets.shape, 1 / len(self.offsets)),
        )

    def backward(self) -> Tensor:
        """The bound at the present multipliers, as float64 `[domains, rows]`."""
        cost, pull, scratch, lines = self.cost, self.pull, self.scratch, self.lines
        slopes, _, halfspaces, shares = self.multipliers.tensors()
        if self.offsets.shape[0] == 1:
            cost.copy_(self.weights[0])
            total = self.offsets[0]
        else:
            torch.sum(self.weights * shares[:, None], 0, out=cost)
            total = (self.offsets * shares).sum(0)
        torch.addcmul(lines.flat_rate, slopes, lines.rate_per_slope, out=self.rate)
        pull.zero_()
        if self.splits:
            pull.index_copy_(0, self.splits.variables, self.splits.values * self.splits.against)
        zero = self.zero
        for layer in reversed(self.layers):
            layer.rate.lerp_(layer.chord_rate, torch.lt(layer.cost, zero, out=layer.scratch))
            layer.pull.addcmul_(layer.cost, layer.rate)
            layer.earlier_cost.addmm_(layer.transposed, layer.pull)
        if self.net.halfspaces:
            total = total - self._halfspace_terms(halfspaces.flatten(1)).view_as(total)
        torch.lerp(lines.low_base, lines.high_base, torch.lt(cost, zero, out=scratch), out=self.point)
        sums = torch.mul(cost, self.point, out=scratch).sum(0)
        sums.view(1, -1).addmm_(self.anchor.T, pull.flatten(1))
        if self.net.is_noisy:
            sums.view(1, -1).addmm_(self.noise.T, torch.abs(pull, out=scratch).flatten(1), alpha=-1)
        sizes = torch.abs(cost, out=scratch).sum(0)
        return (total + sums).sub_(sizes, alpha=rounding.SUM_ULPS * torch.finfo(cost.dtype).eps)

    def _halfspace_terms(self, weights: Tensor) -> Tensor:
        assert self.net.halfspaces
        halfspaces = self.net.halfspaces
        self.cost[: halfspaces.width].flatten(1).add_(halfspaces.transposed @ weights)
        room = rounding.SUM_ULPS * torch.finfo(weights.dtype).eps * halfspaces.limit.abs()
        return (halfspaces.limit + room).T @ weights

    def forward(self) -> None:
        """Fill in the variables and ReLU inputs of the point that attains the last bound, for its gradients."""
        inputs = self.inputs.flatten(1)
        if self.net.is_noisy:
            torch.sign(self.pull.flatten(1), out=inputs).mul_(-self.noise).add_(self.anchor)
        else:
            inputs.copy_(self.anchor)
        for layer in self.layers:
            layer.inputs.addmm_(layer.weights, layer.earlier_point)
            layer.point.addcmul_(layer.rate, layer.inputs)

    def ascend(self, rate: float) -> None:
        """Move the multipliers by a step of size `rate`, after `backward` and `forward`."""
        slopes, every_split, halfspaces, shares = self.multipliers.tensors()
        cost, optimiser = self.cost, self.optimiser
        if splits := self.splits:
            unit = cost.index_select(0, splits.variables).abs_().mul_(self.inverse_gap[splits.variables, None])
            sizes = self.scratch.flatten(1)  # of the costs, as `backward` left them
            unit.add_(splits.values).flatten(1).add_(self.inverse_gap.T @ sizes, alpha=1 / self.width)
            gradient = self.inputs.index_select(0, splits.variables).mul_(splits.against)
            splits.values.addcmul_(torch.div(*optimiser.ratio("splits", gradient)), unit, value=rate / 2).relu_()
            every_split.index_copy_(0, splits.variables, splits.values)
        gradient = torch.clamp(cost, min=0, out=self.scratch).mul_(self.inputs)
        slopes.addcdiv_(*optimiser.ratio("slopes", gradient), value=rate).clamp_(0, 1)
        if cuts := self.net.halfspaces:
            excess = cuts.matrix @ self.point[: cuts.width].flatten(1) - cuts.limit
            if self.halfspace_unit is None:
                self.halfspace_unit = cuts.projection @ cost[: cuts.width].flatten(1).abs()
            step = torch.div(*optimiser.ratio("halfspaces", excess))
            halfspaces.flatten(1).addcmul_(step, self.halfspace_unit, value=rate / 2).relu_()
        if len(shares) > 1:
            values = ((self.weights * self.point).sum(1) + self.offsets).to(shares)
            shares.addcdiv_(*optimiser.ratio("shares", values - (values * shares).sum(0)), value=rate / 2)
            shares /= shares.clamp_(min=1e-9).sum(0)


class _Lines:
    """The lines around each crossing on each domain, as `[variables, domains, rows or 1]`.

    A variable is `rate * x + base`. If its cost is negative, those are `chord_rate` and `high_base`. Otherwise they are
    `flat_rate + α * rate_per_slope` and `low_base`. A free variable has no rate, and its bases are its range's ends.
    """

    def __init__(self, net: Relaxation, domains: Domains, width: int, rows: int) -> None:
        lower, upper = domains.lower[:width, :, None], domains.upper[:width, :, None]
        slope, inverse_gap = net.slope[:width, None], net.inverse_gap[:width, None]
        is_crossing = inverse_gap.sign()
        is_free = 1 - is_crossing
        below, above = lower.neg().relu_(), upper.relu()
        span = below + above
        self.chord = above / span.add_(torch.eq(span, 0, out=torch.empty_like(span)))
        is_unstable = torch.minimum(below, above, out=above).sign_()
        self.chord_rate = (self.chord - slope).mul_(inverse_gap)
        self.flat_rate = self.chord.addcmul(self.chord, is_unstable, value=-1).sub_(slope).mul_(inverse_gap)
        self.rate_per_slope = is_unstable.mul_(inverse_gap)
        self.low_base = torch.mul(lower, is_free, out=span).sub_(is_crossing)
        self.high_base = below.mul_(self.chord).mul_(inverse_gap).sub_(is_crossing).addcmul_(upper, is_free)
        # Torch vectorises an operation only if at most one of its operands is broadcast along the rows.
        self.flat_rate = self.flat_rate.expand(-1, -1, rows).contiguous()
        self.low_base = self.low_base.expand(-1, -1, rows).contiguous()
        self.chord_rate = self.chord_rate.expand(-1, -1, rows)


class _Layer(NamedTuple):
    """One layer's weights, and its views of the dual's buffers, which are `[variables, problems]`."""

    weights: Tensor
    transposed: Tensor
    earlier_cost: Tensor
    earlier_point: Tensor
    cost: Tensor
    point: Tensor
    inputs: Tensor
    rate: Tensor
    pull: Tensor  # the cost of the ReLUs' inputs
    scratch: Tensor
    chord_rate: Tensor


@dataclass(frozen=True, eq=False)
class _Splits:
    """The few ReLUs that are split in any domain."""

    variables: Tensor
    against: Tensor  # the sign that each domain rules out, or 0
    values: Tensor  # their β

    @staticmethod
    def of(domains: Domains, every_split: Tensor) -> "_Splits | None":
        if domains.side is None:
            return None
        variables = domains.side[: len(every_split)].abs().sum(1).nonzero()[:, 0]
        if not len(variables):
            return None
        against = domains.side.index_select(0, variables).neg_()[..., None]
        return _Splits(variables, against, every_split.index_select(0, variables))


class _Adam:
    def __init__(self) -> None:
        self.moments: dict[str, tuple[Tensor, Tensor]] = {}

    def ratio(self, name: str, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Update the moments stored under `name`, and return Adam's step, with entries near ±1, as a fraction.

        The denominator overwrites the `gradient`.
        """
        if name in self.moments:
            mean, size = self.moments[name]
            mean.lerp_(gradient, 0.5)
            size.lerp_(gradient.abs_(), 0.2)
        else:
            mean, size = self.moments[name] = gradient.clone(), gradient.abs()
        return mean, torch.clamp(size, min=torch.finfo(size.dtype).tiny, out=gradient)
