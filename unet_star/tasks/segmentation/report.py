"""The page of a result folder."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from unet_star.errors import InputError
from unet_star.results.analysis import Result
from unet_star.results.assessment import Assessment
from unet_star.results.folder import intact, parts_of, read_report, stored_study
from unet_star.results.pages import embedded, write_page
from unet_star.results.pages.volumes import CENTRE, assessment_data, viewer_data
from unet_star.results.pages.witnesses import Run, Shown
from unet_star.tasks.segmentation.assessment.stored import experiment_of
from unet_star.tasks.segmentation.proof.engine import Engine
from unet_star.tasks.segmentation.witness import input_set_of, witness_point


def report(folder: Path | str) -> Path:
    """Write `report.html` for a result folder, and for each result folder in it. Returns its path."""
    folder = Path(folder)
    return write_pages(folder, _parent_of(folder))


def _parent_of(folder: Path) -> Any:
    """The report of the folder above, if its page links to this one."""
    above = folder.resolve().parent
    with suppress(InputError, OSError), intact(above):
        if (above / "report.html").exists() and folder.resolve() in parts_of(above, parent := read_report(above)):
            return parent
    return None


def write_pages(folder: Path, parent: Any) -> Path:
    stored = read_report(folder)
    with intact(folder):
        match task := stored.get("task"):
            case "analyze":
                result = Result.read(folder)
                return write_page(folder, stored, parent, viewer=viewer_data(result, _witnesses(folder, result)))
            case "assess":
                drawn = Assessment.read(folder)
                return write_page(folder, stored, parent, viewer=assessment_data(drawn, _draws(folder, drawn)))
            case "tolerance" | "assess-tolerance" | "cohort" | "assess-cohort" | "protocol":
                for part in (parts := parts_of(folder, stored)):
                    write_pages(part, stored)
                plot = embedded(folder / "tolerance.png") if task == "tolerance" else None
                reports = {part.name: read_report(part) for part in parts if task.endswith("tolerance")}
                return write_page(folder, stored, parent, plot=plot, parts=reports)
    raise InputError(f"{folder} was not written by analyze, assess, tolerance or cohort, so it has no page")


def _witnesses(folder: Path, result: Result) -> Run:
    opened = cache(lambda: (_engine(folder, result), input_set_of(result)))

    def run(number: int) -> Shown:
        (engine, members), point = opened(), witness_point(result, None if number == CENTRE else number)
        name = "The centre of the set" if number == CENTRE else f"Witness {number}"
        if number != CENTRE and result.report["strength_range"]:
            name += f", at strength {result.witness_strengths[number]:.6g}"
        labels = engine.labels_at(members, point)
        return Shown(name, members.realise(point), labels, members.expected_labels(result.reference, point, point))

    return run


def _engine(folder: Path, result: Result) -> Engine:
    study = stored_study(folder, result.report, result.subject)
    return Engine(study, None if study.label_steps else result.reference)


def _draws(folder: Path, result: Assessment) -> Run | None:
    if result.report["not_repeatable"]:
        return None
    opened = cache(lambda: experiment_of(folder, result))

    def run(number: int) -> Shown:
        member = opened().member(number)
        name = f"Draw {number}, the worst" if number == result.report["worst_draw"] else f"Draw {number}"
        return Shown(name, member.image, opened().segment(member.image), member.moved(result.reference))

    return run
