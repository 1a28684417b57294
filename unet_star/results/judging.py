"""The figures of one image's report, in the form that limits are judged on."""

from typing import cast

from unet_star.results.reports import AnalysisReport, AssessmentReport, OnOneImage
from unet_star.study import standings
from unet_star.study.limits import Limits, Standing


def standings_of(report: OnOneImage) -> list[Standing]:
    """Each structure's standing from a report, the foreground first. An assessment has bounds only if it made all its
    draws."""
    names = report["inputs"]["deployment"].get("names")
    if report["task"] == "analyze":
        return standings.of_proof(cast(AnalysisReport, report), report["observed"], names)
    drawn = cast(AssessmentReport, report)
    is_complete = drawn["status"] == "complete"
    limits = drawn["design"]["limits"]
    found = standings.of_draws(drawn["clean"], drawn["observed"], drawn["likely"] if is_complete else None, names)
    return standings.bounded_by(found, Limits.of(limits)) if limits and drawn["risk"] < 1 and is_complete else found
