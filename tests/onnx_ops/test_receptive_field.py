"""Crops give the whole volume's values wherever the reach says so."""

from dataclasses import replace

import numpy as np
import pytest

from onnx_ops.crops.tiling import tiling
from tests.onnx_ops.sketch import Sketch


def random_unet(seed):
    """Long along x alone, so that many crops are cheap."""
    s = Sketch(1, 2, 1, 1, "x", seed=seed)

    def on_x(value, fill=1):
        return [fill, fill, value]

    def pads(before, after):
        return on_x(before, 0) + on_x(after, 0)

    def mix(x):
        kernel, dilation = int(s.rng.integers(1, 4)), int(s.rng.integers(1, 3))
        before = int(s.rng.integers((kernel - 1) * dilation + 1))
        widths, weights = pads(before, (kernel - 1) * dilation - before), s.weights(2, 2, 1, 1, kernel)
        if s.rng.random() < 0.3:
            x = s.Pad(x, [0, 0, *widths[:3], 0, 0, *widths[3:]], mode=str(s.rng.choice(["reflect", "edge"])))
            widths = pads(0, 0)
        return s.Tanh(s.Conv(x, weights, s.weights(2), pads=widths, dilations=on_x(dilation)))

    def level(x, depth):
        skip, stride = mix(x), int(s.rng.integers(2, 4))
        if not depth:
            return skip
        kernel = stride + int(s.rng.integers(3))
        extra = kernel - stride
        window = {"kernel_shape": on_x(kernel), "strides": on_x(stride), "pads": pads(extra // 2, extra - extra // 2)}
        down = str(s.rng.choice(["Conv", "MaxPool", "AveragePool"]))
        low = level(getattr(s, down)(skip, *[s.weights(2, 2, 1, 1, kernel)] * (down == "Conv"), **window), depth - 1)
        if (mode := s.rng.choice(["learnt", "nearest", "linear"])) == "learnt":
            return mix(s.Add(skip, s.ConvTranspose(low, s.weights(2, 2, 1, 1, kernel), **window)))
        return mix(s.Add(skip, s.Resize(low, "", [1.0, 1.0, *on_x(stride)], mode=str(mode))))

    level("x", 2)
    return s.model()


def crops_differ(model, found, length=216):
    image = np.random.default_rng(0).standard_normal((2, 1, 1, length))
    whole, unit = model.segmenter(image.shape).run(image), found.alignment[2]
    for start, end in [(unit, length - unit), (0, length - 2 * unit), (3 * unit, length)]:
        crop = image[..., start:end]
        first, last = found.before[2] * (start > 0), end - start - found.after[2] * (end < length)
        assert first < last
        if not np.allclose(
            (model.segmenter(crop.shape).run(crop) - whole[..., start:end])[..., first:last], 0, atol=1e-4
        ):
            return True
    return False


@pytest.mark.parametrize("seed", range(30))
def test_crops_agree_beyond_the_reach(seed):
    model = random_unet(seed)
    found = tiling(model.segmenter((2, 1, 1, 216)))
    assert not found.obstacles and found.step == (1, 1, 1)
    assert not crops_differ(model, found)


def test_the_reach_of_a_plain_unet_cannot_be_shortened():
    s = Sketch(1, 2, "z", "y", "x")
    low = s.conv(s.conv("x", 2, 2), 2, 2, strides=[1, 1, 2])
    s.conv(s.ConvTranspose(low, s.weights(2, 2, 1, 1, 2), strides=[1, 1, 2]), 2, 2)
    found = tiling(s.model().segmenter((2, 1, 1, 216)))
    assert (found.before, found.after, found.alignment) == ((3, 3, 4), (3, 3, 3), (1, 1, 2))
    assert not crops_differ(s.model(), found)
    assert crops_differ(s.model(), replace(found, before=(3, 3, 2)))


@pytest.mark.parametrize(
    "build, why",
    [
        (lambda s: s.InstanceNormalization("x", np.ones(1), np.zeros(1)), "whole volume"),
        (lambda s: s.Mul("x", s.GlobalAveragePool("x")), "each position"),
        (
            lambda s: s.Resize("x", "", [1.0, 1, 2, 2, 2], coordinate_transformation_mode="align_corners"),
            "each position",
        ),
        (lambda s: s.Transpose("x", perm=[0, 1, 3, 2, 4]), "rearranges"),
        (lambda s: s.Add("x", s.Range(0.0, s.Cast(s.Gather(s.Shape("x"), 4), to=1), 1.0)), "depends on the position"),
        (lambda s: s.Resize("x", "", "", [1, 1, 16, 16, 16]), "size of the volume"),
        (lambda s: s.Slice("x", [0], [8], [2]), "size of the volume"),
        (lambda s: s.Div("x", s.Cast(s.Size("x"), to=1)), "size of the volume"),
    ],
)
def test_an_obstacle_is_named(build, why):
    s = Sketch(1, 1, "z", "y", "x")
    s.conv(build(s), 1, 2)
    assert why in tiling(s.model().segmenter((1, 8, 8, 8))).obstacles[0]
