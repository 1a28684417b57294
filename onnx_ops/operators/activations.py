"""Elementwise functions of one tensor, and the heads that turn scores into probabilities or labels."""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from onnx_ops.building.builder import Blocked, Builder, broadcast
from onnx_ops.building.registry import choose, operator
from onnx_ops.building.variable import Variable
from onnx_ops.layers import Add, Curve, Product, Relu, Softmax

NO_LIMIT = float(np.finfo(np.float32).max)  # how exporters write a missing bound of Clip


@operator("Relu")
def relu(b: Builder, x: Variable) -> Variable:
    """A ReLU."""
    return b.apply(Relu(), x)


@operator("LeakyRelu")
def leaky_relu(b: Builder, x: Variable, *, alpha: float = 0.01) -> Variable:
    """A ReLU with a slope below zero."""
    return prelu(b, x, np.array(alpha))


@operator("PRelu")
def prelu(b: Builder, x: Variable, slope: np.ndarray) -> Variable:
    """A ReLU with constant slopes of any sign below zero."""
    x = b.expand(x, broadcast(x.shape, slope.shape))
    return b.apply(Relu(x.spread(slope) if slope.any() else None), x)


@operator("Abs")
def absolute(b: Builder, x: Variable) -> Variable:
    """A ReLU with the slope -1 below zero."""
    return prelu(b, x, np.array(-1.0))


@operator("Clip")
def clip(
    b: Builder,
    x: Variable,
    low: np.ndarray | None = None,
    high: np.ndarray | None = None,
    *,
    min: float = -np.inf,
    max: float = np.inf,
) -> Variable:
    """One ReLU for each constant bound."""
    floor, ceiling = min if low is None else low.item(), max if high is None else high.item()
    if floor <= -NO_LIMIT:
        return x if ceiling >= NO_LIMIT else at_most(b, x, ceiling)
    if ceiling >= NO_LIMIT:
        return at_least(b, x, floor)
    if floor >= ceiling:
        return b.affine(x, 0.0, ceiling)
    # Side by side, each ReLU sees the exact input; in a row, the second would see the first one's enclosure.
    above_floor, above_ceiling = (relu(b, b.affine(x, 1.0, -bound)) for bound in (floor, ceiling))
    return b.combine(Add(), above_floor, b.affine(above_ceiling, -1.0, floor))


def at_least(b: Builder, x: Variable, bound: np.ndarray | float) -> Variable:
    return b.affine(relu(b, b.affine(x, 1.0, -bound)), 1.0, bound)


def at_most(b: Builder, x: Variable, bound: np.ndarray | float) -> Variable:
    return b.combine(Add(), x, b.affine(relu(b, b.affine(x, 1.0, -bound)), -1.0))


@operator("HardSigmoid")
def hard_sigmoid(b: Builder, x: Variable, *, alpha: float = 0.2, beta: float = 0.5) -> Variable:
    """Two ReLUs."""
    return clip(b, b.affine(x, alpha, beta), min=0.0, max=1.0)


@operator("HardSwish")
def hard_swish(b: Builder, x: Variable) -> Variable:
    """Two ReLUs and a product."""
    return b.combine(Product(), x, hard_sigmoid(b, x, alpha=1 / 6))


@operator("Sigmoid")
def sigmoid(b: Builder, x: Variable) -> Variable:
    """A curve. At the end of a segmentation model it is peeled off."""
    return b.apply(Curve("sigmoid"), x)


@operator("Tanh")
def tanh(b: Builder, x: Variable) -> Variable:
    """A curve."""
    return b.apply(Curve("tanh"), x)


@operator("Elu")
def elu(b: Builder, x: Variable, *, alpha: float = 1.0) -> Variable:
    """A curve."""
    return b.apply(Curve("elu", alpha), x)


