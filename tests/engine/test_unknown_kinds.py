"""A layer kind that nobody has written rules for is refused, and never taken for a local or a linear one."""

import numpy as np
import pytest
import torch

from onnx_ops.crops.receptive_field import receptive_field
from onnx_ops.errors import UnsupportedError
from onnx_ops.footprint import footprint, window_size
from onnx_ops.graph import Graph
from unet_star.bounds.crown import is_shallow
from unet_star.graph.crop import cropped
from unet_star.star import TensorStar, reach, rules
from unet_star.star.focus import Focus, focus_of_each
from unet_star.star.layers import linear
from unet_star.star.walk import transform


class Novel:
    pass


SHAPE = (1, 2, 2, 2)
GRAPH, ONES = Graph(SHAPE, ()).then("novel", Novel(), SHAPE), torch.ones(SHAPE)
USES = {
    "footprint": lambda: footprint(Novel(), 1, SHAPE, SHAPE),
    "window": lambda: window_size(GRAPH.nodes[0], (1, 1, 1), SHAPE),
    "halo": lambda: receptive_field(GRAPH),
    "crop": lambda: cropped(GRAPH, (slice(0, 1),) * 3),
    "focus": lambda: focus_of_each(GRAPH, Focus.around(np.array([0]), SHAPE)),
    "value": lambda: rules.value(Novel(), [ONES], SHAPE),
    "transform": lambda: transform(Novel(), [], GRAPH.nodes[0], None),
    "reached": lambda: rules.reached(Novel(), [ONES > 0], SHAPE),
    "gains": lambda: rules.gains(Novel(), [ONES], SHAPE),
    "map": lambda: linear.build(Novel(), SHAPE, SHAPE),
    "transpose": lambda: linear.transposed(Novel(), SHAPE),
    "star": lambda: reach(GRAPH, TensorStar.of(np.ones(SHAPE), np.ones((1, *SHAPE)))),
}


@pytest.mark.parametrize("use", USES)
def test_it_is_refused_by_name(use):
    with pytest.raises(UnsupportedError, match="layer kind Novel"):
        USES[use]()


def test_crown_does_not_take_it():
    assert not is_shallow(GRAPH)
