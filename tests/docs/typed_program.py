# mypy: warn-unused-ignores
"""A user's program, which mypy checks and nothing runs. Each ignored error is a mistake that mypy must find."""

from pathlib import Path
from typing import assert_type

import unet_star


def main() -> None:
    options = unet_star.Options(timeout=60)
    result = unet_star.analyze("model.onnx", "scan.nii.gz", "offset low=-5 high=5", options=options)
    assert_type(result.report["dice_at_least"], float)
    assert_type(result.report["counts"]["unknown"], int)
    assert_type(unet_star.Assessment.read("result").report["draws"], int)
    assert_type(unet_star.protocol("model.onnx", "scan.nii.gz", "ct", "out")["rows"][0]["name"], str)
    assert_type(unet_star.certify("model.onnx", "data.npz", "rotation degrees=5")["counts"]["certified"], int)
    release = unet_star.cohort("model.onnx", "scans", out="release", protocol="ct")
    if "grid" in release:
        assert_type(release["grid"][0]["structure"], str)
    assert_type(unet_star.report("result"), Path)
    assert_type(unet_star.__version__, str)

    print(unet_star.analyse)  # type: ignore[attr-defined]
    print(result.report["dice"])  # type: ignore[typeddict-item]
    unet_star.Options(method="quick")  # type: ignore[arg-type]
    unet_star.verify("model.onnx", "property.vnnlib", timeout=60)  # type: ignore[call-arg]
