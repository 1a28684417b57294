"""Time and memory at clinical sizes, and the speed-up on a Ray cluster. Each run is a process of its own."""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime

from unet_star.ray_cluster import on_loopback

TIMEOUT = 600  # seconds, for a case whose target is in passes
PATCH = "patch corner={} size={} low=100 high=102"


class Bench:
    def __init__(self, kidney: Path, scratch: Path, workers: int) -> None:
        self.kidney, self.scratch, self.workers = kidney, scratch, workers
        self.model, self.volume = kidney / "models/clinical128.onnx", np.load(kidney / "volumes/kits0_128.npy")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session, times = onnxruntime.InferenceSession(self.model, options), []
        for _ in range(4):
            started = time.process_time()
            session.run(None, {"image": self.volume[None, None].astype(np.float32)})
            times.append(time.process_time() - started)
        self.one_pass = min(times)

    def image(self, size: int) -> tuple[Path, np.ndarray]:
        """The scan cut or repeated to a cube, and where in it the patch's corner lies."""
        path, corner = self.scratch / f"{size}.npy", np.array([66, 48, 80])
        start = np.clip(corner - size // 2, 0, max(128 - size, 0)) // 8 * 8
        cut = self.volume[tuple(slice(at, at + size) for at in start)]
        np.save(path, np.tile(cut, (max(size // 128, 1),) * 3))
        return path, corner - start + 128 * (size > 128)

    def analyze(self, model: Path, image: Path, text: str, *options: object) -> dict:
        """The report, with the verdicts' path and the process's CPU seconds and peak GB."""
        out = self.scratch / "out"
        command = "analyze", model, image, "--perturb", text, "--out", out, "--force", "--workers", self.workers
        process = subprocess.Popen(
            [sys.executable, "-m", "unet_star", *map(str, command + options)], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"analyze failed on {text}")
        report = json.loads((out / "report.json").read_text(encoding="utf-8"))
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
        return report | {"verdicts": out / "verdicts.npy", "cpu": usage.ru_utime + usage.ru_stime, "gb": peak}

    def cells(self, report: dict) -> str:
        counts, seconds = report["counts"], report["seconds"]["analysis"]
        return (
            f"{report['generators']['initial']} | {counts['misclassified'] + counts['unstable']} | {counts['unknown']} "
            f"| {seconds:.1f} | {seconds / self.one_pass:.0f} | {report['cpu']:.0f} | {report['gb']:.2f} |"
        )


def table(*first: str) -> str:
    columns = (*first, "Generators", "Fragile", "Unknown", "Seconds", "Passes", "CPU seconds", "Peak GB")
    return f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|"


def targets(bench: Bench, chosen: list[int]) -> Iterator[str]:
    with (bench.kidney / "clinical.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    yield table("Size", "Perturbation", "Target", "Met")
    for row in (rows[number - 1] for number in chosen):
        limits = "--memory", row["gb"], "--timeout", TIMEOUT if row["passes"] else 1740
        report = bench.analyze(bench.model, bench.image(int(row["size"]))[0], row["perturbation"], *limits)
        counts, most = report["counts"], float(row["passes"]) * bench.one_pass if row["passes"] else 1800
        met = (
            counts["unknown"] <= float(row["unknown_share"]) * counts["of_interest"]
            and counts["misclassified"] + counts["unstable"] >= int(row["fragile_at_least"])
            and report["seconds"]["analysis"] <= most
            and report["gb"] <= float(row["gb"])
        )
        target = f"{row['passes']} passes" if row["passes"] else "30 minutes"
        verdict, cells = "yes" if met else "no", bench.cells(report)
        yield f"| {row['size']}³ | `{row['perturbation']}` | {target}, {row['gb']} GB | {verdict} | {cells}"


def volumes(bench: Bench) -> Iterator[str]:
    yield table("Volume, with one patch")
    for size in 32, 64, 128, 256, 512:
        image, corner = bench.image(size)
        text = PATCH.format(",".join(map(str, corner)), 3)
        yield f"| {size}³ | {bench.cells(bench.analyze(bench.model, image, text, '--timeout', TIMEOUT))}"


def generators(bench: Bench) -> Iterator[str]:
    yield table("Patch in 128³")
    image, corner = bench.image(128)
    for size in 1, 2, 5, 10:
        text = PATCH.format(",".join(map(str, corner)), size)
        yield f"| {size}³ | {bench.cells(bench.analyze(bench.model, image, text, '--timeout', TIMEOUT))}"


def cluster(bench: Bench) -> Iterator[str]:
    from ray.cluster_utils import Cluster

    with (bench.kidney / "rows.csv").open(encoding="utf-8") as file:
        row = next(row for row in csv.DictReader(file) if row["row"] == "13")
    question = bench.kidney / "models/paper32.onnx", bench.kidney / f"volumes/{row['image']}_32.npy"
    alone = bench.analyze(*question, row["perturbation"], "--workers", 1)
    verdicts, seconds = np.load(alone["verdicts"]), alone["seconds"]["analysis"]
    yield "\n| Row 13 on | Seconds | Speed-up | Same verdicts |\n|---|---|---|---|"
    yield f"| one process, one core | {seconds:.2f} | 1 | |"
    with on_loopback():
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            nodes.add_node(num_cpus=1)
            spread = bench.analyze(*question, row["perturbation"], "--ray", nodes.address)
        finally:
            nodes.shutdown()
    same, took = np.array_equal(np.load(spread["verdicts"]), verdicts), spread["seconds"]["analysis"]
    yield f"| two Ray nodes, one core each | {took:.2f} | {seconds / took:.2f} | {'yes' if same else 'NO'} |"


def units(bench: Bench) -> Iterator[str]:
    yield "\n| 128³ on one core | Units | Seconds a unit | 1,000 scans on 100 machines of 8 cores |\n|---|---|---|---|"
    image, corner = bench.image(128)
    for text in PATCH.format(",".join(map(str, corner)), 3), "beam-hardening low=50 high=51 slices=62,63":
        report = bench.analyze(bench.model, image, text, "--workers", 1, "--timeout", 2 * TIMEOUT)
        seconds, count = report["seconds"]["analysis"], max(report["units"], 1)
        minutes = 1000 * report["seconds"]["total"] / (100 * 8) / 60
        yield f"| `{text}` | {count} | {seconds / count:.1f} | {minutes:.1f} minutes |"


def main() -> None:
    tables = {"volumes": volumes, "generators": generators, "cluster": cluster, "units": units}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="of clinical.csv, from 1")
    parser.add_argument("--tables", nargs="+", choices=["targets", *tables], default=["targets", *tables])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.data / "kidney", Path(scratch), arguments.workers)
        print(f"A pass, one inference of 128³ voxels on one thread, takes {bench.one_pass:.2f} s.")
        for name in arguments.tables:
            for line in targets(bench, arguments.rows) if name == "targets" else tables[name](bench):
                print(line, flush=True)


if __name__ == "__main__":
    main()
