"""A MaxPool as one layer. The ReLUs that it is lowered to would each add to the gain wherever the image is flat."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Shape
from unet_star import tuning
from unet_star.gain.kernels import channels_last, flat
from unet_star.gain.pools import PoolTaps
from unet_star.gain.sectors.base import Defect, Sector, Slope, balance_for, evened, flicker, rounded_up
from unet_star.gain.sectors.relu import chord_gap

TAPS = 3  # the axis of a window's entries in `[batch, channel, output voxel, tap, 1]`


class PoolSector(Sector):
    """The sector of a MaxPool: its error lies between those of its window's *candidates*, plus the defect.

    The *leader* is the largest entry in the first pass. An entry is no candidate if it stays below the leader by more
    than the error of their difference, which is watched. The linear map takes the mean of the `c` candidates' errors.
    Their differences from it, the tap, add up to zero, so none exceeds `√(1 - 1 / c)` times their 2-norm.
    """

    def __init__(self, node: Node, pool: PoolTaps, source: Shape) -> None:
        super().__init__(node)
        self.source = source
        self._voxels = pool.voxels(source[1:])
        self.rounds = len(pool.inner) // 2  # an upper bound on the pool's rounds of pairwise maxima
        self.leads: list[Tensor] = []  # the leader's least and largest lead over each entry, in all passes

    def visit(self, inputs: list[Tensor]) -> tuple[Tensor, Any]:
        if not self.leads:
            self.voxels = torch.tensor(self._voxels.ravel(), device=inputs[0].device)
        windows = self._windows(inputs[0])
        if not self.leads:
            self.leader = windows.argmax(TAPS, keepdim=True)
            self.flicker = flicker(inputs[0], inputs[0])
            self.leads = [self._leads(windows), self._leads(windows)]
        leads = self._leads(windows)
        torch.minimum(self.leads[0], leads, out=self.leads[0])
        torch.maximum(self.leads[1], leads, out=self.leads[1])
        largest = channels_last(windows.amax(TAPS, keepdim=True))
        return self._as_output(largest), windows.neg_().add_(largest)

    def freeze(self, pads: list[Tensor] | None, spare: float) -> None:
        least, most = self.leads
        width = most - least
        distance = least.sub(width, alpha=spare).addcmul_(width.sign(), -self.flicker)
        is_candidate = (distance < (pads[0] if pads else 0)).scatter_(TAPS, self.leader, True)
        self.candidates = is_candidate.to(least)
        self.count = self.candidates.sum(TAPS, keepdim=True)
        pad = (pads[0] * self.candidates).amax(TAPS, keepdim=True) if pads else None
        radius = rounded_up((1 - 1 / self.count).sqrt())
        is_near = self.count > 1
        balance = torch.ones_like(radius)
        balance[is_near] = balance_for(None if pad is None else pad[is_near])
        self.ports = [channels_last(radius)]
        self.slopes = [Slope(0, 0, radius, balance)]
        width *= torch.where(least < 0, 1, tuning.EVEN_SHARE).mul_(self.candidates)
        width = width.amax(TAPS, keepdim=True)
        # Where the image is flat, rounding alone changes the winner, on short steps as on long ones.
        share = (width / (self.flicker / 4)).nan_to_num_(0)
        ties = torch.minimum(share, share.rsqrt()).mul_(self.flicker * (tuning.TIE_WEIGHT / 4))
        size = torch.zeros_like(radius)
        size[is_near] = evened(torch.maximum(width / math.sqrt(30), ties)[is_near], tuning.EVEN_SHARE)
        self.expected = [Defect(0, size, 1.5)]

    def room(self) -> list[Tensor]:
        return [self.leads[0] + torch.where(self.candidates > 0, math.inf, 0)]

    def defects(self, before: Tensor, after: Tensor) -> list[Tensor]:
        """A bound on how far each window's maximum lies below its chord between two passes.

        The maximum is at least the larger of the two entries that lead at the step's ends, which is a ReLU. `before`
        and `after` say how far each entry is below the largest.
        """
        fall = after.masked_fill(before > 0, math.inf).amin(TAPS, keepdim=True)
        rise = before.masked_fill(after > 0, math.inf).amin(TAPS, keepdim=True)
        return [chord_gap(fall, -rise)]

    def read(self, errors: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        windows = self._windows(errors[0])
        mean = (windows * self.candidates).sum(TAPS, keepdim=True) / self.count
        return [windows, mean], [(windows - mean).mul_(self.candidates)]

    def squares(self, errors: list[Tensor]) -> list[Tensor]:
        return [self._leads(errors[0]).square_()]

    def write(self, errors: list[Tensor], ports: list[Tensor]) -> Tensor:
        return self._as_output(errors[1] + ports[0])

    def read_back(self, gradient: Tensor) -> list[Tensor]:
        return [gradient.flatten(2)[..., None, None]]

    def write_back(self, gradient: Tensor, taps: list[Tensor]) -> list[Tensor]:
        tap = self.candidates * taps[0]
        shared = (self.read_back(gradient)[0] - tap.sum(TAPS, keepdim=True)) / self.count
        rows = flat(channels_last(tap.addcmul_(self.candidates, shared))).view(-1, self.source[0])
        total = rows.new_zeros((int(np.prod(self.source[1:])), self.source[0])).index_add_(0, self.voxels, rows)
        return [total.view(1, *self.source[1:], -1).permute(0, 4, 1, 2, 3)]

    def largest(self, x: Tensor) -> Tensor:
        return self._as_output(self._windows(channels_last(x)).amax(TAPS, keepdim=True))

    def _windows(self, x: Tensor) -> Tensor:
        rows = flat(x).view(len(x), -1, self.source[0]).index_select(1, self.voxels)
        return rows.view(len(x), *self._voxels.shape, 1, -1).permute(0, 4, 1, 2, 3)

    def _leads(self, windows: Tensor) -> Tensor:
        return windows.neg().add_(windows.gather(TAPS, self.leader.expand(len(windows), -1, -1, -1, -1)))

    def _as_output(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), *self.node.shape).clone(memory_format=torch.channels_last_3d)
