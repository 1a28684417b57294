"""The certified gain inside the search. Most tests switch witnesses off, since one would hide a wrong proof."""

import gc
import weakref

import numpy as np
import pytest

import unet_star
from onnx_ops.inference.sliding import sliding_window
from specs import perturb
from specs.conditions import LabelsChanged
from tests.engine.cases import SHAPE, Case, Span, assert_exact, options, solved, without_witnesses
from tests.onnx_ops.sketch import Sketch
from tests.rounding.cases import behind_a_long_sum, limits_proved, needs, segment
from unet_star import tuning
from unet_star.errors import InputError, TooWide
from unet_star.gain.branches import branches_of
from unet_star.gain.tube import RISK, Tube
from unet_star.search import by_gain, cascade, decide_voxels, find_violation
from unet_star.search.outcomes import Verdict
from unet_star.search.stops import TIE

pytestmark = pytest.mark.usefixtures("always_gain")
LINE = 2, 1, 0.5, 3


@pytest.fixture
def proofs_only(monkeypatch):
    without_witnesses(monkeypatch)
    monkeypatch.setattr(tuning, "GAIN_HALVINGS", 0)


def normalised(shape, seed=0):
    s = Sketch(1, *shape, seed=seed)
    x = "x"
    for channels in shape[0], 3:
        x = s.LeakyRelu(s.InstanceNormalization(s.conv(x, channels, 3), np.ones(3), np.zeros(3)), alpha=0.1)
    s.Conv(x, np.array([[1.0, -1, 0], [0, 0.5, -0.5]]).reshape(2, 3, 1, 1, 1))
    return s.model()


def assert_decided_as_sampled(network, image, members, found, share):
    """No sampled member flips a robust voxel, and most of the others are robust."""
    flips = np.zeros(found.labels.shape, bool)
    for at in np.linspace(0, 1, 101):
        point = np.full(members.parameters, at)
        flips |= network.segment(members.realise(point))[0] != members.expected_labels(found.labels, point, point)
    assert flips.any() and not (found.verdicts[flips] == Verdict.ROBUST).any()
    assert (found.verdicts[~flips] == Verdict.ROBUST).mean() >= share and found.error_probability >= RISK


def test_verdicts_are_those_of_a_milp():
    case, truth = solved(*LINE)
    found = case.decide()
    assert_exact(case, found, truth)
    assert {*truth} >= {0, 1, 2} and set(found.stages) == {"observed", "gain"}
    assert 0 < found.error_probability < 1e-15 and found.proved_part.high - found.proved_part.low == 1


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("place", [0.3127, 0.77031, 2e-6])
def test_a_needle_in_a_millionth_of_the_range_is_not_proved_away(proofs_only, place, depth):
    """The first voxel flips only in the needle, which a second ReLU may hide; the second never flips."""
    s = Sketch(1, 1, 1, 1, 2, dtype=np.float64)
    dip = s.Mul(s.Abs(s.Sub("x", place)), 1e6)
    score = s.Sub(0.5, dip) if depth == 1 else s.Sub(s.Relu(s.Sub(1.0, dip)), 0.5)
    s.Concat(s.Mul(score, 0.0), score, axis=1)
    network, image = s.model().segmenter((1, 1, 1, 2)), np.array([[[[0.0, 9.0]]]])
    members = Span(image + [0.5, 0], np.array([[[[[0.5, 0]]]]]))
    assert network.segment(members.realise(np.array([place])))[0].ravel().tolist() == [1, 0]
    found = decide_voxels(network, image, members, options())
    assert found.verdicts.ravel().tolist() == [Verdict.UNKNOWN, Verdict.ROBUST] and "gain" in found.stages


def test_a_margin_that_rounding_alone_breaks_is_not_proved(proofs_only):
    """In real numbers it is 1e-5 everywhere. The runtime loses more in adding 64, which the graph folds away."""
    s = Sketch(1, 1, 1, 1, 1)
    lost = s.Sub(s.Relu(s.Sub(s.Add("x", 64.0), 64.0)), "x")
    s.Concat(s.Add(s.Mul(lost, 4.2), 1 + 1e-5), s.Add(s.Mul("x", 0.0), 1.0), axis=1)
    network, image = s.model().segmenter((1, 1, 1, 1)), np.zeros((1, 1, 1, 1), np.float32)
    members = perturb(image, ["offset low=0 high=1"])
    assert any(network.segment(members.realise(np.array([at])))[0].any() for at in np.linspace(0, 1, 997))
    found = decide_voxels(network, image, members, options())
    assert found.verdicts.item() == Verdict.UNKNOWN and found.advice == (TIE.advice,) and found.error_probability


@pytest.mark.parametrize(
    "text",
    [
        "beam-hardening low=-0.3 high=0.3",
        "gamma low=0.9 high=1.1",
        "rotation degrees=1 axis=z",
        "translation pixels=0,0.05,0",
    ],
)
def test_instance_norm_under_each_kind_of_line(proofs_only, text):
    image = np.random.default_rng(0).standard_normal(shape := (1, 3, 8, 8)).astype(np.float32)
    network, members = normalised(shape).segmenter(shape), perturb(image, [text])
    found = decide_voxels(network, image, members, options(seed=0))
    assert_decided_as_sampled(network, image, members, found, 0.95)


