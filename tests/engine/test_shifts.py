"""Zero padding and cropping, which move windows without any arithmetic."""

import numpy as np
import pytest

from specs.input_set import Enclosure, Voxels
from tests.onnx_ops.sketch import Sketch
from unet_star.star import TensorStar, reach


@pytest.mark.parametrize("before, after", [((1, 2, 3), (0, 1, 0)), ((-1, -2, -1), (0, 2, -1))])
def test_generators_land_where_onnxruntime_puts_them(before, after):
    shape = 2, 4, 5, 6
    s = Sketch(1, *shape)
    s.Pad(s.conv("x", 2, 2), np.array([0, 0, *before, 0, 0, *after]))
    network, anchor = s.model().function(), s.rng.standard_normal(shape)
    voxels, radii = np.arange(0, anchor.size, 7), np.ones(len(range(0, anchor.size, 7)))
    start = TensorStar.enclosing(Enclosure(anchor, (Voxels(voxels, radii),)))
    star, point = reach(network.graph, start), s.rng.uniform(-1, 1, len(voxels))
    image, output = (one.anchor.numpy() + np.tensordot(point, one.generators.numpy(), 1) for one in (start, star))
    np.testing.assert_allclose(output.ravel(), network.run(image).ravel(), atol=1e-4)
