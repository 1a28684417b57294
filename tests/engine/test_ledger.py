"""Whatever is lost on the way ends unknown, and a witness against a proof stops the run."""

import json
import os
from dataclasses import replace
from importlib import import_module

import numpy as np
import onnx
import pytest
import torch

from specs.conditions import LabelsChanged
from tests.engine.cases import options, settings, without_witnesses
from tests.scale.cases import case, decide, force_tiles, sketch, volume
from unet_star import tuning
from unet_star.cli import main
from unet_star.errors import Contradiction
from unet_star.execution import processes
from unet_star.properties import evidence
from unet_star.properties.goals import Goals, Shortlist
from unet_star.properties.problem import EACH, Witness
from unet_star.search import cascade, examination, find_violation, job, violation, voxels
from unet_star.search.branching import input_splitting
from unet_star.search.findings import Findings
from unet_star.search.frontier import Frontier
from unet_star.search.ledger import Ledger, covers
from unet_star.search.outcomes import Verdict
from unet_star.search.unit import Unit, UnitOutcome
from unet_star.star.tensor_star import TensorStar
from unet_star.tiling.planning import star_plan
from unet_star.tiling.scan import TileableScan

SHAPE, WIDE = (4, 12, 14), "beam-hardening low=-0.3 high=0.3"
forks = pytest.mark.skipif(not processes.CAN_FORK, reason="only Linux forks")


def drop_goals(monkeypatch):
    read = Shortlist.read
    monkeypatch.setattr(Shortlist, "read", lambda *where: (goals := read(*where))[np.arange(1, len(goals), 2)])


def read_no_goals(monkeypatch):
    read = Shortlist.read
    monkeypatch.setattr(Shortlist, "read", lambda *where: read(*where)[np.zeros(0, np.int64)])


def bounds_are(value):
    def plant(monkeypatch):
        margins = Goals.margins
        monkeypatch.setattr(Goals, "margins", lambda goals, least: margins(goals, torch.full_like(least, value)))
        monkeypatch.setattr(input_splitting, "branches_inside", lambda *_: False)  # it would prove those goals again

    return plant


def nan_radius(monkeypatch):
    screen = Findings.screen

    def spoilt(found, star):
        star.radius.fill_(torch.nan)
        return screen(found, star)

    monkeypatch.setattr(Findings, "screen", spoilt)
    read_no_goals(monkeypatch)


def lose_units(monkeypatch):
    push = Frontier._push
    monkeypatch.setattr(Frontier, "_push", lambda self, unit, stars: unit.low.any() or push(self, unit, stars))


def empty_outcomes(monkeypatch):
    examine = job.examine
    monkeypatch.setattr(job, "examine", lambda *work: UnitOutcome() if work[1].low.any() else examine(*work))


def split_short(monkeypatch):
    pieces = input_splitting.pieces
    monkeypatch.setattr(input_splitting, "pieces", lambda *what: pieces(*what)[:1])


FAULTS = {
    "dropped goals": drop_goals,
    "an empty tensor of goals": read_no_goals,
    "NaN bounds": bounds_are(torch.nan),
    "infinite bounds": bounds_are(torch.inf),
    "NaN ranges": nan_radius,
    "lost units": lose_units,
    "empty outcomes": empty_outcomes,
    "a split that does not cover": split_short,
}


@pytest.fixture
def halved(monkeypatch):
    """The set is cut in two before any star, and only proofs decide."""

    def pieces(problem, unit):
        return [] if unit.depth else input_splitting.halves(problem, unit, None)

    monkeypatch.setattr(input_splitting, "pieces", pieces)
    monkeypatch.setattr(cascade._Cascade, "_divide", lambda *_: None)
    without_witnesses(monkeypatch)


@pytest.mark.usefixtures("halved")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_only_turns_proofs_unknown(monkeypatch, fault):
    before = decide(case(WIDE, shape=SHAPE)).verdicts
    FAULTS[fault](monkeypatch)
    after = decide(case(WIDE, shape=SHAPE)).verdicts
    assert (before == Verdict.UNKNOWN).any() and (after != before).any()
    assert (after[after != before] == Verdict.UNKNOWN).all()


@pytest.mark.usefixtures("halved")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_leaves_no_unsat(monkeypatch, fault):
    network, image, members = case(WIDE, shape=SHAPE)
    most = int(np.count_nonzero(decide((network, image, members)).verdicts))
    condition = LabelsChanged(network.segment(image)[0], 0)
    FAULTS[fault](monkeypatch)
    answer = find_violation(network, members, condition, options())
    assert most and answer.result in ("unknown", "timeout")


def test_a_dropped_tile_ends_unknown(monkeypatch):
    force_tiles(monkeypatch)
    question, frontiers_of = case(shape=(4, 20, 46)), voxels.frontiers_of
    first, *others = star_plan(TileableScan(*question, *settings())).tiles
    monkeypatch.setattr(voxels, "frontiers_of", lambda *plan, **named: frontiers_of(*plan, **named)[1:])
    verdicts = decide(question).verdicts
    assert others and (verdicts[first.core] == Verdict.UNKNOWN).all()
    assert np.count_nonzero(verdicts == Verdict.UNKNOWN) == verdicts[first.core].size


