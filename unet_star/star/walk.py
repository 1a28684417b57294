"""One pass of a star through a graph: the state that its layers share, and the rule that each of them applies."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from onnx_ops.footprint import footprints, window_size
from onnx_ops.graph import INPUT, Graph, Node
from onnx_ops.layers import Layer, Shape
from unet_star import tuning
from unet_star.errors import NoEnclosure, TooWide
from unet_star.options import Algorithm
from unet_star.star.drift import OVERFLOW
from unet_star.star.focus import Focus
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Cache, Chunk
from unet_star.star.passes import box_gains
from unet_star.star.predicate import Predicate, Rows
from unet_star.star.rules import refuse
from unet_star.star.tensor_star import TensorStar

Tighten = Callable[[Predicate, Rows], tuple[Tensor, Tensor]]  # bounds on each row, from the predicate

TOO_WIDE = "the perturbation is too large for a proof: narrow it, or raise --memory and --timeout"

_peaks: WeakKeyDictionary[Graph, dict[tuple[int, tuple[int, ...]], int]] = WeakKeyDictionary()


@dataclass(eq=False)
class Walk:
    """The settings, memory and focus of one pass of a star through a graph.

    A layer's rule asks it which errors deserve variables, and how to cut new generators into chunks.
    """

    graph: Graph
    anchor: Tensor  # the centre of the input star
    algorithm: Algorithm
    memory: float  # bytes for blocks and predicate
    tighten: Tighten | None = None
    on_relu: Callable[[int, TensorStar], None] | None = None  # sees each ReLU's node and input
    most_variables: float = math.inf
    focus: dict[int, Focus] = field(default_factory=dict)  # by tensor; outside it a star's entries mean nothing
    on_preview: Callable[[TensorStar], Focus | None] | None = None  # the outputs still wanted; None ends the walk
    is_preview: bool = False  # crossings and errors get no variables
    generators: int = 0  # how many the latest measured star had, previews aside
    tensor: int = INPUT  # the index of the tensor that is being computed

    @cached_property
    def cache(self) -> Cache:
        return Cache(self.memory)

    @cached_property
    def readers(self) -> Counter[int]:
        """How many times each tensor is read by a node."""
        return Counter(tensor for node in self.graph.nodes for tensor in node.inputs)

    @cached_property
    def gains(self) -> np.ndarray:
        """The `box_gains` of the graph at the input's anchor."""
        return box_gains(self.graph, self.anchor)

    def magnitudes(self, star: TensorStar) -> Tensor:
        """The absolute values of the star's anchor. It raises `NoEnclosure` if the star overflows or holds NaN."""
        magnitudes = star.anchor.abs()
        self.generators = star.generator_count
        if not (largest := magnitudes.amax() + star.radius.amax()).isfinite():
            raise NoEnclosure(OVERFLOW)
        if star.drift:
            star.drift.check(largest)
        return magnitudes

    def may_cross(self, relu: int, star: TensorStar) -> Tensor:
        """A mask of the neurons in focus that may change sign, since their radius exceeds the anchor's magnitude.

        For the published method, it is all of them that have any radius.
        """
        magnitudes = self.magnitudes(star)
        return self.focused(relu, star.radius > (0 if self.algorithm.is_published else magnitudes))

    def focused(self, tensor: int, values: Tensor) -> Tensor:
        """`values`, set to zero outside that tensor's focus."""
        return values * focus.mask(values.device) if (focus := self.focus.get(tensor)) else values

    def rows_that_fit(self, star: TensorStar) -> int:
        """How many neurons' rows over the present variables fit the predicate's part of the memory.

        It also shrinks the cache of generators by what the predicate holds already.
        """
        taken = sum(block.inputs.weights.nbytes for block in star.predicate.crossings)
        self.cache.budget = self.memory - 2 * taken
        if star.predicate.variables > tuning.MOST_RECOMPUTED and not all(
            chunk.is_kept for chunk in star.chunks.values()
        ):
            return 0  # reading rows would compute every block a second time
        return int(max(self.memory / 4 - taken, 0) / (star.dtype.itemsize * max(star.predicate.variables, 1)))

    def recut(self, chunk: Chunk) -> dict[int, Chunk]:
        """Cut a chunk of the input's generators into chunks that are small enough for the widest layer to come.

        The keys of the result are each chunk's first variable.
        """
        block = chunk.get({})
        return self._born(block.variables, block.size, block.shape, block.values, lambda part: chunk.get({}).take(part))

    def born_on(self, variables: np.ndarray, neurons: np.ndarray, values: Tensor, shape: Shape) -> dict[int, Chunk]:
        """Chunks of new generators, by first variable: one for each of `neurons`, with its entry of `values`."""
        return self._born(
            variables,
            (1, 1, 1),
            shape,
            values,
            lambda part: Block.points(variables[part], neurons[part], values[part], shape),
        )

    def _born(
        self, variables: np.ndarray, size: tuple[int, ...], shape: Shape, like: Tensor, make: Callable[[slice], Block]
    ) -> dict[int, Chunk]:
        if self.algorithm.is_published:
            return self._chunks(variables, shape[1:], like, lambda part: _dense(make(part)))
        return self._chunks(variables, size, like, make)

    def born_from(self, variables: np.ndarray, star: TensorStar, make: Callable[[slice], Block]) -> dict[int, Chunk]:
        """Chunks of new generators, by first variable, that may be dense. `make` computes each only when needed."""
        return self._chunks(variables, star.shape[1:], star.anchor.new_zeros((), dtype=star.dtype), make)

    def worth_variables(self, errors: Tensor) -> Tensor:
        """The sorted indices of the errors that get variables, since in the remainder they would grow too much.

        Each error is given as its mean over the tensor. A preview gives none a variable.
        """
        if self.is_preview:
            return errors.new_zeros(0, dtype=torch.int64)
        largest, order = errors.topk(min(tuning.ERROR_VARIABLES, len(errors)))
        # The total error that stays in the box if this entry and all after it do.
        left = errors.sum() - largest.cumsum(0) + largest
        matters = (left * self.gains[1, self.tensor] > tuning.REMAINDER_SHARE) & (
            largest * 4 * tuning.ERROR_VARIABLES > left
        )
        return order[matters].sort().values

    def without_faint(self, star: TensorStar, sizes: dict[int, float]) -> TensorStar:
        """The star with its faintest chunks of generators moved into the remainder, where that costs little.

        `sizes` has the mean magnitude of each chunk that may be moved. The remainder takes their whole radius, so the
        result encloses the star.
        """
        keys = sorted(sizes, key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[key] for key in keys)
        gain = float(self.gains[0, self.tensor])
        is_faint = (total * gain <= tuning.REMAINDER_SHARE for total in totals)
        if not (faint := {key: star.chunks[key] for key in itertools.compress(keys, is_faint)}):
            return star
        kept = {key: chunk for key, chunk in star.chunks.items() if key not in faint}
        return replace(star, chunks=kept, remainder=replace(star, chunks=faint).radius)

    def with_errors(self, star: TensorStar, error: Tensor) -> TensorStar:
        """The star widened by `error` at each entry. The largest errors get variables, and the rest join the remainder.

        Errors outside the focus are dropped, unless the layer mixes all voxels.
        """
        node = self.graph.nodes[self.tensor]
        is_local = footprints(node, self.graph.shape(node.inputs[0]))
        flat = (self.focused(self.tensor, error) if is_local else error).flatten().clone()
        neurons = self.worth_variables(flat / len(flat))
        variables = star.predicate.add_free(len(neurons))
        born = self.born_on(variables, neurons.numpy(force=True), flat[neurons].to(star.dtype), star.shape)
        flat[neurons] = 0
        remainder = plus(star.remainder, flat.view(star.shape) if flat.any() else None)
        return replace(star, chunks=star.chunks | born, remainder=remainder)

    def _chunks(
        self, variables: np.ndarray, size: tuple[int, ...], like: Tensor, make: Callable[[slice], Block]
    ) -> dict[int, Chunk]:
        """Lazy chunks of generators in windows of `size`, by first variable. Too many raise `TooWide`."""
        if not len(variables):
            return {}
        known = _peaks.setdefault(self.graph, {})
        if (self.tensor, size) not in known:
            known[self.tensor, size] = self._peak(size)
        peak = known[self.tensor, size] * like.element_size()
        step = max(int(min(tuning.CHUNK_BYTES[like.device.type], self.memory / 16) // peak), 1)
        if variables[-1] >= self.most_variables or len(variables) > step * tuning.MOST_CHUNKS:
            raise TooWide(TOO_WIDE)

        def chunk(part: slice) -> Chunk:
            return Chunk(lambda _: make(part), self.cache)

        return {int(variables[start]): chunk(slice(start, start + step)) for start in range(0, len(variables), step)}

    def _peak(self, size: tuple[int, ...]) -> int:
        """About the most entries that a generator will ever have, if it starts now in a window of `size`."""
        return max(
            self.graph.shape(at)[0] * math.prod(n) for at, n in windows_from(self.graph, self.tensor, size).items()
        )


@singledispatch
def transform(layer: Layer, stars: list[TensorStar], node: Node, walk: Walk) -> TensorStar:
    """A star that holds the layer's output for every member of the input stars, with its drift if they have one."""
    refuse(layer)


def windows_from(graph: Graph, tensor: int, size: tuple[int, ...]) -> dict[int, tuple[int, ...]]:
    """The size of a generator's window in each later tensor, if it starts in `tensor` with a window of `size`."""
    sizes = {tensor: size}
    for index, node in enumerate(graph.nodes[tensor + 1 :], tensor + 1):
        if reached := [sizes[source] for source in node.inputs if source in sizes]:
            sizes[index] = window_size(node, tuple(map(max, zip(*reached, strict=True))), graph.shape(node.inputs[0]))
    return sizes


def plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The sum of two remainders, where None is a remainder of zero."""
    return second if first is None else first if second is None else first + second


def scaled(star: TensorStar, slope: Tensor, anchor: Tensor) -> TensorStar:
    """The star with its generators and remainder multiplied elementwise by `slope`, around a new anchor."""
    factor = slope.to(star.dtype).contiguous()
    chunks = {key: chunk.then(lambda block: block.scaled(factor)) for key, chunk in star.chunks.items()}
    remainder = None if star.remainder is None else star.remainder * slope.abs()
    return replace(star, anchor=anchor, chunks=chunks, remainder=remainder)


def mapped(star: TensorStar, rule: Callable[[Tensor], Tensor], anchor: Tensor, remainder: Tensor | None) -> TensorStar:
    """The star with a linear `rule` applied to its generators, and with this anchor and remainder.

    The rule sees the generators as dense tensors `[n, channel, z, y, x]`.
    """

    def push(block: Block) -> Block:
        return Block.whole(rule(kernels.dense(block)), block.variables)

    chunks = {key: chunk.then(push, fresh=True) for key, chunk in star.chunks.items()}
    return replace(star, anchor=anchor, chunks=chunks, remainder=remainder)


def _dense(block: Block) -> Block:
    return Block.whole(kernels.dense(block), block.variables)
