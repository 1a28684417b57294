"""An input of the model as a file."""

from pathlib import Path

import numpy as np

from unet_star.files.scans import itk
from unet_star.files.scans.formats import write_scan
from unet_star.files.scans.subject import Subject


def write_image(image: np.ndarray, subject: Subject, path: Path) -> None:
    if path.suffix == ".npy":
        np.save(path, image)
    elif subject.placement:
        write_scan(subject.placement.to_scan(subject.in_scan_units(image), subject.placement.fill), path)
    else:
        scan = itk.GetImageFromArray(np.moveaxis(image.astype(np.float32), 0, -1), isVector=True)
        scan.SetSpacing((subject.spacing or (1, 1, 1))[::-1])
        write_scan(scan if len(image) > 1 else itk.VectorIndexSelectionCast(scan), path)
