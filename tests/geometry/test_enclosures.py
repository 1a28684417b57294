"""Every enclosure holds dense samples of its box. The images are noise, so every cell and every border has a kink."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import interpolate, optimize

from specs import perturb
from specs.geometry import CONSTRAINTS, motion, moved_set, shading, source_paths
from specs.geometry.mesh import Mesh
from specs.input_set import Fields, Voxels

FLAT, COLOUR, VOLUME = (1, 1, 7, 8), (3, 1, 5, 4), (1, 4, 5, 4)
BRIGHTNESS, BEAM = "brightness contrast=30 offset=0.2", "beam-hardening low=-0.2 high=0.5"
MESHED = {  # every parameter takes knots
    "rotation": (FLAT, ["rotation degrees=40"]),
    "full turn": (FLAT, ["rotation degrees=200"]),
    "translation": (COLOUR, ["translation pixels=2.5,1"]),
    "far translation": (FLAT, ["translation pixels=90,0"]),
    "two translations": (FLAT, ["translation pixels=1,0", "translation pixels=0.7,0"]),
    "scale": (FLAT, ["scale percent=70 fill=0.4"]),
    "shear": (COLOUR, ["shear percent=40"]),
    "brightness": (COLOUR, [BRIGHTNESS]),
    "chain": (FLAT, ["shear percent=5", "rotation degrees=8", "scale percent=6", BRIGHTNESS]),
    "brightness between": (FLAT, ["rotation degrees=10", BRIGHTNESS, "scale percent=10"]),
    "one channel": (COLOUR, ["scale percent=9", "rotation degrees=20 channel=1", BRIGHTNESS + " channel=2"]),
    "3D rotations": (VOLUME, ["rotation degrees=15 axis=x", "rotation degrees=9 axis=y", "translation pixels=0,0,1"]),
    "3D translation": (VOLUME, ["translation pixels=0.5,1.5,0.25", BEAM]),
    "beam hardening first": (VOLUME, [BEAM, "rotation degrees=6 axis=z", BRIGHTNESS]),
    "3D channel": ((2, 3, 4, 4), ["rotation degrees=9 axis=z", "brightness contrast=90 offset=0 channel=0"]),
    "nothing": (FLAT, ["rotation degrees=0", "brightness contrast=0 offset=0"]),
}
CASES = MESHED | {
    "noise after": (FLAT, ["rotation degrees=10", "noise eps=0.05"]),
    "noise before": (FLAT, ["noise eps=0.05", "rotation degrees=10"]),
    "noise, clipped": (FLAT, ["noise eps=0.1", BRIGHTNESS]),
    "patches": (
        VOLUME,
        ["patch corner=0,1,1 size=2 low=0 high=2", "scale percent=9", "darkening threshold=0.9 eps=0.5", BRIGHTNESS],
    ),
}


def boxes(case, widths=(1, 0.3, 0.02, 0)):
    """The case's set, with boxes at random and boxes that touch the identity."""
    random, (shape, texts) = np.random.default_rng(7), CASES[case]
    images = perturb(random.uniform(-0.2, 1.2, shape).clip(0, 1), texts, (1.5, 1, 0.8))
    for width in widths:
        low = random.random(images.parameters) * (1 - width)
        yield images, low, low + width
    yield images, np.full(images.parameters, 0.5), np.full(images.parameters, 0.6)


def samples(low, high, count):
    """Points inside the box, on its faces and at its corners, scaled to [-1, 1] and not."""
    scaled = np.random.default_rng(3).uniform(-1.3, 1.3, (count, len(low))).clip(-1, 1)
    return scaled, (low + (scaled + 1) / 2 * (high - low)).clip(low, high)


def generators(enclosure):
    columns = []
    for term in enclosure.terms:
        if isinstance(term, Fields):
            columns.append(term.values.reshape(len(term.values), -1))
        else:
            columns.append(np.eye(enclosure.anchor.size)[term.index] * term.radius[:, None])
    return np.concatenate(columns).T


def distance(enclosure, parameters, image):
    """How far the image is from the enclosure when the parameters are given and the error variables are free."""
    basis, wanted = generators(enclosure), (image - enclosure.anchor).ravel()
    rows, limit = [basis, -basis], [wanted, -wanted]
    if enclosure.matrix is not None:
        rows, limit = [*rows, enclosure.matrix.toarray()], [*limit, enclosure.limit]
    rows = np.concatenate(rows)
    bounds = [(p, p) for p in parameters] + [(-1, 1)] * (basis.shape[1] - len(parameters)) + [(0, None)]
    cost = np.eye(len(bounds))[-1]
    return optimize.linprog(cost, np.c_[rows, -np.ones(len(rows))], np.concatenate(limit), bounds=bounds).fun


def mesh_violation(case, effort):
    worst = 0
    for images, low, high in boxes(case):
        mesh, (_, points) = images.mesh(low, high, effort), samples(low, high, 150)
        grid = mesh.values.reshape(*map(len, mesh.knots), -1)
        live = [len(knots) > 1 for knots in mesh.knots]
        if any(live):
            knots = [knots for knots in mesh.knots if len(knots) > 1]
            grid = interpolate.interpn(knots, grid.squeeze(), points[:, live])
        error = np.array([images.realise(point).ravel() for point in points]) - grid.reshape(-1, images.image.size)
        spread = mesh.spread()
        worst = max(worst, (error - (mesh.above + spread).ravel()).max(), ((mesh.below - spread).ravel() - error).max())
    return worst


