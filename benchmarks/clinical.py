"""Time and memory at clinical sizes, and the speed-up on a Ray cluster. Each run is a process of its own."""

import argparse
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from measuring import (
    Table,
    analyze,
    bold_if,
    new_parser,
    one_pass,
    print_table,
    read_rows,
    seconds_of,
)

from unet_star.execution.ray_cluster import on_loopback

PATCH = "patch corner={} size={} low=100 high=102"
COLUMNS = "Generators", "Fragile", "Unknown", "Seconds", "Passes", "GB"
CLUSTER_ROUNDS = 11


class Bench:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.kidney, self.scratch = arguments, arguments.data / "kidney", scratch
        self.model, self.volume = (
            self.kidney / "models/clinical128.onnx",
            np.load(self.kidney / "volumes/kits0_128.npy"),
        )
        self.one_pass = one_pass(self.model, self.volume, 3)

    def image(self, size: int) -> tuple[Path, str]:
        """The scan cut or repeated to a cube, and where in it the patch's corner lies."""
        path, corner = self.scratch / f"{size}.npy", np.array([66, 48, 80])
        start = np.clip(corner - size // 2, 0, max(128 - size, 0)) // 8 * 8
        cut = self.volume[tuple(slice(at, at + size) for at in start)]
        np.save(path, np.tile(cut, (max(size // 128, 1),) * 3))
        return path, ",".join(map(str, corner - start + 128 * (size > 128)))

    def analyze(self, model: Path, image: Path, text: str, *options: object, timeout: float = 600) -> dict:
        limits = "--workers", self.arguments.workers, "--timeout", min(timeout, self.arguments.timeout)
        return analyze(model, image, text, self.scratch / "out", *limits, *options)

    def cells(self, report: dict) -> tuple[object, ...]:
        counts, seconds = report["counts"], report["seconds"]["analysis"]
        found = report["generators"]["initial"], counts["misclassified"] + counts["unstable"], counts["unknown"]
        return *found, f"{seconds:.1f}", f"{seconds / self.one_pass:.0f}", f"{report['gb']:.2f}"


def targets(bench: Bench) -> Table:
    rows = read_rows(bench.kidney / "clinical.csv")
    yield "Size and perturbation", "Target", "Met", "Of interest", *COLUMNS
    for row in (rows[number - 1] for number in bench.arguments.rows):
        question = bench.model, bench.image(int(row["size"]))[0], row["perturbation"]
        report = bench.analyze(*question, "--memory", row["gb"], timeout=600 if row["passes"] else 1740)
        counts, most = report["counts"], float(row["passes"]) * bench.one_pass if row["passes"] else 1800
        met = (
            counts["unknown"] <= float(row["unknown_share"]) * counts["of_interest"]
            and counts["misclassified"] + counts["unstable"] >= int(row["fragile_at_least"])
            and report["seconds"]["analysis"] <= most
            and report["gb"] <= float(row["gb"])
        )
        time_allowed = f"{row['passes']} passes" if row["passes"] else "30 minutes"
        title, target = f"{row['size']}³, `{row['perturbation']}`", f"{time_allowed}, {row['gb']} GB"
        yield title, target, bold_if(not met, "yes" if met else "no"), counts["of_interest"], *bench.cells(report)


def volumes(bench: Bench) -> Table:
    yield "Volume, with one 3³ patch", "Unknown", "Seconds", "GB"
    for size in bench.arguments.sizes:
        image, corner = bench.image(size)
        report = bench.analyze(bench.model, image, PATCH.format(corner, 3))
        yield f"{size}³", report["counts"]["unknown"], seconds_of(report), f"{report['gb']:.2f}"


def fixed(bench: Bench) -> Table:
    """The model as it is and with one size, on the scan cut along z and mirrored along y and x."""
    image, model, proto = bench.scratch / "fixed.npy", bench.scratch / "fixed.onnx", onnx.load(bench.model)
    np.save(image, volume := np.pad(bench.volume[16:112], ((0, 0), (32, 32), (32, 32)), "reflect"))
    for declared in *proto.graph.input, *proto.graph.output:
        for axis, length in zip(declared.type.tensor_type.shape.dim[2:], volume.shape, strict=True):
            axis.dim_value = length
    onnx.save(proto, model)
    yield "96 x 192 x 192 in 4 GB", "Patch at", *COLUMNS, "Same verdicts"
    for corner in "50,80,112", "0,190,0":
        verdicts = []
        for title, path in ("dynamic axes", bench.model), ("one fixed size", model):
            report = bench.analyze(path, image, PATCH.format(corner, 2), "--memory", 4)
            verdicts.append(np.load(bench.scratch / "out/verdicts.npy"))
            same = "" if len(verdicts) == 1 else "yes" if np.array_equal(*verdicts) else "NO"
            yield title, corner, *bench.cells(report), same


def generators(bench: Bench) -> Table:
    yield "Patch in 128³", *COLUMNS
    image, corner = bench.image(128)
    for size in 1, 2, 5, 10:
        yield f"{size}³", *bench.cells(bench.analyze(bench.model, image, PATCH.format(corner, size)))


def cluster(bench: Bench) -> Table:
    """Runs this short are noisy, so the three ways take turns."""
    row = next(row for row in read_rows(bench.kidney / "rows.csv") if row["row"] == "13")
    question = bench.kidney / "models/paper32.onnx", bench.kidney / f"volumes/{row['image']}_32.npy"

    def seconds(name: str, *options: object) -> float:
        return analyze(*question, row["perturbation"], bench.scratch / name, *options)["seconds"]["analysis"]

    alone, paired, spread, same = [], [], [], True
    for _ in range(CLUSTER_ROUNDS):
        alone.append(seconds("alone", "--workers", 1))
        with ThreadPoolExecutor() as pool:  # cores that share caches or a processor slow each other down
            paired.append(np.mean(list(pool.map(lambda name: seconds(name, "--workers", 1), "ab"))) / 2)
        with two_nodes() as address:
            spread.append(seconds("spread", "--ray", address))
        same &= np.array_equal(*(np.load(bench.scratch / name / "verdicts.npy") for name in ("alone", "spread")))
    yield "Row 13 on", "Median seconds", "Range", "Speed-up", "Same verdicts"
    for title, times, verdict in (
        ("one process, one core", alone, ""),
        ("this machine's limit: two such runs at once, halved", paired, ""),
        ("two Ray nodes, one core each", spread, "yes" if same else "NO"),
    ):
        median, extent = np.median(times), f"{min(times):.2f} to {max(times):.2f}"
        yield title, f"{median:.2f}", extent, f"{np.median(alone) / median:.2f}", verdict


@contextmanager
def two_nodes() -> Iterator[str]:
    from ray.cluster_utils import Cluster

    with on_loopback():
        nodes = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            nodes.add_node(num_cpus=1)
            yield nodes.address
        finally:
            nodes.shutdown()


def units(bench: Bench) -> Table:
    yield "128³ on one core", "Units", "Seconds a unit", "1,000 scans on 100 machines of 8 cores"
    image, corner = bench.image(128)
    for text in PATCH.format(corner, 3), "beam-hardening low=50 high=51 slices=62,63":
        report = bench.analyze(bench.model, image, text, "--workers", 1, timeout=1200)
        seconds, count = report["seconds"]["analysis"], max(report["units"], 1)
        minutes = 1000 * report["seconds"]["total"] / (100 * 8) / 60
        yield f"`{text}`", count, f"{seconds / count:.1f}", f"{minutes:.1f} minutes"


TABLES = {table.__name__: table for table in (targets, volumes, fixed, generators, cluster, units)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 3, 4, 5], help="of clinical.csv, from 1")
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 64, 128, 256, 512], help="for volumes")
    parser.add_argument("--timeout", type=float, default=np.inf, help="a cap on each run's seconds")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments, Path(scratch))
        print(f"A pass, one inference of 128³ voxels on one thread, takes {bench.one_pass:.2f} s.\n")
        for name in arguments.tables:
            print_table(TABLES[name](bench))


if __name__ == "__main__":
    main()
