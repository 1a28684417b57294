"""Whether the first model is no worse than the second. That is judged by the limits, scan by scan."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from unet_star.printing import counted, listed
from unet_star.results.cohort_protocol.entry import ScanResult
from unet_star.results.cohort_protocol.findings import CohortStructure, weakest
from unet_star.results.reports import ComparedCell, Comparison, GridCell, PairedDraws, ScanFinding, Versus
from unet_star.study.limits import NO_LIMIT, normalised_name

_LISTED = 3


@dataclass(frozen=True)
class Side:
    """One model's findings for one structure under one artefact. The scans are in the same order on both sides."""

    structure: CohortStructure
    entries: Sequence[ScanResult]
    cell: GridCell
    findings: Sequence[ScanFinding]


def compared(first: Sequence[Side], second: Sequence[Side]) -> list[ComparedCell]:
    """Compare two models under one artefact, structure by structure. Structures match by name, or if each model has
    only one."""
    others = {normalised_name(side.structure.name): side for side in second}
    if len(first) == len(second) == 1:
        others = {normalised_name(first[0].structure.name): second[0]}
    cells = [_cell(side, others.pop(normalised_name(side.structure.name), None)) for side in first]
    for lacking in (side for side in others.values() if side.structure.number):
        answer: Comparison = {"answer": "undecided", "kind": None, "reason": "only the other model has this structure"}
        cells.append(_stated(lacking.cell, answer))
    return cells


def overall(cells: Sequence[ComparedCell]) -> Versus:
    def among(*answers: str) -> str:
        return listed(
            [f"{one['structure']} under {one['artefact']}" for one in cells if one["answer"] in answers], _LISTED
        )

    answer: Comparison
    if worse := among("worse"):
        answer = {
            "answer": "worse",
            "kind": "observed",
            "reason": f"on some scan it breaks a limit that the other keeps, for {worse}",
        }
    elif unsettled := among("undecided"):
        answer = {"answer": "undecided", "kind": None, "reason": f"there is no answer for {unsettled}"}
    elif both := among("both fail"):
        answer = {
            "answer": "both fail",
            "kind": "observed",
            "reason": f"it breaks limits only on scans where the other does too, for {both}",
        }
    else:
        answer = {"answer": "no worse", "kind": weakest(one["kind"] for one in cells), "reason": "it keeps every limit"}
    return {**answer, "cells": list(cells)}


def _cell(ours: Side, theirs: Side | None) -> ComparedCell:
    """Compare two models on one structure and artefact, using only the scans on which both got the same voxels."""
    if theirs is None:
        return _stated(ours.cell, _answer(ours.cell, [], len(ours.findings)))
    same = [
        place for place, entry in enumerate(ours.entries) if entry.image and entry.image == theirs.entries[place].image
    ]
    pairs = [(ours.findings[place], theirs.findings[place]) for place in same]
    lost = [one["scan"] for one, other in zip(ours.findings, theirs.findings, strict=True) if _is_lost(one, other)]
    fair = [pair for place, pair in zip(same, pairs, strict=True) if _is_fair(ours, theirs, place)]
    answer = _answer(ours.cell, fair, len(ours.findings))
    if lost and answer["answer"] == "no worse":
        answer = {
            "answer": "undecided",
            "kind": None,
            "reason": f"only the other segments it on {listed(lost, _LISTED)}",
        }
    cell = _stated(ours.cell, answer)
    cell["paired"] = _paired(ours, theirs, same)
    with_mask = [
        [one["observed"]["dice_with_mask"] for one in pair]
        for pair in pairs
        if all("dice_with_mask" in one["observed"] for one in pair)
    ]
    cell["dice_with_mask"] = [fmean(own) for own in zip(*with_mask, strict=True)] or None
    return cell


def _is_lost(ours: ScanFinding, theirs: ScanFinding) -> bool:
    """Whether only the second model segments the structure. The first then keeps its limits with nothing to lose."""
    return not ours["voxels"] and bool(theirs["voxels"])


def _is_fair(ours: Side, theirs: Side, place: int) -> bool:
    """Whether two findings on a scan can be compared: random draws may miss a rare input that a proof finds."""
    row = ours.entries[place].row(ours.cell["artefact"])
    other = theirs.findings[place]
    is_searched = bool(row and row["outcome"] == "failed" and (row["folder"] or "").endswith("-proof"))
    return not (is_searched and other["is_kept"] and other["kind"] != "proved")


def _stated(cell: GridCell, answer: Comparison) -> ComparedCell:
    return {
        "artefact": cell["artefact"],
        "structure": cell["structure"],
        **answer,
        "paired": None,
        "dice_with_mask": None,
    }


def _answer(cell: GridCell, pairs: Sequence[tuple[ScanFinding, ScanFinding]], scans: int) -> Comparison:
    """Whether the first model is no worse than the second, from its `cell` and both models' findings on each scan.

    A model that keeps a limit cannot break it where the other keeps it, so its own kind of answer carries over.
    """
    if cell["reason"] == NO_LIMIT:
        return {"answer": "no worse", "kind": None, "reason": NO_LIMIT}
    if cell["outcome"] == "passed":
        better = sum(theirs["outcome"] == "failed" for _, theirs in pairs)
        reason = "it keeps the limits" + (f", which the other breaks on {counted(better, 'scan')}" if better else "")
        return {"answer": "no worse", "kind": cell["kind"], "reason": reason}
    if worse := [ours["scan"] for ours, theirs in pairs if ours["outcome"] == "failed" and theirs["is_kept"]]:
        return {
            "answer": "worse",
            "kind": "observed",
            "reason": f"it breaks a limit that the other keeps on {listed(worse, _LISTED)}",
        }
    both = sum(ours["outcome"] == theirs["outcome"] == "failed" for ours, theirs in pairs)
    if both and both + sum(ours["is_kept"] for ours, _ in pairs) == scans:
        return {"answer": "both fail", "kind": "observed", "reason": f"both break a limit on {counted(both, 'scan')}"}
    return {"answer": "undecided", "kind": None, "reason": "some scan lacks an answer of one of the models"}


def _paired(ours: Side, theirs: Side, scans: Sequence[int]) -> PairedDraws | None:
    """Compare two models' Dice on the draws that both ran; None if there are none.

    A model's draws end at the first that breaks a limit, so only those up to the earlier end are shared.
    """
    drops = [np.zeros(0)]
    for place in scans:
        own, other = (_dices(side, place) for side in (ours, theirs))
        shared = min(len(own), len(other))
        drops.append(other[:shared] - own[:shared])
    if not len(drop := np.concatenate(drops)):
        return None
    return {
        "inputs": len(drop),
        "lower": int(np.count_nonzero(drop > 0)),
        "higher": int(np.count_nonzero(drop < 0)),
        "largest_drop": float(drop.max(initial=0)),
    }


def _dices(side: Side, place: int) -> np.ndarray:
    """The structure's Dice in each draw on scan number `place`. Empty without draws, or if the clean segmentation lacks
    it."""
    table = side.entries[place].dices.get(side.cell["artefact"])
    number = side.structure.number
    if table is None or number is None or not side.findings[place]["voxels"]:
        return np.zeros(0)
    return table[:, number]
