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
    """Prove for each voxel whether the perturbations can change its label, and write a result folder to `out`.

    `model` is an ONNX file, its bytes, a `ModelProto`, a pipeline's folder or a `torch.nn.Module`. `image` is an array,
    a `.npy` file or a scan, and `mask` its ground truth. After a timeout or Ctrl-C the result is still sound, with more
    voxels unknown. `resume` continues such a run, or one that was killed. `region` limits the question to a mask, or to
    a box such as "10:20,:,32:64". `dicom_seg` also writes the verdicts of a DICOM scan as a SEG, which holds the
    patient's identifiers.
    """
    started, options = task_start(), (options or Options()).seeded()
    stopped = journal.cause() if journal.inherited() else None
    destination = None if out is None else Destination.of(out, force, resume)
    with opened_model(model, options, preprocessing, deployment, proves=True) as deployed:
        prover = Prover(Study.open(deployed, image, options, mask, region, proves=True), dicom_seg, has_successor=True)
        perturbation = Perturbation.on(prover.study.subject, perturb)
        if on_plan and not stopped:
            on_plan(plan_of(prover.engine, perturbation, options, started, forecasts=on_plan is stop_at_plan))
        return prover.answer(perturbation, options, started, destination, on_progress, stopped)
