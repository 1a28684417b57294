"""An nnU-Net folder and a MONAI bundle on a CT scan, against what their own predictors wrote."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measuring import Table, print_table

ROWS = (("analyze", "monai"), ("assess", "monai"), ("analyze", "nnunet"), ("assess", "nnunet"))


def table(data: Path, out: Path, chosen: list[int]) -> Table:
    yield "Command", "Model", "Segmented", "Differ when clean", "Their flips marked", "Marked", "Unknown", "Seconds"
    expected, scan = np.load(data / "pipelines/expected.npz"), data / "kidney/ct/case05_ct.nii.gz"
    for command, name in (row for number, row in enumerate(ROWS, 1) if number in (chosen or [number])):
        words = command, data / "pipelines" / name, scan, "--perturb", "offset low=-1 high=1", "--out", out, "--force"
        subprocess.run([sys.executable, "-m", "unet_star", *map(str, words)], check=True, stdout=sys.stderr)
        reference, marks = (
            sitk.GetArrayFromImage(sitk.ReadImage(out / f"{part}.nii.gz"))
            for part in ("reference", "verdicts" if command == "analyze" else "envelope")
        )
        flips, seconds = expected[f"{name}_flips"] > 0, json.loads((out / "report.json").read_text("utf-8"))["seconds"]
        sizes = np.count_nonzero(reference), np.count_nonzero(reference != expected[f"{name}_clean"])
        found = f"{np.count_nonzero(marks[flips])} of {flips.sum()}", np.isin(marks, (1, 2)).sum(), (marks == 3).sum()
        yield command, name, *sizes, *found, f"{seconds['total']:.0f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", help="default all")
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(arguments.data, Path(scratch) / "result", arguments.rows))
