"""Boxes that are cut before they get a star."""

import numpy as np
import pytest

from tests.engine.cases import settings
from tests.scale.cases import case
from unet_star.properties.labels import LabelProblem
from unet_star.properties.problem import EACH
from unet_star.search.branching import input_splitting
from unet_star.search.unit import Unit


@pytest.mark.parametrize("text", ["translation pixels=0,0.7,1.5", "rotation degrees=20 axis=z"])
def test_the_pieces_of_a_moved_set_cover_it_once(text, monkeypatch):
    monkeypatch.setattr(input_splitting, "cheap_kinks", lambda problem: 20)
    network, image, members = case(text, shape=(4, 10, 12))
    problem, count = LabelProblem(network, members, *settings(), network.segment(image)[0], EACH), members.parameters
    whole = Unit(np.zeros(count), np.ones(count), np.arange(7))
    points = np.random.default_rng(0).random((300, count))
    enclosure = members.enclose(whole.low, whole.high)
    for pieces in input_splitting.pieces(problem, whole), input_splitting.pieces_if_crowded(problem, whole, enclosure):
        assert len(pieces) > 2 and all(np.array_equal(piece.questions, whole.questions) for piece in pieces)
        assert (sum(((piece.low <= points) & (points < piece.high)).all(1) for piece in pieces) == 1).all()
