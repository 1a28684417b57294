"""How often fresh draws escape an assessment's bounds, and its time and memory. Each run is a process of its own."""

import argparse
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
from measuring import Table, measured, one_pass, print_table

SIGMA, COUNTED = 3.8, 2000  # grey levels; the draws whose flips the envelope is compared with
THIRD_PARTY = {  # noise of about 1% of each input's range, or of 3 to 10 HU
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
    """By onnxruntime and NumPy alone."""
    session, random = onnxruntime.InferenceSession(model), np.random.default_rng(2**40)
    noisy = (np.float32(image + random.normal(0, SIGMA, image.shape))[None, None] for _ in range(count))
    return np.stack([session.run(None, {"image": one})[0][0].argmax(0).astype(bool) for one in noisy])


def coverage(arguments: argparse.Namespace) -> Table:
    yield (
        *("Model", "Seed", "Draws", "Envelope", f"Flipped by {COUNTED:,}", "Ratio", "Dice at least", "Voxels"),
        *(f"Escapes in {arguments.fresh:,}", "Risk", "Passes a draw"),
    )
    path = arguments.data / "kidney/volumes/kits0_32.npy"
    for name in "paper32", "dynunet32":
        model, image = arguments.data / f"kidney/models/{name}.onnx", np.load(path)
        labels, seconds = fresh_labels(model, image, arguments.fresh), one_pass(model, image, 50)
        for seed in range(arguments.seeds):
            report = assess(arguments, model, path, SIGMA, "--seed", seed)
            reference, envelope = (
                np.load(arguments.scratch / f"out/{one}.npy") > 0 for one in ("reference", "envelope")
            )
            likely, flips, voxels = report["likely"], labels != reference, labels.sum((1, 2, 3))
            dice = 2 * (labels & reference).sum((1, 2, 3)) / (voxels + reference.sum())
            escapes = flips[:, ~envelope].any(1) | (dice < likely["dice_at_least"])
            escapes |= (voxels < likely["voxels"][0]) | (voxels > likely["voxels"][1])
            flipped = flips[:COUNTED].any(0).sum()
            yield (
                *(
                    f"`{name}`",
                    seed,
                    report["draws"],
                    likely["envelope"],
                    flipped,
                    f"{likely['envelope'] / flipped:.2f}",
                ),
                *(f"{likely['dice_at_least']:.4f}", "{} to {}".format(*likely["voxels"])),
                *(f"{escapes.sum()} ({escapes.mean():.2%})", f"{report['risk']:.2%}"),
                f"{report['seconds']['analysis'] / report['draws'] / seconds:.2f}",
            )


def large_dynunet(arguments: argparse.Namespace) -> tuple[Path, Path]:
    """nnU-Net's full width, untrained, and 96³ voxels of a CT."""
    import torch
    from monai.networks.nets import DynUNet

    torch.manual_seed(0)
    network = DynUNet(3, 1, 2, [3] * 6, [1, 2, 2, 2, 2, 2], [2] * 5, filters=[32, 64, 128, 256, 320, 320]).eval()
    model, image = arguments.scratch / "dynunet96.onnx", arguments.scratch / "dynunet96.npy"
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        free = {"input_names": ["image"], "dynamic_axes": {"image": {2: "z", 3: "y", 4: "x"}}}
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
    yield "Network", "σ", "Status", "Draws", "Segmented", "Flips seen", "Envelope", "Dice at least", "Seconds", "GB"
    for name, model, image, sigma, *options in cases(arguments):
        report = assess(arguments, model, image, sigma, "--risk", 0.05, "--confidence", 0.95, *options)
        seen, likely = report["observed"], report["likely"]
        yield (
            *(f"`{name}`", sigma, report["status"], report["draws"], report["clean"]["voxels"], seen and seen["flips"]),
            *((likely["envelope"], f"{likely['dice_at_least']:.4f}") if likely else (None, None)),
            *(f"{report['seconds']['total']:.0f}", f"{report['gb']:.2f}"),
        )


TABLES = {table.__name__: table for table in (coverage, networks)}


def main() -> None:
    names = [*THIRD_PARTY, "dynunet96"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--data", type=Path, default=Path("../shared"))
    parser.add_argument("--seeds", type=int, default=3, help="assessments of each model, for coverage")
    parser.add_argument("--fresh", type=int, default=COUNTED, help="draws that test them")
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
