"""The page of a result folder."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.printing import down
from unet_star.results.analysis import Result
from unet_star.results.assessment import Assessment
from unet_star.results.folder import intact, parts_of, read_inputs, read_report, stored_study
from unet_star.results.pages import embedded, write_page
from unet_star.results.pages.roles import as_part
from unet_star.results.pages.strengths import Units, unit_of, units_of
from unet_star.results.pages.structures import structures_of
from unet_star.results.pages.volumes import CENTRE, assessment_data, viewer_data
from unet_star.results.pages.witnesses import Run, Shown
from unet_star.results.signing import worst_row
from unet_star.results.wording import AGAINST
from unet_star.study.measures import DICE
from unet_star.tasks.segmentation.assessment.stored import experiment_of
from unet_star.tasks.segmentation.proof.engine import StudyEngine
from unet_star.tasks.segmentation.witness import input_set_of, witness_point


def report(folder: Path | str) -> Path:
    """Write the offline page `report.html` for a result folder, and for each result folder in it. Returns its path.

    Args:
        folder: The result of `analyze`, `assess`, `tolerance`, `cohort` or `protocol`.

    Examples:
        >>> unet_star.report("demo").as_posix()
        'demo/report.html'
    """
    folder = Path(folder)
    parent = _parent_of(folder)
    return write_pages(folder, parent, links_back=bool(parent) and (folder.resolve().parent / "report.html").exists())


def _parent_of(folder: Path) -> Any:
    """The report of the folder above, if this one is a part of it."""
    above = folder.resolve().parent
    with suppress(InputError, OSError), intact(above):
        if folder.resolve() in parts_of(above, parent := read_report(above)):
            return parent
    return None


def write_pages(folder: Path, parent: Any, links_back: bool = True) -> Path:
    stored = as_part(folder.resolve().name, read_report(folder), parent)
    write = partial(write_page, folder, stored, parent, links_back=links_back)
    with intact(folder):
        match stored.get("task"):
            case "analyze":
                result = Result.read(folder)
                units = units_of(stored, result.subject)
                return write(units=units, viewer=viewer_data(result, _witnesses(folder, result, units), units))
            case "assess":
                drawn = replace(Assessment.read(folder), report=stored)
                viewer = assessment_data(drawn, _draws(folder, drawn))
                return write(units=units_of(stored, drawn.subject), viewer=viewer, worst=_worst(drawn))
            case "tolerance" | "assess-tolerance":
                parts = _write_parts(folder, stored)
                plot = embedded(folder / "tolerance.png") if stored["task"] == "tolerance" else None
                units = units_of(stored)
                if name := next(iter(parts), None):
                    units = units_of(parts[name], read_inputs(folder / name, dict(parts[name])))
                return write(units=units, plot=plot, parts=parts)
            case "cohort" | "assess-cohort":
                parts = _write_parts(folder, stored)
                return write(units=units_of(next(iter(parts.values()), stored)), parts=parts)
            case "cohort-protocol":
                _write_parts(folder, stored)
                return write()
            case "protocol":
                if stored["scans"] == 1:
                    _write_parts(folder, stored)
                else:  # a share of pooled draws says little of its scan, unless it broke a limit
                    worst = worst_row(stored)
                    for row in (row for row in stored["rows"] if row["outcome"] == "failed" or row is worst):
                        write_pages(folder / Path(row["folder"]).name, stored)
                return write(paged=parts_with_pages(folder, stored))
    raise InputError(f"{folder} was not written by analyze, assess, tolerance or cohort, so it has no page")


def parts_with_pages(folder: Path, whole: Any) -> list[str]:
    return [part.name for part in parts_of(folder, whole) if (part / "report.html").exists()]


def _write_parts(folder: Path, whole: Any) -> dict[str, Any]:
    """Write the pages of the results inside a folder. Returns their reports, by the names of their folders."""
    for part in (parts := parts_of(folder, whole)):
        write_pages(part, whole)
    return {part.name: as_part(part.name, read_report(part), whole) for part in parts}


def _witnesses(folder: Path, result: Result, units: Units) -> Run:
    opened = cache(lambda: (_engine(folder, result), input_set_of(result)))

    def run(number: int) -> Shown:
        (engine, members) = opened()
        point = witness_point(result, None if number == CENTRE else number)
        name = "The centre of the set" if number == CENTRE else f"Witness {number}"
        if number != CENTRE and result.report["strength_range"]:
            unit = unit_of(result.report["inputs"]["perturbations"], units)
            name += f", at strength {result.witness_strengths[number]:.6g}{unit}"
        labels = engine.labels_at(members, point)
        return Shown(name, members.realise(point), labels, members.expected_labels(result.reference, point, point))

    return run


def _engine(folder: Path, result: Result) -> StudyEngine:
    study = stored_study(folder, result.report, result.subject)
    return StudyEngine(study, None if study.label_steps else result.reference)


def _draws(folder: Path, result: Assessment) -> Run | None:
    if result.report["not_repeatable"] or not result.report["stored"]["model"]:
        return None
    opened = cache(lambda: experiment_of(folder, result))

    def run(number: int) -> Shown:
        member = opened().member(number)
        return Shown(
            _name(result, number), member.image, opened().segment(member.image), member.moved(result.reference)
        )

    return run


def _worst(result: Assessment) -> str | None:
    return None if (number := result.report["worst_draw"]) is None else _name(result, number)


def _name(result: Assessment, number: int) -> str:
    """A draw's caption: its number and its Dice, which is that of the structure that it harms most."""
    stored = result.report
    figures = result.sample.figures[number]
    name = "The one input" if stored["is_fixed"] else f"Draw {number}"
    if not stored["is_fixed"] and number < stored["design"]["ends"]:
        name += ", an end of the ranges"
    if not stored["is_fixed"] and number == stored["worst_draw"]:
        name += ", the worst"
    if len(structures := structures_of(stored)) < 2:
        return f"{name}: Dice {down(figures[0, DICE])} {AGAINST}"
    harmed = min(structures, key=lambda one: figures[one.number, DICE])
    return f"{name}: Dice {down(figures[harmed.number, DICE])} {AGAINST}, for {harmed.name}"
