"""A model of one fixed size in tiles, against its dynamic export and against onnxruntime on the whole volume."""

import numpy as np
import pytest

from specs import perturb
from tests.engine.cases import without_witnesses
from tests.onnx_ops.sketch import Sketch, unet
from tests.scale.cases import LINE, decide, force_tiles, sketch, volume
from tests.scale.test_seams import ERASED, wrong_proofs
from unet_star.tiling import inference, planning, scan
from unet_star.tiling.scan import TileableScan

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
    assert TileableScan(networks[0], image, members).is_tiled
    assert not wrong_proofs(result, lambda member: networks[0].segment(member)[0], members).any()
    np.testing.assert_array_equal(result.labels, networks[0].segment(image)[0])
    np.testing.assert_array_equal(result.verdicts, dynamic.verdicts)


def scan_of(shape, text):
    s, image = Sketch(1, 1, *shape), volume(shape)
    unet(s)
    return TileableScan(s.model().segmenter(image.shape), image, perturb(image, [text]))


def test_a_volume_within_the_field_is_analysed_whole_and_its_halo_is_not_tried(monkeypatch):
    monkeypatch.setattr(scan, "SMALL", 0)
    monkeypatch.delattr(scan, "tiling")
    small = scan_of((4, 10, 10), LINE)
    assert planning.star_plan(small).tiles == [small.whole] and not planning.misfit(small)


@pytest.mark.parametrize(("length", "is_whole"), [(18, True), (60, False)])
def test_a_crop_that_is_nearly_the_volume_runs_in_the_users_model(monkeypatch, length, is_whole):
    monkeypatch.setattr(scan, "SMALL", 0)
    cut = scan_of((4, 4, length), "patch corner=2,2,9 size=1 low=0.4 high=0.6")
    (tile,) = planning.star_plan(cut).tiles
    assert cut.tiling.around(tile.core).crop != cut.whole.crop
    assert (cut.network_on(tile).model is cut.network.model) == is_whole


def test_tiles_keep_labels_past_a_byte(monkeypatch):
    force_tiles(monkeypatch)
    s, image = Sketch(1, 1, 2, 20, 20), volume((2, 20, 20))
    s.conv("x", 1, 300)
    network = s.model().segmenter(image.shape)
    expected = network.segment(image)[0]
    assert expected.max() > 255 and len(planning.inference_tiles(TileableScan(network, image))) > 1
    np.testing.assert_array_equal(inference.segment(TileableScan(network, image)), expected)
