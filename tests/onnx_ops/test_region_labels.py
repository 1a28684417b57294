"""Channels that are masks of their own, which may overlap."""

import pickle

import numpy as np
import pytest
import torch

from onnx_ops import ModelError, load_model
from onnx_ops.inference.sliding import sliding_window
from tests.onnx_ops.sketch import Sketch, lowered, run
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.window import with_window

SHAPE = (1, 4, 6, 8)
IMAGE = 3 * np.random.default_rng(0).standard_normal(SHAPE).astype(np.float32)


def masks(inside):
    return sum(channel.astype(int) << region for region, channel in enumerate(inside))


def sigmoids(regions=3):
    s = Sketch(1, 1, "z", "y", "x")
    return s.proto(s.Sigmoid(s.conv("x", 1, regions)))


@pytest.mark.parametrize("regions", [2, 8])
@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_label_is_a_mask_and_the_graph_ends_at_the_logits(regions, sigmoid):
    s = Sketch(1, *SHAPE)
    logits = s.conv("x", 1, regions)
    network = load_model(s.proto(s.Sigmoid(logits) if sigmoid else logits), labels="regions").segmenter(SHAPE)
    expected = run(s.proto(logits), IMAGE[None])[0][0]
    labels, scores = network.segment(IMAGE)
    assert network.labels.regions and not (network.labels.saturates or network.labels.suggests_regions)
    assert labels.dtype == np.uint8 and (labels == masks(expected > 0)).all()
    for found in (scores, lowered(network.graph, IMAGE)):
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_one_channel_keeps_its_rule():
    network = load_model(sigmoids(1), labels="regions").segmenter(SHAPE)
    assert not network.labels.regions and network.graph.shape(network.graph.output)[0] == 2


@pytest.mark.parametrize(
    "channels, head, cause",
    [
        (2, lambda s, y: s.Softmax(y, axis=1), "ends in Softmax"),
        (3, lambda s, y: s.LogSoftmax(y, axis=1), "ends in LogSoftmax"),
        (3, lambda s, y: s.ArgMax(s.Sigmoid(y), axis=1), "ends in ArgMax"),
        (9, lambda s, y: s.Sigmoid(y), "9 channels.*at most 8"),
    ],
)
def test_what_has_no_regions_is_refused(channels, head, cause):
    s = Sketch(1, *SHAPE)
    with pytest.raises(ModelError, match=cause):
        load_model(s.proto(head(s, s.conv("x", 1, channels))), labels="regions").segmenter(SHAPE)


def test_an_unknown_rule_is_refused():
    with pytest.raises(ModelError, match="largest or regions"):
        load_model(sigmoids(), labels="region")


@pytest.mark.parametrize(
    "channels, head, suggests",
    [
        (3, lambda s, y: s.Sigmoid(y), True),
        (1, lambda s, y: s.Sigmoid(y), False),
        (3, lambda s, y: y, False),
        (2, lambda s, y: s.Softmax(y, axis=1), False),
        (3, lambda s, y: s.ArgMax(s.Sigmoid(y), axis=1), False),
    ],
)
def test_only_final_sigmoids_suggest_regions(channels, head, suggests):
    s = Sketch(1, *SHAPE)
    assert s.model(head(s, s.conv("x", 1, channels))).lowered(SHAPE).labels.suggests_regions == suggests


def test_the_rule_stays_with_the_model():
    model = load_model(load_model(sigmoids()), labels="regions")
    copies = (
        pickle.loads(pickle.dumps(model)),
        load_model(model, model.outputs[0]),
        with_window(model, Preprocessing(clip=(-1, 1), scale=(0, 1))),
        model.segmenter(SHAPE).model,
    )
    assert all(copy.segmenter((1, 3, 3, 3)).labels.regions for copy in copies)


def test_a_torch_module():
    module = torch.nn.Sequential(torch.nn.Conv3d(1, 3, 1), torch.nn.Sigmoid())
    network = load_model(load_model(module), labels="regions").segmenter(SHAPE)
    assert (network.segment(IMAGE)[0] == masks(module(torch.from_numpy(IMAGE)).detach().numpy() > 0.5)).all()


def test_blended_probabilities_are_cut_at_one_half():
    proto = sigmoids()
    network = sliding_window(load_model(proto, labels="regions"), SHAPE, (4, 6, 6), 0.5).segmenter(SHAPE)
    total, count = np.zeros((3, *SHAPE[1:])), np.zeros(8)
    for window in (slice(0, 6), slice(2, 8)):
        total[..., window] += run(proto, IMAGE[None, ..., window])[0][0]
        count[window] += 1
    assert network.labels.regions and (network.segment(IMAGE)[0] == masks(total / count > 0.5)).all()
    np.testing.assert_allclose(lowered(network.graph, IMAGE), total / count - 0.5, atol=1e-5)
