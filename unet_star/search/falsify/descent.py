"""Looking for witnesses on the network of crossings, which is far smaller than the model."""

import torch
from torch import Tensor

from unet_star import tuning
from unet_star.bounds.relaxation import Relaxation
from unet_star.clock import Clock
from unet_star.star.predicate import Rows


def descend(
    net: Relaxation, rows: Rows, start: Tensor, low: Tensor, high: Tensor, *, steps: int, clock: Clock, guarded: bool
) -> tuple[Tensor, Tensor]:
    """Minimise each goal's largest row by signed gradient steps within a box. Returns the best points and their values.

    `start` is `[parameters, goals]`. With `guarded`, a point that breaks the predicate's halfspaces does not count.
    """
    points = best = start
    least = torch.full_like(rows.anchor[:, 0], torch.inf)
    goals = torch.arange(len(rows), device=start.device)
    momentum = torch.zeros_like(start)
    for step in range(steps + 1):
        clock.check()
        variables, inputs = net.evaluate(points)
        value, largest = ((rows.weights @ variables.T[..., None])[..., 0] + rows.anchor).max(1)
        cost = rows.weights[goals, largest].T.contiguous()
        if guarded and (cuts := net.halfspaces):
            broken = (cuts.matrix @ variables[: cuts.width] > cuts.limit).to(cost)
            outside = broken.any(0)
            value[outside] = torch.inf
            cost[:, outside] = 0
            cost[: cuts.width] += cuts.transposed @ broken
        best = torch.where(value < least, points, best)
        least = least.fmin(value)
        if step < steps:
            gradient = net.gradient(cost, inputs)[: len(points)]
            momentum = momentum.lerp(gradient / gradient.abs().sum(0).clamp(min=1e-30), tuning.DESCENT_AGILITY)
            length = (high - low) * tuning.LAST_DESCENT_STEP ** (step / max(steps - 1, 1))
            points = (points - length * momentum.sign()).clamp(low, high)
    return best, least
