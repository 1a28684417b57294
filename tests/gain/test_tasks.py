"""The certified gain behind each task, against what onnxruntime does on many members."""

import multiprocessing

import numpy as np
import onnx
import pytest

import unet_star
from tests.gain.test_verdicts import normalised
from unet_star.gain.tube import RISK
from unet_star.verdict import Verdict

pytestmark = pytest.mark.usefixtures("always_gain")
SHAPE = 1, 3, 6, 6
CUPPING = "beam-hardening low=0 high=0.3"
ALONE = unet_star.Options(workers=1, seed=0)


@pytest.fixture
def model(tmp_path):
    onnx.save(normalised(SHAPE).proto, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.fixture
def image():
    return np.random.default_rng(0).standard_normal(SHAPE).astype(np.float32)


def flips_of(image, high):
    """`[members, z, y, x]`: where each of many members differs from the clean labels."""
    network = normalised(SHAPE).segmenter(SHAPE)
    cup = np.clip(1 - np.hypot(*np.meshgrid(*[np.linspace(-1, 1, 6)] * 2)), 0, None)
    labels = np.array([network.segment(np.float32(image - t * cup))[0] for t in np.linspace(0, high, 101)])
    return labels != labels[0]


def test_a_region(model, image):
    region = np.zeros(SHAPE[1:], np.uint8)
    region[:, 1:5, 1:4] = 1
    result = unet_star.analyze(model, image, CUPPING, region=region, options=ALONE)
    flips = flips_of(image, 0.3).any(0)[region > 0]
    assert flips.any() and np.array_equal(result.verdicts[region > 0] != Verdict.ROBUST, flips)
    assert (result.verdicts[region == 0] == Verdict.UNKNOWN).all()
    assert "gain" in result.report["stages"] and result.report["proved_range"] == [0, 0.3]


def test_a_tolerance_adds_up_the_error_probabilities_of_its_proofs(model, image):
    report = unet_star.tolerance(
        model, image, "beam-hardening low=0 high=?", (0, 0.6), max_fragility=0.05, options=ALONE
    )
    found, size = report["tolerance"], np.count_nonzero(normalised(SHAPE).segmenter(SHAPE).segment(image)[0])
    assert flips_of(image, found["proved"]).any(0).sum() <= 0.05 * size < flips_of(image, found["refuted"]).any(0).sum()
    assert found["proved"] > 0.9 * found["refuted"] and 2 * RISK <= report["error_probability"] < 1e-9


def test_a_cohort_adds_up_those_of_its_scans(tmp_path, model, image, monkeypatch):
    monkeypatch.setattr(type(multiprocessing.current_process()), "daemon", True)  # so no new process loses the tuning
    (tmp_path / "scans").mkdir()
    for name, scan in ("a", image), ("b", -image):
        np.save(tmp_path / "scans" / name, scan)
    report = unet_star.cohort(model, tmp_path / "scans", CUPPING, tmp_path / "out", options=ALONE)
    results = [unet_star.Result.read(tmp_path / "out" / row["folder"]) for row in report["rows"]]
    for result, scan in zip(results, (image, -image), strict=True):
        assert np.array_equal(result.verdicts != Verdict.ROBUST, flips_of(scan, 0.3).any(0))
    assert report["error_probability"] == sum(result.report["error_probability"] for result in results) > RISK


def test_a_protocol(tmp_path, model, image):
    artefact = f'[[artefact]]\nname = "Cupping"\nperturb = "{CUPPING}"\nmin_dice = 0.5\n'
    (tmp_path / "own.toml").write_text(f'format = 1\nname = "Own"\n{artefact}')
    report = unet_star.protocol(model, image, tmp_path / "own.toml", tmp_path / "out", options=ALONE)
    assert (report["outcome"], report["rows"][0]["kind"]) == ("passed", "proved")
    assert RISK <= report["error_probability"] < 1e-9


def test_verify(tmp_path, model, image):
    size = np.count_nonzero(normalised(SHAPE).segmenter(SHAPE).segment(image)[0])
    most = flips_of(image, 0.3).sum((1, 2, 3)).max()
    for changed, expected in (most + 1.5, "unsat"), (most - 0.5, "sat"):
        unet_star.spec(model, image, CUPPING, changed / size, tmp_path / f"{expected}.vnnlib")
        answer = unet_star.verify(model, tmp_path / f"{expected}.vnnlib", options=ALONE)
        assert answer.result == expected and (expected == "sat" or answer.error_probability >= RISK)
