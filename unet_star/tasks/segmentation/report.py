"""The page of a result folder."""

from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pages import embedded, write_page
from unet_star.files.pages.volumes import assessment_data, opening_voxel, viewer_data
from unet_star.files.results.assessment import Assessment
from unet_star.files.results.result import Result, intact, parts_of, read_report
from unet_star.files.results.wording import Report
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.case import Case
from unet_star.tasks.segmentation.witness import input_set_of, witness_point


def report(folder: Path | str) -> Path:
    """Write `report.html` for a result folder, and for each scan of a cohort. Returns its path."""
    folder = Path(folder)
    stored = read_report(folder)
    with intact(folder):
        match stored.get("task"):
            case "analyze":
                return write_page(folder, stored, **_viewer(Result.read(folder)))
            case "tolerance":
                part = "refuted" if "refuted" in stored["parts"] else "proved"
                shown = _viewer(Result.read(folder / part)) if stored["parts"] else {"viewer": None}
                return write_page(folder, stored, plot=embedded(folder / "tolerance.png"), part=part, **shown)
            case "assess":
                return write_page(folder, stored, **_drawn(Assessment.read(folder)))
            case "assess-tolerance":
                part = "likely" if "likely" in stored["parts"] else "exceeded"
                shown = _drawn(Assessment.read(folder / part)) if stored["parts"] else {"viewer": None}
                return write_page(folder, stored, part=part, **shown)
            case "cohort" | "assess-cohort" | "protocol":
                for scan in parts_of(folder, stored):
                    report(scan)
                return write_page(folder, stored)
    raise InputError(f"{folder} was not written by analyze, assess, tolerance or cohort, so it has no page")


def _viewer(result: Result) -> Report:
    """The viewer's content, with the witness that accounts for most flips in the slice at which it opens."""
    here = result.witness_of[result.unstable[:, 0] == opening_voxel(result)[0]]
    index = int(np.bincount(here).argmax()) if len(here) else result.main_witness
    witness, caption = None, "The centre of the set" if index is None else f"Witness {index}"
    if index is not None or result.report["counts"]["misclassified"]:
        input_set, point = input_set_of(result), witness_point(result, index)
        labels = Case.of(result).segment_at(input_set, point, result.reference)
        witness = input_set.realise(point), labels
    if index is not None and (strengths := result.strengths) is not None:
        caption += f", at strength {strengths[result.witness_of == index][0]:.4g}"
    return {"viewer": viewer_data(result, witness), "shown": result.report, "caption": caption}


def _drawn(result: Assessment) -> Report:
    """The viewer's content, with the worst draw."""
    worst, index = None, result.report["worst_draw"]
    if result.sample.times.any():
        experiment = Experiment.of(result)
        image = experiment.member(index).image
        worst = image, experiment.segmenter.run(image).labels()
    return {"viewer": assessment_data(result, worst), "shown": result.report, "caption": f"The worst draw, {index}"}
