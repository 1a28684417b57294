"""Resize, one axis at a time. Where onnxruntime rounds a coordinate or takes a short cut, so does this."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np
from onnx import NodeProto, helper

from onnx_ops.building.builder import Builder, within_limit
from onnx_ops.building.constants import fold
from onnx_ops.building.registry import choose, operator
from onnx_ops.building.variable import Variable
from onnx_ops.errors import Refusal
from onnx_ops.operators.shapes import given_axes
from onnx_ops.operators.windows import Ints

F = np.float32
CROP = "tf_crop_and_resize"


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
    coordinates = coordinate_transformation_mode
    if b.opset < 11:  # the second input was the scales, and there was one way to place them
        roi, scales, coordinates = None, roi, "asymmetric"
    choose("antialias", antialias, 0)
    choose("mode", mode, "nearest", "linear", "cubic")
    chosen = given_axes(None, axes, x.ndim) or range(x.ndim)
    lengths = np.array([x.shape[axis] for axis in chosen], F)
    factors, counts = _factors_and_counts(lengths, scales, sizes, keep_aspect_ratio_policy)
    if np.array_equal(counts, lengths):
        return x
    regions = np.reshape(roi if coordinates == CROP and roi is not None else np.repeat([0, 1], len(counts)), (2, -1))
    for axis, factor, count, region in zip(chosen, factors, counts, regions.T.astype(F), strict=True):
        if factor == 1:
            continue
        length = x.shape[axis]
        count = within_limit(count)
        if mode == "nearest":
            index = _nearest(b, length, count, factor, region, coordinates, nearest_mode)
            weight = np.ones(index.shape)
            outside = index[:, 0] < 0
        else:
            position = _positions(coordinates, length, count, factor, region).astype(np.float64)
            index, weight = _linear(position) if mode == "linear" else _cubic(position, cubic_coeff_a)
            outside = (coordinates == CROP) & ((position < 0) | (position > length - 1))
            if mode == "cubic" and exclude_outside:
                weight = np.where((index >= 0) & (index < length), weight, 0)
                weight /= weight.sum(axis=1, keepdims=True)
        repeats = F(count / length) == factor and coordinates not in (CROP, "align_corners")
        step = Fraction(length, count) if repeats else None
        weight = np.where(outside[:, None], 0, weight)
        x = b.resample(x, axis, index.clip(0, length - 1), weight, step, is_cubic=mode == "cubic")
        x = b.shift_along(x, axis, np.where(outside, extrapolation_value, 0.0))
    return x


@operator("Upsample")
def upsample(
    b: Builder, x: Variable, factors: np.ndarray | None = None, *, mode: str = "nearest", scales: Sequence[float] = ()
) -> Variable:
    """The Resize of opsets before 10."""
    return resize(b, x, np.array(scales) if factors is None else factors, mode=mode)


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


def _nearest(
    b: Builder, length: int, count: int, factor: np.float32, region: np.ndarray, coordinates: str, rounding: str
) -> np.ndarray:
    """The `[outputs, 1]` source indices of a nearest Resize along one axis, or -1 outside a crop.

    The last bit decides a tie, so they are found by having onnxruntime resize a ramp of indices.
    """
    ruler = np.arange(length, dtype=F)[:, None]  # its second axis is doubled, which rules out a plain copy
    scales = np.array([factor, 2], F)
    roi = np.array([region[0], 0, region[1], 1], F)
    inputs: list[np.ndarray | None] = [ruler, scales]
    node = NodeProto(op_type="Resize", output=["index"])
    if b.opset >= 11:
        inputs = [ruler, roi, scales[:0], np.array([count, 2])] if F(count / length) == factor else [ruler, roi, scales]
        settings = {
            "coordinate_transformation_mode": coordinates,
            "nearest_mode": rounding,
            "extrapolation_value": -1.0,
        }
        node.attribute.extend(helper.make_attribute(*setting) for setting in settings.items())
    index = fold(node, inputs, max(b.opset, 10))[0][:, :1]
    if len(index) != count:
        raise Refusal("keep_aspect_ratio_policy is not supported where it rounds a length up")
    return index


def _positions(mode: str, length: int, count: int, factor: np.float32, region: np.ndarray) -> np.ndarray:
    """The fractional input coordinate of each output along one axis, in this coordinate mode."""
    output = np.arange(count, dtype=F)
    half = F(0.5)
    last = F(length - 1)
    centred = (output + half) / factor - half
    match mode:
        case "half_pixel":
            return centred
        case "pytorch_half_pixel":
            return centred if count > 1 else output
        case "half_pixel_symmetric":
            return F(length) / 2 * (1 - F(count) / (factor * F(length))) + centred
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


def _linear(position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `[outputs, taps]` indices of a linear interpolation, which may lie outside the input, and their weights."""
    index = np.floor(position[:, None]) + np.arange(2)
    return index, 1 - np.abs(index - position[:, None])


def _cubic(position: np.ndarray, a: float) -> tuple[np.ndarray, np.ndarray]:
    index = np.floor(position[:, None]) + np.arange(-1, 3)
    d = np.abs(index - position[:, None])
    return index, np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
