"""Time `tolerance`, `cohort` and `report` from the command line, on the kidney networks and scans."""

import argparse
import csv
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import watched
from playwright.sync_api import sync_playwright

RECIPE = Path(__file__).resolve().parents[1] / "examples" / "kidney32.toml"
PERTURBATIONS = (
    "beam-hardening low=0 high=10 slices=15,16",
    "darkening threshold=198.5 eps=0.01",
    "patch corner=16,10,10 size=3 low=100 high=102",
)


def run(*command: object) -> tuple[float, float]:
    """The seconds that a command takes, and the peak GB of all its processes together."""
    started = time.perf_counter()
    with watched([sys.executable, "-m", "unet_star", *command], stdout=subprocess.DEVNULL) as (_, peak):
        pass
    return time.perf_counter() - started, peak()


def tolerance(kidney: Path, out: Path) -> str:
    inputs = kidney / "models/paper32.onnx", kidney / "volumes/kits0_32.npy"
    question = "--perturb", "beam-hardening low=0 high=? slices=12,13", "--search", "0,100", "--max-fragility", 0.02
    seconds, memory = run("tolerance", *inputs, *question, "--out", out)
    found = json.loads((out / "report.json").read_text(encoding="utf-8"))["tolerance"]
    outcome = f"proved {found['proved']}, refuted {found['refuted']}"
    return f"| `tolerance`, beam hardening on `kits0` | {outcome} | {seconds:.1f} | {memory:.2f} |"


def cohort(kidney: Path, out: Path) -> str:
    inputs = kidney / "models/paper32.onnx", kidney / "ct", "--masks", kidney / "masks", "--preprocessing", RECIPE
    seconds, memory = run("cohort", *inputs, "--perturb", *PERTURBATIONS, "--separately", "--out", out)
    with (out / "cohort.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    complete, unknown = sum(row["status"] == "complete" for row in rows), sum(int(row["unknown"] or 0) for row in rows)
    outcome = f"{complete} of {len(rows)} analyses complete, {unknown} voxels unknown"
    return f"| `cohort`, NIfTI scans under three perturbations | {outcome} | {seconds:.1f} | {memory:.2f} |"


def report(kidney: Path, out: Path) -> str:
    with (kidney / "clinical.csv").open(encoding="utf-8") as file:
        patch = next(row["perturbation"] for row in csv.DictReader(file) if row["perturbation"].startswith("patch"))
    run(
        "analyze",
        kidney / "models/clinical128.onnx",
        kidney / "volumes/kits0_128.npy",
        "--perturb",
        patch,
        "--out",
        out,
    )
    seconds, memory = run("report", out)
    outcome = f"{(out / 'report.html').stat().st_size / 1e6:.1f} MB, {opening(out / 'report.html')}"
    return f"| `report`, 128³ | {outcome} | {seconds:.1f} | {memory:.2f} |"


def opening(page: Path) -> str:
    """From the start of navigation until the viewer has drawn."""
    if not (chromium := shutil.which("chromium")):
        return "not opened: no chromium on PATH"
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=chromium).new_page()
        started = time.perf_counter()
        tab.goto(page.as_uri())
        tab.get_by_text("Voxel (z, y, x)").wait_for()
        return f"opens in {time.perf_counter() - started:.2f} s"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    data = parser.parse_args().data
    print("| Command | Result | Seconds | GB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for benchmark in tolerance, cohort, report:
            print(benchmark(data / "kidney", Path(scratch) / benchmark.__name__), flush=True)
