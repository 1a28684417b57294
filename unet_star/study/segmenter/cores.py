"""Parallel work on one input, while no other input is running."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")
ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]


class Cores:
    """Shares `count` cores among inputs: one that runs alone uses them all, and otherwise each keeps to its thread.

    Results never depend on the number of threads.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._running: list[int] = []  # the threads that run an input; a list's append and remove need no lock

    @contextmanager
    def mapping(self) -> Iterator[ParallelMap]:
        """Yield a `map` for one input's work, which runs in parallel while no other input is running."""
        self._running.append(threading.get_ident())
        try:
            with ThreadPoolExecutor(self.count) as threads:
                yield lambda function, items: self._mapped(threads, function, list(items))
        finally:
            self._running.remove(threading.get_ident())

    def _mapped(
        self, threads: ThreadPoolExecutor, function: Callable[[Any], Result], items: list[Any]
    ) -> Iterator[Result]:
        """Yield `function(item)` for each item in order, in parallel if the cores are idle, with few results held at a
        time."""
        started: deque[Future[Result]] = deque()
        for item in items:
            is_shared = self.count > 1 and len(items) > 1 and len(set(self._running)) == 1
            if is_shared:
                started.append(threads.submit(function, item))
            while len(started) > (self.count if is_shared else 0):
                yield started.popleft().result()
            if not is_shared:
                yield function(item)
        while started:
            yield started.popleft().result()
