"""How strong an artefact a model tolerates on one image."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from specs.own_code import as_perturbations
from unet_star.clock import task_start
from unet_star.errors import InputError
from unet_star.files.atomic import check_certificate_stays, result_folder
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source
from unet_star.options import Options
from unet_star.results.folder import write_report
from unet_star.results.provenance import asking
from unet_star.results.reports import Probe, ToleranceReport
from unet_star.study.deployment import Deployment
from unet_star.study.limits import Limits
from unet_star.study.perturbation import Perturbation
from unet_star.study.study import Study, opened_model
from unet_star.tasks.segmentation.assessment.design import Sampling, check_no_engine_options
from unet_star.tasks.segmentation.assessment.tolerance import LikelySearch
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.plan import OnPlan, stop_at_plan
from unet_star.tasks.segmentation.proof.tolerance import ProvedSearch
from unet_star.tasks.segmentation.strengths import Template


def tolerance(
    model: Any,
    image: Source,
    perturb: str | Sequence[str],
    search: Sequence[float],
    out: Path | str | None = None,
    *,
    max_fragility: float | None = None,
    min_dice: float | None = None,
    assess: Sampling | None = None,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    on_plan: OnPlan | None = None,
    on_probe: Callable[[Probe], None] | None = None,
) -> ToleranceReport:
    """Search the value written `?` for the largest strength proved to keep a limit and the smallest shown to break it.

    Returns the contents of report.json. `min_dice` holds for each class or region. The timeout covers the whole search.
    With `assess`, each strength gets a statistical guarantee in place of a proof.
    """
    started, options, template = task_start(), (options or Options()).seeded(), Template(as_perturbations(perturb))
    if (max_fragility is None) == (min_dice is None):
        raise InputError("give either --max-fragility, of 0 or more, or --min-dice, from 0 to 1")
    limits = Limits(max_fragility, min_dice)
    if len(search) != 2 or not search[0] <= search[1]:
        raise InputError("--search takes LOW,HIGH, with the lower strength first")
    low, high = map(float, search)
    if assess:
        check_no_engine_options(options)
    if destination := None if out is None else Destination.of(out, force, resume=False):
        check_certificate_stays(destination.folder)
    with opened_model(model, options, preprocessing, deployment, proves=not assess) as deployed:
        study = Study.open(deployed, image, options, mask, region, proves=not assess)
        way = (
            LikelySearch(study, template, limits, assess, started)
            if assess
            else ProvedSearch(study, template, limits, options, started)
        )
        if on_plan:
            on_plan(way.plan(low, high, forecasts=on_plan is stop_at_plan))
        inputs = study.inputs_under(Perturbation.on(study.subject, template.steps))
        if assess:
            inputs["seed"] = assess.seed
        findings: Any = way.run(low, high, on_probe) | {"limit": limits.values(), "search": [low, high]}
        report: ToleranceReport = {"task": way.task} | findings | asking(way.task, inputs, options)
        if destination:
            with result_folder(destination.folder, force) as folder:
                way.write_parts(report, folder)
                write_report(report, folder)
        return report
