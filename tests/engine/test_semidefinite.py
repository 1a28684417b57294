"""Semidefinite programs, against onnxruntime at samples and on a fine grid."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from specs.input_set import Enclosure, Fields
from tests.engine.cases import corners_and_samples, solved, without_witnesses
from tests.engine.test_bounds import PULLED
from tests.engine.test_transformers import windows
from tests.onnx_ops.sketch import Sketch
from unet_star import tuning
from unet_star.bounds.cones import BackwardCones, Cone
from unet_star.bounds.crown_ranges import BackwardRanges
from unet_star.bounds.semidefinite import lower_bounds
from unet_star.clock import Clock
from unet_star.errors import NoEnclosure
from unet_star.search import cascade
from unet_star.search.outcomes import Verdict
from unet_star.search.stages.semidefinite import _enough
from unet_star.star import TensorStar
from unet_star.star.generators.block import Block


def cones_and_least(network, enclosure, points, outputs=4):
    """The cones of both ends of some outputs that have crossings, and onnxruntime's least value of each."""
    ranges = BackwardRanges(network.graph, enclosure, torch.zeros(()), Clock())
    centre, _, _ = ranges.update(dict.fromkeys(range(len(network.graph.nodes)), torch.tensor(True)), 0)
    chosen = np.tile(np.linspace(0, centre.numel() - 1, outputs).astype(int), 2)
    signs = torch.tensor([1.0, -1.0]).repeat_interleave(outputs)
    rows = Block.points(np.arange(len(chosen)), chosen, signs, tuple(centre.shape))
    cones = list(BackwardCones(ranges).of(rows, signs * centre.flatten()[chosen]))
    images = enclosure.anchor + np.tensordot(points, TensorStar.enclosing(enclosure).generators.numpy(), 1)
    least = np.min([signs.numpy() * network.run(image).ravel()[chosen] for image in images], 0)
    crossed = [place for place, cone in enumerate(cones) if len(cone.totals) > 1]
    return [cones[place] for place in crossed], least[crossed]


def best_bounds(cones, share=1.0):
    """Each goal is lowered first, since the search for a bound stops once it is above zero."""
    programs = [cone.program(max(round(share * (len(cone.totals) - 1)), 1)) for cone in cones]
    for program in programs:
        program.rows.anchor[-1] -= 1000
    return np.array(lower_bounds(programs, Clock())) + 1000


def two_parameters(seed, leak):
    s = Sketch(1, 2, 1, 2, 2, seed=seed)
    hidden = s.LeakyRelu(s.conv(s.LeakyRelu(s.conv("x", 2, 3), alpha=leak), 3, 2), alpha=leak)
    s.conv(hidden, 2, 1)
    fields = Fields(s.rng.standard_normal((2, 2, 1, 2, 2)) * 2)
    grid = np.array(list(itertools.product(np.linspace(-1, 1, 31), repeat=2)))
    return cones_and_least(s.model().function(), Enclosure(s.rng.standard_normal((2, 1, 2, 2)), (fields,)), grid)


@pytest.mark.parametrize("name", PULLED)
def test_a_bound_is_below_samples_and_above_the_zonotopes(name):
    s = Sketch(1, 2, 3, 5, 6, opset=20)
    s.LeakyRelu(PULLED[name](s, s.conv(s.Relu(s.conv("x", 2, 4)), 4, 4)), alpha=0.5)
    enclosure = windows(s.rng, (2, 3, 5, 6), 0.4)
    cones, least = cones_and_least(s.model().function(), enclosure, corners_and_samples(s.rng, enclosure.variables), 2)
    zonotope, bounds = np.array([cone.bound for cone in cones]), best_bounds(cones, 0.3)
    assert (np.maximum(zonotope, bounds) <= least + 1e-5).all() and bounds.mean() > zonotope.mean()


@pytest.mark.parametrize("leak", [0.0, 0.2, -1.0, 1.5])
@pytest.mark.parametrize("seed", range(3))
def test_a_bound_is_close_below_the_least_value(seed, leak):
    cones, least = two_parameters(seed, leak)
    zonotope, bounds = np.array([cone.bound for cone in cones]), best_bounds(cones)
    assert (bounds <= least + 1e-5).all() and (best_bounds(cones, 0.5) <= least + 1e-5).all()
    assert (least - bounds).sum() < 0.6 * (least - zonotope).sum()


@pytest.mark.parametrize("steps", [1, 5])
def test_poor_multipliers_still_give_a_bound(steps, monkeypatch):
    monkeypatch.setattr(tuning, "SDP_STEPS", steps)
    monkeypatch.setattr(tuning, "SDP_POLISH", 0)
    cones, least = two_parameters(0, 0.0)
    bounds = best_bounds(cones)
    assert (bounds <= least + 1e-5).all() and np.isfinite(bounds).any()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("row", [0, -1])
def test_a_row_out_of_range_proves_nothing(value, row):
    program = two_parameters(0, 0.0)[0][0].program(2)
    program.rows.anchor[-1] += 1000
    assert lower_bounds([program], Clock())[0] > 0
    for part in ("weights", "noise"):
        spoilt = getattr(program.rows, part).clone()
        spoilt[row] = value
        assert not lower_bounds([replace(program, rows=replace(program.rows, **{part: spoilt}))], Clock())[0] > 0


@pytest.mark.parametrize("bound", [-0.1, 0.0, 0.1])
def test_a_program_that_fails_is_not_tried_again(bound):
    cone = Cone(bound, np.arange(5.0), None)
    assert all(_enough(cone, tried, -1.0) > tried for tried in range(4)) and not _enough(cone, 4, -1.0)


def test_programs_prove_voxels_that_plain_crown_leaves_and_no_fragile_one(monkeypatch):
    def no_star(*_):
        raise NoEnclosure("no star")

    def proved():
        verdicts = case.decide(method="star").verdicts.ravel()
        assert (verdicts == truth)[is_proved := np.isin(verdicts, [Verdict.ROBUST, Verdict.MISCLASSIFIED])].all()
        return is_proved.sum()

    monkeypatch.setattr(cascade, "output_star", no_star)
    monkeypatch.setattr(tuning, "CROWN_EFFORTS", tuning.CROWN_EFFORTS[:1])
    monkeypatch.setattr(tuning, "CROWN_GOAL_STEPS", 0)
    without_witnesses(monkeypatch)
    case, truth = solved(0, 70, 0.3, 2, None)
    with_programs = proved()
    monkeypatch.setattr(tuning, "SDP_CROSSINGS", 0)
    assert with_programs > proved()
