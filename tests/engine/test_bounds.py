"""Bounds without a solver, against LPs and samples."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy.optimize import linprog

from tests.engine.cases import Case, corners_and_samples, solved, without_witnesses
from tests.engine.test_transformers import KINKED, LINEAR, windows
from tests.onnx_ops.sketch import Sketch
from unet_star import native
from unet_star.bounds.convex_bound import ConvexBound
from unet_star.bounds.crown_ranges import BackwardRanges
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.line_sweep import LineSweep
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
from unet_star.errors import NoEnclosure
from unet_star.search import cascade
from unet_star.search.outcomes import Verdict
from unet_star.star import TensorStar, reach
from unet_star.star.predicate import Rows

OUTPUTS = torch.arange(0, 64, 5)


@cache
def relaxed(parameters, dtype=torch.float64, constrained=False):
    """A case, the network of its star's crossings, and the rows of some outputs."""
    case = Case(3, parameters, 0.6)
    if constrained:
        case.set.matrix, case.set.limit = np.random.default_rng(0).standard_normal((4, parameters)), np.full(4, 0.3)
    start = TensorStar.enclosing(case.set.enclose(np.zeros(parameters), np.ones(parameters)), dtype)
    star = reach(case.network.graph, start)
    assert len(star.predicate.crossings) == 3
    return case, Relaxation(star.predicate, torch.zeros((), dtype=dtype)), star.rows(OUTPUTS)


def outputs(case, points):
    """onnxruntime's `[OUTPUTS, points]` at `[points, parameters]` in `[-1, 1]`."""
    return np.transpose([case.network.run(case.set.realise((v + 1) / 2)).ravel()[OUTPUTS] for v in points])


def subdomains(net, parameters):
    """The whole set, a smaller box, and the sides that a few ReLUs take at the centre."""
    lower, upper = net.root.lower.repeat(1, 3), net.root.upper.repeat(1, 3)
    lower[:parameters, 1], upper[:parameters, 1] = -0.2, 0.7
    side = torch.zeros_like(lower)
    side[parameters::4, 2] = net.evaluate(lower.new_zeros((parameters, 1)))[1][parameters::4, 0].sign()
    return Domains(lower.where(side <= 0, 0), upper.where(side >= 0, 0), side)


def goals_on(domains, rows, conjuncts):
    return rows[torch.arange(12).view(-1, conjuncts).expand(len(domains), -1, -1)]


