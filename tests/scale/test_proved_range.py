"""A line that runs out of time is still proved on a part, outwards from the clean image."""

import numpy as np
import onnx
import pytest

import unet_star
from tests.scale.cases import case, decide, force_tiles, sketch, volume
from unet_star import tuning
from unet_star.cli import main
from unet_star.clock import OutOfTime
from unet_star.results import outlook
from unet_star.search import job
from unet_star.search.branching import input_splitting
from unet_star.search.outcomes import ProofForecast, Verdict
from unet_star.tiling.planning import star_plan
from unet_star.tiling.scan import TileableScan

ENDS = np.zeros(1), np.ones(1)


@pytest.fixture
def stop_after(monkeypatch):
    """Each search ends once it has had so many units."""
    examine, seen = job.examine, {}
    monkeypatch.setattr(input_splitting, "cheap_kinks", lambda problem: 300)

    def limit(units):
        def counted(problem, *rest):
            key = problem.scan.input_set
            seen[key] = seen.get(key, 0) + 1
            if seen[key] > units:
                raise OutOfTime
            return examine(problem, *rest)

        monkeypatch.setattr(job, "examine", counted)

    return limit


@pytest.mark.parametrize("low, high, tiled", [(0, 0.5, False), (-0.3, 0.3, False), (-0.5, -0.1, False), (0, 0.5, True)])
def test_no_unknown_voxel_flips_on_the_proved_part(low, high, tiled, stop_after, monkeypatch):
    network, _, members = question = case(f"beam-hardening {low=} {high=}")
    if tiled:
        force_tiles(monkeypatch)
        monkeypatch.setattr(input_splitting, "cheap_kinks", lambda problem: problem.kinks(*ENDS).count / 2.5)
    stop_after(2 * len(star_plan(TileableScan(*question)).tiles) + 2 * (not tiled))
    found = decide(question)
    part = found.proved_part
    assert found.status == "timeout" and 0 < part.high - part.low < 1 and part.low <= members.cleanest() <= part.high
    assert (found.verdicts == Verdict.UNKNOWN).mean() > 0.5 and found.forecast.kinks > 1000
    is_claimed = found.verdicts == Verdict.UNKNOWN
    is_claimed.flat[part.ties] = False
    for at in np.linspace(part.low, part.high, 40):
        assert not (network.segment(members.realise(np.array([at])))[0] != found.labels)[is_claimed].any()


def test_resuming_extends_it(stop_after, tmp_path):
    stop_after(3)
    first, second = (decide(case("beam-hardening low=0 high=0.5"), checkpoint=tmp_path / "state") for _ in range(2))
    assert 0 == first.proved_part.low == second.proved_part.low < first.proved_part.high < second.proved_part.high
    assert second.forecast == first.forecast


def test_a_piece_that_was_given_up_is_no_part_of_it():
    found = decide(case("beam-hardening low=0 high=0.5", lambda s: s.conv(s.Relu(s.Mul(s.Mul("x", 1e30), 1e30)), 1, 2)))
    assert found.status == "complete" and found.proved_part is None


def test_tolerance_keeps_the_strength_that_a_cut_analysis_reached(stop_after):
    stop_after(3)
    seen, options = [], unet_star.Options(workers=1, timeout=60)

    def enough(bounds):
        seen.append(bounds)
        if len(seen) == 3:
            raise KeyboardInterrupt

    text = "beam-hardening low=0 high=?"
    report = unet_star.tolerance(
        sketch().proto(), volume(), text, (0, 0.5), max_fragility=0.9, options=options, on_probe=enough
    )
    assert [bounds["outcome"] for bounds in seen] == ["proved", "proved", "undecided"]
    assert 0 < report["tolerance"]["proved"] == seen[1]["strength"] < seen[2]["strength"] == 0.5


def test_the_command_gives_the_forecast_and_the_range_in_its_own_units(stop_after, tmp_path, capsys, monkeypatch):
    onnx.save(sketch().proto(), tmp_path / "model.onnx")
    np.save(tmp_path / "image.npy", volume())
    monkeypatch.setattr(tuning, "STAR_PASSES", 1e7)
    stop_after(3)
    files = [str(tmp_path / name) for name in ("model.onnx", "image.npy")]
    text = "beam-hardening low=0.25 high=0.75"
    assert main(["analyze", *files, "--perturb", text, "--out", str(tmp_path / "out"), "--workers", "1"]) == 0
    report, printed = unet_star.Result.read(tmp_path / "out").report, capsys.readouterr()
    assert 0.25 == report["proved_range"][0] < report["proved_range"][1] < 0.75 and "Proved range" in printed.out
    assert f"{report['forecast']['kinks']:,} kinks" in printed.err and "far beyond --timeout 300" in printed.err


def test_a_forecast_that_fits_gives_no_advice():
    options = unet_star.Options(timeout=100, workers=2)
    assert outlook.forecast_line(ProofForecast(1200, 95), options) == "Forecast: 1,200 kinks, about 95 s."
    assert "1/36 of the strength, 72 cores" in outlook.forecast_line(ProofForecast(1200, 3600), options)
