"""With one parameter every variable is piecewise linear in it, and known exactly from its values at the kinks."""

import torch
from torch import Tensor

from unet_star import rounding, tuning
from unet_star.star.predicate import Predicate, Rows


def can_sweep(predicate: Predicate) -> bool:
    """Whether the first variable fixes all others."""
    exact = not any(block.inputs.noise.any() for block in predicate.crossings)
    return exact and predicate.variables == 1 + predicate.crossing_count


class Sweep:
    """Follows one predicate as it grows. Halfspaces are left to the caller; ignoring them only widens a range."""

    def __init__(self, like: Tensor) -> None:
        self.variables = like.new_tensor([[-1.0], [1.0]])  # [kinks in order, variables]; linear in between
        self.errors = like.new_zeros(1)  # how far each variable may be from that, for the pieces that were not cut

    def follow(self, predicate: Predicate) -> None:
        for block in predicate.crossings:
            if block.start >= self.variables.shape[1]:
                x = torch.addmm(block.inputs.anchor.to(self.variables), self.variables, block.inputs.weights.T)
                blur = rounding.SWEEP_ZERO * torch.finfo(x.dtype).eps * block.inputs.radius.to(x)
                piece, share = _cuts(x, blur)
                missed = (sizes := x.abs()).masked_fill_(sizes > blur, 0).amax(0)
                passed = self.error(block.inputs.weights) * block.slope.maximum(1 - block.slope)
                self.errors = torch.cat([self.errors, ((missed + passed) / block.half_gap).to(x)])
                x, earlier = (table[piece].lerp_(table[piece + 1], share[:, None]) for table in (x, self.variables))
                born = x.relu().addcmul_(x, block.slope.to(x), value=-1).div_(block.half_gap.to(x)).sub_(1)
                self.variables = torch.cat([earlier, born], 1)

    def error(self, weights: Tensor) -> Tensor:
        """How far rows with these weights may be from the line between their values at two kinks."""
        return weights.abs() @ self.errors

    def values(self, rows: Rows) -> Tensor:
        """float64 `[kinks, ...]`: each row at each kink."""
        return torch.tensordot(self.variables, rows.weights, ([1], [-1])) + rows.anchor

    def ranges(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Exact up to the rows' noise and error, since a piecewise linear function has its extremes at kinks."""
        parts = rows.weights.split(max(tuning.SWEEP_VALUES // len(self.variables), 1))
        least, most = torch.cat([torch.stack((part @ self.variables.T).aminmax(dim=1)) for part in parts], 1)
        margin = rows.noise + rounding.SUM_ULPS * torch.finfo(least.dtype).eps * rows.radius
        margin += torch.cat([self.error(part) for part in parts])
        return rows.anchor + least - margin, rows.anchor + most + margin


def _cuts(x: Tensor, blur: Tensor) -> tuple[Tensor, Tensor]:
    """The old kinks and each zero of a column of `x`, in order, as a piece and a share of that piece.

    A piece with an end within `blur` of zero is not cut. A ReLU strays from its chord there by less than that end.
    """
    above, below = x > blur, x < -blur
    piece, neuron = (above[:-1] & below[1:] | below[:-1] & above[1:]).nonzero().unbind(1)
    before, after = x[piece, neuron], x[piece + 1, neuron]
    pieces = torch.arange(len(x) - 1, device=x.device)
    piece = torch.cat([pieces, piece, pieces[-1:]])
    share = torch.cat([x.new_zeros(len(pieces)), before / (before - after), x.new_ones(1)])
    order = (2 * piece + share.double()).argsort(stable=True)
    return piece[order], share[order]


def where_all_hold(values: Tensor) -> tuple[Tensor, Tensor]:
    """For `[kinks, goals, conjuncts]`: the shares of each piece between which every conjunct is at most zero."""
    before, after = values[:-1], values[1:]
    zero = before / (before - after)
    start = torch.where(before > 0, torch.where(after > 0, 2, zero), 0)
    stop = torch.where((before <= 0) & (after > 0), zero, 1)
    return start.amax(2), stop.amin(2)
