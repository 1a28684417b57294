"""A first analysis that needs no data: the shipped U-Net on a phantom that it was not trained on."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from unet_star.files.atomic import check_destination, result_folder
from unet_star.files.scans.preprocessing import Preprocessing
from unet_star.options import Options
from unet_star.results.analysis import Result
from unet_star.search.outcomes import Progress
from unet_star.study.deployment import Deployment
from unet_star.tasks.demo.phantom import SPACING, phantom
from unet_star.tasks.segmentation.analyze import analyze
from unet_star.tasks.segmentation.proof.prover import save
from unet_star.tasks.segmentation.report import report

MODEL = Path(__file__).with_name("kidneys.onnx")
PERTURBATION = "beam-hardening low=0 high=10 slices=14,15"


def demo(
    out: Path | str,
    *,
    options: Options | None = None,
    force: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
) -> Result:
    """Analyse a generated CT phantom with a small U-Net that ships with the package, and write the result's page.

    The folder's `model.onnx`, `image.npy` and `mask.npy` serve to try the other functions. Their examples use them.

    Args:
        out: The result folder to write.
        options: The time, memory and cores to use, and the engine's settings.
        force: Replace an earlier result in `out`.
        on_progress: Called now and then with the counts of fragile and unknown voxels so far.

    Examples:
        >>> result = unet_star.demo("demo")
        >>> result.report["status"], result.report["counts"]["unknown"]
        ('complete', 0)
    """
    image, kidneys = phantom(np.random.default_rng(1))
    check_destination(out, force)
    grid = Preprocessing(spacing=SPACING)
    result = analyze(
        MODEL,
        image,
        PERTURBATION,
        options=options,
        preprocessing=grid,
        deployment=Deployment(names=["kidney"]),
        mask=kidneys,
        on_progress=on_progress,
    )
    with result_folder(out, force) as folder:
        save(result, folder)
        report(folder)
    return result
