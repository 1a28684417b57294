"""Sliding-window inference, one window at a time, with the clean image's windows kept for the inputs near it."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnxruntime import RunOptions

from onnx_ops.inference.sliding import Place, Windows
from unet_star.files.pipelines import matrices
from unet_star.study.segmenter.cores import ParallelMap
from unet_star.study.segmenter.stack import MOST_IN_MEMORY, ArrayStack, free_disk_bytes
from unet_star.study.segmenter.window_networks import WindowNetwork

MOST_KEPT = 8e9  # the most bytes of the clean image's window outputs that are cached for one set of networks


def kept_bytes(windows: Windows, folds: int, classes: int) -> int:
    """The bytes that the float32 scores of all windows and folds take in the cache."""
    return 4 * folds * classes * len(windows.places) * math.prod(windows.window)


def can_keep(windows: Windows, size: float) -> bool:
    """Whether to cache `size` bytes of the clean image's window outputs. Never for a lone window, which every change
    touches."""
    return len(windows.places) > 1 and (size <= MOST_IN_MEMORY or size <= min(MOST_KEPT, free_disk_bytes() / 4))


def padded_for(windows: Windows, image: np.ndarray) -> np.ndarray:
    after = windows.padded - windows.size - windows.before
    return np.pad(image, [(0, 0), *zip(windows.before, after, strict=True)]) if after.any() else image


def fingerprints(padded: np.ndarray, places: Sequence[Place]) -> list[bytes]:
    """The SHA-256 of each window's voxels. Equal hashes mean equal outputs, since a network sees nothing else."""
    return [hashlib.sha256(np.ascontiguousarray(padded[:, *place]).data).digest() for place in places]


def needed_places(windows: Windows, back: matrices.Matrices | None, wanted: np.ndarray | None) -> Sequence[int]:
    """The indices of the windows that contribute to any `wanted` voxel, after resampling by `back`; at least one."""
    if wanted is None:
        return range(len(windows.places))

    def on_output(axis: int, span: slice) -> slice:
        before = windows.before[axis]
        inside = slice(max(span.start - before, 0), span.stop - before)
        return matrices.support(back[axis][:, inside].T) if back else inside

    needed = [number for number, place in enumerate(windows.places) if wanted[*map(on_output, range(3), place)].any()]
    return needed or [0]


@dataclass(eq=False)
class Blender:
    """Averages networks over sliding windows. Threads may call `blend` at once, except with `is_reference`."""

    networks: Sequence[WindowNetwork]
    _kept: ArrayStack | None = None
    # Each cached output's index in `_kept`, by its network and its window's fingerprint.
    _entries: dict[tuple[int, bytes], int] = field(default_factory=dict)
    _window: tuple[int, ...] = ()  # the size of the cached windows

    def blend(
        self,
        image: np.ndarray,
        windows: Windows,
        needed: Sequence[int],
        parallel_map: ParallelMap,
        switch: RunOptions | None = None,
        is_reference: bool = False,
        side_by_side: bool = False,
    ) -> ArrayStack:
        """The blended scores on the padded volume, one array for each class. They are right where only `needed` windows
        lie.

        A run with `is_reference` caches its windows for later inputs. It also avoids any underflow of the sums, as a
        proof's reference does, so a label that an underflow changes counts as flipped. With `side_by_side`, the threads
        of `parallel_map` may each run a window.
        """
        padded = padded_for(windows, image)
        places = [windows.places[number] for number in needed]
        scale = windows.against_underflow() if is_reference else None
        total = windows.total if scale is None else windows.total * scale
        if is_reference:
            self._kept = None
            self._entries = {}
            self._window = windows.window
        is_known = len(windows.places) > 1 and windows.window == self._window and (is_reference or bool(self._entries))
        prints = fingerprints(padded, places) if is_known else [b""] * len(places)
        mean = None
        for fold, network in enumerate(self.networks):
            entries = [None if is_reference else self._entries.get((fold, one)) for one in prints]
            fresh = [place for place, entry in zip(places, entries, strict=True) if entry is None]
            terms = _terms(network, padded, windows, fresh, parallel_map, switch, side_by_side)
            sums = None
            for number, (place, entry) in enumerate(zip(places, entries, strict=True)):
                term = next(terms) if entry is None or self._kept is None else self._kept[entry]
                sums = sums or ArrayStack(len(term), windows.padded.tolist(), windows.sum_type or term.dtype)
                for channel in range(len(term)):
                    windows.add(sums[channel][place], term[channel] if scale is None else term[channel] * scale[place])
                if is_reference:
                    self._keep(windows, fold, number, prints[number], term)
                del term
            assert sums
            for channel in range(len(sums)):
                windows.divide(sums[channel], total)
                if mean:
                    windows.add(mean[channel], sums[channel])
            mean = mean or sums
        assert mean
        for channel in range(len(mean)) if len(self.networks) > 1 else ():
            windows.divide(mean[channel], len(self.networks))
        return mean

    def _keep(self, windows: Windows, fold: int, number: int, fingerprint: bytes, term: np.ndarray) -> None:
        if fold == number == 0 and can_keep(windows, kept_bytes(windows, len(self.networks), len(term))):
            self._kept = ArrayStack(len(self.networks) * len(windows.places), term.shape, term.dtype)
        if self._kept:
            entry = self._entries[fold, fingerprint] = fold * len(windows.places) + number
            self._kept[entry][:] = term


def _terms(
    network: WindowNetwork,
    padded: np.ndarray,
    windows: Windows,
    places: Sequence[Place],
    parallel_map: ParallelMap,
    switch: RunOptions | None,
    side_by_side: bool,
) -> Iterator[np.ndarray]:
    """Yield each window's scores, averaged over its mirrored copies and multiplied by the blending weights."""
    side_by_side = side_by_side and not network.uses_all_cores((len(padded), *windows.window))
    flips = [tuple(axes + 1) for axes in windows.flips]
    count = max(network.windows_at_once // len(flips), 1)

    def of_group(start: int) -> list[np.ndarray]:
        group = places[start : start + count]
        images = [np.flip(padded[:, *place], axes) for place in group for axes in flips]
        scores = network.run(images, switch, map if side_by_side else parallel_map)
        terms = []
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in group:
                term = next(scores)
                for axes in flips[1:]:
                    term += np.flip(next(scores), axes)
                if len(flips) > 1:
                    term /= len(flips)
                term *= windows.weights.astype(term.dtype, copy=False)
                terms.append(term)
        return terms

    for terms in (parallel_map if side_by_side else map)(of_group, range(0, len(places), count)):
        while terms:
            yield terms.pop(0)
