"""Steps that depend on a statistic of the scan itself."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from unet_star.files.pipelines.held import magnitude, only_exactly
from unet_star.files.pipelines.volume import Volume

LEAST_VARIANCE = 1e-16  # nnU-Net's floor; it only keeps a constant image from giving NaN
EACH_CHANNEL, ALL_CHANNELS = (1, 2, 3), (0, 1, 2, 3)


def z_score(volume: Volume, axes: Sequence[int] = EACH_CHANNEL, mask: np.ndarray | None = None) -> Volume:
    """Zero mean and unit variance, within a mask if there is one; outside it is 0."""
    inside = (
        None if mask is None else volume.build.graph.constant(np.broadcast_to(mask, (1, *volume.shape)), np.float64)
    )
    rule = partial(only_exactly, partial(_z_scores, axes=tuple(axes), mask=mask))
    return volume.after(_z_score_nodes(volume, axes, inside), rule)


def z_score_of_nonzero(volume: Volume, axes: Sequence[int], step: str) -> Volume:
    """The mask jumps where a voxel meets zero, so a proof needs it to stay as it is."""
    graph = volume.build.graph
    if volume.build.for_proof:
        return z_score(volume, axes, volume.hold(f"the voxels that {step} finds to be zero", _is_positive, magnitude))
    is_zero = graph.node("Equal", volume.tensor, graph.constant(0.0))
    inside = graph.node("Cast", graph.node("Not", is_zero), to=TensorProto.DOUBLE)
    rule = partial(only_exactly, partial(_z_scores_of_nonzero, axes=tuple(axes)))
    return volume.after(_z_score_nodes(volume, axes, inside), rule)


def _z_score_nodes(volume: Volume, axes: Sequence[int], inside: str | None) -> str:
    """In float64, since onnxruntime's float32 sum over a whole scan is out by as much as 0.4%.

    With a mask of share p, `(x - masked mean) * mask` has mean 0 and p times the masked variance. So its plain z-score,
    times the root of p, is the masked one, and a proof needs no other layer.
    """
    graph = volume.build.graph
    node, mean = graph.node, partial(graph.reduce, "ReduceMean", axes=[axis + 1 for axis in axes])
    x = node("Cast", volume.tensor, to=TensorProto.DOUBLE)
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
    inside = np.broadcast_to(True if mask is None else mask, values.shape)
    count = inside.sum(axes, keepdims=True).clip(1)
    centred = (values - values.sum(axes, float, keepdims=True, where=inside) / count) * inside
    return centred / np.sqrt(np.square(centred).sum(axes, keepdims=True) / count + LEAST_VARIANCE)


def _z_scores_of_nonzero(values: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return _z_scores(values, axes, values != 0)


def _is_positive(values: np.ndarray) -> np.ndarray:
    return values > 0


def stretched(volume: Volume, percentiles: tuple[float, float], axes: Sequence[int], step: str) -> Volume:
    """With these two of its own percentiles at 0 and 1. A proof follows the extremes, and holds any others."""
    graph = volume.build.graph
    if volume.build.for_proof and percentiles != (0, 100):
        low, high = volume.hold(f"the percentiles that {step} scales by", partial(_ends, percentiles, tuple(axes)))
        return volume.by("Sub", low).by("Div", high - low)
    low, high = (_percentile_node(volume, percentile, axes) for percentile in percentiles)
    tensor = graph.node("Div", graph.node("Sub", volume.tensor, low), graph.node("Sub", high, low))
    return volume.after(tensor, partial(only_exactly, partial(_stretched, percentiles, tuple(axes))))


def _ends(percentiles: tuple[float, float], axes: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    return np.percentile(values, percentiles, axes, keepdims=True)


def _stretched(percentiles: tuple[float, float], axes: tuple[int, ...], values: np.ndarray) -> np.ndarray:
    low, high = _ends(percentiles, axes, values)
    return (values - low) / (high - low)


def _percentile_node(volume: Volume, percentile: float, axes: Sequence[int]) -> str:
    """Between two values in order, as NumPy has it. They are counted from the nearer end."""
    graph, groups = volume.build.graph, 1 if 0 in axes else volume.channels
    if percentile in (0, 100):
        return graph.reduce("ReduceMax" if percentile else "ReduceMin", volume.tensor, [axis + 1 for axis in axes])
    place = min(percentile, 100 - percentile) / 100 * (np.prod(volume.shape) // groups - 1)
    rank, part = int(place), place % 1
    count, rows = graph.constant([rank + 1 + (part > 0)]), graph.reshape(volume.tensor, [groups, -1])
    ordered = graph.node("TopK", rows, count, outputs=2, largest=int(percentile > 50))
    near, far = (graph.node("Gather", ordered, graph.constant([at]), axis=1) for at in (rank, -1))
    value = graph.node("Add", near, graph.node("Mul", graph.node("Sub", far, near), graph.constant(float(part))))
    return graph.reshape(value, [1, groups, 1, 1, 1])


def within_range_of(volume: Volume, source: Volume, axes: Sequence[int], window: tuple[float, float] | None) -> Volume:
    """Clipped to the least and largest value of `source` over some of the file's axes, as in scikit-image.

    If `source` was clipped to a `window` and reaches an end of it, a proof holds that end, which is far cheaper than a
    ReLU for each voxel of the scan.
    """
    graph, tensor, ends = volume.build.graph, volume.tensor, list[float | None]()
    for extreme, end, kind in zip((np.min, np.max), window or (None, None), ("Min", "Max"), strict=True):
        fact = partial(extreme, axis=tuple(axis + 1 for axis in axes))
        if volume.build.for_proof and end is not None and (fact(source.clean) == np.float32(end)).all():
            source.hold("the range to which the cubic resampling is clipped", fact)
            ends.append(end)
        else:
            bound = graph.reduce(f"Reduce{kind}", source.tensor, [axis + 2 for axis in axes])
            tensor = graph.node("Max" if kind == "Min" else "Min", tensor, bound)
            ends.append(None)
    return volume.after(tensor).clipped(*ends) if ends != [None, None] else volume.after(tensor)
