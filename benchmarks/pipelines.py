"""An nnU-Net folder and a MONAI bundle on CT scans. Prints Markdown tables.

`flips` holds them against what their own predictors wrote, and `documents` runs a protocol on a scan and on a cohort.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measuring import Table, brief, command, cpu_of_children, measured, new_parser, print_table

SCAN = "kidney/ct/case05_ct.nii.gz"
FLIPS = ("analyze", "monai", "a MONAI bundle"), ("assess", "nnunet", "an nnU-Net folder")


def flips(arguments: argparse.Namespace, out: Path) -> Table:
    yield "Command", "Clean labels that differ", "The framework's flips that are marked", "Result", "Seconds"
    expected = np.load(arguments.data / "pipelines/expected.npz")
    for task, name, title in FLIPS:
        risk = ("--risk", arguments.risk) if task == "assess" and arguments.risk else ()
        inputs = arguments.data / "pipelines" / name, arguments.data / SCAN
        report = measured(task, *inputs, "offset low=-1 high=1", out, *risk)
        reference, marks = (
            sitk.GetArrayFromImage(sitk.ReadImage(out / f"{part}.nii.gz"))
            for part in ("reference", "verdicts" if task == "analyze" else "envelope")
        )
        theirs = expected[f"{name}_flips"] > 0
        differing = np.count_nonzero(reference != expected[f"{name}_clean"])
        if task == "analyze":
            result = f"{report['counts']['unknown']} unknown"
        else:
            result = f"A risk of {report['risk']:.0%}, with {report['draws']:,} draws"
        marked = f"{np.count_nonzero(marks[theirs])} of {theirs.sum()}"
        yield f"`{task}`, {title}", differing, marked, result, brief(report["seconds"]["total"])


def documents(arguments: argparse.Namespace, out: Path) -> Table:
    yield "Document", "Seconds", "CPU seconds", "MB written"
    data = arguments.data
    nnunet, bundle = data / "pipelines/nnunet", data / "pipelines/monai"
    cohort = "cohort", bundle, data / "kidney/ct", "--versus", nnunet, "--pooled", "--masks", data / "kidney/masks"
    settings = "--protocol", arguments.protocol, "--risk", arguments.risk or 0.05, "--confidence", 0.95
    for title, words in (
        ("`analyze --protocol`: the nnU-Net folder on one scan", ("analyze", nnunet, data / SCAN)),
        ("`cohort --protocol --pooled --versus`: the bundle against that folder, on all scans", cohort),
    ):
        folder = out.with_name(words[0])
        started, before = time.perf_counter(), cpu_of_children()
        command(*words, *settings, "--out", folder)
        written = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        yield title, brief(time.perf_counter() - started), brief(cpu_of_children() - before), brief(written / 1e6)


TABLES = {table.__name__: table for table in (flips, documents)}

if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--risk", type=float, help="default 0.01 for flips, and 0.05 for documents")
    parser.add_argument("--protocol", default="ct", help="for documents")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.tables:
            print_table(TABLES[name](arguments, Path(scratch) / "result"))
