"""The dual of the LPs over a predicate, and its ascent in torch. `native/ascent.cpp` takes the same steps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from unet_star import rounding
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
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


def ascend(
    net: Relaxation, domains: Domains, goals: Rows, steps: int, rate: float, start: Multipliers | None, clock: Clock
) -> Bound:
    """Lower bounds on the `goals` on each domain, by up to `steps` steps of ascent on the dual.

    Every step is a valid bound.

    Going back through the layers, a variable with a positive cost is replaced by a line under its ReLU and one with a
    negative cost by the chord, so the sum only falls. Adding a multiple of a constraint that holds only lowers it too,
    as does taking an average of a conjunction's rows for their largest.
    """
    dual = _Dual(net, domains, goals)
    multipliers = dual.first_multipliers(start)
    best = dual.backward(multipliers)
    last = best
    optimiser = _Adam()
    for step in range(steps):
        clock.check()
        if step % 4 == 0 and (best > 0).all():
            break
        dual.forward()
        dual.ascend(multipliers, optimiser, rate * (1 - 0.9 * step / steps))
        last = dual.backward(multipliers)
        best = best.fmax(last)
    dual.forward()
    return Bound(best, last, dual.cost, dual.point, dual.inputs, multipliers)


class _Dual:
    """The dual function of a batch of LPs: `backward` evaluates it, and `forward` and `ascend` take a gradient step."""

    def __init__(self, net: Relaxation, domains: Domains, goals: Rows) -> None:
        self.net = net
        self.goals = goals
        self.width = goals.weights.shape[-1]  # later variables have no part in these goals
        self.layers = [layer for layer in net.layers if layer[0].stop <= self.width]
        self.weights = goals.weights.permute(2, 3, 0, 1).contiguous()  # [conjunct, variables, domains, rows]
        self.offsets = (goals.anchor - goals.noise).permute(2, 0, 1)
        lower, upper = domains.lower[: self.width], domains.upper[: self.width]
        slope, inverse_gap = net.slope[: self.width], net.inverse_gap[: self.width]
        unstable = net.unstable(domains)[: self.width]
        chord = torch.where(unstable, upper / (upper - lower), upper > 0)
        # A variable is `rate * x + base`, by the chord if its cost is negative, and else by a line of some slope.
        self.chord = chord[..., None]
        self.chord_rate = ((chord - slope) * inverse_gap)[..., None]
        self.flat_rate = ((chord * ~unstable - slope) * inverse_gap)[..., None]
        self.rate_per_slope = (unstable * inverse_gap)[..., None]
        is_crossing = net.is_crossing[: self.width]
        self.low_base = lower.where(~is_crossing, -1)[..., None]
        self.high_base = upper.where(~is_crossing, -chord * lower * unstable * inverse_gap - 1)[..., None]
        self.side = None if domains.side is None else domains.side[: self.width, :, None]
        self.cost, self.point, self.inputs, self.rate, self.pull = self.weights.new_zeros((5, *self.weights.shape[1:]))
        self.halfspace_unit: Tensor | None = None  # the multiplier that would cancel the first cost

    def first_multipliers(self, start: Multipliers | None) -> Multipliers:
        if start:
            return Multipliers(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in start.tensors()))
        batch = self.cost.shape[1:]
        cost = self.cost
        return Multipliers(
            self.chord.expand_as(cost).clone(),
            cost.new_zeros((0 if self.side is None else self.width, *batch)),
            cost.new_zeros((len(self.net.halfspaces.limit) if self.net.halfspaces else 0, *batch)),
            cost.new_full(self.offsets.shape, 1 / len(self.offsets)),
        )

    def backward(self, multipliers: Multipliers) -> Tensor:
        net, cost, rate, pull = self.net, self.cost, self.rate, self.pull
        if len(self.weights) == 1:
            cost.copy_(self.weights[0])
        else:
            torch.sum(self.weights * multipliers.shares[:, None], 0, out=cost)
        total = (self.offsets * multipliers.shares).sum(0)
        torch.addcmul(self.flat_rate, self.rate_per_slope, multipliers.slopes, out=rate)
        pushes = None if self.side is None else multipliers.splits * self.side
        for span, weights in reversed(self.layers):
            torch.where(cost[span] < 0, self.chord_rate[span], rate[span], out=rate[span])
            torch.mul(cost[span], rate[span], out=pull[span])
            if pushes is not None:
                pull[span] -= pushes[span]
            cost[: span.start].flatten(1).addmm_(weights.T, pull[span].flatten(1))
        if net.halfspaces:
            total -= self._halfspace_terms(multipliers.halfspaces.flatten(1)).view_as(total)
        torch.where(cost < 0, self.high_base, self.low_base, out=self.point)
        sums = (cost * self.point).sum(0) + torch.tensordot(net.anchor[: self.width, 0], pull, 1)
        if net.is_noisy:
            sums -= torch.tensordot(net.noise[: self.width, 0], pull.abs(), 1)
        return total + sums - rounding.SUM_ULPS * torch.finfo(cost.dtype).eps * cost.abs().sum(0)

    def _halfspace_terms(self, weights: Tensor) -> Tensor:
        assert self.net.halfspaces
        halfspaces = self.net.halfspaces
        self.cost[: halfspaces.width].flatten(1).add_(halfspaces.transposed @ weights)
        room = rounding.SUM_ULPS * torch.finfo(weights.dtype).eps * halfspaces.limit.abs()
        return (halfspaces.limit + room).T @ weights

    def forward(self) -> None:
        """Fill in the variables and ReLU inputs of the point that attains the last bound, for its gradients."""
        net, point, inputs = self.net, self.point.flatten(1), self.inputs.flatten(1)
        for span, weights in self.layers:
            torch.addmm(net.anchor[span], weights, point[: span.start], out=inputs[span])
            if net.is_noisy:
                inputs[span] -= self.pull[span].flatten(1).sign() * net.noise[span]
            point[span].addcmul_(self.rate[span].flatten(1), inputs[span])

    def ascend(self, multipliers: Multipliers, optimiser: "_Adam", rate: float) -> None:
        slopes, splits, halfspaces, shares = multipliers.tensors()
        slopes.add_(optimiser.direction(0, self.cost.relu().mul_(self.inputs)), alpha=rate).clamp_(0, 1)
        if self.side is not None:
            unit = self.cost.abs().mul_(self.net.inverse_gap[: self.width, :, None])
            unit += unit.mean(0) + splits
            splits.addcmul_(optimiser.direction(1, -self.side * self.inputs), unit, value=rate / 2).clamp_(min=0)
        if cuts := self.net.halfspaces:
            excess = cuts.matrix @ self.point[: cuts.width].flatten(1) - cuts.limit
            if self.halfspace_unit is None:
                self.halfspace_unit = cuts.projection @ self.cost[: cuts.width].flatten(1).abs()
            step = optimiser.direction(2, excess)
            halfspaces.flatten(1).addcmul_(step, self.halfspace_unit, value=rate / 2).clamp_(min=0)
        if len(shares) > 1:
            values = ((self.weights * self.point).sum(1) + self.offsets).to(shares)
            shares.add_(optimiser.direction(3, values - (values * shares).sum(0)), alpha=rate / 2).clamp_(min=1e-9)
            shares /= shares.sum(0)


class _Adam:
    def __init__(self) -> None:
        self.moments: dict[int, tuple[Tensor, Tensor]] = {}

    def direction(self, name: int, gradient: Tensor) -> Tensor:
        """Update the moments stored under `name` with a gradient, and return Adam's step, with entries near ±1."""
        if name in self.moments:
            mean, size = self.moments[name]
            mean.lerp_(gradient, 0.5)
            size.lerp_(gradient.abs_(), 0.2)
        else:
            mean, size = self.moments[name] = gradient, gradient.abs()
        return mean / (size + torch.finfo(size.dtype).tiny)