def test_windows_and_mirrors_are_networks_of_their_own(proofs_only):
    image = np.random.default_rng(0).standard_normal(shape := (1, 3, 6, 9)).astype(np.float32)
    model = sliding_window(normalised((1, 3, 6, 6)), shape, (3, 6, 6), 0.5, "gaussian", mirror=[1])
    network, members = model.segmenter(shape), perturb(image, ["beam-hardening low=-0.3 high=0.3"])
    found = decide_voxels(network, image, members, options(seed=0))
    assert len(branches_of(network.graph)) == 4 and found.error_probability == pytest.approx(4 * RISK, abs=0)
    assert_decided_as_sampled(network, image, members, found, 0.95)


def test_constants_after_the_branches_count_once(proofs_only):
    s = Sketch(1, *SHAPE)
    terms = (s.conv(s.Tanh(s.conv("x", 1, 2)), 2, 2) for _ in range(2))
    s.conv(s.Add(s.Add(*terms), np.array([1.0, -1]).reshape(2, 1, 1, 1)), 2, 2)
    image = s.rng.standard_normal(SHAPE).astype(np.float32)
    network, members = s.model().segmenter(SHAPE), perturb(image, ["offset low=-0.6 high=0.6"])
    assert len(branches_of(network.graph)) == 2
    assert_decided_as_sampled(network, image, members, decide_voxels(network, image, members, options(seed=0)), 0.8)


def test_a_seed_gives_the_same_proof_and_the_default_is_fresh():
    case = Case(*LINE)
    first, second = case.decide(), case.decide()
    again = case.decide(seed=first.seed)
    assert first.seed != second.seed and first.slack != second.slack
    assert (again.seed, again.slack) == (first.seed, first.slack) and (again.verdicts == first.verdicts).all()


@pytest.mark.parametrize("choice", [{"certificate": True}, {"method": "star"}, {"method": "paper"}])
def test_certificates_and_the_published_methods_use_no_probes(choice):
    found = Case(*LINE).decide(**choice)
    assert found.error_probability == 0 and "gain" not in found.stages


def test_a_star_that_proves_little_hands_over(monkeypatch):
    def no_star(*_):
        raise TooWide("too wide")

    monkeypatch.setattr(tuning, "GAIN_PASSES", 1e9)
    case, truth = solved(*LINE)
    assert "gain" not in case.decide().stages
    monkeypatch.setattr(cascade, "output_star", no_star)
    found = case.decide()
    assert_exact(case, found, truth)
    assert {"star", "gain"} <= set(found.stages)


def test_a_count_is_proved_with_its_error_probability():
    case, truth = solved(*LINE)
    labels = case.network.segment(case.image)[0]
    answer = find_violation(case.network, case.set, LabelsChanged(labels, int((truth > 0).sum())), options(seed=3))
    assert (answer.result, answer.seed) == ("unsat", 3) and answer.error_probability >= RISK


def test_an_interrupt_in_the_middle_proves_nothing_and_a_checkpoint_goes_on(tmp_path, monkeypatch):
    case, truth = solved(*LINE)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Tube, "sweep", interrupt)
        stopped = case.decide(checkpoint=tmp_path / "checkpoint")
    assert stopped.status == "timeout" and not (stopped.verdicts == Verdict.ROBUST).any()
    resumed = case.decide(checkpoint=tmp_path / "checkpoint")
    assert_exact(case, resumed, truth)
    assert resumed.seed == stopped.seed
    with pytest.raises(InputError, match="--certificate"):
        case.decide(checkpoint=tmp_path / "checkpoint", certificate=True)
    assert resumed.error_probability >= stopped.error_probability + RISK == 2 * RISK


def test_certify_states_the_chance_that_its_probes_misled_it(always_gain):
    sketch = Sketch(1, 1, 8, 8)
    hidden = sketch.Tanh(sketch.conv("x", 1, 4, rank=2))
    sketch.Gemm(sketch.Flatten(sketch.GlobalAveragePool(hidden)), sketch.weights(4, 2), np.array([50.0, 0]))
    data = {"images": sketch.rng.random((1, 1, 8, 8), np.float32), "labels": np.array([0])}
    report = unet_star.certify(sketch.proto(), data, "offset low=-0.01 high=0.01", options=options())
    assert report["verdicts"] == ["certified"] and 0 < report["error_probability"] < 1e-9
    assert report["options"]["seed"] is not None


