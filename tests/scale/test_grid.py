"""A box of a few parameters with many kinks is cut into cells before any star."""

import itertools

import numpy as np

from tests.scale.cases import case, decide
from unet_star.search.branching import input_splitting
from unet_star.search.outcomes import Verdict


def test_cells_give_the_verdicts_of_the_whole_box(monkeypatch):
    network, _, members = question = case("offset low=-0.03 high=0.03 then beam-hardening low=0 high=0.05")
    monkeypatch.setattr(input_splitting, "cheap_kinks", lambda problem: 1e9)
    whole = decide(question)
    monkeypatch.setattr(input_splitting, "cheap_kinks", lambda problem: 30)
    cut = decide(question)
    assert cut.units > whole.units + 3 and (cut.verdicts == whole.verdicts).all()
    is_robust = cut.verdicts == Verdict.ROBUST
    for point in itertools.product(np.linspace(0, 1, 7), repeat=2):
        assert (network.segment(members.realise(np.array(point)))[0] == cut.labels)[is_robust].all()
    assert is_robust.any() and (cut.verdicts == Verdict.UNSTABLE).any()
