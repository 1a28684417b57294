"""Cutting a volume into tiles whose halos make them exact."""

import itertools
import math
from dataclasses import dataclass

from onnx_ops.crops.receptive_field import ReceptiveField
from specs.windows import Window

# A window with this share of the voxels counts as whole: cropping it saves less than a network of its own costs.
NEARLY = 0.85
THINNEST = 4  # even if memory is short, a core is at least the halo's width over this, which limits the cost


@dataclass(frozen=True)
class Tile:
    """A part of a volume. Run on the `crop` of the input, the network gives exactly the `core` of the whole output."""

    crop: Window
    core: Window
    inner: Window  # the core, within the crop's own output


@dataclass(frozen=True)
class TilePlan:
    """The tiles to analyse, and where the perturbation can change the output."""

    tiles: list[Tile]
    # Parts of the output, each with a box around what the perturbation reaches in it, or None.
    cones: list[tuple[Window, Window | None]]

    def voxels(self, output: Window) -> int:
        """The number of `output` voxels that the perturbation may reach, whether or not a tile covers them."""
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
    """Cuts a volume into exact tiles, from how far the network sees along each axis."""

    receptive_field: ReceptiveField
    lengths: tuple[int, ...]  # of the input, along z, y and x

    def cone(self, touched: Window) -> Window:
        """The window of outputs that may depend on the `touched` inputs. It can extend beyond the output."""
        z, y, x = (
            slice(math.ceil((span.start - after) / step), math.floor((span.stop - 1 + before) / step) + 1)
            for span, before, after, step in zip(
                touched, self.receptive_field.before, self.receptive_field.after, self.receptive_field.step, strict=True
            )
        )
        return z, y, x

    def around(self, core: Window) -> Tile:
        """The tile with the smallest input crop that gives this `core` of the output exactly."""
        z, y, x = (self._crop(axis, span) for axis, span in enumerate(core))
        shifts = (int(span.start / step) for span, step in zip((z, y, x), self.receptive_field.step, strict=True))
        d, h, w = (slice(span.start - shift, span.stop - shift) for span, shift in zip(core, shifts, strict=True))
        return Tile((z, y, x), core, (d, h, w))

    def cover(self, region: Window, most_voxels: float) -> list[Tile]:
        """A grid of tiles over a `region` of the output, with the least input in all and at most `most_voxels` a crop.

        If no grid has crops so small, it is the grid whose largest crop is smallest.
        """

        def cost(grid: tuple[tuple[list[slice], list[int]], ...]) -> tuple[float, int]:
            largest, total = (math.prod(measure(crops) for _, crops in grid) for measure in (max, sum))
            return max(largest, most_voxels), total

        best = min(itertools.product(*(self._cuts(axis, span) for axis, span in enumerate(region))), key=cost)
        return [self.around((z, y, x)) for z, y, x in itertools.product(*(cores for cores, _ in best))]

    def _crop(self, axis: int, core: slice) -> slice:
        length = self.lengths[axis]
        step = self.receptive_field.step[axis]
        unit = self.receptive_field.alignment[axis]
        first = math.floor(core.start * step) - self.receptive_field.before[axis]
        spare = length - 1 - math.ceil((core.stop - 1) * step) - self.receptive_field.after[axis]
        # A thinner crop may be too thin for a kernel, at a padded border.
        most = length - self.receptive_field.field[axis]
        first, spare = min(first, most), min(spare, most)
        return slice(max(first, 0) // unit * unit, length - max(spare, 0) // unit * unit)

    def _cuts(self, axis: int, span: slice) -> list[tuple[list[slice], list[int]]]:
        """The ways to cut an output `span` along one axis, each as its cores and the lengths of their input crops.

        For each number of parts, only the way whose longest crop is shortest is listed.
        """
        step, field = self.receptive_field.step[axis], self.receptive_field.field[axis]
        unit = math.ceil(max(self.receptive_field.alignment[axis], field / 16))
        whole = self._crop(axis, span)
        cuts = {}
        shortest = field + 2 * self.receptive_field.alignment[axis] + field // THINNEST + math.ceil(step)
        for longest in range(whole.stop - whole.start, shortest - unit, -unit):
            cores = []
            start = span.start
            while start < span.stop:
                end = self._crop(axis, slice(start, span.stop)).start + longest
                stop = (
                    span.stop
                    if end >= whole.stop
                    else math.floor((end - 1 - self.receptive_field.after[axis]) / step) + 1
                )
                cores.append(slice(start, start := min(max(stop, start + 1), span.stop)))
            cuts[len(cores)] = cores
        ways = (cuts | {1: [span]}).values()
        return [(cores, [(crop := self._crop(axis, core)).stop - crop.start for core in cores]) for cores in ways]
