"""Whether --memory and --timeout hold on cases that are far too large for them."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import psutil
from measuring import Table, new_parser, print_table

SAMPLE_SECONDS = 0.005
KILL_SHARE, KILL_SECONDS = 2, 120  # of --memory, and past --timeout: this script's own protection
Command = tuple[Any, ...]


class Cases:
    """Each public method gives a command's words, then its --memory."""

    def __init__(self, data: Path, scratch: Path) -> None:
        self.data, self.kidney, self.scratch = data, data / "kidney", scratch
        self.clinical, self.volume = self.kidney / "models/clinical128.onnx", self.kidney / "volumes/kits0_128.npy"
        self.small = self.kidney / "models/paper32.onnx", self.kidney / "volumes/kits0_32.npy"

    def hippodeep(self) -> Command:
        stem = self.data / "third-party/hippodeep_hippo"
        return *self._task("analyze", f"{stem}.onnx", f"{stem}_input.npy", "beam-hardening low=0 high=0.05"), 4

    def rotation_256(self) -> Command:
        return *self._task("analyze", self.clinical, self._large(), "rotation degrees=1 axis=z"), 2

    def noise_256(self) -> Command:
        return *self._task("analyze", self.clinical, self._large(), "noise eps=1"), 1.5

    def dynunet_64(self) -> Command:
        return *self._task("analyze", *self._dynunet(), "beam-hardening low=0 high=5"), 4

    def flat_box(self) -> Command:
        return *self._flat(30_000, []), 2

    def equalities(self) -> Command:
        rows = np.random.default_rng(1).normal(size=(200, 784)).round(3)
        return *self._flat(784, (f"(= {_sum(row)} {row.sum() / 2:.4f})" for row in rows)), 2

    def simplex(self) -> Command:
        return *self._flat(3072, [f"(= {_sum(np.ones(3072))} 1)"]), 2

    def size_1024(self) -> Command:
        scan = self.kidney / "ct/case01_ct.nii.gz"
        return *self._task("analyze", self.clinical, scan, "noise eps=1"), "--size", "1024,1024,1024", 4

    def declared_4000(self) -> Command:
        shape, spec = "[1,1,4000,4000,4000]", self.scratch / "huge.vnnlib"
        model = self._model(f"(float{shape} x) => (float{shape} y) {{y = Relu(x)}}")
        declared = f"(declare-network f (declare-input X real {shape}) (declare-output Y real {shape}))"
        spec.write_text(f"(vnnlib-version <2.0>) {declared} (assert (>= Y[0,0,0,0,0] 1))", encoding="utf-8")
        return "verify", spec, "--network", f"f={model}", 4

    def forks(self) -> Command:
        return *self._task("analyze", *self.small, "beam-hardening low=0 high=100"), 4

    def tiles(self) -> Command:
        return *self._task("analyze", self.clinical, self.volume, "beam-hardening low=0 high=5"), 4

    def tolerance(self) -> Command:
        task = self._task("tolerance", self.clinical, self.volume, "noise eps=?")
        return *task, "--search", "0,5", "--max-fragility", 0.05, 2

    def cohort(self) -> Command:
        (folder := self.scratch / "scans").mkdir(exist_ok=True)
        for name in "ab":
            np.save(folder / f"{name}.npy", np.load(self.volume))
        return *self._task("cohort", self.clinical, folder, "beam-hardening low=0 high=5"), 4

    def assess(self) -> Command:
        return *self._task("assess", self.clinical, self._large(), "gaussian-noise sigma=3"), 3

    def _task(self, name: str, model: object, image: object, text: str) -> Command:
        return name, model, image, "--perturb", text, "--out", self.scratch / "out", "--force"

    def _large(self) -> Path:
        np.save(path := self.scratch / "256.npy", np.tile(np.load(self.volume), (2, 2, 2)))
        return path

    def _dynunet(self) -> tuple[Path, Path]:
        """nnU-Net's full width, untrained."""
        model, image = self.scratch / "dynunet64.onnx", self.scratch / "64.npy"
        if not model.exists():
            import torch
            from monai.networks.nets import DynUNet

            torch.manual_seed(0)
            network = DynUNet(3, 1, 2, [3] * 5, [1, 2, 2, 2, 2], [2] * 4, filters=[32, 64, 128, 256, 320]).eval()
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                torch.onnx.export(network, (torch.zeros(1, 1, 64, 64, 64),), model, opset_version=17, dynamo=False)
        np.save(image, np.load(self.volume)[32:96, 16:80, 48:112])
        return model, image

    def _flat(self, count: int, formulas: Iterable[str]) -> Command:
        """Inputs from 0 to 1, two hidden layers, and a threshold that sampling does not reach."""
        random, spec = np.random.default_rng(0), self.scratch / "flat.vnnlib"
        shapes = {"u": (count, 64), "v": (64, 64), "w": (64, 1)}
        weights = {name: random.normal(size=shape) / np.sqrt(shape[0]) for name, shape in shapes.items()}
        body = "a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) d = Relu(c) y = MatMul(d, w)"
        model = self._model(f"(float[1,{count}] x) => (float[1,1] y) {{{body}}}", **weights)
        lines = [f"(declare-const X_{i} Real) (assert (>= X_{i} 0)) (assert (<= X_{i} 1))" for i in range(count)]
        lines += ["(declare-const Y_0 Real)", *(f"(assert {formula})" for formula in formulas)]
        spec.write_text("\n".join([*lines, f"(assert (>= Y_0 {np.sqrt(count) / 2:.1f}))"]), encoding="utf-8")
        return "verify", model, spec

    def _model(self, text: str, **weights: np.ndarray) -> Path:
        proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> net {text}')
        proto.graph.initializer.extend(onnx.numpy_helper.from_array(w.astype("f4"), n) for n, w in weights.items())
        onnx.save(proto, path := self.scratch / "model.onnx")
        return path


