"""A torch module's normalisations are as good in onnxruntime as in torch, and have a slack to match."""

import copy
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

from onnx_ops import load_model
from onnx_ops.exporting import torch_model
from onnx_ops.layers import Normalise
from tests.rounding.cases import slack_at

SHAPE = (2, 32, 40, 48)
NORMS = {
    "instance": lambda: nn.InstanceNorm3d(2, affine=True),
    "plain instance": lambda: nn.InstanceNorm3d(2),
    "group": lambda: nn.GroupNorm(1, 2),
    "groups of one": lambda: nn.GroupNorm(2, 2),
    "layer": lambda: nn.LayerNorm(SHAPE[1:]),
    "flat": lambda: nn.Sequential(nn.Flatten(2), nn.InstanceNorm1d(2, affine=True), nn.Unflatten(2, SHAPE[1:])),
}


def mostly_air():
    image = np.full(SHAPE, -1.37, np.float32)
    image[:, :4, :9] = np.random.default_rng(0).normal(1, 1, image[:, :4, :9].shape)
    return image


@pytest.mark.parametrize("name", NORMS)
def test_an_export_is_as_good_as_torch(name):
    torch.manual_seed(0)
    module, image = NORMS[name]().eval().requires_grad_(False), mostly_air()
    for weight in module.parameters():
        weight.uniform_(0.5, 1.5)
    network, x = load_model(module).segmenter(SHAPE), torch.tensor(image)[None]
    exact = copy.deepcopy(module).double()(x.double())[0].numpy()
    assert sum(isinstance(node.layer, Normalise) for node in network.graph.nodes) == 1
    assert len(network.graph.nodes) <= 2
    slack = slack_at(network, image)
    for output in (network.run(image), module(x)[0].numpy()):
        assert np.abs(output - exact).max() < 2e-5
        assert (np.abs(output - exact) < slack / 4).all()
    assert np.median(slack) < 5e-4


def test_a_file_keeps_its_kernel_and_the_slack_for_it(monkeypatch):
    module, image = nn.InstanceNorm3d(2), mostly_air()
    short = slack_at(load_model(module).segmenter(SHAPE), image)
    monkeypatch.setattr(torch_model, "ShortSums", nullcontext)
    own = load_model(load_model(module).exported(SHAPE).proto.SerializeToString())
    assert "InstanceNormalization" in {node.op_type for node in own.proto.graph.node}
    assert (slack_at(own.segmenter(SHAPE), image) > 10 * short).all()


@pytest.mark.parametrize("name", NORMS)
def test_untrained_layers_with_equal_weights_are_exported(name):
    """Torch stores equal weights once, and onnxruntime's optimiser must still find each of them."""
    module = nn.Sequential(NORMS[name](), nn.ReLU(), NORMS[name]()).eval()
    network = load_model(module).segmenter(SHAPE)
    assert sum(isinstance(node.layer, Normalise) for node in network.graph.nodes) == 2
