"""Resize. Coordinates are float32, as in onnxruntime, so that a tie picks the same neighbour."""

from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from onnx_ops.errors import Refusal
from onnx_ops.lowering.builder import Builder
from onnx_ops.lowering.registry import choose, operator
from onnx_ops.lowering.variable import Variable
from onnx_ops.operators.shapes import given_axes
from onnx_ops.operators.windows import Ints

F = np.float32
ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}


@operator("Resize")
def resize(
    b: Builder,
    x: Variable,
    roi: np.ndarray | None = None,
    scales: np.ndarray | None = None,
    sizes: np.ndarray | None = None,
    *,
    antialias: int = 0,
    axes: Ints = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Variable:
    """Nearest, linear or cubic, in every coordinate mode, without antialiasing."""
    if b.opset < 11:
        return upsample(b, x, roi, mode=mode)
    choose("antialias", antialias, 0)
    choose("mode", mode, "nearest", "linear", "cubic")
    choose("nearest_mode", nearest_mode, *ROUNDINGS)
    chosen = given_axes(None, axes, x.ndim) or range(x.ndim)
    lengths = np.array([x.shape[axis] for axis in chosen], F)
    factors, counts = _factors_and_counts(lengths, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if np.array_equal(counts, lengths) and not crops:
        return x
    regions = np.reshape(roi, (2, -1)).T.astype(F) if crops and roi is not None else [(F(0), F(1))] * len(lengths)
    for axis, factor, count, region in zip(chosen, factors, counts, regions, strict=True):
        length = x.shape[axis]
        if factor == 1 and count == length and tuple(region) == (0, 1):
            continue
        position = _positions(coordinate_transformation_mode, length, count, factor, region).astype(np.float64)
        index, weight = _taps(position, mode, nearest_mode, cubic_coeff_a)
        if mode == "cubic" and exclude_outside:
            weight = weight * ((index >= 0) & (index < length))
            weight /= weight.sum(axis=1, keepdims=True)
        outside = crops & ((position < 0) | (position > length - 1))
        repeats = F(count / length) == factor and not crops and coordinate_transformation_mode != "align_corners"
        step = Fraction(length, count) if repeats else None
        x = b.resample(x, axis, index.clip(0, length - 1), weight * ~outside[:, None], step)
        x = b.affine(x, 1.0, np.where(outside, extrapolation_value, 0.0).reshape(-1, *[1] * (x.ndim - axis - 1)))
    return x


@operator("Upsample")
def upsample(
    b: Builder, x: Variable, factors: np.ndarray | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Variable:
    """Nearest or linear."""
    choose("mode", mode, "nearest", "linear")
    for axis, factor in enumerate(np.array(scales if factors is None else factors, F)):
        length, count = x.shape[axis], int(factor * F(x.shape[axis]))
        position = (np.arange(count, dtype=F) / factor).astype(np.float64)
        index, weight = _taps(position, mode, "floor" if factor >= 1 else "ceil", 0.0)
        step = Fraction(length, count) if F(count / length) == factor else None
        x = b.resample(x, axis, index.clip(0, length - 1), weight, step)
    return x


def _factors_and_counts(
    lengths: np.ndarray, scales: np.ndarray | None, sizes: np.ndarray | None, policy: str
) -> tuple[np.ndarray, list[int]]:
    choose("keep_aspect_ratio_policy", policy, "stretch", "not_larger", "not_smaller")
    if scales is not None and scales.size:
        return scales.astype(F), (scales.astype(F) * lengths).astype(int).tolist()
    if sizes is None:
        raise Refusal("it has neither scales nor sizes")
    factors = sizes.astype(F) / lengths
    if policy == "stretch":
        return factors, sizes.tolist()
    factors[:] = factors.min() if policy == "not_larger" else factors.max()
    return factors, np.floor(factors * lengths + 0.5).astype(int).tolist()


def _positions(mode: str, length: int, count: int, factor: np.float32, region: Sequence[np.float32]) -> np.ndarray:
    """Where each output lies in the input."""
    output, half, last = np.arange(count, dtype=F), F(0.5), F(length - 1)
    centred = (output + half) / factor - half
    match mode:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if count > 1 else output
        case "half_pixel_symmetric":
            return F(length) / 2 * (1 - F(count) / (factor * F(length))) + (output + half) / factor - half
        case "tf_half_pixel_for_nn":
            return (output + half) / factor
        case "asymmetric":
            return output / factor
        case "align_corners":
            return output * last / F(max(count - 1, 1))
        case "tf_crop_and_resize" if count > 1:
            return region[0] * last + output * (region[1] - region[0]) * last / F(count - 1)
        case "tf_crop_and_resize":
            return output + half * (region[0] + region[1]) * last
    raise Refusal(f"coordinate_transformation_mode={mode} is not supported")


def _taps(position: np.ndarray, mode: str, rounding: str, a: float) -> tuple[np.ndarray, np.ndarray]:
    """`[outputs, taps]` indices, which may lie outside the input, and their weights."""
    position = position[:, None]
    if mode == "nearest":
        return ROUNDINGS[rounding](position), np.ones_like(position)
    index = np.floor(position) + (np.arange(2) if mode == "linear" else np.arange(-1, 3))
    d = np.abs(index - position)
    if mode == "linear":
        return index, 1 - d
    return index, np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
