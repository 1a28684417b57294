"""The public class, and the user's choices in `reach`."""

from pathlib import Path

import numpy as np
import pytest
import torch

import unet_star
from onnx_ops import load_model
from tests.engine.cases import Case, corners_and_samples, options
from tests.onnx_ops.sketch import Sketch
from unet_star import TensorStar
from unet_star.errors import NoEnclosure
from unet_star.star import reach


def line(*values):
    return np.reshape(values, (1, 1, 1, -1)).astype(float)


def ranges(star, solver=None):
    return np.array([end.flatten().numpy() for end in star.ranges(solver)])


def through(build, star, **choices):
    s = Sketch(1, *star.shape)
    build(s)
    return reach(s.model().function().graph, star, options(**choices).algorithm)


@pytest.fixture
def half_diamond():
    """`(1 + a + b, a - b, 5)` with `a + b <= 0`."""
    return TensorStar.of(line(1, 0, 5), np.array([line(1, 1, 0), line(1, -1, 0)]), np.ones((1, 2)), np.zeros(1))


def test_a_star_gives_back_its_parts(half_diamond):
    assert (half_diamond.shape, half_diamond.generator_count) == ((1, 1, 1, 3), 2)
    assert half_diamond.generators.flatten(1).tolist() == [[1, 1, 0], [1, -1, 0]]
    matrix, limit = half_diamond.predicate.inequalities()
    assert (matrix.toarray().tolist(), limit.tolist()) == ([[1, 1]], [0])


def test_only_a_solvers_ranges_use_the_constraints(half_diamond, solver):
    np.testing.assert_allclose(ranges(half_diamond), [[-1, -2, 5], [3, 2, 5]])
    np.testing.assert_allclose(ranges(half_diamond, solver), [[-1, -2, 5], [1, 2, 5]])


def test_membership(half_diamond, solver):
    inside, outside = [(0, 0.5, 5), (1, 2, 5), (-1, 0, 5)], [(1.001, 0, 5), (0, 1.001, 5), (0, 0, 5.001)]
    assert [half_diamond.contains(line(*point), solver=solver) for point in inside + outside] == [True] * 3 + [
        False
    ] * 3
    assert half_diamond.contains(line(1.001, 0, 5), tolerance=0.002, solver=solver)
    assert not half_diamond.contains(line(np.nan, 0, 5), solver=solver)


def test_a_star_without_generators_is_one_tensor():
    star = through(lambda s: s.Relu("x"), TensorStar.of(line(-1, 2), np.zeros((0, 1, 1, 1, 2))))
    assert ranges(star, "highs").tolist() == [[0, 2], [0, 2]]
    assert star.contains(line(0, 2)) and not star.contains(line(-1, 2))


def test_generators_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="do not fit"):
        TensorStar.of(line(0, 0), line(1, 1, 1)[None])


@pytest.mark.parametrize("relu, least", [("triangle", 0), ("parallelogram", -0.75)])
def test_the_two_shapes_of_relu(relu, least):
    """Of `(x, relu(x))` on `[-1, 3]`. Both share the chord."""
    star = through(lambda s: s.Concat("x", s.Relu("x"), axis=1), TensorStar.of(line(1), line(2)[None]), relu=relu)
    np.testing.assert_allclose(ranges(star, "highs"), [[-1, least], [3, 3]], atol=1e-9)
    assert star.contains([1, 1]) and star.contains([1, 1.5]) and not star.contains([1, 1.51])
    assert [star.contains(point) for point in ([1, 0.9], [-0.5, -0.1])] == [relu == "parallelogram"] * 2


def test_a_stable_relu_gets_no_variable():
    star = through(lambda s: s.Relu("x"), TensorStar.of(line(2, -2, 1), line(1, 1, 1)[None]))
    assert star.generators.flatten(1).tolist() == [[1, 0, 1]]


@pytest.mark.parametrize("concat", ["preserve", "rename"])
def test_renaming_forgets_how_the_branches_relate_but_not_their_constraints(concat):
    start = TensorStar.of(line(0), line(1)[None], np.ones((1, 1)), np.array([0.5]))
    star = through(lambda s: s.Concat(y := s.Relu("x"), s.Relu(s.Add(y, 4.0)), axis=1), start, concat=concat)
    np.testing.assert_allclose(ranges(star, "highs"), [[0, 4], [0.75, 4.75]], atol=1e-9)
    assert star.contains([0.25, 4.25]) and star.contains([0, 4.5]) == (concat == "rename")


@pytest.mark.parametrize("drop, count", [(True, 1), (False, 2)])
def test_a_dropped_generator_keeps_its_constraints(drop, count):
    """`b <= a - 1` holds `b` at or below zero, although only a dead ReLU reads `a`."""
    start = TensorStar.of(line(-5, 5), np.array([line(1, 0), line(0, 1)]), np.array([[-1.0, 1]]), np.array([-1.0]))
    star = through(lambda s: s.Relu("x"), start, drop_zero_generators=drop)
    assert star.generator_count == count
    np.testing.assert_allclose(ranges(star, "highs"), [[0, 4], [0, 5]], atol=1e-9)


def test_reach_leaves_its_input_alone(half_diamond):
    before = half_diamond.generators
    first, second = (through(lambda s: s.Relu(s.Add("x", s.Relu("x"))), half_diamond) for _ in range(2))
    assert torch.equal(half_diamond.generators, before) and torch.equal(first.generators, second.generators)


def test_every_choice_holds_a_unets_outputs_and_the_default_is_tightest():
    case, widths = Case(1, 3, 0.5), []
    points = corners_and_samples(np.random.default_rng(0), 3, 3)
    for choices in ({}, {"relu": "parallelogram"}, {"concat": "rename"}):
        star = reach(
            case.network.graph, TensorStar.of(case.set.image, case.set.generators), options(**choices).algorithm
        )
        assert all(star.contains(case.network.run(case.set.realise((v + 1) / 2)), 1e-5) for v in points)
        widths.append(np.ptp(ranges(star, "highs"), axis=0).sum())
    assert widths[0] < min(widths[1:])


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_star_that_is_not_finite_gets_no_enclosure(value, either_kernels):
    with pytest.raises(NoEnclosure, match="overflow"):
        through(lambda s: s.Relu(s.conv("x", 1, 2)), TensorStar.of(line(0, 0), line(1, value)[None]))


def test_the_public_reach_holds_a_models_scores():
    model, random = Path(unet_star.__file__).parent / "tasks/demo/kidneys.onnx", np.random.default_rng(0)
    anchor, generators = random.uniform(0, 100, (1, 32, 32, 32)), random.normal(0, 0.01, (2, 1, 32, 32, 32))
    lower, upper = (end.numpy() for end in unet_star.reach(model, TensorStar.of(anchor, generators)).ranges())
    scores = load_model(model).segmenter(anchor.shape).segment(anchor + generators[0] - generators[1])[1]
    assert (lower - 1e-3 <= scores).all() and (scores <= upper + 1e-3).all() and (upper - lower).max() < 1
