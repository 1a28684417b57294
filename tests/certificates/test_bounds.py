"""The checker's bounds hold in exact arithmetic, whatever the hints are."""

from fractions import Fraction

import numpy as np
import pytest

from star_check import certificate, crossings, zonotope
from star_check.certificate import ConvexBound
from star_check.network import read_network
from star_check.vnnlib import enclose_box
from star_check.zonotope import Zonotope
from tests.onnx_ops.sketch import Sketch

exact = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])


class Perceptron:
    """With a `lift`, each layer adds it and takes it off again, which costs float64 that many digits."""

    def __init__(self, seed, parameters, radius, lift=0.0):
        s, x, self.layers = Sketch(1, 4, seed=seed), "x", []
        for width, height in (4, 7), (7, 7), (7, 3):
            weight, bias = s.weights(height, width).astype(np.float32), 0.3 * s.weights(height).astype(np.float32)
            x = s.Sub(s.Add(s.Gemm(x if x == "x" else s.Relu(x), weight, bias, transB=1), lift), lift)
            self.layers.append((exact(weight), exact(bias)))
        self.rng, self.parameters = s.rng, parameters
        centre, half = s.rng.standard_normal(4), radius * (np.arange(4) < parameters)
        self.box, nodes = (centre - half, centre + half), read_network(s.proto().SerializeToString())
        self.star, end = Zonotope(nodes, enclose_box(nodes[0].shape, *self.box)), len(nodes) - 1
        self.bounds = [one.ravel() for one in self.star.bounds(end, end)[:2]]
        self.rows, self.net = self.star.rows(end, end, np.arange(3)), self.star.net

    def outputs(self, count=24):
        """Exact, at corners and inner points."""
        shares = exact(np.r_[self.rng.integers(2, size=(count, 4)), self.rng.random((count, 4))])
        x = exact(self.box[0]) * (1 - shares) + exact(self.box[1]) * shares
        for number, (weight, bias) in enumerate(self.layers):
            x = (np.maximum(x, 0) if number else x) @ weight.T + bias
        return x


def broken_bounds(seed, parameters, radius, lift):
    case = Perceptron(seed, parameters, radius, lift)
    net, rows, rng, outputs = case.net, case.rows, case.rng, case.outputs()
    box, count = (net.table[:1], net.table[1:2]), len(net.names)
    pairs = {"interval": case.bounds, "ranges": case.star.ranges(rows)}
    hints = rng.normal(0.5, 1, (3, count)), rng.normal(0, 0.05, (3, count))
    tops = [ConvexBound(net, rows.take([i]), 1.0 * rng.integers(2, size=count)).most(*box)[0] for i in range(3)]
    pairs["hints"] = net.least(rows, *box, *hints), np.array(tops)
    return {
        name for name, (low, high) in pairs.items() if not ((exact(low) <= outputs) & (outputs <= exact(high))).all()
    }


@pytest.mark.parametrize(("radius", "lift"), [(1.0, 0.0), (1e-7, 2.0**30), (0.3, 2.0**40)])
@pytest.mark.parametrize("parameters", [1, 2, 4])
def test_no_exact_value_lies_outside_a_bound(parameters, radius, lift):
    assert not set().union(*(broken_bounds(seed, parameters, radius, lift) for seed in range(6)))


def test_without_the_allowance_for_rounding_each_bound_breaks(monkeypatch):
    for module in zonotope, crossings, certificate:
        monkeypatch.setattr(module, "gamma", lambda terms: 0.0)
    assert set().union(*(broken_bounds(seed, 2, 1e-7, 2.0**30) for seed in range(6))) == {"interval", "ranges", "hints"}


@pytest.mark.parametrize("seed", range(4))
def test_a_sweep_is_tight(seed):
    case = Perceptron(seed, 1, 2.0)
    (least, most), outputs = case.star.ranges(case.rows), case.outputs(200).astype(float)
    np.testing.assert_allclose([least, most], [outputs.min(0), outputs.max(0)], atol=0.03)


@pytest.mark.parametrize(("gap", "is_refuted"), [(1e-9, True), (0.0, False), (-1e-9, False)])
def test_a_sweep_refutes_rows_that_take_turns(gap, is_refuted):
    rows = crossings.Rows(np.array([0.25 + gap, -0.25]), np.array([[-1.0], [1.0]]), np.zeros(2))
    assert crossings.Sweep().refutes(rows) == is_refuted


def test_generators_that_do_not_fit_give_the_same_bounds(monkeypatch):
    kept = Perceptron(0, 4, 1.0)
    monkeypatch.setattr(zonotope, "HELD_BYTES", 100)
    np.testing.assert_array_equal(Perceptron(0, 4, 1.0).bounds, kept.bounds)
