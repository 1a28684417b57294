"""The page of a result folder."""

from contextlib import suppress
from functools import cache
from pathlib import Path

from unet_star.errors import InputError
from unet_star.results import rechecked
from unet_star.results.assessment import Assessment
from unet_star.results.pages import embedded, write_page
from unet_star.results.pages.volumes import CENTRE, assessment_data, viewer_data
from unet_star.results.pages.witnesses import Run, Shown
from unet_star.results.result import Result, intact, parts_of, read_report
from unet_star.results.wording import Report
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.case import Case
from unet_star.tasks.segmentation.witness import input_set_of, witness_point


def report(folder: Path | str) -> Path:
    """Write `report.html` for a result folder, and for each result folder in it. Returns its path."""
    folder = Path(folder)
    return write_pages(folder, _parent_of(folder))


def _parent_of(folder: Path) -> Report | None:
    """The report of the folder above, if its page links to this one."""
    above = folder.resolve().parent
    with suppress(InputError, OSError), intact(above):
        if (above / "report.html").exists() and folder.resolve() in parts_of(above, parent := read_report(above)):
            return parent
    return None


def write_pages(folder: Path, parent: Report | None) -> Path:
    stored = read_report(folder)
    with intact(folder):
        match task := stored.get("task"):
            case "analyze":
                result = Result.read(folder)
                stored["rechecked"] = rechecked.still_holds(folder, stored) and stored["rechecked"]
                return write_page(folder, stored, parent, viewer=viewer_data(result, _witnesses(result)))
            case "assess":
                drawn = Assessment.read(folder)
                return write_page(folder, stored, parent, viewer=assessment_data(drawn, _draws(drawn)))
            case "tolerance" | "assess-tolerance" | "cohort" | "assess-cohort" | "protocol":
                for part in (parts := parts_of(folder, stored)):
                    write_pages(part, stored)
                plot = embedded(folder / "tolerance.png") if task == "tolerance" else None
                reports = {part.name: read_report(part) for part in parts if task.endswith("tolerance")}
                return write_page(folder, stored, parent, plot=plot, parts=reports)
    raise InputError(f"{folder} was not written by analyze, assess, tolerance or cohort, so it has no page")


def _witnesses(result: Result) -> Run:
    opened = cache(lambda: (Case.of(result), input_set_of(result)))

    def run(number: int) -> Shown:
        (case, members), point = opened(), witness_point(result, None if number == CENTRE else number)
        name = "The centre of the set" if number == CENTRE else f"Witness {number}"
        if number != CENTRE and result.report["strength_range"]:
            name += f", at strength {result.witness_strengths[number]:.6g}"
        labels = case.segment_at(members, point, result.reference)
        return Shown(name, members.realise(point), labels, members.expected_labels(result.reference, point, point))

    return run


def _draws(result: Assessment) -> Run:
    opened = cache(lambda: Experiment.of(result))

    def run(number: int) -> Shown:
        member = opened().member(number)
        name = f"Draw {number}{', the worst' * (number == result.report['worst_draw'])}"
        return Shown(name, member.image, opened().segmenter.run(member.image).labels(), member.moved(result.reference))

    return run
