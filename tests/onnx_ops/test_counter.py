"""A tail that counts correct pixels is recognised, and one that only looks like it is not."""

import numpy as np
import pytest

from tests.onnx_ops.sketch import Sketch, lowered, run


def counting(plane=1, values=(0, 1), order=(2, 0, 1), mask=lambda s: s.Gather("x", [-1], axis=1), axes=()):
    s = Sketch(1, 3, 5, 5)
    scores = s.Softmax(s.conv(s.Slice("x", [0], [2], [1]), 2, 2, rank=2), axis=1)
    code = s.OneHot(s.ArgMax(s.Gather(scores, 0), axis=0, keepdims=0), [2], values)
    labels = s.Cast(s.Gather(s.Transpose(code, perm=order), [plane]), to=6)
    s.ReduceSum(s.Cast(s.Equal(labels, s.Cast(mask(s), to=6)), to=7), *axes, keepdims=0)
    return s


@pytest.mark.parametrize("options", [{}, {"mask": lambda s: np.eye(5)}])
def test_the_count_follows_from_the_labels(options):
    s = counting(**options)
    counter = s.model().counter()
    for _ in range(5):
        image = s.rng.uniform(-2, 3, (3, 1, 5, 5)).astype(np.float32)
        count = (lowered(counter.network.graph, image).argmax(0) == counter.expected(image)).sum()
        assert count == run(s.proto(), image.reshape(1, 3, 5, 5))[0]


@pytest.mark.parametrize(
    "options",
    [
        {"plane": 0},
        {"values": (1, 0)},
        {"order": (2, 1, 0)},
        {"axes": ([-1],)},
        {"mask": lambda s: s.Gather("x", [0, 1], axis=1)},
        {"mask": lambda s: s.Relu(s.Gather("x", [2], axis=1))},
    ],
)
def test_another_tail_is_no_counter(options):
    assert counting(**options).model().counter() is None