@cache
def lp_optima(dtype, constrained, conjuncts):
    _, net, rows = relaxed(6, dtype, constrained)
    domains, optima = subdomains(net, 6), []
    for index in range(len(domains)):
        matrix, limit, low, high = net.inequalities(domains[index : index + 1])
        for goal in goals_on(domains, rows, conjuncts)[index]:
            joint = np.block([[matrix.toarray(), 0 * limit[:, None]], [goal.weights.numpy(), -np.ones((conjuncts, 1))]])
            box = [*zip(low, high, strict=True), (None, None)]
            optima.append(linprog(np.eye(len(box))[-1], joint, np.append(limit, -goal.anchor), bounds=box).fun)
    return np.reshape(optima, (len(domains), -1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("constrained, conjuncts", [(False, 1), (True, 1), (False, 3)])
def test_ascent_nears_the_lps_optimum_from_below(dtype, constrained, conjuncts, either_kernels):
    _, net, rows = relaxed(6, dtype, constrained)
    domains, shift = subdomains(net, 6), 10  # ascent would stop at a positive bound
    goals = goals_on(domains, Rows(rows.anchor - shift, rows.weights, rows.noise), conjuncts)
    optima = lp_optima(dtype, constrained, conjuncts) - shift
    gaps = np.array([optima - minimise(net, domains, goals, steps, Clock()).value.numpy() for steps in (0, 3, 150)])
    assert gaps.min() > -1e-6
    assert gaps[2].mean() < 0.1 * gaps[0].mean()


@pytest.mark.parametrize("width", [16, 32, 64])
@pytest.mark.parametrize("constrained, conjuncts", [(False, 1), (True, 3)])
def test_compiled_ascent_takes_the_steps_of_torchs(width, constrained, conjuncts, library, monkeypatch):
    monkeypatch.setattr(native, "VECTOR_BYTES", width)
    _, net, rows = relaxed(6, torch.float64, constrained)
    domains, results = subdomains(net, 6), []
    goals = goals_on(domains, Rows(rows.anchor - 10, rows.weights, rows.noise + 0.01), conjuncts)
    for kernels in (native.LIBRARY, None):
        monkeypatch.setattr(native, "LIBRARY", kernels)
        first = minimise(net, domains, goals, 3, Clock())
        resumed = minimise(net, domains, goals, 2, Clock(), first.multipliers)
        results.append((first.value, first.last, first.cost, resumed.value))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_ascent_proves_nothing_from_rows_that_are_not_finite(value, either_kernels):
    _, net, rows = relaxed(6)
    broken = Rows(rows.anchor + 10, rows.weights.index_fill(1, torch.tensor([8]), value), rows.noise)
    assert (minimise(net, net.root, goals_on(net.root, broken, 1), 3, Clock()).value == -torch.inf).all()


def test_the_crossings_are_the_network_itself():
    case, net, rows = relaxed(6)
    points = corners_and_samples(np.random.default_rng(0), 6)
    values = rows.anchor[:, None] + rows.weights @ net.evaluate(torch.tensor(points.T))[0]
    np.testing.assert_allclose(values, outputs(case, points), atol=1e-5)


def test_a_sweeps_ranges_are_exact():
    case, net, rows = relaxed(1)
    sweep = LineSweep(rows.weights)
    sweep.follow(net.predicate)
    (lower, upper), values = sweep.ranges(rows), outputs(case, np.linspace([-1], [1], 1001))
    excess = np.array([values.min(1) - lower.numpy(), upper.numpy() - values.max(1)])
    assert excess.min() > -1e-5 and excess.max() < 2e-3


@pytest.mark.parametrize("seed", range(3))
def test_the_convex_bound_is_convex_above_the_truth_and_exact_at_its_reference(seed):
    case, net, rows = relaxed(6)
    samples = corners_and_samples(np.random.default_rng(seed), 6, 64)
    points, truth, reference = torch.tensor(samples.T), outputs(case, samples), 60 + 4 * seed
    convex = ConvexBound.above(net, rows, points[:, reference])
    values = convex.values(points)
    assert (values.numpy() >= truth - 1e-5).all()
    np.testing.assert_allclose(values[:, reference], truth[:, reference], atol=1e-5)
    assert (convex.values((points + points.flip(1)) / 2) <= (values + values.flip(1)) / 2 + 1e-12).all()


@pytest.mark.parametrize("free", [[], [1, 4], [0, 1, 2, 3, 4, 5]])
def test_a_faces_plane_is_above_the_convex_bound(free):
    _, net, rows = relaxed(6)
    convex = ConvexBound.above(net, rows, rows.anchor.new_zeros(6))
    points, free = torch.tensor(corners_and_samples(np.random.default_rng(0), 6).T), torch.tensor(free, dtype=int)
    planes = convex.planes(points.index_fill(0, free, 0), free)[0]
    excess = planes[:, 0] + (planes[:, 1:] * points[free]).sum(1) - convex.values(points)
    assert excess.min() > -1e-12 and (len(free) or excess.max() < 1e-12)


PULLED = {name: LINEAR[name] for name in LINEAR if name not in ("concat rows", "dense")} | KINKED
PULLED["down and up"] = lambda s, x: s.ConvTranspose(
    s.conv(x, 4, 3, strides=[2, 3, 2], dilations=[1, 1, 2]), s.weights(3, 2, 3, 2, 3), strides=[2, 2, 3], pads=[1] * 6
)


@pytest.mark.parametrize("name", PULLED)
def test_backward_ranges_hold_samples_and_beat_intervals(name):
    """The ranges of a last ReLU's inputs come from rows that are pulled back through the layer under test."""
    s = Sketch(1, 2, 3, 5, 6, opset=20)
    s.LeakyRelu(PULLED[name](s, s.conv(s.Relu(s.conv("x", 2, 4)), 4, 4)), alpha=0.5)
    network = s.model().function()
    enclosure, everything = windows(s.rng, (2, 3, 5, 6), 0.4), torch.tensor(True)
    points = corners_and_samples(s.rng, enclosure.variables)
    images = enclosure.anchor + np.tensordot(points, TensorStar.enclosing(enclosure).generators.numpy(), 1)
    values, widths = np.array([network.run(image) for image in images]), []
    ranges = BackwardRanges(network.graph, enclosure, torch.zeros(()), Clock())
    for count, steps in ((0, 0), (len(network.graph.nodes), 0), (len(network.graph.nodes), 2)):
        _, lower, upper = (end.numpy() for end in ranges.update(dict.fromkeys(range(count), everything), steps))
        assert (lower - 1e-5 <= values).all() and (values <= upper + 1e-5).all()
        widths.append((upper - lower).mean())
    assert widths[0] > widths[1] >= widths[2]


@pytest.mark.parametrize(
    "seed, parameters, radius, classes, leak", [(0, 20, 0.15, 2, None), (1, 70, 0.12, 3, None), (2, 20, 0.15, 3, 0.1)]
)
def test_backward_bounds_alone_prove_most_voxels_and_no_fragile_one(
    parameters, radius, seed, classes, leak, monkeypatch
):
    def no_star(*_):
        raise NoEnclosure("no star")

    monkeypatch.setattr(cascade, "output_star", no_star)
    without_witnesses(monkeypatch)
    case, truth = solved(seed, parameters, radius, classes, leak)
    verdicts = case.decide(method="star").verdicts.ravel()
    proved = np.isin(verdicts, [Verdict.ROBUST, Verdict.MISCLASSIFIED])
    assert (verdicts == truth)[proved].all() and proved.sum() >= np.count_nonzero(truth != Verdict.UNSTABLE) - 2
