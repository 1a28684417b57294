"""Numbers in the manual that can be computed."""

from pathlib import Path

import pytest

from unet_star import Sampling
from unet_star.results import reports, sample
from unet_star.study.limits import Limits
from unet_star.tasks.segmentation.assessment.conclusion import scores_for
from unet_star.tasks.segmentation.assessment.design import Design
from unet_star.tasks.segmentation.assessment.tolerance import MOST_PROBES

DOCS = Path(__file__).parents[2] / "docs"
PAGE, GATE = (DOCS / "assess.md").read_text("utf-8"), Limits(min_dice=0.9)


@pytest.mark.parametrize(("risk", "confidence"), [(0.05, 0.95), (0.01, 0.99), (0.001, 0.99)])
def test_the_numbers_of_draws(risk, confidence):
    sampling = Sampling(risk, confidence)
    counts = [Design(sampling).draws(scores_for(parts)) for parts in (1, 2)] + [Design(sampling, GATE).draws(1)]
    assert f"| {risk}, {confidence} | {' | '.join(f'{count:,}' for count in counts)} |" in PAGE


def test_the_scores_the_search_and_the_formats():
    assert f"`k` is {scores_for(1)} or {scores_for(2)}." in PAGE and f"of its own, {sample.FORMAT}." in PAGE
    assert f"{Design(Sampling(confidence=1 - 0.01 / MOST_PROBES), GATE).draws(1)} draws at the default" in PAGE
    assert f"{reports.VERSION} for the folder's files" in (DOCS / "results.md").read_text("utf-8")
