"""Time `tolerance`, `cohort` and `report` from the command line, on the kidney networks and scans."""

import json
import shutil
import tempfile
import time
from pathlib import Path

from measuring import Table, analyze, brief, new_parser, print_table, read_rows, timed_command
from playwright.sync_api import sync_playwright

RECIPE = Path(__file__).resolve().parents[1] / "examples" / "kidney32.toml"
PERTURBATIONS = (
    "beam-hardening low=0 high=10 slices=15,16",
    "darkening threshold=198.5 eps=0.01",
    "patch corner=16,10,10 size=3 low=100 high=102",
)
Line = tuple[str, str, float, float]  # the command, its result, its seconds and its GB


def tolerance(kidney: Path, out: Path) -> Line:
    inputs = kidney / "models/paper32.onnx", kidney / "volumes/kits0_32.npy"
    question = "--perturb", "beam-hardening low=0 high=? slices=12,13", "--search", "0,100", "--max-fragility", 0.02
    seconds, memory = timed_command("tolerance", *inputs, *question, "--out", out)
    found = json.loads((out / "report.json").read_text(encoding="utf-8"))["tolerance"]
    outcome = f"proved {found['proved']}, refuted {found['refuted']}"
    return "`tolerance`, beam hardening on `kits0`", outcome, seconds, memory


def cohort(kidney: Path, out: Path) -> Line:
    inputs = kidney / "models/paper32.onnx", kidney / "ct", "--masks", kidney / "masks", "--preprocessing", RECIPE
    seconds, memory = timed_command("cohort", *inputs, "--perturb", *PERTURBATIONS, "--separately", "--out", out)
    rows = read_rows(out / "cohort.csv")
    complete, unknown = sum(row["status"] == "complete" for row in rows), sum(int(row["unknown"] or 0) for row in rows)
    outcome = f"{complete} of {len(rows)} analyses complete, {unknown} voxels unknown"
    return "`cohort`, NIfTI scans under three perturbations", outcome, seconds, memory


def report(kidney: Path, out: Path) -> Line:
    patch = next(row for row in read_rows(kidney / "clinical.csv") if row["perturbation"].startswith("patch"))
    analyze(kidney / "models/clinical128.onnx", kidney / "volumes/kits0_128.npy", patch["perturbation"], out)
    seconds, memory = timed_command("report", out)
    outcome = f"{(out / 'report.html').stat().st_size / 1e6:.1f} MB, {opening(out / 'report.html')}"
    return "`report`, 128³", outcome, seconds, memory


def opening(page: Path) -> str:
    """How long the page takes in Chromium, from the start of navigation until the viewer has drawn."""
    if not (chromium := shutil.which("chromium")):
        return "not opened: no chromium on PATH"
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        started = time.perf_counter()
        tab.goto(page.as_uri())
        tab.get_by_text("Voxel (z, y, x)").wait_for()
        return f"opens in {time.perf_counter() - started:.2f} s"


def table(kidney: Path, scratch: Path) -> Table:
    yield "Command", "Result", "Seconds", "GB"
    for benchmark in tolerance, cohort, report:
        title, outcome, seconds, memory = benchmark(kidney, scratch / benchmark.__name__)
        yield title, outcome, brief(seconds), f"{memory:.2f}"


if __name__ == "__main__":
    data = new_parser(__doc__).parse_args().data
    with tempfile.TemporaryDirectory() as scratch:
        print_table(table(data / "kidney", Path(scratch)))
