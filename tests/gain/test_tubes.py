"""Tubes against the true error, in float64."""

import math

import numpy as np
import pytest
import torch

from onnx_ops import layers
from onnx_ops.evaluate import evaluate
from onnx_ops.graph import Graph
from tests.gain.cases import KINDS, linearised, sandwich, straight
from unet_star import tuning
from unet_star.gain import tube as tubes
from unet_star.gain.network import Line
from unet_star.gain.tube import NoTube, Tube


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 4)
    monkeypatch.setattr(tuning, "SURVEY_STEPS", 4)


def swept(graph, line):
    tube = Tube(linearised(graph, line), np.arange(math.prod(graph.shape(graph.output))))
    tube.certify(np.random.SeedSequence(0))
    tube.sweep(lambda *_: math.inf)
    return tube


def fullness(tube, graph, line):
    """The largest true error over its bound."""
    assert [step.start for step in tube.steps] == [0, *(step.stop for step in tube.steps[:-1])]
    assert tube.steps[-1].stop == 1
    shares, largest = np.linspace(0, 1, 9), 0
    for step in tube.steps:
        images = torch.cat([line.image(step.start + share * (step.stop - step.start)) for share in shares])
        errors = evaluate(graph, images).flatten(1).numpy() - step.first - np.outer(shares, step.last - step.first)
        largest = max(largest, (abs(errors) / (step.radius * tube.of_watched(tube.rows) + 1e-12)).max())
    return largest


@pytest.mark.parametrize("kind", KINDS)
def test_a_tube_holds_the_true_output(kind):
    graph, line = sandwich(kind, 1), straight(1, 0.25)
    assert 1e-3 < fullness(swept(graph, line), graph, line) <= 1


def test_a_tube_holds_a_bent_line():
    graph, chord = sandwich("leaky", 2), straight(2, 0.05)
    line = Line(
        lambda at: chord.image(at) + 0.3 * at**2,
        lambda start, stop: torch.full_like(chord.image(0), 0.3 * (stop - start) ** 2 / 4),
    )
    assert 1e-2 < fullness(swept(graph, line), graph, line) <= 1


def test_the_radius_is_the_defect_with_its_feedback():
    graph, line = sandwich("tanh", 1), straight(1, 0.25)
    tube = swept(graph, line)
    step = tube.steps[0]
    defect = tube.pilot.weights.defect(tube.network.run(step.start), tube.network.run(step.stop))
    assert tube.gain > 0.3 and step.radius**2 == pytest.approx((tube.gain * step.radius) ** 2 + defect**2)
    for sector, rows in tube.hidden_rows.items():
        assert (tube.radius * rows[0] <= sector.room()[0]).all()


def test_the_pilot_and_the_certificate_share_no_probe(monkeypatch):
    streams, gain = [], tubes.certified_gain
    monkeypatch.setattr(tubes, "certified_gain", lambda *given: streams.append(given[2]) or gain(*given))
    tube = swept(sandwich("relu", 1), straight(1, 0.25))
    assert streams[0].bit_generator.seed_seq.spawn_key != tube.pilot.random.bit_generator.seed_seq.spawn_key
    assert tube.risk == tubes.RISK


def test_a_neuron_that_the_survey_saw_far_from_zero_and_that_crosses_it_gets_no_tube(monkeypatch):
    """A dip between two passes of the survey, which those of the sweep fall into."""
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 400)
    monkeypatch.setattr(tuning, "MOST_STEPS", 4000)
    kinks = layers.Dense(np.ones((3, 1)), -np.array([0.3, 0.375, 0.45]))
    graph = Graph((1, 1, 1, 1), ()).then("kinks", kinks, (3, 1, 1, 1)).then("relu", layers.Relu(), (3, 1, 1, 1))
    graph = graph.then("dip", layers.Dense(np.array([[-40.0, 80, -40]]), np.ones(1)), (1, 1, 1, 1))
    graph = graph.then("relu", layers.Relu(), (1, 1, 1, 1))
    line = Line(lambda at: torch.full((1, 1, 1, 1, 1), at, dtype=torch.float64))
    tube = Tube(linearised(graph, line), np.arange(1))
    tube.certify(np.random.SeedSequence(0))
    with pytest.raises(NoTube):
        tube.sweep(lambda *_: math.inf)
    tube.certify(np.random.SeedSequence(1))
    tube.sweep(lambda *_: math.inf)
    assert fullness(tube, graph, line) <= 1


@pytest.mark.parametrize("kind", ["log", "exp"])
def test_values_outside_a_domain_or_too_large_get_no_tube(kind):
    graph = Graph((2, 1, 2, 2), ()).then(kind, KINDS[kind], (2, 1, 2, 2))
    with pytest.raises(NoTube):
        swept(graph, straight(0, 3000, dtype=torch.float32))
