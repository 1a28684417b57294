"""Narrowing the ranges of the domains of branch and bound."""

import torch
from torch import Tensor

from unet_star import rounding
from unet_star.bounds.dual_ascent import lower_bounds
from unet_star.bounds.lagrangian import Bound
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
from unet_star.star.predicate import Rows


def retighten(net: Relaxation, domains: Domains, steps: int | None, clock: Clock) -> None:
    """Bound the unstable ReLUs' inputs again on each domain, layer by layer, and keep whichever range is narrower."""
    for span, weights in net.layers:
        lower, upper = domains.lower[span], domains.upper[span]
        crossing_size = (-lower * upper).clamp(min=0)
        count = int((crossing_size > 0).sum(0).max())
        if not count:
            continue
        chosen = crossing_size.topk(count, 0).indices  # [rows, domains]
        anchor = net.anchor[span, 0][chosen.T].double()
        noise = net.noise[span, 0][chosen.T].double()
        rows = weights[chosen.T]
        ends = Rows(
            torch.cat([anchor, -anchor], 1)[..., None],
            torch.cat([rows, -rows], 1)[:, :, None],
            noise.repeat(1, 2)[..., None],
        )
        bounds = lower_bounds(net, domains, ends, steps, clock)
        if steps is None:  # as the checker does, whatever other domains are in the batch
            bounds = bounds.where((crossing_size.gather(0, chosen) > 0).T.repeat(1, 2), -torch.inf)
        least, most = bounds.T.to(lower).chunk(2)
        lower.scatter_reduce_(0, chosen, least, "amax")
        upper.scatter_reduce_(0, chosen, -most, "amin")


def clip(domains: Domains, bound: Bound, parameters: int) -> None:
    """Shrink each domain's box in place to where the last linear bound is at most zero: no goal is met elsewhere."""
    cost = bound.cost[:parameters, :, 0]
    room = (-bound.last[:, 0]).to(bound.cost).nan_to_num(torch.inf)
    lower, upper = domains.lower[:parameters], domains.upper[:parameters]
    reach = (room / cost.abs()).add_(_ulps(cost) * 2)  # no box is wider than 2
    lower, upper = (
        torch.where(cost < 0, lower.fmax(upper - reach), lower),
        torch.where(cost > 0, upper.fmin(lower + reach), upper),
    )
    domains.lower[:parameters] = lower
    domains.upper[:parameters] = upper


def is_empty(domains: Domains) -> Tensor:
    return (domains.lower > domains.upper + _ulps(domains.upper) * domains.upper.abs()).any(0)


def _ulps(like: Tensor) -> float:
    return rounding.SUM_ULPS * torch.finfo(like.dtype).eps
