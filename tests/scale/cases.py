"""Small U-Nets and images whose labels are near enough to a tie for perturbations to flip some."""

import numpy as np

from specs import perturb
from tests.onnx_ops.sketch import Sketch, unet
from unet_star.options import Options
from unet_star.search import decide_voxels
from unet_star.tiling import memory, scan

LINE = "beam-hardening low=0.02 high=0.06"
PATCH = "patch corner=2,15,21 size=2 low=0.4 high=0.6"
SCATTERED = "darkening threshold=2.9 eps=0.05"


def residual(s):
    """A max pool, a linear resize, a residual sum and three classes, at any size that is even along y and x."""
    skip = s.LeakyRelu(s.conv("x", 1, 3))
    low = s.Relu(s.conv(s.MaxPool(skip, kernel_shape=[1, 2, 2], strides=[1, 2, 2]), 3, 3))
    return s.Add(skip, s.Resize(low, "", [1.0, 1.0, 1.0, 2.0, 2.0], mode="linear"))


def unpadded(s):
    return s.conv(s.Relu(s.conv(s.Relu(s.conv("x", 1, 3, pads=[0] * 6)), 3, 3, dilations=[1, 1, 2])), 3, 2)


def coarse(s):
    return s.conv(s.Relu(s.conv(s.Relu(s.conv("x", 1, 3)), 3, 3, strides=[2, 2, 2])), 3, 2)


def normalised(s):
    return s.conv(s.Relu(s.InstanceNormalization(s.conv("x", 1, 2), np.ones(2), np.zeros(2))), 2, 2)


def sketch(build=unet, seed=3):
    s = Sketch(1, 1, "z", "y", "x", seed=seed)
    build(s)
    return s


def volume(shape=(6, 38, 46), seed=3):
    return np.random.default_rng(seed).standard_normal((1, *shape)).astype(np.float32)


def case(text=LINE, build=unet, shape=(6, 38, 46), seed=3):
    image = volume(shape, seed)
    return sketch(build, seed).model().segmenter(image.shape), image, perturb(image, text.split(" then "))


def decide(question, **settings):
    return decide_voxels(*question, Options(**{"workers": 1, "device": "cpu"} | settings))


def force_tiles(monkeypatch):
    """As if nothing but the smallest tile fitted, for a star or for onnxruntime."""
    monkeypatch.setattr(scan, "SMALL", 0)
    monkeypatch.setattr(memory, "LIVE_TENSORS", 10**9)
