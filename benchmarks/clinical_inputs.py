"""Inputs of clinical size from the shared files: a CT series of 512 x 512 x 150, and an nnU-Net with a 128³ patch.

The series is `case05` resampled to 0.78 x 0.78 x 1 mm, with 10 HU of noise. The folder has the weights of
`pipelines/nnunet-full`, at 1 mm. They were trained at 5 mm, so the labels are good for comparing programs and no more.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from measuring import new_parser

SIZE, SPACING = (512, 512, 150), (0.78, 0.78, 1.0)
PATCH = 128


def clinical_inputs(data: Path, out: Path, size: Sequence[int] = SIZE, patch: int = PATCH) -> tuple[Path, Path]:
    """The folder of the model and that of the DICOM series. `ct.nii.gz` beside them is the same scan.

    A smaller `size`, in (x, y, z), is the part of the scan about its centre.
    """
    model, series = out / "nnunet", out / "series"
    if not (out / "ct.nii.gz").exists():
        out.mkdir(parents=True, exist_ok=True)
        write_model(data / "pipelines/nnunet-full", model, patch)
        scan = resampled(sitk.ReadImage(data / "kidney/ct/case05_ct.nii.gz"), size)
        write_series(scan, series)
        sitk.WriteImage(scan, out / "ct.nii.gz", useCompression=True, compressionLevel=1)
    return model, series


def write_model(source: Path, folder: Path, patch: int) -> None:
    plans = json.loads((source / "plans.json").read_text("utf-8"))
    plans["configurations"]["3d_fullres"] |= {"patch_size": [patch] * 3, "spacing": [1.0] * 3}
    (folder / "fold_all").mkdir(parents=True, exist_ok=True)
    (folder / "plans.json").write_text(json.dumps(plans), "utf-8")
    for name in "dataset.json", "fold_all/checkpoint_final.pth":
        (folder / name).write_bytes((source / name).read_bytes())


def resampled(source: sitk.Image, size: Sequence[int]) -> sitk.Image:
    centre = source.TransformContinuousIndexToPhysicalPoint([(length - 1) / 2 for length in source.GetSize()])
    origin = np.subtract(centre, np.subtract(size, 1) / 2 * SPACING).round(2).tolist()
    fine = sitk.Resample(source, size, outputOrigin=origin, outputSpacing=SPACING, defaultPixelValue=-1000)
    voxels = sitk.GetArrayFromImage(fine)
    voxels += np.rint(10 * np.random.default_rng(0).standard_normal(voxels.shape, np.float32)).astype(voxels.dtype)
    scan = sitk.GetImageFromArray(voxels)
    scan.CopyInformation(fine)
    return scan


def write_series(scan: sitk.Image, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    writer = sitk.ImageFileWriter()
    writer.KeepOriginalImageUIDOn()
    for number in range(scan.GetDepth()):
        image = scan[:, :, number]
        tags = {
            "0008|0060": "CT",
            "0020|000d": "2.25.1",
            "0020|000e": "2.25.2",
            "0020|0052": "2.25.3",
            "0020|0013": str(number + 1),
            "0020|0032": "\\".join(f"{mm:.2f}" for mm in scan.TransformIndexToPhysicalPoint((0, 0, number))),
            "0020|0037": "1\\0\\0\\0\\1\\0",
        }
        for tag, value in tags.items():
            image.SetMetaData(tag, value)
        writer.SetFileName(str(folder / f"{number:03}.dcm"))
        writer.Execute(image)


if __name__ == "__main__":
    parser = new_parser(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, nargs=3, default=SIZE, metavar=("X", "Y", "Z"))
    arguments = parser.parse_args()
    print(*clinical_inputs(arguments.data, arguments.out, arguments.size), sep="\n")
