"""Which parameter or ReLU to split in each domain."""

import torch
from torch import Tensor

from unet_star.bounds.lagrangian import Bound
from unet_star.bounds.relaxation import Domains, Relaxation


def gaps(net: Relaxation, domains: Domains, bound: Bound) -> Tensor:
    """About how much each crossing ReLU's relaxation lowers the bound, as `[variables, domains]`."""
    weight = bound.cost[..., 0] * net.inverse_gap
    x = bound.inputs[..., 0]
    height = -domains.lower * domains.upper / (domains.upper - domains.lower)
    relaxed = (bound.point[..., 0] + 1) / net.inverse_gap + net.slope * x
    at_point = (weight * (x.relu() - relaxed)).clamp(min=0)
    return torch.where(
        net.unstable(domains), (-weight).clamp(min=0) * height + at_point + 1e-3 * weight.abs() * height, 0
    )


def parameter_scores(net: Relaxation, domains: Domains, bound: Bound, gap: Tensor, parameters: int) -> Tensor:
    """How much splitting each parameter should gain, as `[parameters, domains]`.

    A score is the parameter's own part in the bound, plus its share of the ReLUs' ranges behind each `gap`.
    """
    width = (domains.upper - domains.lower)[:parameters]
    chord = torch.where(net.unstable(domains), domains.upper / (domains.upper - domains.lower), domains.upper > 0)
    rate = (chord - net.slope) * net.inverse_gap
    moves = gap.new_zeros((*gap.shape, parameters))  # of each variable, across each parameter's range
    moves[:parameters] = torch.diag_embed(width.T).transpose(0, 1)
    scores = 0.2 * bound.cost[:parameters, :, 0].abs() * width
    for span, weights in net.layers:
        inputs = torch.tensordot(weights, moves[: span.start], 1)
        moves[span] = inputs * rate[span, :, None]
        shares = inputs.abs_() / inputs.sum(2, keepdim=True).clamp(min=1e-30)
        scores += (shares * gap[span, :, None]).sum(0).T
    return scores
