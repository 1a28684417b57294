"""The voxels that a question is limited to, from a box, an array or a mask in the scan's geometry."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from unet_star.errors import InputError
from unet_star.files.scans.arrays import read_array
from unet_star.files.scans.masks import read_marked
from unet_star.files.scans.overlay import Underlay
from unet_star.files.scans.placement import Placement
from unet_star.files.scans.sources import Source, is_array, name_of

_BOX = "a box such as 10:20,:,32:64, with START:STOP for z, y and x as in NumPy"


class RegionError(InputError):
    """The region that the user gave cannot be used on this scan."""


def is_box(region: Source) -> bool:
    return isinstance(region, str) and re.fullmatch(r"[-\d\s:,]+", region) is not None and not Path(region).exists()


def read_region(
    region: Source,
    shape: tuple[int, ...],
    placement: Placement | None,
    underlay: Underlay | None = None,
    names: Sequence[str] = (),
) -> np.ndarray:
    """Read a region as a boolean `[z, y, x]` mask of the output. A mask's region is its voxels other than 0, or its
    `names`.

    `placement` and `underlay` are the subject's. One that was stored has no underlay, and its placement stands in.
    """
    if names and (is_box(region) or is_array(region)):
        raise RegionError("--region-names chooses among the structures of an RTSTRUCT, a SEG or a .seg.nrrd")
    if is_box(region):
        return _box(str(region), shape)
    name = name_of(region, "the region")
    if isinstance(region, Path | str) and not Path(region).exists():
        raise RegionError(f"the region {name} is neither a file nor {_BOX}")
    if is_array(region):
        values = read_array(region) if isinstance(region, Path | str) else np.asarray(region)
    elif placement:
        marked = read_marked(region, underlay or Underlay(placement.file_grid, None, placement.axes), names)
        values = placement.to_model(marked, False, smooth=False)
    else:
        raise RegionError(f"{name} is a scan, and the image is an array; give a .npy mask or a box as the region")
    if values.dtype.kind not in "biuf" or np.isnan(values).any():
        raise RegionError(f"{name} must hold real numbers, with 0 outside the region")
    if values.squeeze().shape != tuple(length for length in shape if length > 1):
        raise RegionError(f"{name} has shape {values.shape}, and the segmentation {shape}")
    if not values.any():
        raise RegionError(f"{name} marks no voxel of the segmentation")
    return np.ascontiguousarray(values.reshape(shape) != 0)


def _box(text: str, shape: tuple[int, ...]) -> np.ndarray:
    spans = [re.fullmatch(r"\s*(\d{0,9})\s*:\s*(\d{0,9})\s*", part) for part in text.split(",")]
    ends = [span.groups() for span in spans if span]
    if len(ends) != len(spans) or len(ends) not in (3, 3 - (shape[0] == 1)):
        raise RegionError(f"the region {text} is not {_BOX}")
    box = []
    asked = np.zeros(shape, bool)
    for axis, length, (start, stop) in zip("zyx", shape, [("", ""), *ends][-3:], strict=True):
        box.append(span := slice(int(start or 0), int(stop or length)))
        if not span.start < span.stop <= length:
            raise RegionError(f"the region needs 0 <= START < STOP <= {length} along {axis}, not {start}:{stop}")
    asked[*box] = True
    return asked