def _sum(weights: np.ndarray) -> str:
    return "(+ " + " ".join(f"(* {weight} X_{i})" for i, weight in enumerate(weights)) + ")"


def watched(command: list[str], log: Path, memory: float, timeout: float) -> tuple[int, float, float]:
    """The exit code, the seconds, and the peak GB of the resident sizes summed over all processes."""
    with log.open("w") as file:
        started, peak = time.monotonic(), 0.0
        process, tree, listed = psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT), [], 0.0
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                if time.monotonic() > listed + 20 * SAMPLE_SECONDS:
                    tree, listed = [process, *process.children(recursive=True)], time.monotonic()
                peak = max(peak, sum(one.memory_info().rss for one in tree) / 1e9)
            if peak > KILL_SHARE * memory or time.monotonic() - started > timeout + KILL_SECONDS:
                process.kill()
            time.sleep(SAMPLE_SECONDS)
    return process.returncode, time.monotonic() - started, peak


def table(arguments: argparse.Namespace, cases: Cases) -> Table:
    yield "Case", "--memory", "Peak GB", "Share", "--timeout", "Overrun, s", "Exit", "Answer"
    for name in arguments.cases:
        make: Callable[[], Command] = getattr(cases, name)
        *words, memory = make()
        limits = "--memory", memory, "--timeout", arguments.timeout, "--workers", arguments.workers
        command, log = [sys.executable, "-m", "unet_star", *map(str, (*words, *limits))], cases.scratch / f"{name}.log"
        code, seconds, peak = watched(command, log, memory, arguments.timeout)
        answer = (log.read_text(encoding="utf-8").splitlines() or [""])[-1]
        if code == 0 and words[0] != "verify":
            report = json.loads((cases.scratch / "out/report.json").read_text(encoding="utf-8"))
            answer = report["status"] + (f", {report['counts']['unknown']:,} unknown" if "counts" in report else "")
        overrun = f"{max(seconds - arguments.timeout, 0):.1f}"
        yield name, memory, f"{peak:.2f}", f"{peak / memory:.2f}", f"{arguments.timeout:g}", overrun, code, answer


def main() -> None:
    names = [name for name in vars(Cases) if not name.startswith("_")]
    parser = new_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for the inputs and each command's output")
    parser.add_argument("--timeout", type=float, default=30)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        print_table(table(arguments, Cases(arguments.data, folder)))


if __name__ == "__main__":
    main()
