"""A stencil's sums over the same cells of every window.

Each way here adds up an output's products directly, as the allowances for rounding assume.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from unet_star import tuning
from unet_star.star.generators.stencil import Stencil
from unet_star.star.generators.windows import Triple, batch_size, overlap

Sums = Iterator[tuple[slice, Tensor]]  # some windows, and their `[n, (channel, *phase), *cells]`


def correlate(values: Tensor, scale: Tensor | None, stencil: Stencil, start: Triple, cells: Triple) -> Sums:
    """The stencil's sums over `values * scale`, where cell 0 reads each window from `start` on.

    `scale` is one window. The sums come in batches with the same strides, and each may overwrite the last.
    """
    if stencil.is_pointwise and cells == values.shape[2:]:
        return _pointwise(values, scale, stencil)
    way = _by_onednn if _suits_onednn(values, stencil, cells) else _by_products
    return way(values, scale, stencil, start, cells)


def _suits_onednn(values: Tensor, stencil: Stencil, cells: Triple) -> bool:
    """Whether oneDNN's convolution is the faster way.

    Its vectors run across channels, so it suits many channels or short rows. It compiles a kernel for each new shape,
    which a lone small window does not repay.
    """
    count = values.shape[0]
    return (
        (min(stencil.weight.shape[:2]) >= tuning.ONEDNN_CHANNELS or cells[2] < tuning.SHORT_ROW)
        and (count >= tuning.ONEDNN_WINDOWS or count * math.prod(cells) * stencil.weight.size > tuning.ONEDNN_PRODUCTS)
        and values.is_cpu
        and values.dtype == torch.float32
        and torch.backends.mkldnn.is_available()
    )


def _inputs(values: Tensor, scale: Tensor | None, size: int) -> Sums:
    """`values * scale` in batches of `size`."""
    for first in range(0, count := values.shape[0], size):
        part = slice(first, first + size)
        inputs = values if size == count else values[part]
        yield part, inputs if scale is None else inputs * scale


def _pointwise(values: Tensor, scale: Tensor | None, stencil: Stencil) -> Sums:
    (weight,) = stencil.matrices(values, 1)
    count, _, *cells = values.shape
    size = batch_size(count, sum(weight.shape) * math.prod(cells), values)
    for part, inputs in _inputs(values, scale, size):
        count = inputs.shape[0]
        yield part, torch.bmm(weight.expand(count, -1, -1), inputs.flatten(2)).view(count, -1, *cells)


def _by_onednn(values: Tensor, scale: Tensor | None, stencil: Stencil, start: Triple, cells: Triple) -> Sums:
    """`correlate` by oneDNN, which multiplies no padding.

    Torch pads both ends alike. Where the far end needs less, spare cells are cut off, and where it needs more, the
    input gets zeros: with a padding as wide as the kernel, oneDNN would fall back on a slow method.
    """
    count, channels, *lengths = values.shape
    read: list[slice] = []
    pads: list[int] = []
    zeros: list[int] = []
    for first, wanted, length, step, span in zip(start, cells, lengths, stencil.step, stencil.span, strict=True):
        stop = first + (wanted - 1) * step + span
        read.append(slice(max(first, 0), stop))
        pads.append(max(-first, 0))
        zeros = [0, max(stop - length - pads[-1], 0), *zeros]
    weight = stencil.tensor(values)
    entries = max(channels * math.prod(lengths), weight.shape[0] * math.prod(cells))
    size = batch_size(count, math.ceil(entries / tuning.ONEDNN_BATCHES), values)
    for part, inputs in _inputs(values[:, :, *read], None if scale is None else scale[:, :, *read], size):
        inputs = functional.pad(inputs, zeros) if any(zeros) else inputs
        sums = torch.mkldnn_convolution(inputs.contiguous(), weight, None, pads, stencil.step, stencil.dilation, 1)
        yield part, sums.contiguous()[:, :, : cells[0], : cells[1], : cells[2]]


def _by_products(values: Tensor, scale: Tensor | None, stencil: Stencil, start: Triple, cells: Triple) -> Sums:
    """`correlate` by batched matrix products, one for each plane of cells, whose vectors run along the windows' rows.

    As in im2col, the input is copied once for each tap, but only for the taps along x. Those along z read successive
    planes of that copy, which are one matrix. Each tap along y reads it some rows further on, in a product of its own.
    A dilation along z or a stride along y rules that out, and then those taps get copies too.
    """
    count, channels, *lengths = values.shape
    outputs, _, taps_z, taps_y, taps_x = stencil.weight.shape
    step_z, step_y, step_x = stencil.step
    gap_z, gap_y, gap_x = stencil.dilation
    depth, height, width = cells
    reach = tuple((n - 1) * step + span for n, step, span in zip(cells, stencil.step, stencil.span, strict=True))
    copies_z = 1 if gap_z == 1 else taps_z
    copies_y, rows = (1, reach[1]) if step_y == 1 else (taps_y, height)
    weights = stencil.matrices(values, taps_y // copies_y)

    # A batch is several small windows, or a slab of a large one.
    plane = copies_z * copies_y * taps_x * channels * rows * width
    entries = plane * step_z + outputs * height * width
    size = batch_size(count, entries * depth, values)
    slab = max(batch_size(depth, entries, values), min(depth, tuning.THINNEST_SLAB))
    planes = (slab - 1) * step_z + taps_z // copies_z
    columns = size * rows * width
    used = columns - (rows - height) * width  # the rows between two windows are computed too, and never read

    in_patch, in_window = overlap(start, reach, tuple(lengths))
    patch = values.new_zeros((size, channels, *reach))
    inside, values = patch[in_patch], values[in_window]
    scale = None if scale is None else scale[in_window]
    n, c, z, y, x = patch.stride()
    shape = planes, copies_z, copies_y, taps_x, channels, size, rows, width
    strides = z, z * gap_z, y * gap_y, x * gap_x, c, n, y * step_y, x * step_x
    copy = values.new_empty(shape)
    matrices = (slab, weights[0].shape[1], used), (plane * size * step_z, columns, 1)
    products = [
        (weight.expand(slab, -1, -1), copy.as_strided(*matrices, tap * gap_y * width))
        for tap, weight in enumerate(weights)
    ]
    out = values.new_empty((depth, outputs, used))
    slabs = [(patch.as_strided(shape, strides, at * step_z * z), out[at : at + slab]) for at in _starts(depth, slab)]
    sums = out.as_strided((size, outputs, *cells), (rows * width, used, outputs * used, width, 1))
    for first in _starts(count, size):
        part = slice(first, first + size)
        if scale is None:
            inside.copy_(values[part])
        else:
            torch.mul(values[part], scale, out=inside)
        for taps, target in slabs:
            copy.copy_(taps)
            torch.bmm(*products[0], out=target)
            for product in products[1:]:
                target.baddbmm_(*product)
        yield part, sums


def _starts(count: int, size: int) -> list[int]:
    """Where batches of exactly `size` start, to cover `count` items. The last may overlap the one before."""
    return [*range(0, count - size, size), count - size]
