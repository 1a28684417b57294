"""The convolution of a block, whose windows each lie at their own place."""

import math

import numpy as np
from torch import Tensor

from onnx_ops.layers import Shape
from unet_star import tuning
from unet_star.star.generators.block import Block, Window
from unet_star.star.generators.correlation import correlate
from unet_star.star.generators.stencil import Stencil
from unet_star.star.generators.windows import ONES, Crop, Triple, cropped, is_uniform, scaled_values, under


def convolve(block: Block, stencil: Stencil, shape: Shape, window: Window | None = None) -> Block:
    """Convolve each generator with the stencil, giving a block over a tensor of this `shape`.

    With a `window`, only that part is computed.

    All generators get the same cells, counted from their own input windows: those that any of them needs and that can
    be non-zero. Each output window is then cut from its generator's cells.
    """
    origins, size = window or stencil.windows(block, shape)
    size = tuple(size)
    full = len(block), shape[0], *size
    places = stencil.places(block.origins, origins)
    if _is_tiny(block, stencil, shape):
        return Block(block.variables, origins, _by_toeplitz(scaled_values(block), stencil, places, size), shape)
    if is_uniform(block.origins):
        values, scale = block.values, None if block.scale is None else under(block.scale, block)
    else:
        values, scale = scaled_values(block), None
    if is_uniform(places):
        places = places[:1]
    elif (box := _input_boxes(places, size, block.size, stencil)) is not None:
        values, scale = cropped(values if scale is None else values * scale, *box), None
        places = places - box[0] * stencil.spread
    start, cells, firsts = _cells(places, size, values.shape[2:], stencil)
    if min(cells) < 1:
        return Block(block.variables, origins, values.new_zeros(full), shape)
    out, crop = values.new_empty(full), None
    for part, sums in correlate(values, scale, stencil, start, cells):
        if sums.shape == full and sums.is_contiguous() and stencil.spread == ONES and not firsts.any():
            return Block(block.variables, origins, sums, shape)
        crop = crop or Crop(sums, firsts, size, stencil.spread)
        crop.copy(sums, out[part], part)
    return Block(block.variables, origins, out, shape)


def _is_tiny(block: Block, stencil: Stencil, shape: Shape) -> bool:
    """Whether the block has many windows, so small that one matrix should map each as a whole."""
    return (
        len(block) >= tuning.TOEPLITZ_WINDOWS
        and math.prod((*block.values.shape[1:], shape[0], *stencil.support(block.size))) <= tuning.TOEPLITZ_ENTRIES
    )


def _by_toeplitz(values: Tensor, stencil: Stencil, places: np.ndarray, size: Triple) -> Tensor:
    """The output windows at these `places`, picked from one matrix product that gives the outputs at all places."""
    outputs = (values.flatten(1) @ stencil.toeplitz(values)).unflatten(1, (-1, *stencil.support(values.shape[2:])))
    before = [(span - 1) * spread for span, spread in zip(stencil.span, stencil.spread, strict=True)]
    return cropped(outputs, places + before, size, stencil.step)


def _input_boxes(
    places: np.ndarray, size: Triple, lengths: Triple, stencil: Stencil
) -> tuple[np.ndarray, Triple] | None:
    """The start and size of boxes to which the input windows are cut, or None if they serve as they are.

    That is needed where their `places` differ modulo the stencil's step, and pays where little of them is read.
    """
    reach = [
        math.ceil((n - 1) / spread) * step + span
        for n, spread, step, span in zip(size, stencil.spread, stencil.step, stencil.span, strict=True)
    ]
    is_aligned = stencil.step == ONES or is_uniform(places % stencil.step)
    if is_aligned and math.prod(map(min, reach, lengths)) > tuning.READ_SHARE * math.prod(lengths):
        return None
    reads = places // stencil.spread
    low = np.maximum(reads, -(-reads % stencil.step))
    return low, tuple(np.maximum((np.minimum(reads + reach, lengths) - low).max(0), 1).tolist())


def _cells(places: np.ndarray, size: Triple, lengths: Triple, stencil: Stencil) -> tuple[Triple, Triple, np.ndarray]:
    """The cells to compute: where the first reads the input windows, how many they are, and where each output starts.

    The `places` must be equal modulo the stencil's step.
    """
    start, cells, corner = [], [], []
    for column, count, length, step, spread, span in zip(
        places.T.tolist(), size, lengths, stencil.step, stencil.spread, stencil.span, strict=True
    ):
        least, offset = divmod(min(column), step)
        low = max(least // spread, -((offset + span - 1) // step))
        high = min((max(column) // step + count - 1) // spread, (length - 1 - offset) // step)
        start.append(low * step + offset)
        cells.append(high - low + 1)
        corner.append(start[-1] * spread)
    firsts = places - corner
    return tuple(start), tuple(cells), firsts if stencil.step == ONES else firsts // stencil.step
