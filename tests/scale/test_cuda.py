"""The CUDA path on a real GPU."""

import numpy as np
import pytest
import torch

from onnx_ops.precision import all_digits
from tests.engine.cases import assert_exact, assert_sound, solved, without_witnesses
from tests.engine.test_exact import RADII
from tests.scale.cases import case, decide
from tests.scale.test_device import QUESTIONS
from unet_star import tuning

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("small", [0, tuning.SMALL_NETWORK], ids=["float32", "float64"])
@pytest.mark.parametrize("parameters", RADII)
def test_verdicts_are_the_milps(parameters, small, monkeypatch):
    monkeypatch.setattr(tuning, "SMALL_NETWORK", small)
    question, truth = solved(2, parameters, RADII[parameters], 3, 0.1)
    assert_exact(question, question.decide(device="cuda"), truth)
    without_witnesses(monkeypatch)
    assert_sound(question, question.decide(device="cuda", timeout=3), truth)


@pytest.mark.parametrize(("text", "build", "method"), QUESTIONS)
def test_verdicts_agree_with_the_cpus(text, build, method):
    question = case(text, build, shape=(4, 8, 8))
    here, there = (decide(question, method=method, timeout=10, device=device).verdicts for device in ("cpu", "cuda"))
    assert (there == 0).any() and ((here == 0) == (there == 0))[(here != 3) & (there != 3)].all()


@pytest.mark.parametrize("kernel", [(3, 3, 3), (1, 3, 3), (1, 5, 5), (1, 11, 11)])
@pytest.mark.parametrize(("batch", "channels", "side"), [(1, 4, 64), (64, 64, 16), (512, 32, 8), (128, 128, 32)])
def test_a_convolution_errs_only_by_its_own_terms(kernel, batch, channels, side):
    """The slack assumes sums of products. TF32, Winograd or an FFT would err by far more, or by far neighbours."""
    rng, depth = np.random.default_rng(0), kernel[0] + 1
    x = rng.standard_normal((batch, channels, kernel[0] // 2 * depth + 1, side, side))
    x[..., ::13, ::13] *= 1e6
    x, weight = (torch.tensor(a).float().cuda() for a in (x, rng.standard_normal((channels, channels, *kernel))))
    for convolve in torch.conv3d, torch.conv_transpose3d:
        padding = [size // 2 for size in kernel]
        with all_digits("cuda"):
            found = convolve(x, weight, padding=padding)
        exact = convolve(x.double(), weight.double(), padding=padding)
        terms = convolve(x.double().abs(), weight.double().abs(), padding=padding)
        assert ((found - exact).abs() <= 32 * torch.finfo().eps * terms).all()
