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
    """Search for the largest strength of an artefact that is proved to keep a limit, and the least that breaks it.

    Args:
        model: As for `analyze`, or with `assess` as for that function.
        image: As for `analyze`.
        perturb: The perturbations, with `?` in place of the strength, as in `"offset low=-? high=?"`.
        search: The lowest and the highest strength to try.
        out: The result folder to write. Without it nothing is written.
        max_fragility: The limit on the voxels that can flip, as a share of the foreground. Give this or `min_dice`.
        min_dice: The limit on each structure's Dice with its clean segmentation.
        assess: Give each strength this statistical guarantee in place of a proof.
        options: As for `analyze`. The timeout covers the whole search.
        preprocessing: As for `analyze`.
        mask: As for `analyze`.
        region: As for `analyze`.
        deployment: As for `analyze`.
        force: Replace an earlier result in `out`.
        on_plan: Called with the expected cost before the work begins.
        on_probe: Called with the outcome of each strength that was tried.

    Examples:
        >>> cupping = "beam-hardening low=0 high=? slices=14"
        >>> found = unet_star.tolerance("demo/model.onnx", "demo/image.npy", cupping, (0, 2), "search", min_dice=0.99)
        >>> found["tolerance"]
        {'proved': 2.0, 'refuted': None}
    """
    started = task_start()
    options = (options or Options()).seeded()
    template = Template(as_perturbations(perturb))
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
        searcher = (
            LikelySearch(study, template, limits, assess, started)
            if assess
            else ProvedSearch(study, template, limits, options, started)
        )
        if on_plan:
            on_plan(searcher.plan(low, high, forecasts=on_plan is stop_at_plan))
        inputs = study.inputs_under(Perturbation.on(study.subject, template.steps))
        if assess:
            inputs["seed"] = assess.seed
        findings: Any = searcher.run(low, high, on_probe) | {"limit": limits.values(), "search": [low, high]}
        report: ToleranceReport = {"task": searcher.task} | findings | asking(searcher.task, inputs, options)
        if destination:
            with result_folder(destination.folder, force) as folder:
                searcher.write_parts(report, folder)
                write_report(report, folder)
        return report
