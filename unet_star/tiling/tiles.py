"""Cutting a volume into tiles whose halos make them exact."""

import itertools
import math
from dataclasses import dataclass

from onnx_ops.crops.reach import Reach
from specs.windows import Window

NEARLY = 0.85  # of the voxels; leaving out the rest saves less than a network of its own costs
THINNEST = 4  # a core is at least the halo over this, even if memory is short, since the cost has no other limit


@dataclass(frozen=True)
class Tile:
    """On the `crop` of the input, the network gives the `core` of the whole volume's output."""

    crop: Window
    core: Window
    inner: Window  # the core, within the crop's own output


@dataclass(frozen=True)
class Plan:
    tiles: list[Tile]
    cones: list[tuple[Window, Window | None]]  # a part of the output, and all of it that the perturbation can reach

    def voxels(self, output: Window) -> int:
        """How many are not shown to lie outside the cone, whether or not a tile has them."""
        cleared = (math.prod(shape_of(part)) - math.prod(shape_of(cone) if cone else [0]) for part, cone in self.cones)
        return math.prod(shape_of(output)) - sum(cleared)


def window_of(shape: tuple[int, ...]) -> Window:
    z, y, x = (slice(0, length) for length in shape[-3:])
    return z, y, x


def shape_of(window: Window) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in window)


def is_nearly(part: Window, whole: Window) -> bool:
    return math.prod(shape_of(part)) >= NEARLY * math.prod(shape_of(whole))


@dataclass(frozen=True)
class Tiling:
    reach: Reach
    lengths: tuple[int, ...]  # of the input, along z, y and x

    def cone(self, touched: Window) -> Window:
        """The outputs that may depend on some inputs. It can jut out of the output."""
        z, y, x = (
            slice(math.ceil((span.start - after) / step), math.floor((span.stop - 1 + before) / step) + 1)
            for span, before, after, step in zip(
                touched, self.reach.before, self.reach.after, self.reach.step, strict=True
            )
        )
        return z, y, x

    def around(self, core: Window) -> Tile:
        """The smallest exact tile."""
        z, y, x = (self._crop(axis, span) for axis, span in enumerate(core))
        shifts = (int(span.start / step) for span, step in zip((z, y, x), self.reach.step, strict=True))
        d, h, w = (slice(span.start - shift, span.stop - shift) for span, shift in zip(core, shifts, strict=True))
        return Tile((z, y, x), core, (d, h, w))

    def cover(self, region: Window, most_voxels: float) -> list[Tile]:
        """The grid over a region of the output with least input in all, of those whose crops are small enough."""

        def cost(grid: tuple[tuple[list[slice], list[int]], ...]) -> tuple[float, int]:
            largest, total = (math.prod(measure(crops) for _, crops in grid) for measure in (max, sum))
            return max(largest, most_voxels), total

        best = min(itertools.product(*(self._cuts(axis, span) for axis, span in enumerate(region))), key=cost)
        return [self.around((z, y, x)) for z, y, x in itertools.product(*(cores for cores, _ in best))]

    def _crop(self, axis: int, core: slice) -> slice:
        length, step, unit = self.lengths[axis], self.reach.step[axis], self.reach.alignment[axis]
        first = math.floor(core.start * step) - self.reach.before[axis]
        spare = length - 1 - math.ceil((core.stop - 1) * step) - self.reach.after[axis]
        most = length - self.reach.field[axis]  # a thinner crop may be too thin for a kernel, at a padded border
        first, spare = min(first, most), min(spare, most)
        return slice(max(first, 0) // unit * unit, length - max(spare, 0) // unit * unit)

    def _cuts(self, axis: int, span: slice) -> list[tuple[list[slice], list[int]]]:
        """For each number of parts, the cores whose longest crop is shortest, and the lengths of their crops."""
        step, field = self.reach.step[axis], self.reach.field[axis]
        unit = math.ceil(max(self.reach.alignment[axis], field / 16))
        whole, cuts = self._crop(axis, span), {}
        shortest = field + 2 * self.reach.alignment[axis] + field // THINNEST + math.ceil(step)
        for longest in range(whole.stop - whole.start, shortest - unit, -unit):
            cores, start = [], span.start
            while start < span.stop:
                end = self._crop(axis, slice(start, span.stop)).start + longest
                stop = span.stop if end >= whole.stop else math.floor((end - 1 - self.reach.after[axis]) / step) + 1
                cores.append(slice(start, start := min(max(stop, start + 1), span.stop)))
            cuts[len(cores)] = cores
        ways = (cuts | {1: [span]}).values()
        return [(cores, [(crop := self._crop(axis, core)).stop - crop.start for core in cores]) for cores in ways]
