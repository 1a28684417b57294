"""From a network's outputs to scores on the scan's grid, whose label is the one that the pipeline writes."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import numpy as np

from onnx_ops.labelling.outputs import MOST_REGIONS, LabelRule
from unet_star.errors import InputError
from unet_star.files.pipelines.matrices import Matrices, only_selects
from unet_star.files.pipelines.volume import PipelineImage, joined

Activation = Literal["Softmax", "Sigmoid"]
LARGEST_LABEL = 255


@dataclass(frozen=True)
class Labelling:
    """How a pipeline turns its networks' outputs into labels on the scan's grid."""

    activation: Activation | None = None  # applied to the outputs, before they are resampled to the scan's grid
    # If set, each channel is a mask where it exceeds this on the scan's grid; else the largest wins.
    cut: float | None = None
    painting: tuple[tuple[int, int], ...] = ()  # masks and their labels, each painted over those before it
    fills_outside: bool = False  # every mask is set at the scan's voxels that no output covers
    includes_cut: bool = False  # a mask is also set where it equals the cut
    # A Sigmoid follows the resampling, and ties the large scores among which the largest wins.
    late_sigmoid: bool = False
    in_half: bool = False  # the scores are rounded to float16 on the scan's grid

    def rule(self, channels: int) -> LabelRule:
        """The label rule, "largest" or "regions", for a network with this many channels. Refuses what gives no usable
        labels."""
        if self.cut is None and channels == 1:
            raise InputError("the pipeline takes the largest of one channel, which is the same label everywhere")
        if not all(0 <= mask < channels and 0 <= label <= LARGEST_LABEL for mask, label in self.painting):
            raise InputError(f"regions need labels from 0 to {LARGEST_LABEL}, and one of {channels} channels each")
        if self.cut is None or self.painting or channels == 1:
            return "largest"
        if channels > MOST_REGIONS:
            raise InputError(f"the pipeline writes {channels} masks, and at most {MOST_REGIONS} are supported")
        return "regions"

    def outside(self, scores: int) -> np.ndarray:
        """The scores to add outside a crop, so that the label which is written there wins. No proof would decide their
        tie."""
        if self.cut is None and scores > 1:
            return np.eye(scores)[0]
        return np.full(scores, 1.0 if self.fills_outside else -1.0)


def scores_on_scan(outputs: PipelineImage, back: Matrices, labelling: Labelling) -> tuple[PipelineImage, LabelRule]:
    """Add the nodes that take a network's outputs to scores on the scan's grid, and return those with their label rule.

    `back` is by the file's axes. Masks and a lone score have their threshold at 0.
    """
    rule = labelling.rule(outputs.channels)
    outputs = replace(outputs, order=(0, 1, 2))
    cut = labelling.cut
    activation = labelling.activation
    is_pair = cut is None and outputs.channels == 2
    if all(map(only_selects, back)):  # an activation keeps the order, so it then need not be computed
        if activation == "Softmax" and cut is None:
            activation = None
        elif activation == "Sigmoid" and cut is not None:
            activation = None
            cut = logit(cut)
    if labelling.late_sigmoid:
        scores = _activated(outputs.resampled(back), "Sigmoid", is_pair)
    else:
        scores = _activated(outputs, activation, is_pair).resampled(back)
    scores = scores.by("Sub", cut) if cut else scores
    scores = _with_outside(scores, back, labelling.outside(scores.channels))
    return _painted(scores, labelling.painting) if labelling.painting else scores, rule


def logit(probability: float) -> float:
    if not 0 < probability < 1:
        raise InputError(f"a threshold of {probability:g} on a probability gives the same label everywhere")
    return math.log(probability / (1 - probability))


def _activated(outputs: PipelineImage, activation: Activation | None, is_pair: bool) -> PipelineImage:
    """Add the activation's nodes. With `is_pair`, the result is only the difference of the two classes.

    That is enough, since the resampling back is linear. For a Softmax the difference is tanh(logits' difference / 2).
    """
    node = outputs.graph.node
    if activation == "Sigmoid":
        outputs = outputs.after(node("Sigmoid", outputs.tensor))
    elif activation and not is_pair:
        outputs = outputs.after(node("Softmax", outputs.tensor, axis=1))
    if not is_pair:
        return outputs
    margin = outputs.after(node("Sub", outputs.channel(1).tensor, outputs.channel(0).tensor), channels=1)
    return margin.after(node("Tanh", margin.by("Mul", 0.5).tensor)) if activation == "Softmax" else margin


def _with_outside(scores: PipelineImage, back: Matrices, lead: np.ndarray) -> PipelineImage:
    graph = scores.graph
    for axis, matrix in enumerate(back):
        if (outside := ~matrix.any(1)).any():
            shift = np.reshape(lead, (-1, 1, 1, 1)) * outside.reshape(-1, *[1] * (2 - axis)).astype(float)
            scores = scores.after(graph.node("Add", scores.tensor, graph.constant(shift)))
    return scores


def _painted(masks: PipelineImage, painting: tuple[tuple[int, int], ...]) -> PipelineImage:
    """Turn the scores of overlapping masks into a score for each label, of which only one is above 0.

    A mask shows where it is set and no later one is.
    """
    node = masks.graph.node
    shown: dict[int, list[str]] = {}
    uncovered: list[str] = []  # one tensor, which is above 0 where no later mask is set
    for mask, label in reversed(painting):
        score = masks.channel(mask).tensor
        shown.setdefault(label, []).append(node("Min", score, *uncovered))
        uncovered = [node("Min", node("Neg", score), *uncovered)]
    shown.setdefault(0, []).extend(uncovered)
    never = masks.channel(0).by("Mul", 0).by("Sub", 1).tensor if len(shown) <= max(shown) else ""
    best = [reduce(lambda a, b: node("Max", a, b), shown.get(label, [never])) for label in range(max(shown) + 1)]
    return joined([masks.after(tensor, channels=1) for tensor in best])
