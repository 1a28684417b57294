"""The arguments of a cohort, which choose between perturbations and a protocol."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from specs.own_code import as_perturbations
from unet_star.clock import task_start
from unet_star.errors import InputError
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.options import Options
from unet_star.results.rows import Row
from unet_star.study.deployment import Deployment
from unet_star.study.groups import Groups
from unet_star.study.identity import Inputs
from unet_star.study.limits import Limits
from unet_star.study.patients import patients_in
from unet_star.study.perturbation import Perturb
from unet_star.study.segmenter import open_model
from unet_star.tasks.segmentation.assessment.design import Sampling, check_no_engine_options
from unet_star.tasks.segmentation.cohort.under_perturbations import UnderPerturbations
from unet_star.tasks.segmentation.cohort.under_protocol import UnderProtocol
from unet_star.tasks.segmentation.plan import OnPlan
from unet_star.tasks.segmentation.protocol.battery import Battery, blaming


def cohort(
    model: Any,
    folder: Path | str,
    perturb: Perturb | None = None,
    out: Path | str | None = None,
    *,
    protocol: Path | str | None = None,
    versus: Any = None,
    pooled: bool = False,
    groups: Path | str | None = None,
    risk: float | None = None,
    confidence: float | None = None,
    seed: int | None = None,
    separately: bool = False,
    fail_above: float | None = None,
    min_dice: float | None = None,
    max_volume_change: float | None = None,
    max_hausdorff: float | None = None,
    max_hausdorff95: float | None = None,
    min_dice_with_mask: float | None = None,
    min_surface_dice: float | None = None,
    max_mean_distance: float | None = None,
    max_added_path_length: float | None = None,
    max_lesions_lost: float | None = None,
    max_lesions_gained: float | None = None,
    surface_tolerance: float | None = None,
    assess: Sampling | None = None,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    masks: Path | str | None = None,
    region: Path | str | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    on_plan: OnPlan | None = None,
    on_row: Callable[[Row], None] | None = None,
) -> Any:
    """Analyse every scan in a folder, under perturbations or a `protocol`. Returns report.json's contents.

    Finished scans in `out` are kept unless `force` is given. The work runs in new processes, so a script that calls
    this needs Python's `if __name__ == "__main__":` guard. `region` is a box or a mask for all scans, or a folder of
    masks.

    The perturbations apply together, or `separately`. With `assess`, each scan gets a statistical guarantee in place
    of a proof. `fail_above` is a limit on fragility; those on volume and length are in mL and mm.

    A protocol is "ct", "mr" or a TOML file, whose `risk`, `confidence` and `seed` can be overridden. `out` then gets
    structures.csv and report.html, to sign. `versus` is an earlier model, which gets the same draws and settings.
    `pooled` deals the draws over the scans, for a guarantee about a random one. `groups` is a CSV file with a column
    `scan`, and others such as site or scanner.
    """
    started, options = task_start(), (options or Options()).seeded()
    limits = Limits(
        fail_above,
        min_dice,
        max_volume_change,
        max_hausdorff,
        max_hausdorff95,
        min_dice_with_mask,
        min_surface_dice,
        max_mean_distance,
        max_added_path_length,
        max_lesions_lost,
        max_lesions_gained,
        surface_tolerance,
    )
    if out is None or (perturb is None) == (protocol is None):
        raise InputError("a cohort needs out, and either perturb or protocol")
    battery = None
    if protocol is None:
        sampling = {"risk": risk, "confidence": confidence, "seed": seed}
        _refuse({"versus": versus, "pooled": pooled, "groups": groups, **sampling}, "needs --protocol")
        limits.check_tolerances()
        if assess:
            check_no_engine_options(options)
    else:
        _refuse({"separately": separately, "assess": assess}, "does not go with --protocol")
        if limits.stated():
            raise InputError("with --protocol, the limits stand in the protocol's file")
        battery = Battery.read(protocol).sampled(risk=risk, confidence=confidence, seed=seed)
        preprocessing = battery.in_its_units(preprocessing)
    all_limits = [one.limits for one in battery.artefacts] if battery else [limits]
    if not masks and any("min_dice_with_mask" in one.names() for one in all_limits):
        raise InputError("a limit on the Dice with the mask needs --masks")
    models = [open_model(model, preprocessing, deployment)]
    if versus is not None:
        with blaming("--versus"):
            models.append(open_model(versus, preprocessing, deployment))
    patients = patients_in(Path(folder), models[0], masks, region)
    inputs: Inputs = {
        "model": models[0].record,
        "region": {"name": Path(region).name} if region else None,  # each scan's folder has the hash of its own
        "preprocessing": (preprocessing or Preprocessing()).stated(),
        "deployment": models[0].deployment.stated(),
    }
    if battery:
        grouped = Groups.read(Path(groups), [one.scan for one in patients]) if groups else Groups()
        loop = UnderProtocol(battery, pooled, grouped).loop(
            models, patients, inputs, options, Path(out), force, started
        )
    else:
        question = UnderPerturbations(as_perturbations(perturb or ()), separately, limits, assess)
        loop = question.loop(models[0], patients, inputs, options, Path(out), force, started)
    return loop.run(on_plan, on_row)


def _refuse(settings: dict[str, Any], cause: str) -> None:
    if given := [name for name, value in settings.items() if value is not None and value is not False]:
        raise InputError(f"--{given[0]} {cause}")
