"""Stars that hold only at some outputs, and the previews that choose those."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.engine.cases import assert_exact, assert_sound, corners_and_samples, solved, without_witnesses
from tests.engine.test_transformers import windows
from tests.onnx_ops.sketch import Sketch, unet
from tests.scale.cases import case, coarse, decide, normalised, residual, unpadded
from unet_star import tuning
from unet_star.graph.rewrite import simplified
from unet_star.options import Algorithm
from unet_star.search import scheduler
from unet_star.search.job import work
from unet_star.search.stages import star as first_star
from unet_star.star import TensorStar, propagation
from unet_star.star.focus import Focus, focus_of_each
from unet_star.star.generators.chunks import Cache
from unet_star.star.propagation import walk_graph
from unet_star.star.walk import Walk


def ragged(s):
    """Uneven strides, dilations and paddings both ways, and a leak below zero."""
    low = s.LeakyRelu(s.conv("x", 1, 3, strides=[1, 3, 2], dilations=[1, 1, 2], pads=[0, 2, 1, 1, 0, 2]), alpha=-0.5)
    up = s.ConvTranspose(low, s.weights(3, 3, 2, 3, 4), strides=[1, 2, 3], dilations=[2, 2, 1], pads=[0, 1, 2, 1, 0, 0])
    return s.conv(s.Relu(up), 3, 2)


def smooth(s):
    skip = s.Relu(s.conv("x", 1, 3))
    return s.conv(s.Relu(s.Mul(s.Sigmoid(s.conv(skip, 3, 3)), skip)), 3, 2)


def stacked(s):
    return s.conv(s.Relu(s.Concat(s.Relu(s.conv("x", 1, 2)), s.conv("x", 1, 2), axis=3)), 2, 2)


def excited(s):
    """A gate for each channel from the whole volume, and a Softmax over the channels."""
    x = s.Relu(s.conv("x", 1, 3))
    gated = s.Relu(s.Mul(x, s.Sigmoid(s.GlobalAveragePool(x))))
    return s.conv(s.Relu(s.conv(s.Softmax(gated, axis=1), 3, 2)), 2, 2)


BUILDS = [unet, residual, unpadded, coarse, ragged, smooth, stacked, normalised, excited]


@pytest.fixture
def eager(monkeypatch):
    """A preview at every ReLU."""
    monkeypatch.setattr(tuning, "PREVIEW_COST", 0)
    monkeypatch.setattr(tuning, "KEPT_COST", 0)
    monkeypatch.setattr(tuning, "LEAST_PREVIEW_COST", -1)


class Question:
    def __init__(self, build, seed, radius):
        s = Sketch(1, 1, 8, 14, 16, seed=seed)
        build(s)
        network, self.rng = s.model().function(peel=False), s.rng
        self.graph = simplified(network.graph) if seed % 2 else network.graph
        self.shape = self.graph.shape(self.graph.output)
        enclosure = windows(s.rng, self.graph.input_shape, radius)
        self.star, self.points = TensorStar.enclosing(enclosure), corners_and_samples(s.rng, enclosure.variables, 8)
        images = enclosure.anchor + np.tensordot(self.points, self.star.generators.numpy(), 1)
        self.values = np.array([network.run(image) for image in images]).reshape(len(images), self.shape[0], -1)
        self.voxels = s.rng.permutation(self.values.shape[2])

    def walk(self, **settings):
        return walk_graph(self.star, Walk(self.graph, self.star.anchor, Algorithm(), 1e9, **settings))

    def assert_holds(self, out, voxels, own):
        """With each input's own values for the first `own` variables."""
        generators = out.generators.flatten(2).numpy()[..., voxels]
        play = out.radius.flatten(1).numpy()[:, voxels] - np.abs(generators[:own]).sum(0)
        centre = out.anchor.flatten(1).numpy()[:, voxels] + np.tensordot(self.points[:, :own], generators[:own], 1)
        assert (np.abs(self.values[..., voxels] - centre) - play).max() <= 1e-5


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("build", BUILDS)
def test_a_focused_star_holds_at_the_wanted_voxels(build, seed):
    question = Question(build, seed, 0.1)
    wanted = question.voxels[: 1 + seed]
    out = question.walk(focus=focus_of_each(question.graph, Focus.around(wanted, question.shape)))
    question.assert_holds(out, wanted, question.points.shape[1])
    if build not in (smooth, normalised, excited):  # which give variables to their largest errors, wherever those lie
        whole = question.walk()
        assert out.predicate.variables < whole.predicate.variables or seed
        for one, other in (out.anchor, whole.anchor), (out.radius, whole.radius):
            torch.testing.assert_close(one.flatten(1)[:, wanted], other.flatten(1)[:, wanted])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("build", BUILDS)