@operator("Selu")
def selu(b: Builder, x: Variable, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Variable:
    """A scaled Elu."""
    return b.affine(elu(b, x, alpha=alpha), gamma)


@operator("Celu")
def celu(b: Builder, x: Variable, *, alpha: float = 1.0) -> Variable:
    """A scaled Elu."""
    return b.affine(elu(b, b.affine(x, 1 / alpha)), alpha)


@operator("Gelu", "com.microsoft.Gelu", "com.microsoft.BiasGelu")
def gelu(b: Builder, x: Variable, bias: np.ndarray | None = None, *, approximate: str = "none") -> Variable:
    """A curve, in its exact or its tanh form."""
    choose("approximate", approximate, "none", "tanh")
    x = x if bias is None else b.affine(x, 1.0, bias)
    return b.apply(Curve("gelu" if approximate == "none" else "gelu_tanh"), x)


@operator("com.microsoft.FastGelu")
def fast_gelu(b: Builder, x: Variable, bias: np.ndarray | None = None) -> Variable:
    """Gelu in its tanh form."""
    return gelu(b, x, bias, approximate="tanh")


@operator("Swish", "com.microsoft.QuickGelu")
def swish(b: Builder, x: Variable, *, alpha: float | None = None) -> Variable:
    """A scaled SiLU."""
    if alpha is None:
        alpha = 1.702 if b.node.op_type == "QuickGelu" else 1.0
    return b.affine(b.apply(Curve("silu"), b.affine(x, alpha)), 1 / alpha)


@operator(in_patterns=("Erf",))
def erf(b: Builder, x: Variable) -> Variable:
    """Only as part of a GELU."""
    return b.apply(Blocked("it is supported only as part of a GELU, in which no constants cancel"), x)


@operator("Softmax", in_patterns=("LogSoftmax",))
def softmax(b: Builder, x: Variable, *, axis: int | None = None) -> Variable:
    """At the end it is peeled off. Elsewhere a Softmax is enclosed, and a LogSoftmax is refused."""
    axis = normalize_axis_index((1 if b.opset < 13 else -1) if axis is None else axis, x.ndim)
    axes = tuple(range(axis, x.ndim)) if b.opset < 13 else (axis,)  # older opsets flatten from the axis on
    if b.node.op_type == "Softmax":
        y = enclosed_softmax(b, x, axes)
    else:
        y = b.apply(Blocked("it is supported only at the end of the model"), x)
    b.heads[y.tensor] = axes
    return y


def enclosed_softmax(b: Builder, x: Variable, axes: Sequence[int]) -> Variable:
    """Add a Softmax over these axes together. That of two scores is the Sigmoid of their difference."""
    length = prod(x.shape[a] for a in axes)
    if x.shape[axes[0]] == length == 2:
        return sigmoid(b, b.resample(x, axes[0], np.array([[0, 1], [1, 0]]), np.array([1.0, -1.0])))
    places = [i for i, a in enumerate(a for a in x.order if x.shape[a] > 1) if a in axes]
    if (np.diff(places) != 1).any():  # the axes do not lie together in storage
        return b.apply(Blocked("it is supported only at the end of the model"), x)
    outer = min((x.outer(a) for a in axes if x.shape[a] > 1), default=1)
    return b.apply(Softmax(length, x.size // (outer * length)), x)


@operator(in_patterns=("ArgMax",))
def argmax(b: Builder, x: Variable, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Variable:
    """Only over the classes at the end of a segmentation model, or in a count of correct pixels."""
    axis = normalize_axis_index(axis, x.ndim)
    shape = (*x.shape[:axis], *([1] if keepdims else []), *x.shape[axis + 1 :])
    labels = b.fresh(Blocked("it is supported only at the end of a segmentation model"), [x], shape)
    b.heads[labels.tensor] = (axis,)
    return labels


def fused_activation(b: Builder, x: Variable, name: str, parameters: Sequence[float]) -> Variable:
    """Apply the named activation that onnxruntime's optimiser has fused into a Conv or Gemm; none for an empty name."""
    fused: dict[str, tuple[Callable[..., Variable], tuple[str, ...]]] = {
        "Relu": (relu, ()),
        "Sigmoid": (sigmoid, ()),
        "Tanh": (tanh, ()),
        "Elu": (elu, ("alpha",)),
        "LeakyRelu": (leaky_relu, ("alpha",)),
        "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
        "HardSwish": (hard_swish, ()),
        "Clip": (clip, ("min", "max")),
    }
    if not name:
        return x
    choose("activation", name, *fused)
    function, names = fused[name]
    return function(b, x, **dict(zip(names, parameters, strict=False)))
