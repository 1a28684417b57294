"""The `joint` enclosure: what the parameters leave unexplained is shared between the voxels too."""

import numpy as np

from specs.geometry.mesh import Mesh
from specs.input_set import Enclosure

RANK = 32  # the most shared variables for the remainder


def least_squares(places: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The least-squares slopes `[parameters, columns]` of `values`, `[nodes, columns]`, over a grid of `places`.

    A grid's axes are orthogonal, so each slope is fitted by itself.
    """
    centred = places - places.mean(0)
    return (centred / np.maximum((centred**2).sum(0), 1)).T @ values


def joint_enclosure(mesh: Mesh) -> Enclosure:
    """Enclose a mesh by a generator for each parameter, one for each principal component of the residual, and a box.

    The components take in the products of the parameters and the kinks that many voxels share. Any components would be
    sound: each variable's range and each voxel's remainder are measured at every node, and `Mesh` says why that is
    enough.
    """
    values = mesh.values.reshape(len(mesh.values), -1)
    places = mesh.places()
    tolerance = mesh.tolerance()
    anchor = values.mean(0)
    slopes = least_squares(places, values)
    anchor -= places.mean(0) @ slopes
    rest = values - anchor
    rest -= places @ slopes
    weights, fields = _components(rest)
    half, middle = np.ptp(weights, axis=0) / 2, (weights.max(0) + weights.min(0)) / 2
    kept = half * abs(fields).max(1) > tolerance / RANK
    rest -= weights[:, kept] @ fields[kept]
    errors = mesh.shared.reshape(len(mesh.shared), values.shape[1])
    slight = abs(errors).max(1) * len(errors) <= tolerance / 2
    least, most = rest.min(0) + mesh.below.ravel(), rest.max(0) + mesh.above.ravel()
    radius = (most - least) / 2 + abs(errors[slight]).sum(0)
    return mesh.enclosure(
        anchor + middle[kept] @ fields[kept] + (most + least) / 2,
        slopes,
        np.concatenate([half[kept, None] * fields[kept], errors[~slight]]),
        radius * (radius > tolerance),
    )


def _components(rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A low-rank factorisation of `rest` by randomised PCA: `[nodes, components]` and `[components, voxels]`."""
    basis = np.eye(len(rest))
    if len(rest) > RANK:
        probes = rest.T @ np.random.default_rng(0).standard_normal((len(rest), RANK))
        sketch = rest @ probes
        # A plain background has many voxels with one error curve. With that curve in the basis, none needs its own
        # variable.
        _, first, counts = np.unique(probes[:, 0].astype(np.float32), return_index=True, return_counts=True)
        sketch[:, 0] = rest[:, first[counts.argmax()]]
        basis = np.linalg.qr(sketch)[0]
    reduced = basis.T @ rest
    turn = np.linalg.eigh(reduced @ reduced.T)[1][:, ::-1]
    return basis @ turn, turn.T @ reduced
