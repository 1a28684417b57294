"""What random inputs do to one image's segmentation, with a guarantee about the next one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from unet_star.clock import Clock, seconds_left, task_start
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source
from unet_star.options import Options
from unet_star.results.assessment import Assessment
from unet_star.study.deployment import Deployment
from unet_star.study.perturbation import Perturb, Perturbation
from unet_star.study.study import Study, opened_model
from unet_star.tasks.segmentation.assessment.assessor import Assessor, check_clean_fits, plan_of
from unet_star.tasks.segmentation.assessment.design import Design, Sampling
from unet_star.tasks.segmentation.assessment.experiment import Experiment
from unet_star.tasks.segmentation.assessment.running import connected
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.plan import OnPlan


def assess(
    model: Any,
    image: Source,
    perturb: Perturb,
    out: Path | str | None = None,
    *,
    risk: float = Sampling.risk,
    confidence: float = Sampling.confidence,
    seed: int = Sampling.seed,
    draws: int | None = None,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    resume: bool = False,
    on_plan: OnPlan | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Assessment:
    """Bound the flips, Dice and volume of a random input by running many, and write a result folder to `out`.

    With that `confidence`, an input meets all bounds with probability at least `1 - risk`. With `draws`, so many
    inputs are run, the ends of the ranges first, and only what they did is reported. After a timeout or Ctrl-C the
    report has the larger risk that was reached. `resume` continues such a run, or one that was killed. `on_progress`
    gets the draws made and the draws needed.

    `model` may also be a function from a float32 `[channel, z, y, x]` array to labels or scores. A step of `perturb`
    may also be a function of such an array and a `numpy.random.Generator`, or a TorchIO or MONAI transform.
    """
    started, options = task_start(), options or Options()
    design, clock = (
        Design(Sampling(risk, confidence, seed), inputs=draws),
        Clock(seconds_left(options.timeout, started)),
    )
    destination = None if out is None else Destination.of(out, force, resume)
    with opened_model(model, options, preprocessing, deployment, proves=False) as deployed:
        study = Study.open(deployed, image, options, mask, region)
        experiment = Experiment.of(study, Perturbation.on(study.subject, perturb), design)
        if on_plan:
            on_plan(plan_of(experiment, started))
        check_clean_fits(experiment)
        with connected(experiment):
            return Assessor(experiment, clock, destination).answer(on_progress)
