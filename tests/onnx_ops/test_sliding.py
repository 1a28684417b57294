"""The assembled sliding-window model against the toolkits that deploy the procedure."""

from itertools import permutations, product

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from onnx_ops import ModelError
from onnx_ops.inference.sliding import sliding_window, window_starts
from tests.onnx_ops.sketch import Sketch, agree, kinds, lowered, run, unet

WINDOW = (4, 6, 8)


def normalised_unet(classes=2):
    s = Sketch("batch", 1, *WINDOW)
    return s, unet(s, s.InstanceNormalization("x", np.ones(1), np.zeros(1)), classes=classes)


def volume(*shape):
    return np.random.default_rng(0).standard_normal((1, *shape)).astype(np.float32)


def by_monai(s, image, **options):
    inferers = pytest.importorskip("monai.inferers")

    def predict(window):
        return torch.from_numpy(run(s.proto(), window.numpy())[0])

    return inferers.sliding_window_inference(torch.from_numpy(image)[None], WINDOW, 1, predict, **options)[0].numpy()


@pytest.mark.parametrize("blending", ["constant", "gaussian"])
@pytest.mark.parametrize("shape, overlap", [((7, 6, 17), 0.25), ((3, 11, 5), 0.5), ((9, 7, 8), 0.0)])
def test_monai(blending, shape, overlap):
    (s, _), image = normalised_unet(), volume(*shape)
    network = sliding_window(s.model(), image.shape, WINDOW, overlap, blending).segmenter(image.shape)
    expected = by_monai(s, image, overlap=overlap, mode=blending)
    assert "Reindex" not in kinds(network.graph)
    for found in (network.run(image), lowered(network.graph, image)):
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("classes", [1, 2])
def test_probabilities_are_blended_as_probabilities(classes):
    (s, logits), image = normalised_unet(classes), volume(6, 6, 12)
    s.Sigmoid(s.Mul(s.Sub(logits, run(s.proto(logits), volume(*WINDOW)[None])[0].mean()), 9.0))
    labels = (
        sliding_window(s.model().read_as(None, "largest"), image.shape, WINDOW).segmenter(image.shape).segment(image)[0]
    )
    blended = by_monai(s, image)
    assert (labels == (blended[-1] > (0.5 if classes == 1 else blended[0]))).all()


def test_nnunet_places_its_windows_evenly():
    assert window_starts(110, 64, 0.5, "nnunet") == [0, 23, 46]
    assert window_starts(64, 64, 0.5, "nnunet") == [0]


def test_nnunet_with_mirroring():
    (s, _), image = normalised_unet(), volume(4, 9, 13)
    spike = np.zeros(WINDOW)
    spike[2, 3, 4] = 1
    weights = gaussian_filter(spike, np.divide(WINDOW, 8), mode="constant")
    total, count = np.zeros((2, 4, 9, 13)), np.zeros((4, 9, 13))
    for y, x, flips in product((0, 3), (0, 2, 5), [(), (1,), (3,), (1, 3)]):
        place = np.s_[..., y : y + 6, x : x + 8]
        total[place] += weights * np.flip(run(s.proto(), np.flip(image[place], flips)[None].copy())[0][0], flips)
        count[place] += weights
    model = sliding_window(s.model(), image.shape, WINDOW, blending="nnunet", mirror=(0, 2))
    np.testing.assert_allclose(lowered(model.segmenter(image.shape).graph, image), total / count, atol=1e-4)


def test_an_old_channels_last_2d_model_runs_slice_by_slice():
    s, image = Sketch(1, 6, 8, 1, opset=9), volume(3, 6, 8)
    s.Transpose(s.conv(s.Transpose("x", perm=[0, 3, 1, 2]), 1, 2, rank=2), perm=[0, 2, 3, 1])
    network = sliding_window(s.model(), image.shape, (1, 6, 8)).segmenter(image.shape)
    expected = [run(s.proto(), plane[None, ..., None])[0][0] for plane in image[0]]
    np.testing.assert_allclose(lowered(network.graph, image), np.moveaxis(expected, -1, 0), atol=1e-5)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"overlap": 1.0}, "overlap must be"),
        ({"blending": "linear"}, "blending must be"),
        ({"mirror": (3,)}, "mirrored axes"),
        ({"window": (4, 6)}, "three positive lengths"),
        ({"window": (4, 6, 6)}, "takes the shape"),
        ({"shape": (1, 512, 512, 512)}, "more than the limit"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ModelError, match=message):
        sliding_window(normalised_unet()[0].model(), **{"shape": (1, 8, 8, 8), "window": WINDOW} | options)


@pytest.mark.parametrize("order", list(permutations((2, 3, 4))))
def test_a_network_on_transposed_axes_is_lowered_without_moving_voxels(order):
    s = Sketch(1, 1, 4, 6, 8)
    x = s.Conv(
        s.Transpose("x", perm=(0, 1, *order)), s.weights(1, 1, 1, 2, 3), pads=[0, 1, 2, 0, 0, 2], dilations=[1, 1, 2]
    )
    s.Transpose(unet(s, x), perm=np.argsort((0, 1, *order)).tolist())
    assert "Reindex" not in kinds(agree(s))


@pytest.mark.parametrize("axis", [2, 3, 4])
def test_a_2d_network_is_lowered_in_the_plane_of_its_slice(axis):
    s = Sketch(1, 2, 5, 6, 7)
    plane = s.Transpose(s.Gather("x", np.array(1), axis=axis), perm=[0, 1, 3, 2])
    s.Conv(plane, s.weights(3, 2, 2, 3), strides=[2, 1], pads=[1, 0, 0, 2])
    assert "Reindex" not in kinds(agree(s))
