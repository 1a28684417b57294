"""What the transformers of one pass through a graph share."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from torch import Tensor

from onnx_ops.graph import INPUT, Graph
from unet_star.errors import NoEnclosure
from unet_star.options import Options
from unet_star.star.focus import Focus
from unet_star.star.generators import kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.chunks import Chunk, Ledger
from unet_star.star.linear_maps import window_size
from unet_star.star.passes import box_gains
from unet_star.star.predicate import Predicate, Rows
from unet_star.star.tensor_star import TensorStar

Tighten = Callable[[Predicate, Rows], tuple[Tensor, Tensor]]  # bounds on each row, from the predicate

CHUNK_BYTES = {"cpu": 24e6, "cuda": 1e9}  # on a CPU, what the allocator reuses and the last cache holds
MOST_CHUNKS = 50_000
MOST_RECOMPUTED = 20_000  # generators
ERROR_VARIABLES = 1024  # for one layer
TOLERANCE = 4e-6  # of the output's size: what one layer's remainder may add to it
OVERFLOW = "values may overflow in this set: narrow the perturbation, or check the image's units"
TOO_WIDE = "the set is too wide for one star: narrow the perturbation, or raise --memory and --timeout"


@dataclass(eq=False)
class Walk:
    graph: Graph
    anchor: Tensor  # of the input
    options: Options
    memory: float  # bytes for blocks and predicate
    tighten: Tighten | None = None
    on_relu: Callable[[int, TensorStar], None] | None = None  # sees each ReLU's node and input
    most_variables: float = math.inf
    ceiling: float = math.inf  # the model's own arithmetic overflows here
    focus: dict[int, Focus] = field(default_factory=dict)  # by tensor; outside it a star's entries mean nothing
    on_preview: Callable[[TensorStar], Focus | None] | None = None  # the outputs still wanted; None ends the walk
    is_preview: bool = False  # crossings get no variables
    generators: int = 0  # of the last star that was measured, previews aside
    tensor: int = INPUT  # the one being made

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(self.memory)

    @cached_property
    def readers(self) -> Counter[int]:
        return Counter(tensor for node in self.graph.nodes for tensor in node.inputs)

    @cached_property
    def gains(self) -> dict[int, float]:
        return box_gains(self.graph, self.anchor)

    def magnitudes(self, star: TensorStar) -> Tensor:
        """`|anchor|`, once the star is known to be finite."""
        magnitudes, self.generators = star.anchor.abs(), star.generator_count
        if not magnitudes.max() + star.radius.max() < self.ceiling:
            raise NoEnclosure(OVERFLOW)
        return magnitudes

    def rows_that_fit(self, star: TensorStar) -> int:
        """How many rows over the present variables may be read; the predicate gets a part of the memory."""
        taken = sum(block.inputs.weights.nbytes for block in star.predicate.crossings)
        self.ledger.budget = self.memory - 2 * taken
        if star.predicate.variables > MOST_RECOMPUTED and not all(chunk.is_kept for chunk in star.chunks.values()):
            return 0  # reading rows would compute every block a second time
        return int(max(self.memory / 4 - taken, 0) / (star.dtype.itemsize * max(star.predicate.variables, 1)))

    def born(self, block: Block) -> dict[int, Chunk]:
        """Chunks of new generators, each small enough for the widest layer to come."""
        if self.options.method == "paper":
            return self._chunks(block.variables, block.shape[1:], block.values, lambda part: _dense(block.take(part)))
        return self._chunks(block.variables, block.size, block.values, block.take)

    def born_from(self, variables: np.ndarray, star: TensorStar, make: Callable[[slice], Block]) -> dict[int, Chunk]:
        """The same for generators that may be dense, and so are made only when needed."""
        return self._chunks(variables, star.shape[1:], star.anchor.new_zeros((), dtype=star.dtype), make)

    def worth_variables(self, errors: Tensor) -> Tensor:
        """Of some errors, each given as its mean over the tensor, those that would grow too much in the remainder."""
        largest, order = errors.topk(min(ERROR_VARIABLES, len(errors)))
        left = errors.sum() - largest.cumsum(0) + largest  # if this one and all after it stay
        matters = (left * self.gains[self.tensor] > TOLERANCE) & (largest * 4 * ERROR_VARIABLES > left)
        return order[matters].sort().values

    def with_errors(self, star: TensorStar, error: Tensor) -> TensorStar:
        """Let each entry stray by `error` more."""
        flat = error.flatten().clone()
        neurons = self.worth_variables(flat / len(flat))
        variables = star.predicate.add_free(len(neurons))
        block = Block.points(variables, neurons.numpy(force=True), flat[neurons].to(star.dtype), star.shape)
        flat[neurons] = 0
        remainder = plus(star.remainder, flat.view(star.shape) if flat.any() else None)
        return replace(star, chunks=star.chunks | self.born(block), remainder=remainder)

    def _chunks(
        self, variables: np.ndarray, size: tuple[int, ...], like: Tensor, make: Callable[[slice], Block]
    ) -> dict[int, Chunk]:
        if not len(variables):
            return {}
        peak = self._peak(size) * like.element_size()
        step = max(int(min(CHUNK_BYTES[like.device.type], self.memory / 16) // peak), 1)
        if variables[-1] >= self.most_variables or len(variables) > step * MOST_CHUNKS:
            raise NoEnclosure(TOO_WIDE)

        def chunk(part: slice) -> Chunk:
            return Chunk(lambda _: make(part), self.ledger)

        return {int(variables[start]): chunk(slice(start, start + step)) for start in range(0, len(variables), step)}

    def _peak(self, size: tuple[int, ...]) -> int:
        """About the most entries that one generator, born now in a window of `size`, will ever have."""
        sizes = {self.tensor: size}
        for index, node in enumerate(self.graph.nodes):
            if index > self.tensor and (reached := [sizes[t] for t in node.inputs if t in sizes]):
                joint = tuple(map(max, zip(*reached, strict=True)))
                sizes[index] = window_size(node, joint, self.graph.shape(node.inputs[0]))
        return max(self.graph.shape(tensor)[0] * math.prod(size) for tensor, size in sizes.items())


def plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The sum of two remainders."""
    return second if first is None else first if second is None else first + second


def scaled(star: TensorStar, slope: Tensor, anchor: Tensor) -> TensorStar:
    """The star's deviations times `slope`, around a new anchor."""
    factor = slope.to(star.dtype).contiguous()
    chunks = {key: chunk.then(lambda block: block.scaled(factor)) for key, chunk in star.chunks.items()}
    remainder = None if star.remainder is None else star.remainder * slope.abs()
    return replace(star, anchor=anchor, chunks=chunks, remainder=remainder)


def _dense(block: Block) -> Block:
    return Block.whole(kernels.dense(block), block.variables)
