"""A folder with the layout of the benchmarks' data, of tiny networks and synthetic scans."""

import csv
import json

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import SimpleITK as sitk

from tests.pipelines.frameworks import write_scan
from tests.tasks.conftest import tiny_network

OFFSET = "offset low=-2.5 high=2.5"
GREY = np.random.default_rng(1).integers(40, 220, (14, 8, 8)).astype(np.uint8)
# A stand-in for the data's independent check, with the same two functions.
CHECK = """
import numpy as np

def contradictions(model, volume, text, out, samples):
    return [] if np.load(out / "verdicts.npy").shape == volume.shape else ["the verdicts are of another volume"]

def against_reference(verdicts, expected):
    return ["a voxel that flips is called robust"] if expected[verdicts == 0].any() else []
"""
HEADER = '<ir_version: 8, opset_import: ["" : 13]> net '
MAGNITUDE = "(float[1,1] x) => (float[1,1] y) {n = Neg(x) a = Relu(x) b = Relu(n) y = Add(a, b)}"
BRIGHTNESS = """(float[1,1,6,6] x) => (float[1,2] y)
{m = ReduceMean<axes=[2,3], keepdims=0>(x) n = Neg(m) y = Concat<axis=1>(n, m)}"""


def flips(low, high):
    """A mask of the voxels of `GREY` that some offset flips, by onnxruntime alone."""
    session = onnxruntime.InferenceSession(tiny_network().SerializeToString())
    images = (np.float32(GREY + offset)[None, None] for offset in (0.0, *np.linspace(low, high, 21)))
    clean, *moved = (session.run(None, {"image": image})[0][0].argmax(0) for image in images)
    return (moved != clean).any(0)


def write_table(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_data(folder):
    (folder / "check_result.py").write_text(CHECK)
    for name, write in ("kidney", kidney), ("third-party", others), ("geometric", digits), ("vnncomp", instances):
        (folder / name).mkdir()
        write(folder / name)
    return folder


def kidney(folder):
    for part in "models", "volumes", "ct", "masks":
        (folder / part).mkdir()
    for name in "paper32", "monai_unet32", "dynunet32", "clinical128":
        onnx.save(tiny_network(), folder / f"models/{name}.onnx")
    np.save(folder / "volumes/kits0_32.npy", GREY)
    np.save(folder / "volumes/kits0_128.npy", np.tile(GREY, (6, 7, 11)))  # far enough for the clinical patch
    row = {"image": "kits0", "perturbation": OFFSET, "misclassified_at_least": "", "undecided_at_most": ""}
    sets = {1: "paper", 6: "paper", 44: "matched"}
    write_table(folder / "rows.csv", *({"row": number, "set": name} | row for number, name in sets.items()))
    np.savez(folder / "expected.npz", row1=flips(-2.5, 2.5), row6=flips(-2.5, 2.5), row44=flips(-50, 50))  # 44 is wrong
    target = {"fragile_at_least": 1, "unknown_share": 0, "passes": 1e6, "gb": 4}
    write_table(
        folder / "clinical.csv", {"size": 16, "perturbation": "patch corner=1,1,1 size=3 low=60 high=200"} | target
    )
    scan = sitk.ReadImage(path := write_scan(folder / "ct/case05_ct.nii.gz"), sitk.sitkInt16)
    sitk.WriteImage(scan, path)
    sitk.WriteImage(scan > 80, folder / "masks/case05_kidney.nii.gz")


def others(folder):
    onnx.save(tiny_network(), folder / "meshnet.onnx")
    np.save(folder / "meshnet_input.npy", GREY.astype(np.float32))
    files = {"model": "third-party/meshnet.onnx", "image": "third-party/meshnet_input.npy"}
    row = files | {"perturbation": OFFSET, "options": "", "kinks": 100, "passes": 10**7}
    write_table(folder / "rows.csv", {"set": "local"} | row, {"set": "whole"} | row)
    write_table(folder / "deep.csv", {"set": "probed"} | row)


def digits(folder):
    """Two bright images for a network that finds any bright image to be of class 1. The second is labelled 0."""
    onnx.save(onnx.parser.parse_model(HEADER + BRIGHTNESS), folder / "deepg_mnist_r30.onnx")
    np.savez(folder / "mnist_test_200.npz", images=np.full((2, 1, 6, 6), 200, np.uint8), labels=[1, 0])
    (folder / "grid_attacks.json").write_text(json.dumps({"rows": {"r30": {"misclassified": [1]}}}))


def instances(folder):
    """Whether |x| can reach 0.5 or 1.5 for x from -1 to 1. `families.csv` expects the wrong answer of the first."""
    (folder / "acasxu").mkdir()
    onnx.save(onnx.parser.parse_model(HEADER + MAGNITUDE), folder / "acasxu/1_1.onnx")
    box = "(declare-const X_0 Real) (declare-const Y_0 Real) (assert (>= X_0 -1)) (assert (<= X_0 1))"
    for name, limit in ("prop_2", 0.5), ("prop_3", 1.5):
        (folder / f"acasxu/{name}.vnnlib").write_text(f"{box} (assert (>= Y_0 {limit}))")
    row = {"benchmark": "acasxu", "onnx": "acasxu/1_1.onnx", "timeout": 60, "expected": "unsat"}
    reached, proved = (row | {"vnnlib": f"acasxu/{name}.vnnlib"} for name in ("prop_2", "prop_3"))
    write_table(folder / "instances.csv", proved)
    write_table(folder / "wider.csv", proved)
    write_table(folder / "families.csv", reached, proved)
