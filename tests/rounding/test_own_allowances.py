"""Each allowance for the rounding of our own sums keeps a bound true. Float32 bounds are judged in float64."""

from fractions import Fraction
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy import sparse

from onnx_ops.graph import INPUT, Graph
from onnx_ops.layers import Curve
from specs import perturb
from specs.conditions import AnyOf
from specs.input_set import Enclosure, Voxels
from tests.engine.cases import Span, settings
from tests.onnx_ops.sketch import Sketch
from tests.rounding.cases import needs, proved
from unet_star import tuning
from unet_star.bounds.convex_bound import ConvexBound
from unet_star.bounds.crown import PullBack
from unet_star.bounds.domain_ranges import clip, is_empty
from unet_star.bounds.dual_ascent import minimise
from unet_star.bounds.lagrangian import Bound
from unet_star.bounds.line_sweep import LineSweep
from unet_star.bounds.relaxation import Domains, Relaxation
from unet_star.clock import Clock
from unet_star.gain.probes import lanczos
from unet_star.lp import Polytope
from unet_star.properties.outputs import OutputProblem
from unet_star.search.findings import Findings
from unet_star.search.stages.star import parallelogram_ranges
from unet_star.search.unit import Unit
from unet_star.star import TensorStar, reach
from unet_star.star.generators.block import Block
from unet_star.star.layers.curve import curve_value
from unet_star.star.predicate import Crossings, Predicate, Rows

SINGLE = torch.zeros(())


def random_rows(count, variables):
    zero = torch.zeros(count, dtype=torch.float64)
    return Rows(zero, torch.randn(count, variables, generator=torch.Generator().manual_seed(0)), zero)


def reaches(rows):
    return rows.weights.double().abs().sum(1)


def is_positive(sign=1.0):
    return AnyOf(sparse.csr_array([[-sign]]), np.zeros(1), np.arange(2))


@pytest.mark.usefixtures("either_kernels")
def test_dual_ascent_needs_room(monkeypatch):
    rows, net = random_rows(64, 50), Relaxation(Predicate(50), SINGLE)

    def is_right():
        return (minimise(net, net.root, rows[None, :, None], 2, Clock()).value[0] <= -reaches(rows)).all()

    needs(monkeypatch, "SUM_ULPS", is_right)


def test_crown_needs_room(monkeypatch):
    rows, shape = random_rows(64, 50), (50, 1, 1, 1)
    back = PullBack(Graph(shape, ()), Enclosure(np.zeros(shape), (Voxels(np.arange(50), np.ones(50)),)), SINGLE)
    block = Block.whole(rows.weights.view(-1, *shape))
    needs(monkeypatch, "SUM_ULPS", lambda: (back.bound(INPUT, block) <= -reaches(rows)).all())


def test_the_sweep_needs_room(monkeypatch):
    """The one crossing is `relu(v)`, whose variable is 1 at both ends and -1 at zero."""
    predicate, sweep, rows = Predicate(1), LineSweep(SINGLE), random_rows(64, 2)
    zero, one = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
    predicate.add_crossings(Crossings(Rows(zero, torch.ones(1, 1), zero), -one, one))
    sweep.follow(predicate)
    values = rows.weights.double() @ torch.tensor([[-1.0, 0, 1], [1, -1, 1]]).double()

    def is_right():
        least, most = sweep.ranges(rows)
        return ((least <= values.amin(1)) & (values.amax(1) <= most)).all()

    needs(monkeypatch, "SUM_ULPS", is_right)


