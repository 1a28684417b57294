"""The exact method against an independent MILP, and on flips that sampling would miss."""

from functools import cache

import numpy as np
import pytest
from scipy import sparse

from onnx_ops import load_model
from specs.conditions import AnyOf, LabelsChanged
from tests.engine.cases import Case, Span, assert_exact, options, solved, without_witnesses
from tests.engine.milp import Program
from tests.onnx_ops.sketch import Sketch
from unet_star import tuning
from unet_star.search import decide_voxels, find_violation
from unet_star.search.branching.branch_and_bound import Branching
from unet_star.search.outcomes import Verdict

RADII = {1: 0.7, 3: 0.4, 20: 0.15, 70: 0.12}  # by the number of parameters; each takes another route
GAP = 1e-3


@pytest.mark.parametrize("seed, classes, leak", [(0, 2, None), (1, 3, None), (2, 3, 0.1)])
@pytest.mark.parametrize("parameters", RADII)
def test_verdicts_are_the_milps(parameters, seed, classes, leak):
    case, truth = solved(seed, parameters, RADII[parameters], classes, leak)
    assert {Verdict.ROBUST, Verdict.UNSTABLE} <= set(truth)
    assert_exact(case, case.decide(), truth)


@pytest.mark.parametrize("parameters", RADII)
def test_float32_generators_give_the_same_verdicts(parameters, either_kernels, monkeypatch):
    monkeypatch.setattr(tuning, "SMALL_NETWORK", 0)
    case, truth = solved(2, parameters, RADII[parameters], 3, 0.1)
    assert_exact(case, case.decide(), truth)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_set_of_one_image_only_has_robust_and_misclassified_voxels(classes):
    case, truth = solved(1, 0, 0, classes)
    assert set(truth) == {Verdict.ROBUST, Verdict.MISCLASSIFIED}
    assert_exact(case, case.decide(), truth)


@pytest.mark.parametrize("parameters", [1, 3, 20])
def test_constraints_on_the_parameters_are_kept(parameters):
    free = solved(1, parameters, RADII[parameters], 3, None)[1]
    case = Case(1, parameters, RADII[parameters], 3)
    rows = np.random.default_rng(0).standard_normal((2 * parameters, parameters))
    case.set.matrix, case.set.limit = np.r_[rows, -rows], np.tile(0.1 * np.abs(rows).sum(1), 2)
    result = case.decide()
    truth = Program(case.proto, case.set).verdicts(result.labels)
    assert (truth != free).any()
    assert_exact(case, result, truth)
    assert ((2 * result.witnesses - 1) @ case.set.matrix.T <= case.set.limit + 1e-12).all()


@cache
def optimum(parameters, conjuncts):
    """A case, rows over its scores, and the least value of their largest. Mixing voxels makes one star loose."""
    case = Case(4, parameters, RADII[parameters], 2)
    program = Program(case.proto, case.set)
    scores = program.scores.reshape(len(program.scores), -1)
    matrix = np.random.default_rng(parameters).standard_normal((conjuncts, scores.shape[1]))
    at_centre = matrix @ case.network.run(case.set.image).ravel()
    rows = scores @ matrix.T
    rows[0] -= at_centre
    return case, matrix, at_centre + program.least(rows)


def ask(parameters, conjuncts, gap, **choices):
    case, matrix, limit = optimum(parameters, conjuncts)
    condition = AnyOf(sparse.csr_array(matrix), limit + gap, np.array([0, conjuncts]))
    return find_violation(case.network, case.set, condition, options(**choices))


@pytest.mark.parametrize("conjuncts", [1, 2])
@pytest.mark.parametrize("parameters", RADII)
def test_the_answer_changes_at_the_milps_optimum(parameters, conjuncts):
    assert ask(parameters, conjuncts, -GAP).result == "unsat"
    answer, (case, matrix, limit) = ask(parameters, conjuncts, GAP), optimum(parameters, conjuncts)
    assert answer.result == "sat"
    assert (matrix @ case.network.run(case.set.realise(answer.witness)).ravel() <= limit + GAP).all()


@pytest.mark.parametrize("conjuncts", [1, 2])
@pytest.mark.parametrize("parameters", RADII)
def test_what_can_be_met_is_never_refuted(parameters, conjuncts, monkeypatch):
    without_witnesses(monkeypatch)
    assert ask(parameters, conjuncts, GAP, timeout=0.5).result in ("unknown", "timeout")


def test_the_count_of_changed_labels_is_for_one_input():
    case, truth = solved(0, 1, RADII[1], 2, None)
    labels = case.network.segment(case.image)[0]
    seen = (case.network.segment(case.set.realise(point))[0] for point in np.linspace([0], [1], 1001))
    most = max(np.count_nonzero(one != labels) for one in seen)
    assert most < np.count_nonzero(truth != Verdict.ROBUST)
    answers = (find_violation(case.network, case.set, LabelsChanged(labels, n), options()) for n in (most - 1, most))
    assert [answer.result for answer in answers] == ["sat", "unsat"]


@pytest.mark.parametrize("parameters", [1, 2, 5, 20, 70])
def test_a_flip_in_a_thin_slab_is_found(parameters):
    """The margins are flat outside the slab, so no gradient leads to it. The second voxel's peak is just too low."""
    s, centre, half = Sketch(1, parameters, 1, 1, 2), 0.3137, 5e-5
    shares = s.rng.uniform(0.5, 1, parameters)
    shares /= shares.sum()
    ones = np.ones((1, 1, 1))
    sides = s.Relu(s.Conv("x", np.multiply.outer([shares, -shares], ones), [-centre, centre]))
    peak = s.Relu(s.Conv(sides, np.full((1, 2, 1, 1, 1), -0.5 / half), [1.0]))
    s.Add(s.Conv(peak, np.multiply.outer([[0.0], [1.0]], ones)), np.reshape([0.5, 1.1, 0, 0], (1, 2, 1, 1, 2)))
    image = np.zeros((parameters, 1, 1, 2), np.float32)
    members = Span(image + 0.5, np.multiply.outer(np.eye(parameters) / 2, np.ones((1, 1, 2))))
    result = decide_voxels(load_model(s.proto()).segmenter(image.shape), image, members, options())
    assert result.verdicts.ravel().tolist() == [Verdict.UNSTABLE, Verdict.ROBUST]
    assert abs(result.witnesses[result.witness_of.flat[0]] @ shares - centre) < 1.01 * half


def test_a_tree_goes_on_from_where_its_last_turn_stopped(monkeypatch):
    monkeypatch.setattr(tuning, "FIRST_TURN_SECONDS", 1e-6)
    monkeypatch.setattr(tuning, "MOST_CORNER_PARAMETERS", 0)
    run, turns = Branching.run, []

    def one_batch(tree, turn, memory):
        turns.append(tree)
        return run(tree, OneBatch(), memory)

    monkeypatch.setattr(Branching, "run", one_batch)
    case, truth = solved(0, 3, 1.0, 3, None)
    assert_exact(case, case.decide(), truth)
    assert len(turns) > len(set(turns))


class OneBatch:
    looks = 0

    @property
    def left(self):
        self.looks += 1
        return 2 - self.looks
