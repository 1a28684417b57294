"""From blended scores to labels on the scan's grid, slab by slab, so that no class needs a whole volume there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from onnx_ops.inference.black_box import Output
from onnx_ops.inference.sliding import Place
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.labels import Labelling
from unet_star.files.pipelines.networks import one_thread
from unet_star.study.segmenter.cores import Cores
from unet_star.study.segmenter.stack import ArrayStack

SLAB = 2**22  # scores in one slab


@dataclass(eq=False)
class Labelled:
    """A `Segmentation` made from blended scores.

    The scores and `back` have the networks' axis order. The methods return arrays in the file's axis order.
    """

    scores: ArrayStack
    inside: Place  # the box of the scores that lies inside the windows' padding
    back: matrices.Matrices | None  # the resampling to the scan's grid; None if the scores lie on it
    order: Sequence[int]  # for each of the networks' axes, the file's
    labelling: Labelling
    cores: Cores

    def __post_init__(self) -> None:
        self._labels = self._volume(np.min_scalar_type(self.channels - 1).type)
        self._broken = self._volume(bool)

        def fill(rows: slice, output: Output) -> None:
            self._labels.transpose(self.order)[rows] = self._labels_of(output)
            self._broken.transpose(self.order)[rows] = output.broken()

        self._each_slab(fill)

    @property
    def channels(self) -> int:
        painted = [label for _, label in self.labelling.painting]
        return max(painted) + 1 if painted else len(self.scores)

    @property
    def regions(self) -> bool:
        return self.labelling.rule(len(self.scores)) == "regions"

    def labels(self) -> np.ndarray:
        return self._labels

    def broken(self) -> np.ndarray:
        return self._broken

    def margins(self, expected: np.ndarray) -> np.ndarray:
        """Each voxel's margin for its `expected` label. Where masks are painted over each other, its size is the
        distance of the nearest mask from its threshold."""
        margins = self._volume(np.float32)

        def fill(rows: slice, output: Output) -> None:
            own = expected.transpose(self.order)[rows]
            if self.labelling.painting:
                found = np.abs(output.values).min(0) * np.where(self._labels_of(output) == own, 1, -1)
            else:
                found = output.margins(own)
            margins.transpose(self.order)[rows] = found

        self._each_slab(fill)
        return margins

    def _labels_of(self, output: Output) -> np.ndarray:
        if not self.labelling.painting:
            return output.labels()
        labels = np.zeros(output.values.shape[1:], np.uint8)
        for mask, label in self.labelling.painting:
            labels[output.values[mask] > 0] = label
        return labels

    @property
    def _size(self) -> list[int]:
        return [len(matrix) for matrix in self.back] if self.back else [span.stop - span.start for span in self.inside]

    def _volume(self, dtype: type) -> np.ndarray:
        return np.empty(np.take(self._size, np.argsort(self.order)), dtype)

    def _each_slab(self, use: Callable[[slice, Output], None]) -> None:
        regions = self.regions or bool(self.labelling.painting)

        def one(rows: slice) -> None:
            with np.errstate(over="ignore", invalid="ignore"):
                scores = self._slab(rows)
                use(rows, Output(scores, 0.0, regions, scores))

        values = len(self.scores) * int(max(np.prod(self._size), np.prod(self.scores.shape)))
        with self.cores.mapping() as parallel_map:
            list(parallel_map(one, matrices.slabs(self._size[0], values, SLAB)))

    def _slab(self, rows: slice) -> np.ndarray:
        """The scores of some planes on the scan's grid, by the framework's own order of steps, with masks' thresholds
        at 0."""
        labelling = self.labelling
        planes = matrices.support(self.back[0][rows]) if self.back else rows
        precision = np.promote_types(self.scores.dtype, np.float32).type
        parts = [self.scores[channel][self.inside][planes] for channel in range(len(self.scores))]
        scores = np.stack(parts, dtype=precision)
        del parts
        if labelling.activation:
            scores = scipy.special.softmax(scores, 0) if labelling.activation == "Softmax" else _sigmoid(scores)
        back = [self.back[0][rows, planes], *self.back[1:]] if self.back else []
        scores = matrices.applied(back, scores, precision, precision)
        if labelling.in_half:
            scores = _in_half(scores)
        if labelling.late_sigmoid:
            scores = _sigmoid(scores)
        if labelling.cut is not None:
            scores -= precision(labelling.cut)
        if labelling.includes_cut:
            scores[scores == 0] = np.finfo(np.float32).tiny
        for axis, matrix in enumerate(back, 1):
            np.moveaxis(scores, (axis, 0), (0, 3))[~matrix.any(1)] = labelling.outside(len(scores))
        return scores


def _sigmoid(scores: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-scores))


@one_thread()
def _in_half(scores: np.ndarray) -> np.ndarray:
    """The scores rounded to float16 and returned as float32. Torch does it, since NumPy is slow in float16."""
    import torch

    return torch.from_numpy(np.ascontiguousarray(scores)).half().float().numpy()
