"""Steps that depend on a statistic of the scan itself."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from onnx_ops.proto.assembly import Assembly
from unet_star.files.pipelines.held import magnitude, only_exactly
from unet_star.files.pipelines.volume import PipelineImage

LEAST_VARIANCE = 1e-16  # nnU-Net's floor; it only keeps a constant image from giving NaN
EACH_CHANNEL, ALL_CHANNELS = (1, 2, 3), (0, 1, 2, 3)


def z_score(volume: PipelineImage, axes: Sequence[int] = EACH_CHANNEL, mask: np.ndarray | None = None) -> PipelineImage:
    """The image normalised to zero mean and unit variance over `axes`; with a mask, within that, and 0 outside it."""
    inside = None if mask is None else np.broadcast_to(mask, volume.shape)
    function = partial(_z_scores, axes=tuple(axes), mask=inside)
    return volume.stepped(function, partial(_z_score_nodes, axes, inside), only_exactly)


def z_score_of_nonzero(volume: PipelineImage, axes: Sequence[int], step: str) -> PipelineImage:
    """The z-score over the nonzero voxels. Their mask jumps where a voxel meets zero, so a proof holds it fixed."""
    return z_score(volume, axes, volume.hold(f"the voxels that {step} finds to be zero", _is_positive, magnitude))


def _z_score_nodes(axes: Sequence[int], mask: np.ndarray | None, graph: Assembly, tensor: str) -> str:
    """Add the ONNX nodes of a z-score. They are in float64, since onnxruntime's float32 sum over a scan is out by up to
    0.4%.

    With a mask of share p, `(x - masked mean) * mask` has mean 0 and p times the masked variance. So its plain z-score,
    times the root of p, is the masked one, and a proof needs no other layer.
    """
    inside = None if mask is None else graph.constant(mask[None], np.float64)
    node = graph.node
    mean = partial(graph.reduce, "ReduceMean", axes=[axis + 1 for axis in axes])
    x = node("Cast", tensor, to=TensorProto.DOUBLE)
    if inside:
        share = node("Max", mean(inside), graph.constant(LEAST_VARIANCE, np.float64))
        x = node("Mul", node("Sub", x, node("Div", mean(node("Mul", x, inside)), share)), inside)
    centred = node("Sub", x, mean(x))
    variance = node("Add", mean(node("Mul", centred, centred)), graph.constant(LEAST_VARIANCE, np.float64))
    scores = node("Div", centred, node("Sqrt", variance))
    return node(
        "Cast", node("Mul", scores, node("Mul", inside, node("Sqrt", share))) if inside else scores, to=graph.kind
    )


def _z_scores(values: np.ndarray, axes: tuple[int, ...], mask: np.ndarray | None) -> np.ndarray:
    """The z-scores of an array over `axes`, within any mask. The sums are in float64, and the volumes stay in
    float32."""
    count = np.prod(np.take(values.shape, axes)) if mask is None else mask.sum(axes, keepdims=True).clip(1)
    mean = values.sum(axes, float, keepdims=True, where=True if mask is None else mask) / count
    centred = values - mean.astype(values.dtype)
    if mask is not None:
        centred *= mask
    centred /= np.sqrt(np.square(centred).sum(axes, float, keepdims=True) / count + LEAST_VARIANCE)
    return centred


def _is_positive(values: np.ndarray) -> np.ndarray:
    return values > 0


def stretched(volume: PipelineImage, percentiles: tuple[float, float], axes: Sequence[int], step: str) -> PipelineImage:
    """The image rescaled so that two of its own percentiles lie at 0 and 1. A proof follows the extremes, and holds
    others fixed."""
    if percentiles != (0, 100):
        low, high = volume.hold(f"the percentiles that {step} scales by", partial(_ends, percentiles, tuple(axes)))
        return volume.by("Sub", low).by("Div", high - low)

    def nodes(graph: Assembly, x: str) -> str:
        low, high = (graph.reduce(kind, x, [axis + 1 for axis in axes]) for kind in ("ReduceMin", "ReduceMax"))
        return graph.node("Div", graph.node("Sub", x, low), graph.node("Sub", high, low))

    return volume.stepped(partial(_stretched, tuple(axes)), nodes, only_exactly)


def _ends(percentiles: tuple[float, float], axes: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    return np.percentile(values, percentiles, axes, keepdims=True)


def _stretched(axes: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    low = values.min(axes, keepdims=True)
    return (values - low) / (values.max(axes, keepdims=True) - low)


def within_range_of(
    volume: PipelineImage, source: PipelineImage, axes: Sequence[int], window: tuple[float, float] | None
) -> PipelineImage:
    """The volume clipped to the least and largest value of `source` over some of the file's axes, as in scikit-image.

    If `source` was clipped to a `window` and reaches an end of it, a proof holds that end, which is far cheaper than a
    ReLU for each voxel of the scan.
    """
    facts = [partial(extreme, axis=tuple(axis + 1 for axis in axes), keepdims=True) for extreme in (np.min, np.max)]
    if not volume.build:
        return volume.after(volume.values.clip(*(fact(source.values) for fact in facts)))
    graph = volume.graph
    tensor = volume.tensor
    ends: list[float | None] = []
    for fact, end, kind in zip(facts, window or (None, None), ("Min", "Max"), strict=True):
        if end is not None and (fact(source.values) == np.float32(end)).all():
            source.hold("the range to which the cubic resampling is clipped", fact)
            ends.append(end)
        else:
            bound = graph.reduce(f"Reduce{kind}", source.tensor, [axis + 2 for axis in axes])
            tensor = graph.node("Max" if kind == "Min" else "Min", tensor, bound)
            ends.append(None)
    return volume.after(tensor).clipped(*ends) if ends != [None, None] else volume.after(tensor)
