"""A result's classes or regions as a page names and draws them, worst first."""

from typing import Any, NamedTuple

from unet_star.results.pages import colours
from unet_star.study import standings
from unet_star.study.figures import parts_in
from unet_star.study.limits import Standing

ALL = 0  # the value that stands for all structures together


class ShownStructure(NamedTuple):
    """A class or a region, with its colour and figures on a page."""

    number: int  # its row in a table of figures; 0 is the foreground
    value: int  # its label, or a region's bit
    name: str
    colour: str
    standing: Standing


def has_bounds(report: Any) -> bool:
    """Whether an analysis or an assessment says anything of inputs that were not run."""
    return report["task"] == "analyze" or bool(report["likely"] and not report["is_fixed"])


def standings_in(report: Any) -> list[Standing]:
    """Each structure's standing, the foreground first, with the report's own bounds and never the limits in their
    place."""
    names = report["inputs"]["deployment"].get("names")
    if report["task"] == "analyze":
        return standings.of_proof(report, report["observed"], names)
    return standings.of_draws(
        report["clean"], report["observed"], report["likely"] if has_bounds(report) else None, names
    )


def structures_of(report: Any) -> list[ShownStructure]:
    """The structures that the clean segmentation has or an input may give, worst Dice first, each with a stable
    colour."""
    parts = parts_in(report.get("clean", report))
    found = standings_in(report)
    own = zip(parts, found[1:] if len(parts) > 1 else found, strict=False)  # a last one may be a label that is new
    present = [
        (number, part, standing)
        for number, (part, standing) in enumerate(own, 1)
        if len(parts) == 1 or standing.voxels or standing.has_appeared or (has_bounds(report) and standing.may_appear)
    ]
    palette = colours.of_structures(len(present), report["task"] == "assess")
    structures = [
        ShownStructure(number, 2 ** part["region"] if "region" in part else part["label"], str(one.name), colour, one)
        for (number, part, one), colour in zip(present, palette, strict=True)
    ]
    return sorted(structures, key=lambda structure: _dice(structure.standing))


def _dice(standing: Standing) -> float:
    """The Dice to sort a structure by: its bound, or else the least observed.

    A structure that the clean segmentation lacks sorts first if an input gave it, and otherwise last.
    """
    if "dice" not in standing.figures:
        return -1 if standing.has_appeared else 2
    seen, bound = standing.figures["dice"]
    return next((value for value in (bound, seen) if value is not None), 1)
