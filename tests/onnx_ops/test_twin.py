"""Models of a fixed size, whose twins must give on a crop what onnxruntime gives for the user's model on the whole."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from onnx_ops import ModelError, check, describe, load_model
from onnx_ops.crops import twin, unbaking
from onnx_ops.crops.tiling import tiling
from tests.onnx_ops.exporters import EXPORTERS
from tests.onnx_ops.sketch import Sketch, unet
from unet_star.tiling.tiles import Tiling, shape_of, window_of

pytestmark = pytest.mark.filterwarnings("ignore")
SIZE = 12, 26, 30
SPATIAL = [2, 3, 4]


def assert_crops_agree(model, shape, cut=(1, 2, 3)):
    """For one voxel at each corner and in the middle. The axes in `cut` must get shorter."""
    network, image = model.segmenter(shape), np.random.default_rng(0).standard_normal(shape).astype(np.float32)
    assert not (found := tiling(network)).obstacles
    expected, shortest = network.run(image), np.array(shape)
    for share in (0, 0, 0), (1, 1, 1), (0.5, 0.5, 0.5), (0, 1, 0.4):
        voxel = [int(part * (span.stop - 1)) for part, span in zip(share, window_of(expected.shape), strict=True)]
        tile = Tiling(found, shape[1:]).around(tuple(slice(at, at + 1) for at in voxel))
        size = (shape[0], *shape_of(tile.crop))
        seen = model.for_crops(network).segmenter(size).run(image[:, *tile.crop])
        np.testing.assert_allclose(seen[:, *tile.inner], expected[:, *tile.core], atol=1e-5 * np.abs(expected).max())
        shortest = np.minimum(shortest, size)
    assert tuple(np.flatnonzero(shortest < shape)) == cut


def halved(s):
    return s.Relu(s.conv("x", 1, 2, strides=[2, 2, 2]))


def resized(s):
    return s.Resize(halved(s), "", "", [1, 2, *SIZE], mode="linear")


def resized_by_its_shape(s):
    return s.Resize(halved(s), "", "", s.Concat([1, 2], s.Shape("x", start=2), axis=0))


def reshaped(s):
    return s.Reshape(s.conv(s.Reshape("x", [1, 1, *SIZE]), 1, 2), [2, *SIZE])


def flat_softmax(s):
    return s.Reshape(s.Softmax(s.Reshape(s.conv("x", 1, 3), [1, 3, np.prod(SIZE)]), axis=1), [1, 3, *SIZE])


def centre_cropped(s):
    skip = s.Slice(s.conv("x", 1, 2), [1, -25, 1], [11, 25, -1], SPATIAL)
    return s.Add(skip, s.conv("x", 1, 2, pads=[0] * 6))


def strided(s):
    return s.Slice(s.conv("x", 1, 2), [0, 1, 2], [12, 99, 29], SPATIAL, [1, 2, 3])


def padded_to_a_size(s):
    inner = s.conv("x", 1, 2, pads=[0] * 6)
    return s.Pad(inner, s.Concat([0] * 5, s.Sub([1, 2, *SIZE], s.Shape(inner)), axis=0))


def transposed_to_a_shape(s):
    return s.ConvTranspose(halved(s), s.weights(2, 2, 3, 2, 4), strides=[2, 2, 2], output_shape=SIZE)


def expanded(s):
    return s.Add(s.conv("x", 1, 2), s.Expand("x", [1, 2, *SIZE]))


BAKED = [
    *(unet, resized, resized_by_its_shape, reshaped, flat_softmax),
    *(centre_cropped, strided, padded_to_a_size, transposed_to_a_shape, expanded),
]


def fixed(build, *size):
    s = Sketch(1, 1, *(size or SIZE))
    build(s)
    return s.model()


@pytest.mark.parametrize("build", BAKED)
def test_a_baked_size_is_opened(build):
    assert_crops_agree(fixed(build), (1, *SIZE))


def test_slices_of_old_opsets():
    s = Sketch(1, 1, *SIZE, opset=9)
    s.Slice(s.conv("x", 1, 2), starts=[1, 2], ends=[25, 30], axes=[3, 4])
    assert_crops_agree(s.model(), (1, *SIZE))


def test_channels_last():
    s = Sketch(1, *SIZE, 1)
    s.Transpose(unet(s, s.Reshape("x", [1, 1, *SIZE])), perm=[0, 2, 3, 4, 1])
    assert_crops_agree(s.model(), (1, *SIZE))


def test_two_dimensions():
    s = Sketch(1, 1, 26, 30)
    s.Resize(s.conv("x", 1, 2, rank=2, strides=[2, 2]), "", "", [1, 2, 26, 30])
    assert_crops_agree(s.model(), (1, 1, 26, 30), cut=(2, 3))


def test_partly_fixed_axes():
    assert_crops_agree(fixed(unet, 24, "y", "x"), (1, 24, 26, 30))


@pytest.mark.parametrize("rest", [(26, 30), ("y", "x")])
def test_an_axis_that_cannot_be_opened_stays_whole(rest):
    model = fixed(lambda s: s.conv(s.Squeeze(s.conv("x", 1, 2, pads=[0, 1, 1] * 2), [2]), 2, 2, rank=2), 3, *rest)
    network = model.segmenter((1, 3, 26, 30))
    assert model.for_crops(network).free_axes((1, 3, 26, 30)) == [2, 3]
    assert_crops_agree(model, (1, 3, 26, 30), cut=(2, 3))


class Padded(nn.Module):
    """As the most copied U-Net does, it pads what comes up to the size of the skip."""

    def __init__(self):
        super().__init__()
        self.first, self.low, self.last = (nn.Conv3d(n, 2, 3, padding=1) for n in (1, 2, 4))

    def forward(self, x):
        skip = self.first(x).relu()
        low = self.low(functional.max_pool3d(skip, 2)).relu()
        up = functional.interpolate(low, size=[2 * n for n in low.shape[2:]], mode="trilinear")
        lacking = [skip.shape[axis] - up.shape[axis] for axis in (4, 3, 2)]
        up = functional.pad(up, [side for n in lacking for side in (n // 2, n - n // 2)])
        return self.last(torch.cat([skip, up], 1))


def module_and_size(name):
    torch.manual_seed(0)
    if name == "Padded":
        return Padded(), (21, 24, 27)
    nets = pytest.importorskip("monai.networks.nets")
    settings, size = {
        "UNet": ({"channels": (2, 4), "strides": (2,), "num_res_units": 1}, (24, 24, 28)),
        "SegResNet": ({"init_filters": 2, "blocks_down": (1, 1), "blocks_up": (1,)}, (32, 32, 36)),
        "BasicUNet": ({"features": (2,) * 6, "spatial_dims": 2}, (243, 250)),
    }[name]
    return getattr(nets, name)(**{"spatial_dims": 3} | settings, in_channels=1, out_channels=2, norm="batch"), size


@pytest.mark.parametrize("dynamo", EXPORTERS)
@pytest.mark.parametrize("name", ["Padded", "UNet", "SegResNet", "BasicUNet"])
def test_default_exports(name, dynamo, tmp_path):
    module, size = module_and_size(name)
    torch.onnx.export(module.eval(), (torch.zeros(1, 1, *size),), tmp_path / "net.onnx", dynamo=dynamo, verbose=False)
    assert_crops_agree(load_model(tmp_path / "net.onnx"), (1, 1, *size)[-4:], (1, 2, 3)[-len(size) :])


def test_the_users_model_stays_as_it_is():
    model = fixed(resized)
    before = model.proto.SerializeToString()
    assert describe(model).alignment == (2, 2, 2)
    for one in model, pickle.loads(pickle.dumps(model)):
        assert one.segmenter((1, *SIZE)).model.proto.SerializeToString() == before
        with pytest.raises(ModelError, match="takes the shape"):
            one.segmenter((1, 12, 26, 28))


def test_a_node_that_keeps_the_size_is_named():
    (obstacle,) = describe(fixed(lambda s: s.Add(s.conv("x", 1, 2), np.ones((1, 2, *SIZE))))).tiling_obstacles
    assert "one fixed size" in obstacle and "'n1'" in obstacle


def test_a_twin_that_computes_something_else_is_refused(monkeypatch):
    def shifted(self, node, x):
        node.input[1:3] = self._constant([0, 0, 0]), self._constant([-2, -2, -2])

    monkeypatch.setattr(unbaking._Rewriter, "_slice", shifted)
    assert "'n1' changes" in describe(fixed(centre_cropped)).tiling_obstacles[0]
    for name in "_require_same", "is_same_rule":
        monkeypatch.setattr(twin, name, lambda *_: True)
    assert "onnxruntime gives other scores" in describe(fixed(centre_cropped)).tiling_obstacles[0]


@pytest.mark.parametrize(
    "build", [unet, lambda s: s.InstanceNormalization(s.conv("x", 1, 2), np.ones(2), np.zeros(2))], ids=["local", "not"]
)
def test_a_large_model_is_checked_at_a_small_size(build, monkeypatch):
    sizes, real = [], check.check_against_runtime
    monkeypatch.setattr(check, "check_against_runtime", lambda one: (sizes.append(one.graph.input_shape), real(one)))
    network = fixed(build, 1024, 1024, 1024).segmenter((1, 1024, 1024, 1024))
    assert sizes == [(1, 16, 16, 16)] and network.graph.input_shape == (1, 1024, 1024, 1024)
