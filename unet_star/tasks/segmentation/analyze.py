"""A verdict for every voxel of one image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unet_star.clock import task_start
from unet_star.execution import journal
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.files.scans.subject import Source
from unet_star.options import Options
from unet_star.results.analysis import Result
from unet_star.study.deployment import Deployment
from unet_star.study.perturbation import Perturbation
from unet_star.study.study import Study, opened_model
from unet_star.tasks.segmentation.destination import Destination
from unet_star.tasks.segmentation.plan import OnPlan, stop_at_plan
from unet_star.tasks.segmentation.proof.outlook import plan_of
from unet_star.tasks.segmentation.proof.prover import OnProgress, Prover


def analyze(
    model: Any,
    image: Source,
    perturb: str | Sequence[str],
    out: Path | str | None = None,
    *,
    options: Options | None = None,
    preprocessing: Preprocessing | None = None,
    mask: Source | None = None,
    region: Source | None = None,
    deployment: Deployment | None = None,
    force: bool = False,
    resume: bool = False,
    dicom_seg: bool = False,
    on_plan: OnPlan | None = None,
    on_progress: OnProgress | None = None,
) -> Result:
    """Prove for each voxel whether a perturbation can change its label, or find an input that changes it.

    After a timeout or Ctrl-C the result is still sound, with more voxels unknown.

    Args:
        model: An ONNX file, its bytes, an `onnx.ModelProto`, a `torch.nn.Module`, an nnU-Net folder or a MONAI bundle.
        image: A scan's path, a `SimpleITK.Image`, a nibabel image, or an array or `.npy` file in the model's units.
            An array is `[z, y, x]` or `[channel, z, y, x]`.
        perturb: A perturbation such as `"offset low=-5 high=5"`, or several, which apply in order.
        out: The result folder to write. Without it nothing is written.
        options: The time, memory and cores to use, and the engine's settings.
        preprocessing: How a scan becomes the model's input. An nnU-Net folder or a bundle brings its own.
        mask: The ground truth, against which the Dice is then bounded too.
        region: Ask only about the voxels of this mask, or of a box such as `"10:20,:,32:64"`.
        deployment: How the model is run, and what its labels are called.
        force: Replace an earlier result in `out`.
        resume: Continue the run in `out` that was killed or ran out of time.
        dicom_seg: Also write the verdicts of a DICOM scan as a SEG, which holds the patient's identifiers.
        on_plan: Called with the expected cost before the work begins.
        on_progress: Called now and then with the counts of fragile and unknown voxels so far.

    Examples:
        >>> cupping = "beam-hardening low=0 high=2 slices=14"
        >>> result = unet_star.analyze("demo/model.onnx", "demo/image.npy", cupping, "cupping")
        >>> result.verdicts.shape
        (32, 32, 32)
        >>> result.report["dice_at_least"] > 0.99
        True
    """
    started = task_start()
    options = (options or Options()).seeded()
    stopped = journal.cause() if journal.inherited() else None
    destination = None if out is None else Destination.of(out, force, resume)
    with opened_model(model, options, preprocessing, deployment, proves=True) as deployed:
        prover = Prover(Study.open(deployed, image, options, mask, region, proves=True), dicom_seg, has_successor=True)
        perturbation = Perturbation.on(prover.study.subject, perturb)
        if on_plan and not stopped:
            on_plan(plan_of(prover.engine, perturbation, options, started, forecasts=on_plan is stop_at_plan))
        return prover.answer(perturbation, options, started, destination, on_progress, stopped)
