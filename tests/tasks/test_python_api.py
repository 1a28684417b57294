import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import torch

import unet_star
from unet_star import TensorStar, native


def test_a_reached_star_holds_onnxruntimes_outputs_and_no_others(model, grey):
    anchor, generator = grey[None] + 0.3, np.random.default_rng(0).normal(0, 1e-3, (8, 10))
    scores, session = unet_star.reach(model, TensorStar.of(anchor, [generator])), onnxruntime.InferenceSession(model)
    for at in 0, -1, 1:
        output = session.run(None, {"image": np.float32(anchor + at * generator)[None]})[0][0]
        assert scores.contains(output) and not scores.contains(output + 1e-2)


def test_a_flat_star_has_the_ranges_of_its_constraints():
    star = TensorStar.of([1.0, 2.0], [[1, 0], [1, 1]], np.array([[1.0, 1.0]]), np.array([0.0]))
    np.testing.assert_allclose([end.flatten() for end in star.ranges("highs")], [[-1, 1], [1, 3]], atol=1e-4)
    assert star.contains(np.array([0.5, 2.5])) and not star.contains(np.array([1.5, 2.5]))
    with pytest.raises(unet_star.InputError, match="do not fit"):
        TensorStar.of([1.0, 2.0], [[1, 0, 0]])


def test_highs_works_after_another_user_has_set_its_threads():
    program = """
import highspy, numpy as np, unet_star
other = highspy.Highs()
other.setOptionValue("threads", 3)
other.minimize(other.addVariable(0, 1))
star = unet_star.TensorStar.of([0.0], [[1], [1]], np.array([[1.0, 1.0]]), np.array([0.0]))
assert float(star.ranges("highs")[1]) < 1e-3
"""
    assert subprocess.run([sys.executable, "-c", program], stdout=subprocess.DEVNULL).returncode == 0


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_a_callers_precision_is_set_aside_and_put_back(model, grey, request):
    plain = unet_star.analyze(model, grey, "offset low=0 high=9").verdicts
    scores = unet_star.reach(model, star := TensorStar.of(grey, [1.0]))
    request.addfinalizer(lambda: setattr(torch.backends.mkldnn.conv, "fp32_precision", "none"))
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    with torch.autocast("cpu"):
        assert (unet_star.analyze(model, grey, "offset low=0 high=9").verdicts == plain).all()
        assert torch.equal(unet_star.reach(model, star).anchor, scores.anchor)
    assert torch.backends.mkldnn.conv.fp32_precision == "bf16"


def test_missing_kernels_are_named(run, model, image, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "LIBRARY", None)
    done = run("analyze", model, image, "--perturb", "offset low=0 high=1", "--workers", 1, "--out", tmp_path / "out")
    assert "kernels are missing" in done.out + done.err
    assert "kernels are missing" in (tmp_path / "out/report.json").read_text("utf-8")
