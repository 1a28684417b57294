"""Rounding error in sums that average: they shrink independent errors, but not one that all their terms share."""

import numpy as np

from onnx_ops.layers import Conv, ConvTranspose, Dense, Linear
from unet_star import rounding


def shared_weights(layer: Linear) -> np.ndarray | None:
    """What to add to a layer's squared weights to cover rounding errors that its terms share; None if no sum averages.

    Whatever errors of deviations `s` have in common, their weighted sum has a variance of at most
    `sum |w| * sum(|w| s²)` (Cauchy and Schwarz). An average attains that on a flat region. Weights of mixed sign
    cancel a shared error instead, so the bound counts by `rounding.averaging_share`. It is taken twice: for the taps
    of each input channel, which share an error where the image is flat, and for all terms, as for copies of a channel.
    """
    match layer:
        case Dense():
            return _of_sums(layer.weight[..., None], layer.weight.shape)
        case Conv():
            return _of_sums(layer.weight.reshape(*layer.weight.shape[:2], -1), layer.weight.shape)
        case ConvTranspose():
            return _of_transposed(layer)
    return None


def _of_transposed(layer: ConvTranspose) -> np.ndarray | None:
    """`shared_weights` for a transposed convolution, in which each output sums only the taps of one phase."""
    inputs, outputs, *kernel = layer.weight.shape
    periods = np.floor_divide(layer.stride, np.gcd(layer.stride, layer.dilation)).clip(max=kernel)
    padded = np.pad(layer.weight, [(0, 0), (0, 0), *((0, room) for room in np.negative(kernel) % periods)])
    taps = np.array(padded.shape[2:]) // periods
    split = padded.reshape(layer.groups, inputs // layer.groups, outputs, *np.stack([taps, periods], 1).ravel())
    order = (0, 2, 4, 6, 8, 1, 3, 5, 7)  # group, output and phase; then input and taps
    sums = split.transpose(order)
    extra = _of_sums(sums.reshape(-1, inputs // layer.groups, taps.prod()), sums.shape)
    if extra is None:
        return None
    return extra.transpose(np.argsort(order)).reshape(padded.shape)[:, :, *map(slice, kernel)]


def _of_sums(weight: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """`shared_weights` for weights laid out as `[sums, channels, taps]`, with the result reshaped to `shape`."""
    sizes = np.abs(weight)
    gross, net = sizes.sum(2), weight.sum(2)
    tiny = np.finfo(float).tiny
    of_taps = rounding.averaging_share(np.sqrt(np.square(net).sum(1) / np.square(gross).sum(1).clip(min=tiny)))
    of_all = rounding.averaging_share(np.abs(net.sum(1)) / gross.sum(1).clip(min=tiny))
    factors = np.maximum(of_taps[:, None] * gross, (of_all * gross.sum(1))[:, None])
    averages = (factors * gross).sum(1) > rounding.LEAST_AVERAGING * np.einsum("sct,sct->s", sizes, sizes)
    if not averages.any():
        return None
    return (sizes * (averages[:, None, None] * factors[..., None] - sizes).clip(min=0)).reshape(shape)
