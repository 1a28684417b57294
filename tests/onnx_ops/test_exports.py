"""Networks as real tools export them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from onnx_ops import ModelError, describe, load_model
from tests.onnx_ops.exporters import EXPORTERS
from tests.onnx_ops.sketch import kinds, lowered

pytestmark = pytest.mark.filterwarnings("ignore")
MONAI = {
    "UNet": {"channels": (2, 4, 4), "strides": (2, 2), "num_res_units": 1},
    "BasicUNet": {"features": (2, 2, 2, 2, 4, 2)},
    "DynUNet": {"kernel_size": [3] * 3, "strides": [1, 2, 2], "upsample_kernel_size": [2, 2], "filters": [2, 4, 4]},
    "SegResNet": {"init_filters": 4, "blocks_down": (1, 1), "blocks_up": (1,), "norm": ("group", {"num_groups": 2})},
    "AttentionUnet": {"channels": (2, 4, 4), "strides": (2, 2)},
}


def monai_network(name):
    torch.manual_seed(0)
    nets = pytest.importorskip("monai.networks.nets")
    return getattr(nets, name)(spatial_dims=3, in_channels=2, out_channels=3, **MONAI[name]).eval()


def assert_same(model, module, shape):
    image = np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    network = model.segmenter(shape)
    with torch.no_grad():
        expected = module(torch.from_numpy(image)[None])[0].numpy()
    np.testing.assert_allclose(lowered(network.graph, image), expected, atol=1e-3 * np.abs(expected).max())
    assert "Reindex" not in kinds(network.graph)
    return network.graph


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("name", MONAI)
def test_monai(name, dynamo, tmp_path):
    module, shape = monai_network(name), (2, 32, 17, 19) if name == "BasicUNet" else (2, 8, 12, 8)
    torch.onnx.export(module, (torch.zeros(1, *shape),), tmp_path / "net.onnx", dynamo=dynamo, verbose=False)
    assert_same(load_model(tmp_path / "net.onnx"), module, shape)


@pytest.mark.parametrize("name", ["UNet", "SegResNet"])
def test_dynamic_axes_and_onnxruntimes_optimiser(name, tmp_path):
    module, path, axes = monai_network(name), tmp_path / "net.onnx", {"image": {0: "n", 2: "z", 3: "y", 4: "x"}}
    example = (torch.zeros(1, 2, 8, 8, 8),)
    torch.onnx.export(module, example, path, input_names=["image"], dynamic_axes=axes, opset_version=13, dynamo=False)
    assert_same(load_model(path), module, (2, 12, 4, 20))
    assert_same(load_model(optimised(path)), module, (2, 12, 4, 20))


def optimised(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path.with_suffix(".optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    return options.optimized_model_filepath


def activations():
    torch.manual_seed(0)
    curves = [nn.LeakyReLU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.ELU(), nn.ReLU6()]
    return nn.Sequential(*(layer for curve in curves for layer in (nn.Conv3d(2, 2, 3, padding=1), curve))).eval()


def test_activations_before_and_after_the_optimiser(tmp_path):
    module, path = activations(), tmp_path / "net.onnx"
    torch.onnx.export(module, (torch.zeros(1, 2, 4, 4, 4),), path, opset_version=13, dynamo=False)
    assert "FusedConv" in {node.op_type for node in onnx.load(optimised(path)).graph.node}
    for source in (path, optimised(path)):
        graph = assert_same(load_model(source, labels="largest"), module, (2, 4, 4, 4))
        curves = [node.layer.name for node in graph.nodes if hasattr(node.layer, "name")]
        assert curves == ["gelu", "gelu_tanh", "silu", "elu"]


@pytest.mark.parametrize("name", ["UNet", "DynUNet", "AttentionUnet"])
def test_onnx2torch_agrees(name, tmp_path):
    convert, path = pytest.importorskip("onnx2torch").convert, tmp_path / "net.onnx"
    torch.onnx.export(monai_network(name), (torch.zeros(1, 2, 8, 8, 8),), path, opset_version=13, dynamo=False)
    assert_same(load_model(path), convert(onnx.load(path)).eval(), (2, 8, 8, 8))


def test_a_torch_module_is_exported_for_each_size_and_left_as_it_was():
    module = nn.Sequential(activations(), nn.BatchNorm3d(2), nn.Dropout(0.5))
    model = load_model(module)
    with pytest.raises(ModelError, match="no input shape"):
        model.function()
    with pytest.raises(ModelError, match="training mode"):
        model.segmenter((2, 4, 5, 6))
    assert module.training
    model = load_model(module.eval())
    assert_same(model, module, (2, 4, 5, 6))
    assert_same(model, module, (2, 3, 3, 3))
    assert describe(module, (2, 4, 4, 4)).output_shape == (2, 4, 4, 4)
    with pytest.raises(ModelError, match="cannot export"):
        model.segmenter((3, 4, 4, 4))


def test_every_shared_model_lowers(shared):
    """Large volumes take seconds each. cctsdb indexes by its inputs, so those are enumerated and not bounded."""
    paths = [path for folder in ("kidney", "geometric", "vnncomp") for path in (shared / folder).rglob("*.onnx*")]
    paths = [path for path in paths if not path.parent.name.startswith("cctsdb")]
    assert len(paths) > 30
    assert {path.name: found for path in paths if (found := describe(path).unsupported)} == {}
