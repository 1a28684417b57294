"""The published enclosures: two planes for each pixel (DeepG), and for chosen sums of pixels (Ghosh)."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from specs.geometry.joint import least_squares
from specs.geometry.mesh import Mesh
from specs.input_set import Enclosure, Voxels

# From the pixels that have an error variable and their errors `[nodes, pixels]`, the sums `[sums, pixels]` to bound.
Sums = Callable[[np.ndarray, np.ndarray], sparse.csr_array]
SAMPLES = 96  # nodes that a plane is fitted to
DESCENT = 0.5 * 0.7 ** np.arange(10)  # steps that tilt a plane, as shares of the values' range


def plane_enclosure(mesh: Mesh, sums: Sums | None = None) -> Enclosure:
    """Enclose a mesh with an error variable between parallel planes for each pixel, and further planes as constraints.

    `sums` chooses sums of pixels that get such constraints too.

    Slopes are fitted to a sample of the nodes and may be anything. A plane's offset is its worst case at every node
    plus the mesh's error, so by `Mesh` it holds throughout the box.
    """
    values = mesh.values.reshape(len(mesh.values), -1)
    places = mesh.places()
    tolerance = mesh.tolerance()
    spread = abs(mesh.shared).sum(0)
    below, above = (mesh.below - spread).ravel(), (mesh.above + spread).ravel()
    slopes = least_squares(places, values)
    rest = values - places @ slopes
    least, most = rest.min(0) + below, rest.max(0) + above
    anchor, radius = (most + least) / 2, (most - least) / 2
    (pixels,) = (radius > tolerance).nonzero()
    enclosure = mesh.enclosure(anchor, slopes, slopes[:0], radius * (radius > tolerance))
    if not len(pixels):
        return enclosure

    errors = (rest - anchor)[:, pixels]
    chosen = sparse.vstack([sparse.eye_array(len(pixels)), *([sums(pixels, errors)] if sums else [])], format="csr")
    totals = (chosen @ errors.T).T
    rows = sparse.vstack([chosen, -chosen], format="csr")
    totals = np.concatenate([totals, -totals], 1)
    # As in DeepG, each pixel has an interval too: planes that are level once the anchor's slopes are added back.
    own = np.r_[: len(pixels), chosen.shape[0] : chosen.shape[0] + len(pixels)]
    tilts = np.concatenate([_upper_slopes(places, totals), -slopes[:, pixels], slopes[:, pixels]], 1)
    rows = sparse.vstack([rows, rows[own]], format="csr")
    totals = np.concatenate([totals, totals[:, own]], 1)
    limit = (totals - places @ tilts).max(0) + rows.maximum(0) @ above[pixels] + rows.minimum(0) @ below[pixels]
    matrix = sparse.hstack([sparse.csr_array(-tilts.T) @ _columns(mesh), rows * radius[pixels]], format="csr")
    reach = abs(matrix).sum(1)
    # The other halfspaces nearly hold on the whole box of variables anyway.
    (cuts,) = (limit + tolerance < 0.95 * reach).nonzero()
    matrix = sparse.csr_array(matrix[cuts] / reach[cuts, None])
    return replace(enclosure, matrix=matrix, limit=(limit[cuts] + tolerance) / reach[cuts]) if len(cuts) else enclosure


def neighbour_sums(shape: tuple[int, ...], pixels: np.ndarray, errors: np.ndarray) -> sparse.csr_array:
    """A sparse matrix over `pixels`, with a row for each pixel less its next neighbour along each axis."""
    column = np.full(shape, -1)
    column.flat[pixels] = np.arange(len(pixels))
    lines = [np.moveaxis(column, axis, 0) for axis in (1, 2, 3)]
    pairs = np.concatenate([np.stack([line[:-1].ravel(), line[1:].ravel()], 1) for line in lines])
    near, far = pairs[(pairs >= 0).all(1)].T
    identity = sparse.eye_array(len(pixels), format="csr")
    return identity[near] - identity[far]


def residual_sums(rank: int, pixels: np.ndarray, errors: np.ndarray) -> sparse.csr_array:
    """A sparse matrix over `pixels`, whose rows are each pixel less its prediction from `rank` chosen pixels.

    The prediction comes from an interpolative decomposition of `errors`.
    """
    from scipy.linalg import interpolative, svdvals  # slow to load

    samples = errors[_sample(len(errors), max(SAMPLES, 4 * rank))]
    samples = samples - samples.mean(0)
    strengths = svdvals(samples)
    rank = min(rank, int((strengths > 1e-6 * strengths[0]).sum()))  # beyond that, the weights would be noise
    if not 0 < rank < len(pixels):
        return sparse.csr_array((0, len(pixels)))
    order, weights = interpolative.interp_decomp(samples, rank, rand=False)
    residuals = sparse.hstack([sparse.csr_array(-weights.T), sparse.eye_array(len(pixels) - rank)], format="csr")
    return residuals[:, np.argsort(order)]


def _upper_slopes(places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Slopes for planes above `values`, `[nodes, columns]`, that are low at the box's centre and so fit closely."""
    sample = np.union1d(_sample(len(places), SAMPLES), np.flatnonzero(np.isin(places, (-1, 0, 1)).all(1))[:SAMPLES])
    slopes = least_squares(places, values).T
    places = places[sample]
    values = values[sample].T.copy()
    best = slopes.copy()
    lowest = np.full(len(values), np.inf)
    columns = np.arange(len(values))
    scale = np.ptp(values - slopes @ places.T, axis=1)[:, None] / max(1, np.any(places, 0).sum())
    for step in DESCENT:
        gaps = values - slopes @ places.T
        worst = gaps.argmax(1)
        better = gaps[columns, worst] < lowest
        best[better] = slopes[better]
        lowest[better] = gaps[columns, worst][better]
        slopes = slopes + step * scale * places[worst]
    return best.T


def _sample(count: int, most: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:most]


def _columns(mesh: Mesh) -> sparse.csr_array:
    """The 0/1 matrix `[parameters with knots, parameters]` that places the former among all the mesh's parameters."""
    runs = [np.zeros(len(term.index), bool) if isinstance(term, Voxels) else [True] for term in mesh.parameters]
    with_knots = np.concatenate(runs)
    return sparse.eye_array(len(with_knots), format="csr")[np.flatnonzero(with_knots)]
