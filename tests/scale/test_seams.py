"""Proofs where tiles or sliding windows meet, against onnxruntime on the whole volume. No witness hides one."""

import itertools

import numpy as np
import pytest
from onnx import ValueInfoProto, helper

from onnx_ops import ModelError
from onnx_ops.inference.black_box import BlackBox
from onnx_ops.inference.sliding import Windows, sliding_window
from specs import perturb
from tests.engine.cases import without_witnesses
from tests.onnx_ops.sketch import unet
from tests.scale.cases import case, coarse, decide, force_tiles, residual, sketch, unpadded, volume
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.search.outcomes import Verdict
from unet_star.study.segmenter.runner import Runner
from unet_star.tiling import scan
from unet_star.tiling.planning import star_plan

SPOTS, ERASED = (f"darkening threshold=2.9 eps={eps}" for eps in (0.3, 1))
BEAM = "beam-hardening low=0 high=0.1"


def members_to_try(parameters):
    """A line's grid; or every corner, and as many inner points."""
    if parameters == 1:
        return np.linspace(0, 1, 65)[:, None]
    corners = np.array(list(itertools.product([0.0, 1.0], repeat=parameters)))
    return np.concatenate([corners, np.random.default_rng(0).random(corners.shape)])


def wrong_proofs(result, segment, members):
    """The voxels whose proof brute force breaks. The case must have both flips and proofs."""
    flips = np.array([segment(members.realise(one)) != result.labels for one in members_to_try(members.parameters)])
    assert (flips.any(0) & ~flips.all(0)).any() and (result.verdicts == Verdict.ROBUST).mean() > 0.5
    is_robust, is_lost = result.verdicts == Verdict.ROBUST, result.verdicts == Verdict.MISCLASSIFIED
    return (is_robust & flips.any(0)) | (is_lost & ~flips.all(0))


def across_seams(monkeypatch, build, shape, text):
    """A tiled run, on voxels that stand out on both sides of a corner where cores meet, and far from it."""
    without_witnesses(monkeypatch)
    force_tiles(monkeypatch)
    network, image, everywhere = case(build=build, shape=shape)
    cut = scan.TileableScan(network, image, everywhere)
    core = star_plan(cut).tiles[-1].core
    y, x = (int(span.start * step) for span, step in zip(core[1:], cut.tiling.receptive_field.step[1:], strict=True))
    assert y and x
    image = image.clip(max=2.5)
    image[0, 2, [y - 1, y, y, 0, -1], [x - 1, x - 1, x, 0, -1]] = 3
    members = perturb(image, [text])
    assert len(star_plan(scan.TileableScan(network, image, members)).tiles) > 1
    result = decide((network, image, members), method="star")
    return wrong_proofs(result, lambda member: network.segment(member)[0], members)


@pytest.mark.parametrize(
    ("build", "shape", "text"),
    [
        (unet, (4, 38, 46), SPOTS),
        (residual, (3, 26, 26), ERASED),
        (unpadded, (5, 23, 27), SPOTS),
        (coarse, (5, 25, 27), ERASED),
        (unpadded, (5, 23, 27), BEAM),
    ],
)
def test_no_proof_breaks_at_the_seams_of_tiles(monkeypatch, build, shape, text):
    assert not across_seams(monkeypatch, build, shape, text).any()


def test_that_would_see_a_cone_that_is_too_small(monkeypatch):
    monkeypatch.setattr(scan.Tiling, "cone", lambda self, touched: touched)
    assert across_seams(monkeypatch, unet, (4, 38, 46), SPOTS).any()


@pytest.mark.parametrize("text", [SPOTS, BEAM])
@pytest.mark.parametrize(("blending", "mirror"), [("constant", ()), ("gaussian", ()), ("nnunet", (2,))])
def test_no_proof_breaks_where_sliding_windows_overlap(monkeypatch, blending, mirror, text):
    without_witnesses(monkeypatch)
    model, image, window = sketch().model(), volume((4, 12, 12)).clip(max=2.5), (4, 8, 8)
    image[0, 2, [3, 4, 7, 8], [4, 3, 8, 7]] = 3  # on both sides of each window's edge
    network = sliding_window(model, image.shape, window, 0.5, blending, mirror).segmenter(image.shape)
    members, windows = perturb(image, [text]), Windows(image.shape[1:], window, 0.5, blending, mirror)
    result = decide((network, image, members), method="star")
    runner = Runner(BlackBox(model.proto), Preprocessing(), windows)
    assert not wrong_proofs(result, lambda member: network.segment(member)[0], members).any()
    assert not wrong_proofs(result, lambda member: runner.run(member).labels(), members).any()


def test_a_tile_that_takes_another_branch_of_an_if_is_refused(monkeypatch):
    """Its proofs would be about another network. The volume, and one that is larger, agree."""

    def by_size(s):
        scores, is_large = unet(s), s.Greater(s.Size("x"), 6 * 38 * 46 - 1)
        branches = {
            name: helper.make_graph([helper.make_node(kind, [scores], [name])], name, [], [ValueInfoProto(name=name)])
            for name, kind in (("then_branch", "Identity"), ("else_branch", "Neg"))
        }
        return s.If(is_large, **branches)

    force_tiles(monkeypatch)
    with pytest.raises(ModelError, match="another branch"):
        decide(case(SPOTS, by_size))
