"""Out of time, memory or digits, a result is only less complete."""

import itertools
import math
import multiprocessing

import numpy as np
import pytest
import torch

from tests.engine.cases import Case, Span, assert_exact, assert_sound, options, solved
from tests.onnx_ops.sketch import Sketch, unet
from unet_star import clock, tuning
from unet_star.execution.budget import RUNTIME_BYTES
from unet_star.search import decide_voxels
from unet_star.search.outcomes import Verdict
from unet_star.star import TensorStar, reach
from unet_star.star.generators import chunks
from unet_star.tiling import memory


def stop_at(monkeypatch, last, error):
    """Ends the search at its `last` look at the clock; gives the counter of looks."""
    looks = itertools.count()

    def check(self):
        if (look := next(looks)) == last and error:
            raise error
        if look == last:
            monkeypatch.setattr(clock.Clock, "left", -1.0)
        if self.left <= 0:
            raise clock.OutOfTime

    monkeypatch.setattr(clock.Clock, "check", check)
    return looks


@pytest.mark.parametrize("error", [None, KeyboardInterrupt], ids=["timeout", "ctrl-c"])
@pytest.mark.parametrize(
    "method, parameters, radius", [("exact", 1, 0.7), ("exact", 3, 0.4), ("exact", 70, 0.12), ("star", 20, 0.15)]
)
def test_a_search_that_is_cut_short_anywhere_is_sound(method, parameters, radius, error, monkeypatch):
    case, truth = solved(2, parameters, radius, 3, 0.1)
    looks = stop_at(monkeypatch, math.inf, error)
    whole = case.decide(method=method)
    total, unknown = next(looks), []
    # The cuts crowd towards the end, where verdicts are made.
    for last in np.unique(total - np.geomspace(1, total, 10).round()):
        with monkeypatch.context() as patch:
            stop_at(patch, last, error)
            result = case.decide(method=method)
        assert_sound(case, result, truth)
        assert result.status == "timeout" or (result.verdicts == whole.verdicts).all()
        unknown.append(np.count_nonzero(result.verdicts == Verdict.UNKNOWN))
    assert unknown[0] > truth.size / 2 and (parameters == 1 or unknown[-1] < unknown[0])


def test_a_timeout_among_the_papers_lps_leaves_no_worker(monkeypatch):
    def late(self):
        if multiprocessing.active_children():
            raise clock.OutOfTime

    monkeypatch.setattr(clock.Clock, "check", late)
    monkeypatch.setattr(tuning, "LP_ROWS_PER_JOB", 4)
    case, truth = solved(1, 3, 0.4, 3, None)
    result = case.decide(method="paper", workers=2)
    assert_sound(case, result, truth)
    assert result.status == "timeout" and not multiprocessing.active_children()


@pytest.mark.parametrize("method", ["exact", "paper"])
def test_too_little_memory_for_a_star_ends_with_advice(method):
    """The set is wide, so that the ways without a star leave something open."""
    case = Case(2, 20, 0.4, 3)
    roomy, result = case.decide(method="star"), case.decide(method=method, memory=0.01)
    assert_sound(case, result, roomy.verdicts.ravel())
    assert (result.verdicts == Verdict.UNKNOWN).any() and "--memory" in " ".join(result.advice)


@pytest.fixture
def refusals(monkeypatch):
    """One entry for each block that was offered, true if it had to be left for recomputation."""
    refused, admits = [], chunks.Cache.admits

    def noting(*arguments):
        refused.append(not admits(*arguments))
        return not refused[-1]

    monkeypatch.setattr(chunks.Cache, "admits", noting)
    return refused


def test_recomputed_generators_are_the_kept_ones(refusals):
    s = Sketch(1, 1, 4, 4, 4)
    unet(s)
    graph = s.model().function().graph
    start = TensorStar.of(s.rng.standard_normal((1, 4, 4, 4)), 0.003 * s.rng.standard_normal((6, 1, 4, 4, 4)))
    roomy = reach(graph, start)
    assert not any(refusals)
    tight = reach(graph, start, memory=8e-6)
    assert any(refusals)
    torch.testing.assert_close(tight.ranges(), roomy.ranges())
    torch.testing.assert_close(tight.generators[:6], roomy.generators[:6])


@pytest.mark.parametrize("spare", [8e3, 6e4])
def test_little_memory_gives_the_same_verdicts(spare, refusals):
    case, truth = solved(0, 3, 0.4, 2, None)
    needed = RUNTIME_BYTES + memory.dense_bytes(case.network.graph)
    result = case.decide(memory=(needed + spare) / 1e9)
    assert_exact(case, result, truth)
    assert any(refusals) or spare > 1e4


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("method", ["exact", "star", "paper"])
@pytest.mark.parametrize("size", [1e39, 1e300, np.inf, np.nan])
def test_a_set_that_overflows_the_model_proves_nothing(method, size):
    case = Case(0, 20, 0.1)
    case.set.generators[0] = size
    result = case.decide(method=method, timeout=5)
    assert not np.isin(result.verdicts, [Verdict.ROBUST, Verdict.MISCLASSIFIED]).any()


@pytest.mark.parametrize("method", ["exact", "star"])
def test_an_overflow_inside_the_model_is_unknown_with_advice(method):
    """In real numbers the margin is always positive. In float32 the hidden layer is infinite at one end."""
    s = Sketch(1, 1, 1, 1, 1)
    hidden = s.Relu(s.Conv("x", np.full((1, 1, 1, 1, 1), 1e30)))
    s.Conv(hidden, np.reshape([2e-30, 1e-30], (2, 1, 1, 1, 1)), [1e4, 0.0])
    image = np.ones((1, 1, 1, 1), np.float32)
    members = Span(2e8 * image, np.full((20, 1, 1, 1, 1), 0.9e7))
    result = decide_voxels(s.model().segmenter(image.shape), image, members, options(method=method))
    assert result.verdicts.item() == Verdict.UNKNOWN and "overflow" in " ".join(result.advice)


@pytest.mark.parametrize("parameters", [1, 3, 20])
def test_a_tie_is_unknown(parameters):
    """The rival draws level at one corner and never leads, so there is neither a proof nor a witness."""
    s = Sketch(1, 1, 1, 1, 1)
    s.Conv(s.Relu("x"), np.reshape([1.0, 0.0], (2, 1, 1, 1, 1)))
    image = np.full((1, 1, 1, 1), parameters, np.float32)
    members = Span(image, np.ones((parameters, 1, 1, 1, 1)))
    result = decide_voxels(s.model().segmenter(image.shape), image, members, options())
    assert result.verdicts.item() == Verdict.UNKNOWN and "rounding" in " ".join(result.advice)