def test_a_sweep_finds_no_kinks_in_rounding(monkeypatch):
    """As in a MaxPool: each crossing of the second layer is a ReLU of the first, which is zero on a long stretch."""
    predicate, at = Predicate(1), torch.linspace(-0.9, 0.9, 64, dtype=torch.float64)
    predicate.add_crossings(first := Crossings(Rows(-at, torch.ones(64, 1), 0 * at), -1 - at, 1 - at))
    weights = torch.cat([first.slope[:, None], first.half_gap.diag()], 1).float()
    predicate.add_crossings(Crossings(Rows(first.half_gap - first.slope * at, weights, 0 * at), 0 * at - 1e-5, 1 - at))

    def is_right():
        (sweep := LineSweep(SINGLE)).follow(predicate)
        second, line = predicate.crossings[1], sweep.variables[:, :1]
        out = second.slope * sweep.variables[:, :65].double().matmul(weights.double().T).add(second.inputs.anchor)
        out += second.half_gap * (1 + sweep.variables[:, 65:])
        assert (out - (line - at).relu()).abs().max() < 1e-6
        return len(line) == 2 + 64

    needs(monkeypatch, "SWEEP_ZERO", is_right)


def test_a_sweeps_ranges_hold_the_kinks_that_it_passed_over():
    """The first crossing rises only at the very end. At that kink its variable is -1, and the second's is 1."""
    predicate, (zero, one), top = Predicate(1), torch.tensor([[0.0], [1.0]], dtype=torch.float64), 3 * 2.0**-23
    predicate.add_crossings(Crossings(Rows(top - one, torch.ones(1, 1), zero), top - 2 * one, top * one))
    predicate.add_crossings(Crossings(Rows(one, torch.tensor([[0.0, -1]]), zero), -2 * one, 2 * one))
    (sweep := LineSweep(SINGLE)).follow(predicate)
    least, most = sweep.ranges(Rows(torch.zeros(3).double(), torch.eye(3), torch.zeros(3).double()))
    assert least[1] <= -1 and most[2] >= 1


def test_the_convex_bound_needs_room(monkeypatch):
    rows, net = random_rows(64, 50), Relaxation(Predicate(50), SINGLE)

    def is_right():
        tops = ConvexBound.above(net, rows, torch.zeros(50)).values(rows.weights.sign().T).diagonal()
        return (tops >= reaches(rows)).all()

    needs(monkeypatch, "SUM_ULPS", is_right)


def test_an_lp_bound_needs_room(monkeypatch):
    costs, box = (
        np.random.default_rng(0).standard_normal((16, 50)),
        Polytope("highs", sparse.csr_array((0, 50)), np.zeros(0)),
    )

    def is_right():
        return all(Fraction(box.minimum(cost)[0]) <= -sum(map(Fraction, abs(cost))) for cost in costs)

    needs(monkeypatch, "SUM_ULPS", is_right)


def test_an_lp_that_the_solver_refuses_gets_the_bound_of_its_box():
    bound, _ = Polytope("highs", sparse.csr_array([[1e18, 1.0]]), np.ones(1)).minimum(np.ones(2))
    assert bound == pytest.approx(-2)


@pytest.mark.usefixtures("proofs_only")
def test_halfspaces_that_leave_one_point_keep_it():
    """Each pair holds exactly at `v = 1/2`, where the output is positive."""
    s = Sketch(1, 1)
    s.Mul("x", 2.0)
    network, shape = s.model().function(), (1, 1, 1, 1)
    slopes = np.random.default_rng(0).uniform(0.1, 9, (24, 2, 1)) * [[1], [-1]]
    sets = [Span(np.zeros(shape), np.ones((1, *shape)), pair, pair[:, 0] / 2) for pair in slopes]
    assert not any(proved(OutputProblem(network, one, *settings(), is_positive()), 60).any() for one in sets)


def test_clipping_a_domain_needs_room(monkeypatch):
    """The bound `last + cost (v + 1)` is not positive up to `v = -1 - last / cost`, so that much must stay."""
    cost, last = torch.rand(2, 64, 1, generator=torch.Generator().manual_seed(0)) + torch.tensor([[[1.0]], [[-1.0]]])

    def is_right():
        domains = Domains(-torch.ones(1, 64), torch.ones(1, 64))
        clip(domains, Bound(last.double(), last.double(), cost[None], None, None, None), 1)
        return (domains.upper[0] >= -1 - last[:, 0].double() / cost[:, 0]).all()

    needs(monkeypatch, "SUM_ULPS", is_right)


