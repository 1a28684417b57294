"""Marks in an ONNX graph for the places where nnU-Net rounds to float16 and the graph does not.

A mark is an Identity node whose doc string counts the roundings. It lowers to a `Rounded` layer, from which the engine
derives a slack for each voxel. A mark can only widen a slack, so one in a stranger's file does no harm.
"""

import json
from collections.abc import Sequence

import numpy as np
import onnx

from onnx_ops.errors import Refusal
from onnx_ops.layers import Rounded, Shape
from onnx_ops.proto.assembly import Assembly

MARK = "unet_star.float16 "
AFTER_BLENDING = 3  # the division by the weights' sum, that by the number of folds, and the cast after resampling


def weighted_term(
    graph: Assembly,
    folds: Sequence[str],
    weight: str,
    starts: Sequence[Sequence[int]],
    corner: Sequence[int],
    window: Sequence[int],
    heaviest: float,
) -> str:
    """One window's term of nnU-Net's blend: `weight` times the mean of the logits of the `folds`, with its marks.

    The window lies at `corner`, among those at all `starts` along each axis. `heaviest` is the largest sum of weights.

    For each fold, nnU-Net adds the weighted windows in turn into a float16 volume, the last axis fastest. So at each
    voxel a window's logit is rounded once as it is added, and once for each later window that covers the voxel. It is
    then rounded in the sum over the folds, and in `AFTER_BLENDING` more steps. Each of those steps may also underflow.
    So may each addition of a window, before the division by weights that at the corners are themselves the least
    float16. That error does not scale with the weight, so its mark comes after the weighting.
    """
    (later_z, _), (later_y, all_y), (later_x, all_x) = map(_covering, starts, corner, window)
    common = len(folds) - 1 + AFTER_BLENDING
    roundings = [[later_z, all_y, all_x], [[1], later_y, all_x], [[1], [1], later_x], [[1 + common], [1], [1]]]
    most = float(_layer(roundings, 0, 1).counts().max())
    growth = (1 + float(np.finfo(np.float16).eps)) ** most  # of an early error, by the roundings after it
    logits = [_marked(graph, fold, roundings, common * growth, max(heaviest, len(folds))) for fold in folds]
    return _marked(graph, graph.node("Mul", graph.mean(logits), weight), [], growth, 0)


def _covering(starts: Sequence[int], corner: int, length: int) -> tuple[list[int], list[int]]:
    """For each voxel of one window along one axis: how many later windows cover it, and how many in all."""
    offsets = corner + np.arange(length)[:, None] - np.array(starts)
    covers = (offsets >= 0) & (offsets < length)
    return covers[:, np.greater(starts, corner)].sum(1).tolist(), covers.sum(1).tolist()


def _marked(graph: Assembly, x: str, roundings: list[list[list[int]]], underflows: float, stretch: float) -> str:
    counts = {"roundings": roundings, "underflows": underflows, "stretch": stretch}
    return graph.node("Identity", x, doc_string=MARK + json.dumps(counts, separators=(",", ":")))  # type: ignore[arg-type]


def is_mark(node: onnx.NodeProto) -> bool:
    """Whether the node is a mark of rounding to float16."""
    return node.op_type == "Identity" and node.doc_string.startswith(MARK)


def read_mark(node: onnx.NodeProto, shape: Shape) -> Rounded:
    """The layer that a mark on a tensor of this shape stands for."""
    try:
        layer = _layer(**json.loads(node.doc_string.removeprefix(MARK)))
    except RecursionError:
        raise Refusal("its float16 mark is nested too deeply") from None
    factors = [pair for term in layer.roundings for pair in zip(term, shape[1:], strict=True)]
    fits = all(factor.shape in ((1,), (length,)) and (factor >= 0).all() for factor, length in factors)
    if not (fits and layer.underflows >= 0 and layer.stretch >= 0):
        raise Refusal("its float16 mark does not fit its tensor")
    return layer


def _layer(roundings: list[list[list[int]]], underflows: float, stretch: float) -> Rounded:
    terms = tuple(tuple(np.array(factor, np.float64) for factor in term) for term in roundings)
    return Rounded(terms, float(underflows), float(stretch))
