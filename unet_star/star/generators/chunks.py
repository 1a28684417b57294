"""Blocks on demand: kept while memory lasts, and otherwise recomputed from the nearest layer that was kept."""

from collections.abc import Callable

from unet_star.star.generators.block import Block

Memo = dict["Chunk", Block]


class Cache:
    """Counts the bytes of the blocks that are kept in memory, against a budget."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.used = 0

    def admits(self, size: int, replaces: int) -> bool:
        # The last fifth is for blocks that free as much as they take, so that a full cache still moves forward.
        return self.used + size <= self.budget * (1.0 if size <= replaces else 0.8)


class Chunk:
    """A block of generators, or a recipe that computes it on demand.

    Once the block is kept the recipe is dropped, which frees the layers before it.
    """

    def __init__(
        self, make: Callable[[Memo], Block], cache: Cache, fresh: bool = False, parent: "Chunk | None" = None
    ) -> None:
        self.reread = False  # more than one reader will ask for the block
        self._source: Callable[[Memo], Block] | Block = make
        self._cache = cache
        self._fresh = fresh  # the recipe allocates its result
        self._bytes = 0
        self._upstream_bytes: int = (parent._bytes or parent._upstream_bytes) if parent else 0

    def __del__(self) -> None:
        self._cache.used -= self._bytes

    @property
    def disposable(self) -> bool:
        """Whether the caller of `get` may overwrite what it gets."""
        return self._fresh and not self.reread

    @property
    def is_kept(self) -> bool:
        return isinstance(self._source, Block)

    def then(self, rule: Callable[[Block], Block], fresh: bool = False) -> "Chunk":
        return Chunk(lambda memo: rule(self.get(memo)), self._cache, fresh, self)

    def joined(self, others: list["Chunk"], rule: Callable[..., Block]) -> "Chunk":
        return Chunk(lambda memo: rule(*(chunk.get(memo) for chunk in (self, *others))), self._cache, True, self)

    def get(self, memo: Memo) -> Block:
        """Return the block, computing it if it is not kept.

        `memo` lives for one request, so that branches which fork and join again compute their common part once.
        """
        if isinstance(self._source, Block):
            return self._source
        if self in memo:
            return memo[self]
        block = self._source(memo)
        if self.reread:
            memo[self] = block
            self.offer(block)
        return block

    def offer(self, block: Block) -> None:
        """Keep `block` in place of the recipe, if the cache has room.

        It must hold all this chunk's non-zero generators.
        """
        size = block.values.nbytes
        if self._cache.admits(size - self._bytes, self._upstream_bytes):
            self._cache.used += size - self._bytes
            self._source, self._bytes = block, size
