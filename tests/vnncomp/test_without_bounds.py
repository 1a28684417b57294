"""Waves and jumps are bounded soundly, and a model that cannot be bounded is attacked or enumerated."""

import time

import numpy as np
import pytest
import torch

from onnx_ops.layers import Wave
from tests.onnx_ops.sketch import Sketch, run
from unet_star import Options, verify
from unet_star.star.layers.wave import band


@pytest.fixture
def decide(property_file):
    def decide(s, ends, *formulas, timeout=5):
        outputs = run(s.proto(), np.ones(s.inputs["x"], np.float32))[0].size
        box = [f"(<= {low} X_{i} {high})" for i, (low, high) in enumerate(ends)]
        spec = property_file(*box, *formulas, inputs=len(ends), outputs=outputs)
        return verify(s.proto(), spec, options=Options(timeout=timeout, workers=1)).result

    return decide


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_a_wave_stays_in_its_band(name):
    random = np.random.default_rng(0)
    centre, radius = torch.tensor(random.uniform(-9, 9, 2000)), torch.tensor(10 ** random.uniform(-3, 1, 2000))
    slope, height, error = band(Wave(name), centre, radius)
    steps = torch.linspace(-1, 1, 201, dtype=torch.float64)[:, None] * radius
    seen = (getattr(centre + steps, name)() - height - slope * steps).abs().amax(0)
    assert (seen <= error + 1e-14).all() and (seen / error).median() > 0.9


@pytest.mark.parametrize(("limit", "expected"), [(1.414, "sat"), (1.415, "unsat")])
def test_a_sum_of_waves(decide, limit, expected):
    (s := Sketch(1, 1)).Add(s.Sin("x"), s.Cos("x"))
    assert decide(s, [(-20, 31)], f"(>= Y_0 {limit})") == expected


@pytest.mark.parametrize(("high", "expected"), [(2.9, "unsat"), (3, "sat")])
def test_a_floor(decide, high, expected):
    (s := Sketch(1, 1)).Floor("x")
    assert decide(s, [(0.5, high)], "(>= Y_0 2.5)") == expected


@pytest.mark.usefixtures("no_attack")
def test_rounding_may_take_the_runtime_over_a_jump(decide):
    (s := Sketch(1, 1)).Floor(s.Add("x", 1000.0))
    assert run(s.proto(), np.float32([[0.99999]]))[0] == 1001
    assert decide(s, [(0.5, 0.99999)], "(>= Y_0 1000.5)", timeout=0.5) != "unsat"


@pytest.fixture
def no_attack(monkeypatch):
    for name in "_observe", "_attack":
        monkeypatch.setattr(f"unet_star.tasks.competition.queries.rounds.{name}", lambda *_: None)
    monkeypatch.setattr("unet_star.search.findings.Findings.falsify", lambda *_: None)


def test_gradients_pass_through_signs(decide):
    """One input in 2^40 has all signs right."""
    s = Sketch(1, 40)
    wanted = s.rng.choice([-1.0, 1.0], (40, 1))
    s.MatMul(s.Sign(s.Add(s.Sign("x"), 0.1)), wanted)
    assert decide(s, [(-1, 1)] * 40, "(>= Y_0 40)") == "sat"


def test_any_operator_is_attacked(decide):
    s = Sketch(1, 20)
    s.ReduceSum(s.Abs(s.Atan(s.Sub("x", s.rng.uniform(-1, 1, 20)))))
    assert decide(s, [(-1, 1)] * 20, "(<= Y_0 1.5)", timeout=30) == "sat"


def test_an_attack_goes_on_until_the_timeout(decide):
    (s := Sketch(1, 1)).Atan("x")
    started = time.monotonic()
    assert decide(s, [(0, 1)], "(>= Y_0 2)", timeout=0.4) == "unknown" and time.monotonic() - started >= 0.4


def lookup(after=lambda s, y: y, to=7):
    """The first two inputs pick from a table whose only 1 is at (37, -1), and the third is added."""
    s, table = Sketch(3), np.zeros((50, 50))
    table[37, -1] = 1
    row, column = (s.Cast(s.Cast(s.Gather("x", axis), to=to), to=7) for axis in (0, 1))
    after(s, s.Add(s.Gather(s.Gather(table, row), column), s.Slice("x", [2], [3])))
    return s


@pytest.mark.parametrize(
    ("rows", "columns", "expected"),
    [
        ((0, 49), (-1, 48), "sat"),
        ((37.2, 37.3), (-1.5, -1.4), "sat"),
        ((0, 49), (-0.9, 48.9), "unsat"),
        ((0, 36.9), (-1, 48), "unsat"),
        ((0, 36.9999999), (-1, 48), "sat"),  # float32 makes 37 of it
    ],
)
def test_inputs_that_are_cast_to_integers_are_enumerated(decide, no_attack, rows, columns, expected):
    assert decide(lookup(), [rows, columns, (0.1, 0.1)], "(>= Y_0 1)") == expected


@pytest.mark.parametrize(
    ("s", "third"),
    [
        (lookup(), (0, 0.1)),
        (lookup(lambda s, y: s.Add(y, s.Mul(s.Gather("x", 0), 1e-3))), (0, 0)),
        (lookup(lambda s, y: s.Add(y, s.RandomUniformLike(y, high=0.1))), (0, 0)),
        (lookup(to=2), (0, 0)),
    ],
    ids=["a real input", "read in two ways", "random", "a type without signs"],
)
def test_runs_prove_nothing_where_they_are_not_all(decide, no_attack, s, third):
    assert decide(s, [(0, 3), (-1, 3), third], "(>= Y_0 1)") == "unknown"
