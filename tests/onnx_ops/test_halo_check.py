"""A reach that onnxruntime does not bear out is an obstacle to tiling."""

from dataclasses import replace

import numpy as np
import pytest

from onnx_ops.crops import halo_check, receptive_field, tiling
from onnx_ops.footprint import IN_PLACE
from onnx_ops.network import Network
from tests.onnx_ops.sketch import Sketch, unet
from tests.scale.cases import case, coarse, residual, sketch, unpadded
from unet_star.tiling import planning, scan


def finer(s):
    return s.conv(s.Resize(s.Relu(s.conv("x", 1, 2)), "", [1.0, 1.0, 1.0, 2.0, 2.0], mode="linear"), 2, 2)


def plant(monkeypatch, **changes):
    monkeypatch.setattr(
        tiling, "receptive_field", lambda graph: replace(receptive_field.receptive_field(graph), **changes)
    )


@pytest.mark.parametrize("build", [unet, residual, unpadded, coarse, finer])
def test_a_true_reach_passes(build):
    assert not tiling.tiling(sketch(build).model().segmenter((1, 10, 22, 26))).obstacles


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("build", [unet, coarse])
def test_a_halo_that_is_one_short_is_an_obstacle(monkeypatch, build, side, axis):
    network = sketch(build).model().segmenter((1, 10, 22, 26))
    halo = np.subtract(getattr(tiling.tiling(network), side), np.arange(3) == axis)
    plant(monkeypatch, **{side: tuple(halo.tolist())})
    (obstacle,) = tiling.tiling(network).obstacles
    assert f"along {'zyx'[axis]}, onnxruntime reads voxels beyond" in obstacle


def test_a_faint_tap_beyond_the_halo_is_seen(monkeypatch):
    s = Sketch(1, 1, 1, 1, "x")
    s.Conv("x", np.reshape([1e-8, 1, 1], (1, 1, 1, 1, 3)), pads=[0, 0, 1] * 2)
    plant(monkeypatch, before=(0, 0, 0))
    assert "beyond the halo" in tiling.tiling(s.model().segmenter((1, 1, 1, 20))).obstacles[0]


def test_a_crop_off_the_grid_of_a_stride_is_an_obstacle():
    s = Sketch(1, 1, 1, 1, "x")
    s.ConvTranspose(s.conv("x", 1, 2, strides=[1, 1, 2]), s.weights(2, 2, 1, 1, 2), strides=[1, 1, 2])
    network = s.model().segmenter((1, 1, 1, 20))
    found = tiling.tiling(network)
    assert not found.obstacles
    assert "other scores" in halo_check.halo_obstacle(network, replace(found, alignment=(1, 1, 1)))


def test_a_wrong_footprint_leaves_the_volume_whole(monkeypatch):
    monkeypatch.setattr(scan, "SMALL", 0)
    true = receptive_field.footprint
    monkeypatch.setattr(receptive_field, "footprint", lambda *layer: replace(true(*layer), offsets=IN_PLACE.offsets))
    volume = scan.TileableScan(*case(build=coarse))
    assert "beyond the halo" in volume.obstacle and planning.star_plan(volume).tiles == [volume.whole]


def test_the_probes_are_small_and_run_once_for_a_model(monkeypatch):
    model, sizes, run = sketch().model(), [], Network.run
    networks = [model.segmenter((1, length, 512, 512)) for length in (200, 300)]
    monkeypatch.setattr(Network, "run", lambda self, image: sizes.append(image.size) or run(self, image))
    assert not tiling.tiling(networks[0]).obstacles and 0 < sum(sizes) < 2000
    sizes.clear()
    assert not tiling.tiling(networks[1]).obstacles and not sizes