def test_a_dropped_tile_leaves_no_unsat(monkeypatch):
    force_tiles(monkeypatch)
    network, image, members = case("beam-hardening low=0 high=0.0001", shape=(4, 20, 46))
    condition = LabelsChanged(network.segment(image)[0], 10, image)
    assert find_violation(network, members, condition, options()).result == "unsat"
    monkeypatch.setattr(violation, "star_plan", lambda scan: replace(whole := star_plan(scan), tiles=whole.tiles[1:]))
    assert find_violation(network, members, condition, options()).result == "unknown"


@pytest.mark.parametrize("least", [np.zeros(0), np.ones(1), np.ones(())])
def test_too_few_bounds_are_no_evidence(least):
    with pytest.raises(ValueError, match="not for 3 questions"):
        evidence.margins(np.arange(3), np.zeros(3, np.int64), least)


def test_a_tree_with_a_lost_leaf_is_no_evidence():
    found = evidence.trees(np.arange(3), np.zeros(3, np.int64), np.array([0, 4, 4]), np.array([0, 4, 5]))
    assert found.holds.tolist() == [False, False, True]


def box(low, high):
    return Unit(np.array(low, float), np.array(high, float), np.arange(2))


def test_boxes_cover_only_without_a_gap():
    ends, left, below = (np.zeros(2), np.ones(2)), box([0, 0], [0.5, 1]), box([0.5, 0], [1, 0.25])
    assert covers([left, below, box([0.25, 0.25], [1, 1])], *ends)
    assert not covers([left, below, box([0.5, np.nextafter(0.25, 1)], [1, 1])], *ends)
    assert not any(covers(parts, *ends) for parts in ([], [left, left], [left, box([np.nan, 0], [1, 1])]))


def test_a_question_that_one_part_leaves_out_stays_open():
    ledger = Ledger(2, EACH, [whole := box([0], [1])])
    for part in ledger.close(whole, [[box([0], [0.5]), replace(box([0.5], [1]), questions=np.arange(1))]]):
        ledger.prove(part, np.ones(len(part.questions), bool))
        ledger.close(part, [])
    assert ledger.is_open.tolist() == [False, True]


def test_a_witness_contradicts_the_proofs_of_a_closed_unit():
    ledger = Ledger(2, EACH, [whole := box([0], [1])])
    ledger.prove(whole, np.array([True, False]))
    (rest,) = ledger.close(whole, [[replace(whole, questions=np.array([1]))]])
    ledger.witness(Witness(np.array([0.5]), np.array([1])), rest)
    with pytest.raises(Contradiction, match="first of question 0"):
        ledger.witness(Witness(np.array([0.5]), np.array([0])), rest)


def plant_wrong_proofs(monkeypatch, is_here=lambda: True):
    """The ranges of a star are taken for a tenth of what they are, and its box's ends are run afterwards."""
    screen = Findings.screen

    def overconfident(found, star: TensorStar):
        if not is_here():
            return screen(found, star)
        star.radius.mul_(0.1)
        shortlist = screen(found, star)
        for end in (found.unit.low, found.unit.high):
            found.witness(found.problem.replay(end))
        return shortlist

    monkeypatch.setattr(Findings, "screen", overconfident)
    monkeypatch.setattr(examination, "observe", lambda *_, **__: None)


def test_a_witness_against_a_proof_stops_the_search(monkeypatch):
    plant_wrong_proofs(monkeypatch)
    with pytest.raises(Contradiction, match="breaks"):
        decide(case(WIDE, shape=SHAPE))


@forks
def test_a_witness_against_a_proof_in_a_fork_stops_the_search(monkeypatch):
    parent = os.getpid()
    plant_wrong_proofs(monkeypatch, lambda: os.getpid() != parent)
    monkeypatch.setattr(tuning, "FORK_SECONDS", 0)
    with pytest.raises(Contradiction, match="breaks"):
        decide(case("beam-hardening low=0 high=0.5"), workers=2)


@pytest.fixture
def command(monkeypatch, tmp_path, capfd):
    """Runs a command on a wrong engine, and checks how it ends."""
    onnx.save(sketch().proto(), tmp_path / "model.onnx")
    (tmp_path / "scans").mkdir()
    np.save(tmp_path / "scans/a.npy", volume(SHAPE))
    plant_wrong_proofs(monkeypatch)

    def run(name, scan):
        words = name, tmp_path / "model.onnx", tmp_path / scan, "--perturb", WIDE, "--out", tmp_path / "out"
        code, printed = main([*map(str, words), "--workers", "1"]), capfd.readouterr()
        return code, printed.err.count("\n"), "internal error" in printed.err

    return run


def test_analyze_exits_with_3_and_writes_nothing(command, tmp_path):
    assert command("analyze", "scans/a.npy") == (3, 1, True)
    assert {path.name for path in tmp_path.iterdir()} == {"model.onnx", "scans"}


@forks
def test_a_cohort_exits_with_3_and_gives_the_scan_no_result(monkeypatch, command, tmp_path):
    # A fork keeps the planted fault, which a fresh process would not have.
    module = import_module("unet_star.tasks.segmentation.cohort.loop")
    monkeypatch.setattr(module, "Processes", lambda each, count, isolated: processes.Processes(each, count))
    assert command("cohort", "scans") == (3, 1, True)
    report = json.loads((tmp_path / "out/report.json").read_text(encoding="utf-8"))
    assert [row["status"] for row in report["rows"]] == ["pending"] and not (tmp_path / "out/a").exists()
