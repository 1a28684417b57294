"""Tiles give what the whole volume gives."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unet_star
from onnx_ops.crops.tiling import tiling
from specs.conditions import LabelsChanged
from tests.onnx_ops.sketch import unet
from tests.onnx_ops.test_receptive_field import random_unet
from tests.scale.cases import (
    LINE,
    PATCH,
    SCATTERED,
    case,
    coarse,
    decide,
    force_tiles,
    normalised,
    residual,
    sketch,
    unpadded,
    volume,
)
from unet_star import clock
from unet_star.errors import InputError
from unet_star.graph.crop import cropped
from unet_star.graph.rewrite import simplified
from unet_star.options import Options
from unet_star.search import TileableScan, find_violation, job
from unet_star.search.outcomes import Verdict
from unet_star.star.passes import value
from unet_star.tiling import scan
from unet_star.tiling.planning import star_plan
from unet_star.tiling.tiles import Tiling, shape_of

OPTIONS = Options(workers=1, device="cpu")
NETWORKS = [(unet, (6, 38, 46)), (residual, (5, 34, 42)), (unpadded, (7, 31, 45)), (coarse, (5, 33, 47))]


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """Time passes only when it is read, so tiles' shares and goals' turns are the same on a busy machine."""
    readings = itertools.count()
    monkeypatch.setattr(clock, "time", SimpleNamespace(perf_counter=lambda: 1e-3 * next(readings)))


@pytest.mark.parametrize("text", [LINE, PATCH, SCATTERED])
@pytest.mark.parametrize(("build", "shape"), NETWORKS)
def test_tiled_verdicts_are_the_untiled_ones_and_their_witnesses_hold_on_the_whole_volume(
    monkeypatch, build, shape, text
):
    network, _, members = question = case(text, build, shape)
    whole = decide(question)
    force_tiles(monkeypatch)
    tiled = decide(question)
    assert text == PATCH or len(star_plan(TileableScan(*question, resources=OPTIONS.resources)).tiles) > 1
    assert whole.verdicts.any() and (whole.verdicts != Verdict.UNKNOWN).all()
    np.testing.assert_array_equal(tiled.labels, whole.labels)
    np.testing.assert_array_equal(tiled.verdicts, whole.verdicts)
    np.testing.assert_array_equal(tiled.witness_of >= 0, tiled.verdicts > 0)
    assert len(tiled.witnesses) <= 2 * len(whole.witnesses) + 1
    for index, point in enumerate(tiled.witnesses):
        assert (network.segment(members.realise(point))[0] != whole.labels)[tiled.witness_of == index].all()


def scores_differ(network, image, reach):
    whole, tiles = network.run(image), Tiling(reach, image.shape[1:]).cover(TileableScan(network, image).output, 0)
    assert len(tiles) > 1 and sum(np.prod(shape_of(tile.core)) for tile in tiles) == whole[0].size
    parts = (TileableScan(network, image).network_on(tile).run(image[:, *tile.crop])[:, *tile.inner] for tile in tiles)
    return any(not np.allclose(part, whole[:, *tile.core], atol=1e-5) for part, tile in zip(parts, tiles, strict=True))


@pytest.mark.parametrize("side", ["before", "after"])
def test_a_halo_that_is_one_short_is_seen(side):
    network, image, _ = case(build=unpadded, shape=(7, 31, 45))
    reach = tiling(network)
    assert not scores_differ(network, image, reach)
    short = replace(reach, **{side: tuple(length - (length > 0) for length in getattr(reach, side))})
    assert scores_differ(network, image, short)


@pytest.mark.parametrize("seed", range(12))
def test_a_cropped_graph_gives_its_window_of_the_output(seed):
    rng = np.random.default_rng(seed)
    build, shape = NETWORKS[seed % 4]
    network = case(build=build, shape=shape)[0] if seed < 4 else random_unet(seed).segmenter((2, 1, 1, 216))
    image = torch.tensor(rng.standard_normal(network.graph.input_shape))
    for graph in network.graph, simplified(network.graph):
        whole = value(graph, image)
        for _ in range(4):
            window = [slice(*np.sort(rng.choice(length + 1, 2, replace=False)).tolist()) for length in whole.shape[1:]]
            torch.testing.assert_close(value(cropped(graph, window), image), whole[:, *window])


def test_tiles_fit_their_limit_with_least_halo():
    network, image, _ = case(shape=(64, 64, 128))
    cut, region = Tiling(tiling(network), image.shape[1:]), TileableScan(network, image).output
    assert [shape_of(tile.crop) for tile in cut.cover(region, image.size)] == [(64, 64, 128)]
    halves = [shape_of(tile.crop) for tile in cut.cover(region, 0.6 * image.size)]
    assert len(halves) == 2 and all(crop[:2] == (64, 64) and crop[2] <= 0.6 * 128 for crop in halves)


def test_a_local_perturbation_takes_the_same_tile_in_any_volume():
    small, large = (
        star_plan(TileableScan(*case(PATCH, shape=(n, n, n)), resources=OPTIONS.resources)).tiles for n in (70, 120)
    )
    assert small == large and len(small) == 1 and max(shape_of(small[0].crop)) < 32


def test_a_network_that_cannot_be_tiled_is_told_so_when_it_does_not_fit(monkeypatch):
    question = case(PATCH, normalised, shape=(66, 66, 66))
    found = decide(question, memory=0.61)
    assert (found.verdicts >= Verdict.UNSTABLE).all() and found.observed.flips == (
        found.verdicts == Verdict.UNSTABLE
    ).sum()
    assert "cannot be tiled exactly" in found.advice[0] and "mean and variance" in found.advice[0]
    force_tiles(monkeypatch)
    with pytest.raises(InputError, match=r"needs --memory \d+, and the volume cannot be tiled exactly"):
        decide(question)


def test_a_run_that_stops_early_is_sound(monkeypatch):
    force_tiles(monkeypatch)
    question, examine, calls = case(), job.examine, []
    exact = decide(question).verdicts

    def interrupted(*arguments):
        calls.append(1)
        if len(calls) > 2:
            raise KeyboardInterrupt
        return examine(*arguments)

    monkeypatch.setattr(job, "examine", interrupted)
    found = decide(question)
    assert found.status == "timeout" and 0 < (found.verdicts == Verdict.UNKNOWN).mean() < 1
    proved = found.verdicts <= Verdict.MISCLASSIFIED
    assert (found.verdicts == exact)[proved].all() and exact[found.verdicts == Verdict.UNSTABLE].all()


def test_every_tile_gets_a_star_before_any_gets_a_second(monkeypatch):
    force_tiles(monkeypatch)
    question, examine, visited = case(SCATTERED), job.examine, []

    def twice(problem, unit, *rest):
        visited.append(unit.depth)
        if unit.depth:
            return examine(problem, unit, *rest)
        return job.UnitOutcome(splits=[[replace(unit, depth=1)]], stages={"star": {"decided": 0, "seconds": 0.0}})

    monkeypatch.setattr(job, "examine", twice)
    decide(question)
    assert visited.count(0) > 1 and visited == sorted(visited)


@pytest.mark.parametrize("text", [LINE, "patch corner=2,15,21 size=2 low=3 high=3.1"])
def test_a_count_of_changed_labels_is_decided_in_tiles(monkeypatch, text):
    network, image, members = question = case(text)
    found = decide(question)
    force_tiles(monkeypatch)

    def answer(allowed):
        return find_violation(network, members, LabelsChanged(found.labels, allowed, image), OPTIONS)

    worst = max((network.segment(members.realise(point))[0] != found.labels).sum() for point in found.witnesses)
    assert answer(np.count_nonzero(found.verdicts)).result == "unsat"
    assert answer(worst - 1).result != "unsat"
    witness = answer(worst // 2).witness
    assert (network.segment(members.realise(witness))[0] != found.labels).sum() > worst // 2


def test_one_tile_counts_exactly(monkeypatch):
    network, image, members = case(LINE + " slices=2,2")
    labels = network.segment(image)[0]
    worst = max((network.segment(members.realise(np.array([t])))[0] != labels).sum() for t in (0, 1))
    monkeypatch.setattr(scan, "SMALL", 0)
    answers = [find_violation(network, members, LabelsChanged(labels, n, image), OPTIONS) for n in (worst - 1, worst)]
    assert [answer.result for answer in answers] == ["sat", "unsat"]


def test_a_tiled_result_replays_and_has_a_page(monkeypatch, tmp_path):
    force_tiles(monkeypatch)
    result = unet_star.analyze(sketch().proto(), volume(), SCATTERED, tmp_path / "out", options=OPTIONS)
    assert result.verdicts.any() and not unet_star.replay(tmp_path / "out")[0].contradictions
    assert unet_star.report(tmp_path / "out").exists()


def test_an_extended_spec_too_large_for_one_inference_is_refuted_by_its_parameters(monkeypatch, tmp_path):
    force_tiles(monkeypatch)
    spec = unet_star.spec(sketch().proto(), volume(), LINE, 0, tmp_path / "spec.vnnlib")
    unet_star.verify(sketch().proto(), spec, tmp_path / "result.txt", options=OPTIONS)
    assert (tmp_path / "result.txt").read_text("utf-8").startswith("sat\n((P_0 ")
