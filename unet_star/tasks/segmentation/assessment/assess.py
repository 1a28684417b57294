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
    """Bound the flips, Dice and volume of a random input, by running many. The guarantee is statistical, not a proof.

    With the stated `confidence`, a random input meets all bounds with probability at least `1 - risk`. After a
    timeout or Ctrl-C, the report has the larger risk that was reached.

    Args:
        model: As for `analyze`, or a function from a float32 `[channel, z, y, x]` array to labels or scores.
        image: As for `analyze`.
        perturb: As for `analyze`. A step may also be a TorchIO or MONAI transform, or a function of such an array
            and a `numpy.random.Generator`.
        out: The result folder to write. Without it nothing is written.
        risk: The share of inputs that may break a bound.
        confidence: The probability, over the draws, that this share is not exceeded.
        seed: The seed of the draws.
        draws: Run this many inputs, the ends of the ranges first, and report what they did, with no guarantee.
        options: The time, memory and cores to use.
        preprocessing: As for `analyze`.
        mask: As for `analyze`.
        region: As for `analyze`.
        deployment: As for `analyze`.
        force: Replace an earlier result in `out`.
        resume: Continue the run in `out`, after it was stopped or to reach a smaller risk.
        on_plan: Called with the expected cost before the work begins.
        on_progress: Called with the number of draws made and the number needed.

    Examples:
        >>> noise = "gaussian-noise sigma=3"
        >>> noisy = unet_star.assess("demo/model.onnx", "demo/image.npy", noise, "noisy", risk=0.2, confidence=0.9)
        >>> noisy.report["likely"]["dice_at_least"] > 0.9
        True
    """
    started = task_start()
    options = options or Options()
    design = Design(Sampling(risk, confidence, seed), inputs=draws)
    clock = Clock(seconds_left(options.timeout, started))
    destination = None if out is None else Destination.of(out, force, resume)
    with opened_model(model, options, preprocessing, deployment, proves=False) as deployed:
        study = Study.open(deployed, image, options, mask, region)
        experiment = Experiment.of(study, Perturbation.on(study.subject, perturb), design)
        if on_plan:
            on_plan(plan_of(experiment, started))
        check_clean_fits(experiment)
        with connected(experiment):
            return Assessor(experiment, clock, destination).answer(on_progress)
