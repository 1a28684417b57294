"""A convex function above each row, so that a box of parameters is decided by its corners alone.

Fix for each ReLU the side that it takes at one reference point. The network of crossings is then linear in the
parameters and in the residuals `z = relu(±x) >= 0`, which are zero wherever a ReLU keeps that side. Dropping every
negative weight on a residual only raises what it feeds, and leaves a convex function of the parameters. Few ReLUs
change side at any one corner, so it is nearly exact there, and a convex function is largest at a corner.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from unet_star import rounding
from unet_star.bounds.relaxation import Relaxation
from unet_star.star.predicate import Rows


@dataclass(frozen=True, eq=False)
class ConvexBound:
    """A convex function of the parameters that is an upper bound on each of some rows, in the form of a ReLU network.

    Each matrix has columns for 1, the parameters, and the residuals of the layers before it.
    """

    parameters: int
    layers: list[Tensor]
    outputs: Tensor

    @staticmethod
    def above(net: Relaxation, rows: Rows, reference: Tensor) -> "ConvexBound":
        """The convex upper bound on `rows` plus their noise that is tight at the parameters `reference`.

        The parameters must determine every variable of `net`.
        """
        parameters = len(reference)
        variables = net.predicate.variables
        active = (net.evaluate(reference[:, None])[1] > 0).to(reference)
        substitution = reference.new_zeros((variables, 1 + variables))  # each variable in the new terms
        substitution[:parameters, 1:].fill_diagonal_(1)
        layers = []
        for span, weights in net.layers:
            inputs = weights @ substitution[: span.start, : 1 + span.start]
            inputs[:, :1] += net.anchor[span]
            substitution[span, : 1 + span.start] = inputs * ((active[span] - net.slope[span]) * net.inverse_gap[span])
            substitution[span, 0] -= 1
            substitution[span, 1 + span.start :].diagonal().copy_(net.inverse_gap[span, 0])
            layers.append(inputs.mul_(1 - 2 * active[span]))
        outputs = rows.weights @ substitution
        outputs[:, 0] += rows.anchor + rows.noise + rounding.SUM_ULPS * torch.finfo(outputs.dtype).eps * rows.radius
        for matrix in (*layers, outputs):
            matrix[:, 1 + parameters :].clamp_(min=0)
        return ConvexBound(parameters, layers, outputs)

    def values(self, points: Tensor) -> Tensor:
        """The upper bound's values at `[parameters, points]`, as a differentiable `[rows, points]`."""
        terms = torch.cat([torch.ones_like(points[:1]), points])
        for matrix in self.layers:
            terms = torch.cat([terms, (matrix @ terms).relu()])
        return self.outputs @ terms

    def climb(self, corners: Tensor) -> tuple[Tensor, Tensor]:
        """Climb from one starting corner for each row towards a local maximum.

        Returns the corners, and the rows' values there.
        """
        with torch.enable_grad():
            for _ in range(4):
                corners = corners.clone().requires_grad_()
                (gradient,) = torch.autograd.grad(self.values(corners).trace(), corners)
                corners = torch.where(gradient < 0, -1, 1).to(gradient)
        return corners, self.values(corners).diagonal()

    def planes(self, faces: Tensor, free: Tensor) -> tuple[Tensor, Tensor]:
        """Linear upper bounds on the rows and on the columns on faces of the box, each as `[..., 1 + free, faces]`.

        `faces` is `[parameters, faces]`, with ±1 for a fixed parameter and 0 for the `free` ones. No weight on a
        residual is negative, so a plane above each residual gives one above the next ReLU's input, and the chord over
        that plane's range is above the ReLU.
        """
        count = faces.shape[1]
        start = 1 + self.parameters
        planes = faces.new_zeros((self.outputs.shape[1], 1 + len(free), count))
        planes[0, 0] = 1
        planes[1:start, 0] = faces
        planes[1 + free, 1 + torch.arange(len(free), device=free.device)] = 1
        for matrix in self.layers:
            span = slice(start, start + len(matrix))
            torch.mm(matrix, planes[:start].flatten(1), out=planes[span].flatten(1))
            centre, radius = planes[span, 0], planes[span, 1:].abs().sum(1)
            top, bottom = (centre + radius).clamp_(min=0), (centre - radius).clamp_(max=0)
            centre -= bottom
            planes[span] *= (top / (top - bottom).clamp_(min=torch.finfo(top.dtype).tiny))[:, None]
            start = span.stop
        return (self.outputs @ planes.flatten(1)).view(-1, *planes.shape[1:]), planes

    def sensitivities(self, rows: Tensor, shares: Tensor) -> Tensor:
        """The gradient of the outputs, weighted by `rows`, by each column, if the ReLUs have the slopes `shares`."""
        weights = rows @ self.outputs
        for matrix in reversed(self.layers):
            span = slice(matrix.shape[1], matrix.shape[1] + len(matrix))
            weights[: span.start] += (weights[span] * shares[span]) @ matrix
        return weights

    def restricted(self, rows: Tensor, columns: Tensor) -> "ConvexBound":
        """The same bound for only some `rows`, and with only the residuals that the mask `columns` keeps."""
        kept = columns.clone()
        kept[: 1 + self.parameters] = True
        index = kept.nonzero()[:, 0]
        layers = []
        for matrix in self.layers:
            own = kept[matrix.shape[1] : matrix.shape[1] + len(matrix)]
            if own.any():
                layers.append(matrix[own].index_select(1, index[index < matrix.shape[1]]))
        return ConvexBound(self.parameters, layers, self.outputs[rows].index_select(1, index))
