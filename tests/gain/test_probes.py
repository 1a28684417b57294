"""The certified norms against those of the whole matrix, and the rate of wrong ones against the formula."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from tests.gain.cases import linearised, sandwich, straight
from unet_star import tuning
from unet_star.gain import probes
from unet_star.gain.pilot import Pilot
from unet_star.gain.probes import LanczosStep, certified_gain, gaussian, mean_squares, row_factor, rules_out


@pytest.fixture(scope="module")
def frozen():
    """A network, its weights, and the matrices from `w` to `u` and to the output."""
    network = linearised(sandwich("tanh", 3), straight(3, 0.5, dtype=torch.float32))
    for at in 0.5, 0, 1:
        network.run(at)
    pilot = Pilot(network, np.random.default_rng(0))
    assert pilot.settle()
    scales, taps, outputs = pilot.weights.scales, [], []
    for source in scales:
        for unit in torch.eye(source.ports[0].numel()):
            column = []

            def ports(sector, source=source, unit=unit):
                scale = scales[sector].ports[0]
                return [scale * (unit.view(scale.shape) if sector is source else 0)]

            def watch(sector, errors, own, column=column):
                column.append((own[0] * scales[sector].taps[0]).flatten())

            outputs.append(network.forward(ports, watch).flatten())
            taps.append(torch.cat(column))
    return network, pilot.weights, torch.stack(taps, 1).double(), torch.stack(outputs, 1).double()


def test_the_certified_gain_is_above_the_true_one_and_of_use(frozen):
    network, weights, matrix, _ = frozen
    true = float(torch.linalg.matrix_norm(matrix, 2))
    assert 0.1 < true <= certified_gain(network, weights, np.random.default_rng(0), 1e-18, tuning.GAIN_STARTS) < 0.9


def test_with_one_start_wrong_gains_are_as_rare_as_the_formula_says(frozen, monkeypatch):
    network, weights, matrix, _ = frozen
    monkeypatch.setattr(tuning, "GAIN_ROOM", 0.0)
    monkeypatch.setattr(tuning, "MOST_LANCZOS_STEPS", 2)
    true, random = float(torch.linalg.matrix_norm(matrix, 2)), np.random.default_rng(0)
    wrong = sum(certified_gain(network, weights, random, 0.4, 1) <= true for _ in range(300))
    assert 10 < wrong <= stats.binom.ppf(0.999, 300, 0.4)


def test_with_three_probes_wrong_rows_are_as_rare_as_the_formula_says(frozen):
    network, weights, _, outputs = frozen
    random, factor, true = np.random.default_rng(0), row_factor(3, 8, 0.8), outputs.norm(dim=1)
    rows = [factor * mean_squares(network, weights, random, 3).output.flatten().sqrt() for _ in range(400)]
    rate, exact = float((torch.stack(rows) < true).double().mean()), stats.chi2.cdf(3 / factor**2, 3)
    assert rate == pytest.approx(exact, rel=0.5) and exact < 0.1


def test_the_factor_covers_all_rows_together():
    assert 1e-3 < stats.chi2.cdf(64 / row_factor(64, 10**7, 1e-18) ** 2, 64) * 10**7 / 1e-18 < 1


def test_gaussians_are_normal_in_any_layout():
    like = torch.empty(1, 3, 20, 30, 41).contiguous(memory_format=torch.channels_last_3d)
    drawn = gaussian(like, np.random.default_rng(0), 2)
    assert drawn.is_contiguous(memory_format=torch.channels_last_3d) and len(drawn.unique()) > 0.98 * drawn.numel()
    assert stats.kstest(drawn.flatten(), "norm").pvalue > 0.01


def steps_on(values, start, count):
    """Golub and Kahan's recurrence on a diagonal matrix."""
    steps, earlier, vector = [LanczosStep(np.linalg.norm(start), 0)], 0, start / np.linalg.norm(start)
    for _ in range(count):
        new = values * vector - (len(steps) > 1) * steps[-1].norm * earlier
        steps.append(LanczosStep(np.linalg.norm(new), 0))
        earlier, vector = vector, new / steps[-1].norm
    return steps


@pytest.mark.parametrize("count", [3, 8, 14, 25])
def test_a_top_value_that_the_start_hardly_meets_is_never_ruled_out(count):
    values, start = np.append(np.linspace(0, 0.5, 500), 0.8), np.random.default_rng(0).standard_normal(501)
    start[-1] = 1.01e-3
    assert not rules_out(0.8, steps_on(values, start, count), 1e-3)
    assert rules_out(0.8, steps_on(values[:-1], start[:-1], count), 1e-3) == (count >= 14)


def test_rounding_that_could_cancel_the_start_proves_nothing():
    steps = steps_on(np.linspace(0, 0.5, 500), np.ones(500), 25)
    assert not rules_out(0.8, [LanczosStep(step.norm, 1e-4) for step in steps], 1e-3)


def test_the_largest_bound_of_all_starts_counts(frozen, monkeypatch):
    bounds, shares = iter([0.3, 0.7, 0.4]), set()
    monkeypatch.setattr(probes, "least_gain", lambda steps, share: shares.add(share) or next(bounds))
    assert certified_gain(*frozen[:2], np.random.default_rng(0), 1e-6, 3) == 0.7
    assert math.erf(shares.pop() / math.sqrt(2)) ** 3 == pytest.approx(1e-6, rel=1e-3)
