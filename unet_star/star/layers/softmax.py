"""A Softmax inside a network, as in attention."""

from dataclasses import replace

from torch import Tensor

from onnx_ops.graph import Node
from onnx_ops.layers import Elementary, Shape, Softmax
from unet_star import rounding
from unet_star.star import rules
from unet_star.star.drift import Drift
from unet_star.star.layers.elementary import band
from unet_star.star.tensor_star import TensorStar
from unet_star.star.walk import Walk, mapped, scaled, transform


@transform.register
def _transform(layer: Softmax, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """Enclose a Softmax by a band around each entry's exponential, projected so that every member still sums to 1.

    Let `p` be the anchor's output, `w` the deviation less its mean by `p`, `e = p exp(w)` and `s = sum(e) - 1`, which
    is at least 0 by convexity. The output is `q = e / (1 + s) = e - t - p s` with `t = (q - p) s`, of third order.
    Since `t` adds up to 0, that is `x - p (sum(x) - 1)` for `x = e - t`. The same map leaves `q` as it is, so where a
    row is too wide, a box around `q` can stand for `x`.
    """
    (star,) = stars
    walk.magnitudes(star)
    log_p = _rows(layer, star.anchor).double().log_softmax(1)
    p = log_p.exp()
    w = _centred(layer, star, p, is_transposed=False, anchor=star.anchor)
    radius = _rows(layer, w.radius).double()
    s = ((log_p + radius).exp() - p - p * radius).sum(1, keepdim=True).clamp(min=0)
    low = (log_p - radius).exp() / (1 + s)
    log_high = (log_p + radius).clamp(max=0)
    high = log_high.exp()
    slope, height, error = band(Elementary("exp"), log_p, radius)
    height, error = height - ((high + low) / 2 - p) * s, error + (high - low) / 2 * s
    is_narrow = error.sum(1, keepdim=True) <= (high - low).sum(1, keepdim=True) / 2
    height, error = height.where(is_narrow, (high + low) / 2), error.where(is_narrow, (high - low) / 2)
    slope = slope.where(is_narrow, 0)
    anchor = height - p * (height.sum(1, keepdim=True) - 1)
    slope, anchor, error = (part.view(star.shape).to(star.anchor) for part in (slope, anchor, error))
    out = _centred(layer, walk.with_errors(scaled(w, slope, anchor), error), p, is_transposed=True, anchor=anchor)
    drift = star.drift and _drift(layer, star.drift.within(star.radius), log_high, out)
    return replace(out, drift=drift)


def _rows(layer: Softmax, tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, layer.length, layer.inner)


def _centred(layer: Softmax, star: TensorStar, p: Tensor, is_transposed: bool, anchor: Tensor) -> TensorStar:
    """The star at a new `anchor`, with each deviation `d` mapped to `d - sum(p d)` or, transposed, `d - p sum(d)`."""
    weight = p.to(star.dtype)

    def common(rows: Tensor, weight: Tensor) -> Tensor:
        return weight * rows.sum(-2, keepdim=True) if is_transposed else (weight * rows).sum(-2, keepdim=True)

    def rule(generators: Tensor) -> Tensor:
        rows = generators.reshape(-1, *p.shape)
        return (rows - common(rows, weight)).view(generators.shape)

    if star.remainder is None:
        return mapped(star, rule, anchor, None)
    box = _rows(layer, star.remainder).double()
    return mapped(star, rule, anchor, (box * (1 - 2 * p) + common(box, p)).clamp(min=0).view(star.shape).to(anchor))


def _drift(layer: Softmax, drift: Drift, log_high: Tensor, out: TensorStar) -> Drift:
    """The rounding error after a Softmax.

    An output's relative error is its logit's error plus the mean of all logits' errors, weighted by their outputs; the
    two add up in full. Each logit also gets the runtime's errors in subtracting the largest logit and in the
    exponential. The sum adds one more.
    """
    slack = _rows(layer, drift.slack()).double()
    log_most = (log_high + slack + (log_high.exp() * slack).sum(1, keepdim=True)).clamp(max=0)  # in the runtime
    most = log_most.exp()
    moved = most * (_rows(layer, drift.variance).sqrt() + 1 - log_most + rounding.CURVE_ERROR)
    shared = moved.sum(1, keepdim=True) + rounding.roundings(layer.length, 1.0) ** 0.5
    variance = (moved + most * shared + rounding.UNDERFLOW).square().view(out.shape).to(drift.variance)
    radius = out.radius.to(variance)
    return Drift(variance, out.anchor, lambda: radius, drift.precision, is_rounding_pending=True)


@rules.value.register
def _value(layer: Softmax, inputs: list[Tensor], shape: Shape) -> Tensor:
    return _rows(layer, inputs[0]).softmax(1).view(shape)


@rules.reached.register
def _reached(layer: Softmax, touched: list[Tensor], shape: Shape) -> Tensor:
    return _rows(layer, touched[0]).any(1, keepdim=True).expand(-1, layer.length, -1).reshape(shape)


@rules.gains.register
def _gains(layer: Softmax, inputs: list[Tensor], shape: Shape) -> list[float]:
    return [2 / layer.length]
