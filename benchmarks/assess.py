"""How often fresh draws escape an assessment's bounds, and its time and memory. Each run is a process of its own."""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from measuring import (
    Table,
    bold_if,
    brief,
    measured,
    new_parser,
    one_pass,
    print_table,
)

SIGMA = 3.8  # grey levels
THIRD_PARTY: dict[str, tuple[object, ...]] = {  # noise of about 1% of each input's range, or of 3 to 10 HU
    "meshnet": (0.01,),
    "hippodeep_hippo": (0.05,),
    "hippodeep_head": (0.05, "--labels", "regions"),
    "deepbet": (0.01,),
    "blast_ct": (0.05,),
    "obelisk": (10,),
}


def assess(arguments: argparse.Namespace, model: Path, image: Path, sigma: float, *options: object) -> dict:
    limits = "--workers", arguments.workers, "--timeout", arguments.timeout, "--memory", 4
    return measured(
        "assess", model, image, f"gaussian-noise sigma={sigma}", arguments.scratch / "out", *limits, *options
    )


def fresh_labels(model: Path, image: np.ndarray, count: int) -> np.ndarray:
    """The segmentations of `count` noisy images, by onnxruntime and NumPy alone."""
    session, random = onnxruntime.InferenceSession(model), np.random.default_rng(2**40)
    noisy = ((image + random.normal(0, SIGMA, image.shape)).astype(np.float32)[None, None] for _ in range(count))
    return np.stack([session.run(None, {"image": one})[0][0].argmax(0).astype(bool) for one in noisy])


def coverage(arguments: argparse.Namespace) -> Table:
    yield (
        "Model",
        "Fresh draws that escape",
        f"Envelope, over the voxels that {arguments.fresh:,} draws flip",
        "Passes a draw",
    )
    path = arguments.data / "kidney/volumes/kits0_32.npy"
    for name in "paper32", "dynunet32":
        model, image = arguments.data / f"kidney/models/{name}.onnx", np.load(path)
        report = assess(arguments, model, path, SIGMA, "--seed", arguments.seed, "--risk", arguments.risk)
        reference, envelope = (np.load(arguments.scratch / f"out/{one}.npy") > 0 for one in ("reference", "envelope"))
        likely, labels = report["likely"], fresh_labels(model, image, arguments.fresh)
        flips, voxels = labels != reference, labels.sum((1, 2, 3))
        dice = 2 * (labels & reference).sum((1, 2, 3)) / (voxels + reference.sum())
        escapes = flips[:, ~envelope].any(1) | (dice < likely["dice_at_least"])
        escapes |= (voxels < likely["voxels"][0]) | (voxels > likely["voxels"][1])
        passes = report["seconds"]["analysis"] / report["draws"] / one_pass(model, image, 50)
        share = bold_if(escapes.mean() > report["risk"], f"{escapes.mean():.2%}")
        yield f"`{name}`", share, f"{likely['envelope'] / flips.any(0).sum():.2f}", f"{passes:.2f}"


def large_dynunet(arguments: argparse.Namespace) -> tuple[Path, Path]:
    """nnU-Net's full width, untrained, and 96³ voxels of a CT."""
    import torch
    from monai.networks.nets import DynUNet

    torch.manual_seed(0)
    network = DynUNet(3, 1, 2, [3] * 6, [1, 2, 2, 2, 2, 2], [2] * 5, filters=[32, 64, 128, 256, 320, 320]).eval()
    model, image = arguments.scratch / "dynunet96.onnx", arguments.scratch / "dynunet96.npy"
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        free: dict[str, Any] = {"input_names": ["image"], "dynamic_axes": {"image": {2: "z", 3: "y", 4: "x"}}}
        torch.onnx.export(network, (torch.zeros(1, 1, 64, 64, 64),), model, opset_version=17, dynamo=False, **free)
    np.save(image, np.load(arguments.data / "kidney/volumes/kits0_128.npy")[16:112, 16:112, 16:112])
    return model, image


def cases(arguments: argparse.Namespace) -> Iterator[tuple]:
    for name in arguments.networks:
        if name in THIRD_PARTY:
            folder = arguments.data / "third-party"
            yield name, folder / f"{name}.onnx", folder / f"{name}_input.npy", *THIRD_PARTY[name]
        else:
            yield name, *large_dynunet(arguments), SIGMA


def networks(arguments: argparse.Namespace) -> Table:
    yield "Model", "Draws", "Seconds", "GB"
    for name, model, image, sigma, *options in cases(arguments):
        report = assess(arguments, model, image, sigma, "--risk", 0.05, "--confidence", 0.95, *options)
        yield f"`{name}`", report["draws"], brief(report["seconds"]["total"]), f"{report['gb']:.1f}"


TABLES = {table.__name__: table for table in (coverage, networks)}


def main() -> None:
    names = [*THIRD_PARTY, "dynunet96"]
    parser = new_parser(__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--seed", type=int, default=0, help="for coverage")
    parser.add_argument("--risk", type=float, default=0.01, help="for coverage")
    parser.add_argument("--fresh", type=int, default=2000, help="the draws that test its bounds")
    parser.add_argument("--networks", nargs="+", choices=names, default=names)
    parser.add_argument("--timeout", type=float, default=3600, help="for each run")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        arguments.scratch = Path(scratch)
        for name in arguments.tables:
            print_table(TABLES[name](arguments))


if __name__ == "__main__":
    main()
