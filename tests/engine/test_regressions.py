"""Proofs that hold in real arithmetic, and that onnxruntime would contradict."""

import numpy as np
import pytest
from scipy import sparse

from specs import perturb
from specs.conditions import AnyOf
from tests.onnx_ops.sketch import Sketch
from unet_star.options import Options
from unet_star.search import decide_voxels, find_violation
from unet_star.search.outcomes import Verdict

OPTIONS = Options(workers=1, device="cpu", timeout=3)
ONE = np.zeros((1, 1, 1, 1), np.float32)


def scores(sketch, x, gains, biases):
    return sketch.Conv(x, np.reshape(gains, (-1, 1, 1, 1, 1)).astype(float), np.array(biases, float))


def verdict(sketch, low, high):
    """Of the one voxel, which is 0 in the clean image; and whether an end of its range changes its label."""
    network, members = sketch.model().segmenter(ONE.shape), perturb(ONE, [f"patch corner=0,0 size=1 {low=} {high=}"])
    labels = {network.segment(np.full_like(ONE, value))[0].item() for value in (0, low, high)}
    return decide_voxels(network, ONE, members, OPTIONS).verdicts.item(), len(labels) > 1


def test_the_slack_grows_with_a_set_that_is_far_larger_than_its_centre():
    s = Sketch(1, *ONE.shape)
    scores(s, "x", [1, 1], [0, 1e-3])
    found, flips = verdict(s, -1e6, 1e6)
    assert flips and found != Verdict.ROBUST


def test_the_slack_covers_the_rounding_of_the_input():
    s = Sketch(1, 1)
    s.Sub("x", 1000.0)
    members = perturb(ONE, ["patch corner=0,0 size=1 low=1000.00001 high=1000.00002"])
    at_most = AnyOf(sparse.csr_array([[1.0]]), np.array([1e-6]), np.array([0, 1]))
    assert find_violation(s.model().function(), members, at_most, OPTIONS).result != "unsat"


@pytest.mark.parametrize("gain", [1, -1])
def test_a_final_sigmoid_that_saturates_ties_its_channels(gain):
    s = Sketch(1, *ONE.shape)
    s.Sigmoid(scores(s, "x", [gain, gain], [0, 2]))
    found, flips = verdict(s, 0, 30)
    assert flips and found != Verdict.ROBUST
    assert verdict(s, 0, 6) == (Verdict.ROBUST, False)


def test_backward_bounds_prove_nothing_where_the_model_overflows():
    s, image = Sketch(1, 1, 1, 1, 64), np.zeros((1, 1, 1, 64), np.float32)
    signs = np.resize([1.0, -1.0], 64)
    hidden = s.Relu(s.MatMul(s.Flatten("x"), 1e28 * signs[:, None]))
    s.Gemm(hidden, np.array([[1e-30, 1e-30]]), np.array([1e9, 0]))
    network, members = s.model().segmenter(image.shape), perturb(image, ["noise eps=6e8"])
    assert np.isinf(network.run(members.realise((signs + 1) / 2))).all()
    assert decide_voxels(network, image, members, OPTIONS).verdicts.item() == Verdict.UNKNOWN
