"""The arguments of a cohort, which choose between perturbations and a protocol."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from specs.own_code import as_perturbations
from unet_star.clock import task_start
from unet_star.errors import InputError
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.options import Options
from unet_star.results.reports import CohortProtocolReport, CohortReport
from unet_star.results.rows import CohortRow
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
    on_row: Callable[[CohortRow], None] | None = None,
) -> CohortReport | CohortProtocolReport:
    """Analyse every scan in a folder, under perturbations or a protocol, and hold each to limits.

    It returns a `CohortReport`, or with `protocol` a `CohortProtocolReport`; `"grid" in report` tells a type checker
    which. Finished scans in `out` are kept, so the same call resumes a run. The work runs in new processes, so a script
    that calls this needs Python's `if __name__ == "__main__":` guard.

    Args:
        model: As for `analyze`, or with `assess` or `protocol` as for `assess`.
        folder: The folder of scans. Each folder in it is a DICOM series.
        perturb: As for `analyze`. Give this or `protocol`.
        out: The folder to write, which must be given.
        protocol: `"ct"`, `"mr"` or a TOML file, which also holds the limits. `out` then gets a page to sign.
        versus: With `protocol`, an earlier model to compare with, which gets the same draws and settings.
        pooled: With `protocol`, deal the draws over the scans, for a guarantee about a random scan.
        groups: With `protocol`, a CSV file with the column `scan`, and others such as site or scanner.
        risk: As for `assess`, in place of the protocol's.
        confidence: As for `assess`, in place of the protocol's.
        seed: The seed of the draws, in place of the protocol's.
        separately: Analyse each perturbation by itself. Otherwise they apply together.
        fail_above: The limit on the voxels that can flip, as a share of the foreground.
        min_dice: The limit on each structure's Dice with its clean segmentation.
        max_volume_change: The limit on the change of each structure's volume, in mL.
        max_hausdorff: The limit on the Hausdorff distance from the clean segmentation, in mm.
        max_hausdorff95: The limit on the 95% Hausdorff distance, in mm.
        min_dice_with_mask: The limit on the Dice with the ground truth in `masks`.
        min_surface_dice: The limit on the surface Dice with the clean segmentation.
        max_mean_distance: The limit on the mean distance between the surfaces, in mm.
        max_added_path_length: The limit on the length of contour that would have to be redrawn, in mm.
        max_lesions_lost: The limit on the number of connected components that vanish.
        max_lesions_gained: The limit on the number of connected components that appear.
        surface_tolerance: The distance, in mm, within which the surface Dice and the added path length see no change.
        assess: Give each scan this statistical guarantee in place of a proof.
        options: As for `analyze`. The timeout is for each analysis, and the scans share the cores and the memory.
        preprocessing: As for `analyze`.
        masks: The folder of ground truths, which are matched to the scans by name.
        region: A box or a mask for all scans, or a folder of masks.
        deployment: As for `analyze`.
        force: Analyse every scan again. Another model or other settings need it.
        on_plan: Called with the expected cost before the work begins.
        on_row: Called with each row once it is finished.

    Examples:
        >>> Path("scans").mkdir()
        >>> np.save("scans/phantom.npy", np.load("demo/image.npy"))
        >>> cupping = "beam-hardening low=0 high=2 slices=14"
        >>> unet_star.cohort("demo/model.onnx", "scans", cupping, "gate", min_dice=0.99)["failing"]
        []
    """
    started = task_start()
    options = (options or Options()).seeded()
    limits = Limits(
        max_fragility=fail_above,
        min_dice=min_dice,
        max_volume_change=max_volume_change,
        max_hausdorff=max_hausdorff,
        max_hausdorff95=max_hausdorff95,
        min_dice_with_mask=min_dice_with_mask,
        min_surface_dice=min_surface_dice,
        max_mean_distance=max_mean_distance,
        max_added_path_length=max_added_path_length,
        max_lesions_lost=max_lesions_lost,
        max_lesions_gained=max_lesions_gained,
        surface_tolerance=surface_tolerance,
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
    if masks:  # so that a run without them does not replace every scan's result
        inputs["mask"] = {"name": "one for each scan", "sha256": None}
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
