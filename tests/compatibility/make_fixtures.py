"""Writes the files of one release: `PYTHONPATH=CHECKOUT python make_fixtures.py FOLDER`, with that release checked out.

Fixtures are never written again. A later release gets a folder of its own.
"""

import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnx.parser
import SimpleITK as sitk

import unet_star
from unet_star.search import job

HERE = Path(__file__).resolve().parent
BEAM = "beam-hardening low=0 high=20"
ONE = unet_star.Options(workers=1)
PREPROCESSING = """format = 1
axes = "SAR"
clip = [0, 510]
spacing = [2, 1, 1]
size = [2, 6, 6]
centre_on_mask = "z"
scale = [0, 255]
hounsfield = true
"""
PROTOCOL = """risk = 0.3
confidence = 0.6
limits = {min_dice = 0.5}
artefact = [{perturb = "offset low=-5 high=5"}, {perturb = "gaussian-noise sigma=3"}]
"""
CLASSIFIER = """<ir_version: 8, opset_import: ["" : 13]> net (float[1,1,2,2] x) => (float[1,2] y) {
w = Constant<value = float[4,2] {1, 0, 1, 0, 0, 1, 0, 1}>()  f = Flatten(x)  y = MatMul(f, w)}"""


def write_inputs():
    Path("inputs/scans").mkdir(parents=True)
    onnx.save(runpy.run_path(str(HERE.parent / "tasks/conftest.py"))["tiny_network"](), "inputs/model.onnx")
    grey = np.random.default_rng(1).integers(40, 220, (2, 6, 6)).astype(np.uint8)
    np.save("inputs/scans/one.npy", grey)
    for name, voxels in ("scan", 2 * grey.astype(np.int16)), ("mask", (grey > 130).astype(np.uint8)):
        scan = sitk.GetImageFromArray(voxels)
        scan.SetSpacing((1, 1, 2))
        sitk.WriteImage(scan, f"inputs/{name}.nii.gz")
    Path("inputs/preprocessing.toml").write_text(PREPROCESSING)
    Path("inputs/protocol.toml").write_text(PROTOCOL)
    onnx.save(onnx.parser.parse_model(CLASSIFIER), "inputs/classifier.onnx")
    images = np.float32([[1, 1, 0, 0], [0.5, 0.5, 0.5, 0.4], [0, 0, 1, 1]]).reshape(3, 1, 2, 2)
    np.savez("inputs/images.npz", images=images, labels=[0, 0, 0])


def stopping_after_one_unit():
    calls = [job.examine, mock.Mock(side_effect=KeyboardInterrupt)]
    return mock.patch.object(job, "examine", lambda *arguments: calls.pop(0)(*arguments))


def write_results():
    model, image = "inputs/model.onnx", "inputs/scans/one.npy"
    steps = unet_star.Preprocessing.read("inputs/preprocessing.toml")
    scan = {"preprocessing": steps, "mask": "inputs/mask.nii.gz", "deployment": unet_star.Deployment(window=(2, 6, 4))}
    unet_star.analyze(model, "inputs/scan.nii.gz", "beam-hardening low=0 high=60", "scan", options=ONE, **scan)
    with stopping_after_one_unit():
        unet_star.analyze(model, image, "translation pixels=0,0,0.3", "timeout", options=ONE)
    unet_star.tolerance(model, image, "beam-hardening low=0 high=?", (0, 60), "tolerance", min_dice=0.97, options=ONE)
    unet_star.cohort(model, "inputs/scans", BEAM, "cohort", options=ONE)
    few, noise = unet_star.Sampling(0.3, 0.6), "gaussian-noise sigma=?"
    unet_star.analyze(model, image, BEAM, "certified", options=unet_star.Options(workers=1, certificate=True))
    unet_star.recheck("certified")
    unet_star.assess(model, "inputs/scan.nii.gz", BEAM, "assess", risk=0.3, confidence=0.6, options=ONE, **scan)
    unet_star.tolerance(model, image, noise, (0, 50), "likely", min_dice=0.9, assess=few, options=ONE)
    unet_star.cohort(model, "inputs/scans", BEAM, "gate", min_dice=0.5, assess=few, options=ONE)
    on_scan = unet_star.Preprocessing(clip=(0, 510), scale=(0, 255), back="scores")
    unet_star.analyze(model, "inputs/scan.nii.gz", BEAM, "recipe", options=ONE, preprocessing=on_scan)
    unet_star.assess(model, "inputs/scan.nii.gz", BEAM, "assessed-recipe", risk=0.5, options=ONE, preprocessing=on_scan)
    unet_star.protocol(model, image, "inputs/protocol.toml", "protocol", options=ONE)
    unet_star.cohort(model, "inputs/scans", out="study", protocol="inputs/protocol.toml", options=ONE)
    unet_star.certify("inputs/classifier.onnx", "inputs/images.npz", "rotation degrees=60", "certify", options=ONE)
    unet_star.spec(model, image, BEAM, 0, "spec/beam.vnnlib")
    Path("instances.csv").write_text("inputs/model.onnx,spec/beam.vnnlib,60\n")
    unet_star.bench("instances.csv", "bench/results.csv")
    Path("bench/results.log").unlink()
    for picture in *Path().rglob("*.png"), *Path().rglob("*.html"):  # only their names matter, and they are large
        picture.write_bytes(picture.read_bytes()[:8])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])
    write_inputs()
    write_results()
    offered = runpy.run_path(str(HERE / "offered.py"))["offered"]()
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in offered.items())
    Path("offered.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