def test_a_domain_of_one_point_needs_room(monkeypatch):
    """Both ends are 0.3, each reached by another sum."""
    ends = torch.tensor([[0.1]], dtype=torch.float64) + 0.2, torch.tensor([[0.3]], dtype=torch.float64)
    needs(monkeypatch, "SUM_ULPS", lambda: not is_empty(Domains(*ends)).any())


def test_ranges_from_float32_generators_need_room(monkeypatch):
    monkeypatch.setattr(tuning, "SMALL_NETWORK", 0)
    s, shape = Sketch(1, 1), (1, 1, 1, 1)
    weights = s.rng.standard_normal((1, 64)).astype(np.float32)
    s.MatMul(s.Relu(s.MatMul("x", weights)), s.weights(64, 1))
    members = Span(np.zeros(shape), np.full((1, *shape), 0.1))
    found = Findings(
        OutputProblem(s.model().function(), members, *settings(), is_positive()), Unit.whole(1, 1), Clock()
    )

    def is_right():
        ((_, upper),) = parallelogram_ranges(found).values()
        return (upper.numpy().ravel() >= 0.1 * abs(weights.astype(np.float64))).all()

    needs(monkeypatch, "GENERATOR_ULPS", is_right)


def test_a_mesh_needs_room(monkeypatch):
    """Within one cell a translation is linear, so nothing but rounding lies between a member and its enclosure."""
    members = perturb(np.random.default_rng(0).random((1, 1, 8, 8)), ["translation pixels=0,1"])
    low, high = np.full(members.parameters, 0.6), np.full(members.parameters, 0.9)

    def is_right():
        enclosure = members.enclose(low, high)
        return (abs(members.realise(low) - enclosure.anchor) <= enclosure.radius + enclosure.tolerance).all()

    needs(monkeypatch, "MESH_SHARE", is_right)


def test_a_filter_that_cancels_needs_room(monkeypatch):
    """Nearly all of each value is taken away, and its rounding stays."""
    members = perturb(np.random.default_rng(0).random((1, 1, 8, 8)) * 1e6, ["gain low=-1 high=-0.999999999999"])
    low, high = np.zeros(1), np.ones(1)

    def is_right():
        enclosure = members.enclose(low, high)
        return (abs(members.realise(low) - enclosure.anchor) <= enclosure.radius * 1.000001 + enclosure.tolerance).all()

    needs(monkeypatch, "FILTER_SHARE", is_right)


def test_the_tail_of_a_curve_needs_room(monkeypatch):
    shape, layer = (1, 1, 1, 1), Curve("silu")
    graph, inside = Graph(shape, ()).then("silu", layer, shape), float(curve_value(torch.tensor(-60.0), layer))

    def is_right():
        star = reach(graph, TensorStar.of(np.full(shape, -60.0), np.full((1, *shape), 29.0)))
        rows = star.rows(torch.tensor([0]))
        return abs(rows.anchor - inside) <= rows.radius - rows.weights[0, 0].abs()  # with the parameter at zero

    needs(monkeypatch, "CURVE_TAIL", is_right)


def test_a_lanczos_step_needs_room(monkeypatch):
    """A vector's norm is its component along its own direction, which rounding moves by at most the step's error."""
    matrix, sector, exact = torch.randn(64, 64, generator=torch.manual_seed(0)), Mock(ports=[torch.zeros(1, 64)]), []
    weights = Mock(scales={sector: Mock(ports=[1.0], taps=[1.0])})

    def forward(feed, watch, to_output):
        (ports,) = feed(sector)
        exact.append(float((ports.double() @ matrix.double()).norm()))
        watch(sector, [], [ports @ matrix])

    def is_covered():
        _, step = islice(lanczos(Mock(forward=forward), weights, np.random.default_rng(0)), 2)
        return abs(step.norm - exact[-1]) <= step.error

    needs(monkeypatch, "PROBE_ULPS", is_covered)
