"""A limit on the Dice under a signed artefact, which only a bound for each side of the clean image can prove."""

import numpy as np
import pytest

import unet_star
from unet_star.tasks.segmentation.proof import sides
from unet_star.verdict import Verdict

OFFSET = "offset low=-9 high=6"


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.fixture
def truth(segment, grey):
    """The least Dice of many offsets, the voxels that they flip, and the Dice if those all flipped at once."""
    clean = segment(grey) > 0
    members = [segment(grey + offset) > 0 for offset in np.linspace(-9, 6, 301)]
    flips = np.any([one != clean for one in members], 0)
    return min(dice(clean, one) for one in members), flips, dice(clean, clean ^ flips)


def protocol(tmp_path, model, image, limit):
    artefact = f'[[artefact]]\nname = "Water"\nperturb = "{OFFSET}"\nmin_dice = {limit}\n'
    (tmp_path / "own.toml").write_text(f'format = 1\nname = "Own"\n{artefact}')
    (row,) = unet_star.protocol(model, image, tmp_path / "own.toml", tmp_path / "out")["rows"]
    return row, unet_star.Result.read(tmp_path / "out" / "01-water-proof")


def test_a_protocol_proves_a_limit_that_all_flips_together_would_break(tmp_path, model, image, grey, segment, truth):
    least, flips, together = truth
    assert together < least - 0.01
    row, result = protocol(tmp_path, model, image, least - 0.005)
    assert (row["outcome"], row["kind"]) == ("passed", "proved")
    assert result.report["dice_at_least"] == pytest.approx(least) and result.report["proved_range"] == [-9, 6]
    assert np.array_equal(result.verdicts, np.where(flips, Verdict.UNSTABLE, Verdict.ROBUST))
    shown = [segment(grey - 9 + 15 * point[0]) != segment(grey) for point in result.witnesses]
    assert np.array_equal(np.any(shown, 0), flips) and result.report["observed"]["flips"] == flips.sum()


def test_a_limit_that_one_end_breaks_fails(tmp_path, model, image, truth):
    row, _ = protocol(tmp_path, model, image, truth[0] + 0.001)
    assert (row["outcome"], row["kind"]) == ("failed", "observed")


def test_a_side_that_is_not_proved_leaves_no_bound(tmp_path, model, image, truth, monkeypatch):
    decide = sides.StudyEngine.decide

    def one_side_only(engine, members, options, watch=None, span=(0, 1)):
        return decide(engine, members, options.within(-np.inf) if span[0] else options, watch, span)

    monkeypatch.setattr(sides.StudyEngine, "decide", one_side_only)
    row, proof = protocol(tmp_path, model, image, truth[0] - 0.005)
    assert row["kind"] == "statistical" and proof.report["dice_at_least"] == 0
    assert not (proof.verdicts == Verdict.ROBUST).any() and proof.report["proved_range"] == pytest.approx([-9, 0])


def test_a_tolerance_of_a_signed_range_closes_in_on_the_first_real_failure(model, image, segment, grey):
    found = unet_star.tolerance(model, image, "offset low=-? high=?", (0, 30), min_dice=0.95)["tolerance"]
    clean = segment(grey) > 0
    offsets = np.linspace(-found["proved"], found["proved"], 201)
    assert min(dice(clean, segment(grey + offset) > 0) for offset in offsets) >= 0.95
    assert found["proved"] > 0.9 * found["refuted"]