@pytest.mark.parametrize(("power", "scale"), [(-1.0, 1e15), (-0.5, 1e18)])
def test_a_curvature_that_underflows_still_counts(proofs_only, power, scale):
    """The margin is a power less its tangent at 1.37, and dips below zero there."""
    s, slope = Sketch(1, 1, 1, 1, 1), power * 1.37 ** (power - 1)
    huge = s.Mul("x", scale)
    curve = s.Mul(s.Reciprocal(huge) if power == -1 else s.Pow(huge, power), scale**-power)
    s.Concat(s.Mul("x", 0.0), s.Add(s.Add(curve, s.Mul("x", -slope)), slope * 1.37 - 1.37**power - 2e-4), axis=1)
    network, image = s.model().segmenter((1, 1, 1, 1)), np.ones((1, 1, 1, 1), np.float32)
    members = perturb(image, ["offset low=0 high=1"])
    assert network.segment(image)[0].item() != network.segment(members.realise(np.array([0.37])))[0].item()
    assert decide_voxels(network, image, members, options(seed=0)).verdicts.item() == Verdict.UNKNOWN


def test_every_piece_gets_its_first_bound_before_any_is_halved(monkeypatch):
    """Otherwise a timeout could come while one end chases its last voxels, and no voxel would be robust."""
    tried, attempt = [], by_gain.attempt._Attempt

    class LeavesAll(attempt):
        def run(self):
            unit = self.found.unit
            tried.append((unit.depth, unit.low[0], self.found.clock.fair_seconds / self.found.clock.seconds))
            return self.found.open[:0]

    monkeypatch.setattr(by_gain.attempt, "_Attempt", LeavesAll)
    monkeypatch.setattr(by_gain.attempt, "gain_pieces", lambda *_: 4)
    monkeypatch.setattr(tuning, "GAIN_HALVINGS", 1)
    Case(*LINE).decide()
    assert [depth for depth, _, _ in tried] == [0] * 4 + [1] * 8
    assert [share for _, _, share in tried[:5]] == pytest.approx([1 / 4, 1 / 3, 1 / 2, 1, 1])


@pytest.mark.parametrize(("columns", "windows"), [(slice(0, 3), 1), (slice(0, 4), 2), (slice(9, 12), 1)])
def test_only_the_windows_that_a_region_lies_in_are_certified(proofs_only, columns, windows):
    image = np.random.default_rng(0).standard_normal(shape := (1, 3, 6, 12)).astype(np.float32)
    network = sliding_window(normalised((1, 3, 6, 6)), shape, (3, 6, 6), 0.5, "gaussian").segmenter(shape)
    members, asked = perturb(image, ["beam-hardening low=-0.6 high=0.6"]), np.zeros(shape[1:], bool)
    asked[..., columns] = True
    found = decide_voxels(network, image, members, options(seed=0), asked=asked)
    labels = [network.segment(members.realise(np.array([at])))[0] for at in np.linspace(0, 1, 101)]
    flips, is_robust = np.any(labels != found.labels, 0), found.verdicts == Verdict.ROBUST
    assert found.error_probability == pytest.approx(windows * RISK, abs=0) and flips[asked].any()
    assert not is_robust[flips | ~asked].any() and is_robust[asked & ~flips].mean() > 0.9


def test_the_slack_covers_the_error_of_a_long_sum(proofs_only, monkeypatch):
    monkeypatch.setattr("tests.rounding.cases.MOST_STEPS", np.inf)
    sketch, image = behind_a_long_sum()
    network = sketch.model().function()
    members = segment(network, image, image + 1e-6)
    assert limits_proved(network, members, room=0.1, count=1, seconds=30).all()
    needs(monkeypatch, "LONG_SUM", lambda: not limits_proved(network, members, count=1, seconds=30).any(), np.inf)


def test_a_branch_that_may_overflow_is_not_left_out_for_a_weight_of_zero(proofs_only):
    """A mask gives the first voxel none of a spike, but at the spike's peak zero times infinity takes its label."""
    s = Sketch(1, 1, 1, 1, 2)
    spike = s.Exp(s.Sub(200.0, s.Mul(s.Abs(s.Sub("x", 0.3127)), 1e5)))
    mask = np.array([1.0, 0.0])
    s.Sub(s.Add(s.Mul(s.Relu(s.Add("x", 1.0)), mask), s.Mul(spike, 1 - mask)), 0.5)
    network, image = s.model().segmenter((1, 1, 1, 2)), np.array([[[[0.0, 9.0]]]])
    members = Span(image + [0.5, 0], np.array([[[[[0.5, 0]]]]]))
    assert len(branches_of(network.graph)) == 2
    assert np.isnan(network.segment(members.realise(np.array([0.3127])))[1][1, 0, 0, 0])
    found = decide_voxels(network, image, members, options(seed=0), asked=np.array([[[True, False]]]))
    assert found.verdicts[0, 0, 0] == Verdict.UNKNOWN and "gain" in found.stages


def test_a_tube_is_freed_when_its_proof_is_stopped(proofs_only, monkeypatch):
    tubes = []

    def stop(tube, wanted):
        tubes.append(weakref.ref(tube))
        tube.cycle = tube
        raise KeyboardInterrupt

    monkeypatch.setattr(Tube, "sweep", stop)
    gc.disable()
    try:
        solved(*LINE)[0].decide()
        assert tubes and not any(tube() for tube in tubes)
    finally:
        gc.enable()
