"""One input of clinical size through nnU-Net's own predictor and through ours: time, memory, and labels that differ.

    python benchmarks/clinical_nnunet.py --size 204 164 150

Each program runs in a fork of its own, without mirroring. `clinical_inputs.py` makes the model and the scan.
"""

import resource
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from clinical_inputs import PATCH, SIZE, clinical_inputs
from measuring import Table, brief, in_fork, new_parser, print_table


@dataclass(frozen=True)
class Run:
    labels: np.ndarray
    seconds: float  # of CPU time
    gb: float  # the process's peak so far

    @staticmethod
    def of(segment: Callable[[], np.ndarray]) -> "Run":
        started = time.process_time()
        labels = segment()
        return Run(labels, time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)

    @property
    def cost(self) -> tuple[str, str]:
        return brief(self.seconds), f"{self.gb:.1f}"


def in_nnunet(model: Path, scan: Path, cores: int) -> Run:
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    torch.set_num_threads(cores)
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model), ["all"])
    image = sitk.ReadImage(scan)
    voxels = sitk.GetArrayFromImage(image)[None].astype(np.float32)
    return Run.of(lambda: predictor.predict_single_npy_array(voxels, {"spacing": image.GetSpacing()[::-1]}))


def in_unet_star(model: Path, scan: Path, cores: int) -> tuple[Run, Run, Run]:
    """The runs of the reference, of the same scan as a drawn input, and of the scan with a bright patch."""
    from unet_star import Deployment, Options
    from unet_star.study.segmenter import open_model

    opened = open_model(model, deployment=Deployment(disable_tta=True))
    segmenter = opened.on(opened.read(scan, None, 4), Options(workers=cores))
    segmenter.prepare(moves=False)
    reference = Run.of(lambda: segmenter.clean().labels())
    image = segmenter.subject.image.copy()
    drawn = Run.of(lambda: segmenter.run(image).labels())
    image[:, *(slice(length // 2, length // 2 + 3) for length in image.shape[1:])] = 250
    return reference, drawn, Run.of(lambda: segmenter.run(image).labels())


def table(model: Path, scan: Path, title: str, cores: int, is_alone: bool) -> Table:
    yield title, "CPU seconds", "GB", "Labels that differ from nnU-Net's"
    differing = ""
    reference, drawn, patched = in_fork(in_unet_star, model, scan, cores)
    if not is_alone:
        with redirect_stdout(sys.stderr):  # its messages would cut the table in two
            theirs = in_fork(in_nnunet, model, scan, cores)
        yield "nnU-Net", *theirs.cost, f"It segments {np.count_nonzero(theirs.labels):,}"
        counts = (np.count_nonzero(run.labels != theirs.labels) for run in (drawn, reference))
        differing = "{:,} for a drawn input, and {:,} for the reference".format(*counts)
    yield "unet-star", *reference.cost, differing
    yield "unet-star, then a 3³ patch", *patched.cost, ""


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--size", type=int, nargs=3, default=SIZE, metavar=("X", "Y", "Z"), help="about the centre")
    parser.add_argument("--patch", type=int, default=PATCH, help="the side of the model's window")
    parser.add_argument("--alone", action="store_true", help="without nnU-Net's predictor")
    parser.add_argument("--cores", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, _ = in_fork(clinical_inputs, arguments.data, Path(scratch), arguments.size, arguments.patch)
        title = "One input of {} × {} × {}".format(*arguments.size)
        print_table(table(model, Path(scratch) / "ct.nii.gz", title, arguments.cores, arguments.alone))


if __name__ == "__main__":
    main()
