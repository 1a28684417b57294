"""With one parameter every variable is piecewise linear in it, and known exactly from its values at the kinks."""

import torch
from torch import Tensor

from unet_star import rounding, tuning
from unet_star.star.predicate import Predicate, Rows


def can_sweep(predicate: Predicate) -> bool:
    """Whether the predicate's first variable determines all the others exactly, so that a `LineSweep` applies."""
    exact = not any(block.inputs.noise.any() for block in predicate.crossings)
    return exact and predicate.variables == 1 + predicate.crossing_count


class LineSweep:
    """The values of all variables of a one-parameter predicate at its kinks, between which they are linear.

    `follow` takes in the predicate's new crossings. Halfspaces are left to the caller; ignoring them only widens a
    range.
    """

    def __init__(self, like: Tensor) -> None:
        self.variables = like.new_tensor([[-1.0], [1.0]])  # [kinks in order, variables]; linear in between
        # How far each variable may be from its piecewise linear function, on pieces that were not cut.
        self.errors = like.new_zeros(1)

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
        """A bound on how far rows with these `weights` are from the interpolation of their values at the kinks."""
        return weights.abs() @ self.errors

    def ranges(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """Lower and upper bounds on each row over the parameter's whole range.

        They are exact up to the rows' noise and error, since a piecewise linear function has its extremes at kinks.
        """
        parts = rows.weights.split(max(tuning.SWEEP_VALUES // len(self.variables), 1))
        least, most = torch.cat([torch.stack((part @ self.variables.T).aminmax(dim=1)) for part in parts], 1)
        margin = rows.noise + rounding.SUM_ULPS * torch.finfo(least.dtype).eps * rows.radius
        margin += torch.cat([self.error(part) for part in parts])
        return rows.anchor + least - margin, rows.anchor + most + margin


def _cuts(x: Tensor, blur: Tensor) -> tuple[Tensor, Tensor]:
    """The kinks after a ReLU whose inputs at the old kinks are `x`: the old ones and each column's zeros, in order.

    Each is returned as the index of an old piece and a fraction of that piece. A piece with an end within `blur` of
    zero is not cut: the ReLU is then closer to its chord than that end is to zero.
    """
    above, below = x > blur, x < -blur
    piece, neuron = (above[:-1] & below[1:] | below[:-1] & above[1:]).nonzero().unbind(1)
    before, after = x[piece, neuron], x[piece + 1, neuron]
    pieces = torch.arange(len(x) - 1, device=x.device)
    piece = torch.cat([pieces, piece, pieces[-1:]])
    share = torch.cat([x.new_zeros(len(pieces)), before / (before - after), x.new_ones(1)])
    order = (2 * piece + share.double()).argsort(stable=True)
    return piece[order], share[order]
