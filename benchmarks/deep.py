"""Deep networks under one parameter, which the certified gain proves.

    python benchmarks/deep.py 1 3 --workers 2

Rows 1 and 2 are one window of an nnU-Net of default width, then come those of `deep.csv`, and last a rotation at 128³.
A row is stopped once no more voxels are unknown than its target allows. Exits with 1 if a voxel that is known to flip
is called robust.
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measuring import Check, Table, bold_if, brief, in_fork, new_parser, one_pass, print_table, read_rows

import unet_star
from unet_star.search.outcomes import Progress

SAMPLES = 8
WINDOW = {"model": "pipelines/nnunet-full", "image": "pipelines/one_window.nii.gz", "options": "--disable-tta"}
WINDOW_ROWS = [
    WINDOW | {"perturbation": f"offset low=-{hu} high={hu}", "passes": passes, "flips": f"flips_{hu}"}
    for hu, passes in ((1, "400"), (5, "1500"))
]
ROTATION = {
    "model": "kidney/models/clinical128.onnx",
    "image": "kidney/volumes/kits0_128.npy",
    "perturbation": "rotation degrees=0.1 axis=z",
    "options": "",
    "passes": "1000",
}
DEPLOYMENTS = {"": {}, "--disable-tta": {"disable_tta": True}, "--labels regions": {"labels": "regions"}}


def table(arguments: argparse.Namespace, out: Path) -> Table:
    yield "Model and perturbation", "Cores", "Unknown", "Allowed", "Passes", "Target", "Forecast", "Seconds", "GB"
    rows = [*WINDOW_ROWS, *read_rows(arguments.data / "third-party/deep.csv"), ROTATION]
    for row in (rows[number - 1] for number in arguments.rows or range(1, len(rows) + 1)):
        seconds = in_fork(pass_seconds, arguments, row, out)
        report = in_fork(analysed, arguments, row, out, arguments.stretch * int(row["passes"]) * seconds)
        in_fork(check, arguments.data, row, out)
        unknown = report["counts"]["unknown"]
        most = allowed(row, report["counts"]["of_interest"])
        passes = report["seconds"]["analysis"] / seconds
        yield (
            f"`{Path(row['model']).stem}`, `{row['perturbation']}`",
            arguments.workers,
            bold_if(unknown > most, f"{unknown:,}"),
            most,
            bold_if(passes > int(row["passes"]), brief(passes)),
            brief(int(row["passes"])),
            brief(report["forecast"]["seconds"] / seconds) if report["forecast"] else "",
            brief(report["seconds"]["analysis"]),
            brief(report["gb"]),
        )


def allowed(row: dict[str, str], of_interest: int) -> int:
    return of_interest // 100 if "flips" in row else max(of_interest // 1000, 10)


def pass_seconds(arguments: argparse.Namespace, row: dict[str, str], out: Path) -> float:
    model, image = arguments.data / row["model"], arguments.data / row["image"]
    if not model.is_dir():
        return one_pass(model, np.load(image), 3)
    analysed(arguments, row, out, 0.01)  # a run with no time leaves the pipeline as one ONNX model
    return one_pass(out / "model.onnx", sitk.GetArrayFromImage(sitk.ReadImage(image)), 3)


def analysed(arguments: argparse.Namespace, row: dict[str, str], out: Path, timeout: float) -> dict:
    """The report of a row, with this process's peak GB."""

    def stop_at_target(progress: Progress) -> None:
        if 0 < progress.unknown <= allowed(row, progress.of_interest):
            raise KeyboardInterrupt

    result = unet_star.analyze(
        arguments.data / row["model"],
        arguments.data / row["image"],
        row["perturbation"],
        out,
        options=unet_star.Options(timeout=timeout, workers=arguments.workers, memory=arguments.memory),
        deployment=unet_star.Deployment(**DEPLOYMENTS[row["options"]]),  # type: ignore[arg-type]
        force=True,
        on_progress=stop_at_target,
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {**result.report, "gb": peak / 1e9}


def check(data: Path, row: dict[str, str], out: Path) -> None:
    if "flips" in row:
        flips = np.load(data / "pipelines/one_window.npz")[row["flips"]]
        if not sitk.GetArrayFromImage(sitk.ReadImage(out / "verdicts.nii.gz"))[flips].all():
            sys.exit(f"{row['perturbation']}: a voxel that flips is called robust")
    elif not (row["options"] or row == ROTATION):  # the check knows neither regions nor motion
        volume = np.load(data / row["image"]).squeeze()
        Check(data).by_sampling(data / row["model"], volume, row["perturbation"], out, SAMPLES)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("rows", type=int, nargs="*", help="from 1; default all")
    parser.add_argument("--stretch", type=float, default=1, help="times its target that a row may take")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--memory", type=float, default=4, help="in GB")
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(parser.parse_args(), Path(scratch) / "out"))


if __name__ == "__main__":
    main()
