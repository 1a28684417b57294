"""A Softmax inside a network, as in attention."""

import torch
from torch import Tensor

from onnx_ops.layers import Softmax
from unet_star import rounding, tuning
from unet_star.gain.sectors.base import BoxSector, Defect, Slope, centre_and_radius, evened, rounded_up


class SoftmaxSector(BoxSector):
    """The sector of a Softmax, whose Jacobian is a covariance: `vᵀ J v` is the variance of `v` under the output `p`.

    Logits whose differences change by at most `ω` change each weight, and so each variance, by at most the factor
    `exp(ω)`. At the box's centre `J = BᵀB` with `B v = √p (v - p·v)`. So anywhere in the box the Jacobian is
    `Bᵀ (1 + Δ) B` with `|Δ| <= exp(ω) - 1`. The tap is `B e`, and the port enters through `Bᵀ`. Each row is one group.
    """

    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        self.choose_boxes(pads, spare)
        centre, radius = (self._rows(part) for part in centre_and_radius(*self.boxes[0]))
        self.weights = centre.double().softmax(2).to(centre)
        self.roots = self.weights.sqrt()
        spread = 2 * radius.amax(2, keepdim=True) + rounding.SUM_ULPS * torch.finfo(radius.dtype).eps
        self.growth = spread.exp()
        self.ports = [self.weights]
        self.slopes = [Slope(0, 0, rounded_up(spread.expm1()))]
        width = evened(self._rows(self.widths()[0]).amax(2, keepdim=True), tuning.EVEN_SHARE)
        self.expected = [Defect(0, self.growth * width.square() / 8, 2)]

    def defects(self, before: list[Tensor], after: list[Tensor]) -> list[Tensor]:
        """A bound on how far each row of the Softmax is from its chord between two passes.

        At the share `τ` of a step `g`, that is `τ (1 - τ)` times the difference of two mean Jacobians, times `g`.
        """
        step = self._rows(after[0] - before[0])
        spread = step.amax(2, keepdim=True) - step.amin(2, keepdim=True)
        return [self.growth * spread.expm1() * torch.linalg.vector_norm(self._tap(step), dim=2, keepdim=True) / 4]

    def read(self, errors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return errors, [self._tap(self._rows(errors[0]))]

    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        weighted = (self._tap(self._rows(errors[0])) + ports[0]) * self.roots
        return (weighted - self.weights * weighted.sum(2, keepdim=True)).reshape(errors[0].shape)

    def read_back(self, gradient: Tensor) -> list[Tensor]:
        return [self._tap(self._rows(gradient))]

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        return [self.write([gradient], taps)]

    def _rows(self, tensor: Tensor) -> Tensor:
        layer = self.node.layer
        assert isinstance(layer, Softmax)
        return tensor.reshape(len(tensor), -1, layer.length, layer.inner)

    def _tap(self, rows: Tensor) -> Tensor:
        return self.roots * (rows - (self.weights * rows).sum(2, keepdim=True))
