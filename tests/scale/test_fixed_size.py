"""A model of one fixed size in tiles, against its dynamic export and against onnxruntime on the whole volume."""

import numpy as np
import pytest

from specs import perturb
from tests.engine.cases import without_witnesses
from tests.onnx_ops.sketch import Sketch, unet
from tests.scale.cases import decide, force_tiles, sketch, volume
from tests.scale.test_seams import ERASED, wrong_proofs
from unet_star.tiling.scan import Scan

SHAPE = 4, 38, 46


def resized(s):
    """The fixed export has the size where the dynamic one has the scales."""
    skip = s.Relu(s.conv("x", 1, 3))
    low = s.Relu(s.conv(skip, 3, 3, strides=[1, 2, 2]))
    target = ([1.0, 1.0, 1.0, 2.0, 2.0],) if "y" in s.inputs["x"] else ("", [1, 3, *SHAPE])
    return s.Add(skip, s.Resize(low, "", *target, mode="linear"))


@pytest.mark.parametrize("build", [unet, resized])
def test_verdicts_hold_and_are_those_of_the_dynamic_export(monkeypatch, build):
    without_witnesses(monkeypatch)
    force_tiles(monkeypatch)
    s, image = Sketch(1, 1, *SHAPE, seed=3), volume(SHAPE).clip(max=2.5)
    build(s)
    image[0, [0, 2, 2, 1, -1], [0, 18, 19, 20, -1], [0, 22, 23, 24, -1]] = 3  # at the borders, and where tiles meet
    members, networks = perturb(image, [ERASED]), [one.model().segmenter(image.shape) for one in (s, sketch(build))]
    result, dynamic = (decide((network, image, members), method="star") for network in networks)
    assert Scan(networks[0], image, members).is_tiled
    assert not wrong_proofs(result, lambda member: networks[0].segment(member)[0], members).any()
    np.testing.assert_array_equal(result.labels, networks[0].segment(image)[0])
    np.testing.assert_array_equal(result.verdicts, dynamic.verdicts)