def test_each_preview_holds_at_the_voxels_still_wanted(build, seed, eager):
    question = Question(build, seed, [0.02, 0.3][seed // 2])
    wanted = [question.voxels]

    def look(loose):
        question.assert_holds(loose, wanted[-1], min(loose.generator_count, question.points.shape[1]))
        wanted.append(question.voxels[: max(8 // len(wanted) ** 2, 1)])
        return Focus.around(wanted[-1], question.shape)

    question.assert_holds(question.walk(on_preview=look), wanted[-1], question.points.shape[1])
    assert len(wanted) > 1


@pytest.mark.parametrize("build", [unet, residual, ragged, smooth, normalised])
def test_blocks_that_are_made_again_in_a_narrower_focus_hold(build, eager, monkeypatch):
    monkeypatch.setattr(Cache, "admits", lambda *_: False)
    question = Question(build, 1, 0.05)
    wanted = [question.voxels]

    def look(loose):
        question.assert_holds(loose, wanted[-1], min(loose.generator_count, question.points.shape[1]))
        wanted.append(question.voxels[: max(40 // len(wanted) ** 3, 1)])
        return Focus.around(wanted[-1], question.shape)

    question.assert_holds(question.walk(on_preview=look), wanted[-1], question.points.shape[1])
    assert len(wanted) > 1


@pytest.mark.parametrize("variables", [0, 1024])
def test_a_softmax_along_voxels_keeps_the_errors_of_those_out_of_focus(variables, monkeypatch):
    monkeypatch.setattr(tuning, "ERROR_VARIABLES", variables)
    s = Sketch(1, 200, 1, 1, 3)
    s.Neg(s.Softmax("x"))
    network, (centre, generator) = s.model().function(), 2 * s.rng.standard_normal((2, 200, 1, 1, 3))
    star, focus = TensorStar.of(centre, generator[None]), Focus.around(np.array([0]), centre.shape)
    out = walk_graph(
        star, Walk(network.graph, star.anchor, Algorithm(), 1e9, focus=focus_of_each(network.graph, focus))
    )
    values = np.array([network.run(centre + v * generator) for v in np.linspace(-1, 1, 11)])
    assert (abs(values - out.anchor.numpy()) <= out.radius.numpy() + 1e-6)[..., 0].all()


def test_a_preview_that_overflows_is_passed_over(eager, monkeypatch):
    boxed, seen = propagation.boxed, []

    def overflowing(star, *rest):
        return replace(boxed(star, *rest), remainder=torch.full_like(star.anchor, torch.inf))

    monkeypatch.setattr(propagation, "boxed", overflowing)
    question = Question(unet, 0, 0.1)
    question.assert_holds(question.walk(on_preview=seen.append), question.voxels, question.points.shape[1])
    assert not seen


@pytest.mark.parametrize("arguments", [(0, 1, 0.7, 2, None), (1, 3, 0.4, 3, None), (2, 20, 0.15, 3, 0.1)])
def test_verdicts_with_previews_are_those_of_a_milp(arguments, eager, monkeypatch):
    (case, truth), previews, narrowed = solved(*arguments), [], first_star._narrowed
    monkeypatch.setattr(first_star, "_narrowed", lambda *given: previews.append(given) or narrowed(*given))
    assert_exact(case, case.decide(), truth)
    assert previews
    without_witnesses(monkeypatch)
    assert_sound(case, case.decide(method="star"), truth)


def test_the_slack_is_reported_when_a_preview_decides_everything(eager, monkeypatch):
    monkeypatch.setattr(scheduler, "work", lambda source, job, watch: work(source, job))  # unwatched, as in a fork
    question = case("offset low=-1e-6 high=1e-6", shape=(4, 8, 8))
    assert 0 < decide(question).slack < 1e-3
