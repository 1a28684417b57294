"""Windows of one network share its layers, and layers that differ in anything stay apart."""

from dataclasses import replace

import numpy as np
import torch

from onnx_ops.evaluate import evaluate
from onnx_ops.inference.sliding import sliding_window
from onnx_ops.layers import Conv, ConvTranspose
from tests.onnx_ops.sketch import Sketch
from unet_star.gain.slack import box_star
from unet_star.graph.rewrite import simplified
from unet_star.star.layers.linear import anchor_and_drift

SHAPE = 1, 4, 4, 4


def convolutions(graph):
    return [node.layer for node in graph.nodes if isinstance(node.layer, Conv | ConvTranspose)]


def test_all_windows_and_mirrors_hold_the_weights_once():
    s = Sketch(1, *SHAPE)
    skip = s.Relu(s.Mul(s.conv("x", 1, 2), 0.5))
    down = s.Relu(s.Conv(skip, s.weights(2, 2, 2, 2, 2), strides=[2, 2, 2]))
    up = s.ConvTranspose(down, s.weights(2, 8, 2, 2, 2), strides=[2, 2, 2])
    s.conv(s.Relu(s.conv(s.Concat(up, skip, axis=1), 10, 2)), 2, 2)
    one = s.model().segmenter(SHAPE).graph
    many = sliding_window(s.model(), (1, 4, 4, 8), SHAPE[1:], 0.5, mirror=[0]).segmenter((1, 4, 4, 8)).graph
    for alone, together in (one, many), (simplified(one), simplified(many)):
        assert len(convolutions(together)) == 6 * len(convolutions(alone))
        assert len(set(convolutions(together))) == len(convolutions(alone))


def test_layers_that_differ_in_a_last_weight_a_bias_or_a_stride_stay_apart():
    s = Sketch(1, *SHAPE)
    weight = s.weights(2, 1, 3, 3, 3)
    other = weight.copy()
    other.flat[-1] += 1
    terms = (
        s.Conv("x", weight, pads=[1] * 6),
        s.Conv("x", other, pads=[1] * 6),
        s.Conv("x", weight, np.ones(2), pads=[1] * 6),
        s.Conv("x", weight, pads=[2] * 6, dilations=[2] * 3),
    )
    s.Sum(*map(s.Tanh, terms))
    network = s.model().lowered(SHAPE)
    image = s.rng.standard_normal(SHAPE).astype(np.float32)
    assert len(set(convolutions(network.graph))) == 4
    np.testing.assert_allclose(evaluate(network.graph, torch.tensor(image[None]))[0], network.run(image), atol=1e-5)


def test_a_shared_layer_keeps_the_rounding_of_each_of_its_nodes():
    """Both convolutions have the same weights, but the runtime adds and takes off 4096 after the second."""
    s = Sketch(1, *SHAPE)
    weight = s.weights(2, 1, 1, 1, 1)
    s.Add(s.Tanh(s.Conv("x", weight)), s.Tanh(s.Sub(s.Add(s.Conv("x", weight), 4096.0), 4096.0)))
    plain, folded = (node for node in s.model().lowered(SHAPE).graph.nodes if isinstance(node.layer, Conv))
    folded = replace(folded, layer=plain.layer)
    star = box_star(torch.ones(SHAPE), torch.zeros(SHAPE), np.float32)
    small, large = (anchor_and_drift(plain.layer, node, star.anchor, star.drift)[1] for node in (plain, folded))
    assert (large.variance > 1000 * small.variance).all()
