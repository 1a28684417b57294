"""From the closed contours of one structure in one plane to its pixels."""

import numpy as np

_ON_PATH = 1e-6  # pixels
_TRACED = 0.02  # pixels: how far the decimals in a file may move a vertex that was put on a pixel's centre
_NESTED = 0.9  # the share of a contour's pixels that lie inside the others, if it is a hole


def filled(contours: list[np.ndarray], shape: tuple[int, int], is_xor: bool) -> np.ndarray:
    """The pixels whose centres lie inside `[vertex, (y, x)]` contours, or on one, as DICOM PS3.3 C.8.8.6.3 has it.

    A contour inside another is a hole, and one inside a hole an island. Contours that only overlap are united, unless
    the file says `is_xor`.
    """
    contours = [np.rint(one) if np.abs(one - np.rint(one)).max() < _TRACED else one for one in contours]
    found = np.zeros(shape, bool)
    areas = [_inside(one, shape) for one in contours]
    if not is_xor:
        areas = sorted({area.tobytes(): area for area in areas}.values(), key=len, reverse=True)
    for area in areas:
        is_hole = len(area) > 0 and found.flat[area].mean() >= _NESTED
        found.flat[area] = ~found.flat[area] if is_xor else not is_hole
    for contour in contours:
        found.flat[_on_path(contour, shape)] = True
    return found


def _crossings(contour: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The row and the x of each place where an edge meets the centres of a row. An edge has its lower end alone."""
    start = contour
    end = np.roll(contour, -1, 0)
    first = np.ceil(np.minimum(start[:, 0], end[:, 0])).clip(0, rows).astype(int)
    counts = np.ceil(np.maximum(start[:, 0], end[:, 0])).clip(0, rows).astype(int) - first
    edge = np.repeat(np.arange(len(contour)), counts)
    row = first[edge] + np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
    along = (end - start)[edge]
    return row, start[edge, 1] + (row - start[edge, 0]) * along[:, 1] / along[:, 0]


def _inside(contour: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The flat indices of the pixels with an odd number of crossings to their left."""
    row, x = _crossings(contour, shape[0])
    ends = np.sort(row * shape[1] + np.ceil(x).clip(0, shape[1]).astype(int))
    lengths = ends[1::2] - ends[::2]
    return np.arange(lengths.sum()) + np.repeat(ends[::2] - (np.cumsum(lengths) - lengths), lengths)


def _on_path(contour: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The flat indices of the pixels whose centres lie on the contour."""
    across_rows = np.column_stack(_crossings(contour, shape[0]))
    across_columns = np.column_stack(_crossings(contour[:, ::-1], shape[1])[::-1])
    points = np.concatenate([contour, across_rows, across_columns])
    pixels = np.rint(points)
    is_met = ((np.abs(points - pixels) < _ON_PATH) & (pixels >= 0) & (pixels < shape)).all(1)
    return (pixels[is_met] @ [shape[1], 1]).astype(int)