def joint_violation(case):
    return max(
        distance(enclosure, scaled, images.realise(point))
        for images, low, high in boxes(case, (1, 0.1, 0))
        for enclosure in [images.enclose(low, high)]
        for scaled, point in zip(*samples(low, high, 5), strict=True)
    )


def plane_violation(case, constraints):
    """Here a point fixes its error variables, so the rows are tried on their true values."""
    worst = 0
    for images, low, high in boxes(case, (1, 0.1, 0)):
        enclosure, (scaled, points) = images.with_constraints(constraints, 4).enclose(low, high), samples(low, high, 80)
        moves, errors = np.split(generators(enclosure), [images.parameters], axis=1)
        rest = np.array([(images.realise(point) - enclosure.anchor).ravel() for point in points]) - scaled @ moves.T
        worst = max(worst, (abs(rest) - errors.sum(1)).max())
        if enclosure.matrix is not None:
            variables = np.c_[scaled, rest @ errors / (errors**2).sum(0)]
            worst = max(worst, (variables @ enclosure.matrix.T - enclosure.limit).max())
    return worst


@pytest.fixture(autouse=True)
def coarse_meshes(monkeypatch):
    """Few nodes leave more to the proved error, which is what these tests are about."""
    monkeypatch.setattr(moved_set, "JOINT_EFFORT", (4000, 5))
    monkeypatch.setattr(moved_set, "PLANE_EFFORT", (8000, 12))


@pytest.fixture(params=["errors by voxel", "shared errors"])
def either_kind_of_error(request, monkeypatch):
    monkeypatch.setattr(motion, "SHARED_COST", 0 if request.param == "shared errors" else np.inf)


@pytest.mark.parametrize("effort", [(0, 1), (20_000, 8)])
@pytest.mark.parametrize("case", MESHED)
def test_a_mesh_is_within_its_error_of_every_image(case, effort, either_kind_of_error):
    assert mesh_violation(case, effort) < 1e-10


@pytest.mark.parametrize("case", CASES)
def test_joint_holds_every_image(case, either_kind_of_error):
    assert joint_violation(case) < 1e-7


@pytest.mark.parametrize("constraints", CONSTRAINTS[:3])
@pytest.mark.parametrize("case", CASES)
def test_planes_and_rows_hold_every_image(case, constraints):
    assert plane_violation(case, constraints) < 1e-9


def test_the_tests_see_an_error_bound_that_is_too_small(monkeypatch):
    errors = source_paths.SourcePaths.voxel_errors
    monkeypatch.setattr(
        source_paths.SourcePaths, "voxel_errors", lambda *arguments: [0.5 * e for e in errors(*arguments)]
    )
    assert mesh_violation("scale", (20_000, 8)) > 1e-5


def test_the_tests_see_planes_that_were_only_sampled(monkeypatch):
    mesh = moved_set.MovedSet.mesh
    monkeypatch.setattr(
        moved_set.MovedSet, "mesh", lambda *arguments: mesh(*arguments).scale_deviations(np.zeros(FLAT))
    )
    assert plane_violation("rotation", "decomposition") > 1e-3
    assert joint_violation("rotation") > 1e-3


def test_the_tests_see_shared_errors_that_are_missing(monkeypatch):
    errors = source_paths.SourcePaths.shared_errors
    monkeypatch.setattr(motion, "SHARED_COST", 0)
    monkeypatch.setattr(source_paths.SourcePaths, "shared_errors", lambda *arguments: 0 * errors(*arguments))
    assert mesh_violation("rotation", (0, 1)) > 1e-5


def test_the_tests_see_clipping_that_is_taken_for_linear(monkeypatch):
    monkeypatch.setattr(shading, "_chord_gap", lambda grid: 0)
    assert mesh_violation("brightness", (0, 1)) > 1e-3


def test_the_tests_see_noise_that_is_lost_in_a_motion(monkeypatch):
    monkeypatch.setattr(Mesh, "absorb", lambda mesh, where: replace(mesh.scale_deviations(~where)))
    assert joint_violation("noise before") > 1e-3


def test_rows_cut_more_with_each_kind_of_sum(monkeypatch):
    monkeypatch.undo()
    image = np.outer(np.hanning(12), np.hanning(12)).round(1)[None, None]
    direction, box = np.random.default_rng(0).standard_normal(image.size), (np.array([0.6]), np.array([0.9]))
    images = perturb(image, ["rotation degrees=30"])
    lowest = {}
    for constraints in CONSTRAINTS:
        e = images.with_constraints(constraints, 12).enclose(*box)
        lowest[constraints] = direction @ e.anchor.ravel()
        lowest[constraints] += optimize.linprog(direction @ generators(e), e.matrix, e.limit, bounds=(-1, 1)).fun
    truth = min(direction @ images.realise(point).ravel() for point in np.linspace(*box, 200))
    gap = {constraints: truth - bound for constraints, bound in lowest.items()}
    assert 0 < gap["joint"] < gap["pixel"] / 2
    assert 0 < gap["decomposition"] < gap["neighbours"] < 0.95 * gap["pixel"]


@pytest.mark.parametrize("text", ["rotation degrees=1 axis=z", "translation pixels=0,0.25,0.25"])
@pytest.mark.parametrize("size", [23, 24])
def test_a_volume_that_stays_in_its_cells_needs_no_variable_for_each_voxel(text, size, monkeypatch):
    monkeypatch.undo()
    images = perturb(255 * np.random.default_rng(0).random((1, size, size, size)), [text])
    terms = images.enclose(np.full(images.parameters, 0.5), np.ones(images.parameters)).terms
    assert not any(isinstance(term, Voxels) for term in terms)
    assert sum(len(term.values) for term in terms) < 16
