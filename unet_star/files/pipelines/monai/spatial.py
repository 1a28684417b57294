"""MONAI's spatial transforms. MONAI itself gives each grid, from an image with no channels, and each axis's weights."""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.held import box_above
from unet_star.files.pipelines.monai.forms import threshold_of
from unet_star.files.pipelines.volume import Matrices, Volume
from unet_star.files.pipelines.weights import extra

MOST_SHEAR = 1e-3  # voxels, across the whole scan: what the rounding of an oblique header leaves
UNCHANGED = 1e-3  # MONAI's AFFINE_TOL, within which it does not resample
_LINEAR = ("linear", "bilinear", "trilinear")


@dataclass(eq=False)
class Trip:
    """The image on its way to the network, and the way back from there. Ways back are by the file's axes."""

    volume: Volume
    affine: np.ndarray
    is_nearest: bool  # whether the way back takes the nearest voxel
    back: Matrices = field(init=False)

    def __post_init__(self) -> None:
        self.back = self.volume.pending

    def grid(self, name: str, **arguments: Any) -> tuple[np.ndarray, list[int]]:
        """What one of MONAI's transforms would give: the map from its indices to the present ones, and its size."""
        transform = getattr(extra("monai.transforms", "monai"), name)(**arguments, lazy=True)
        moved = transform(_image(np.empty((0, *self.volume.size)), self.affine))
        steps = [np.asarray(operation["lazy_affine"], float) for operation in moved.pending_operations]
        return reduce(np.matmul, steps, np.eye(4)), [matrices.checked_length(n) for n in moved.peek_pending_shape()]

    def move(self, indices: np.ndarray, forth: Matrices, back: Matrices, value: float = 0) -> None:
        self.back = [earlier @ step for earlier, step in zip(self.back, self.volume.by_file(back), strict=True)]
        self.volume, self.affine = self.volume.padded(forth, value), self.affine @ indices

    def cut(self, starts: Any, size: Any, mode: str = "constant", value: float = 0) -> None:
        """A crop or a padding. Undoing it drops what was padded, and gives 0 for what was cropped."""
        spans, indices = list(zip(self.volume.size, map(int, starts), map(int, size), strict=True)), np.eye(4)
        indices[:3, 3] = starts
        forth, back = [matrices.run(*span, mode) for span in spans], [matrices.run(*span).T for span in spans]
        self.move(indices, forth, back, value)


def _image(values: np.ndarray, affine: np.ndarray) -> Any:
    return extra("monai.data", "monai").MetaTensor(values, affine=affine)


def turn(name: str, trip: Trip, **arguments: Any) -> None:
    """Orientation and Flip."""
    extra("nibabel", "monai")
    indices, _ = trip.grid(name, **arguments)
    flips = [np.eye(length)[:: round(row.sum())] for length, row in zip(trip.volume.size, indices[:3, :3], strict=True)]
    trip.move(indices, flips, flips)
    trip.volume = trip.volume.transposed(np.abs(indices[:3, :3]).argmax(0).tolist())


def crop_or_pad(name: str, trip: Trip, mode: str = "constant", value: float = 0, **arguments: Any) -> None:
    indices, size = trip.grid(name, **arguments)
    trip.cut(np.rint(indices[:3, 3]), size, mode, value)


def crop_foreground(
    trip: Trip, select_fn: Any = None, mode: str = "constant", value: float = 0, **arguments: Any
) -> None:
    threshold, volume = 0.0 if select_fn is None else threshold_of(select_fn), trip.volume
    if not volume.hold("the box that CropForegroundd crops to", partial(box_above, threshold), crop=True).any():
        raise InputError("it finds no foreground in this scan")
    mask = (volume.clean > threshold).transpose(0, *np.add(volume.order, 1))
    start, stop = extra("monai.transforms", "monai").CropForeground(**arguments).compute_bounding_box(mask)
    trip.cut(start, stop - start, mode, value)


def spacing(
    trip: Trip,
    mode: str | int = "bilinear",
    padding_mode: str = "border",
    align_corners: bool = False,
    dtype: str | None = "float64",
    **arguments: Any,
) -> None:
    (indices, size), lengths = trip.grid("Spacing", align_corners=align_corners, **arguments), trip.volume.size
    affine = trip.affine @ indices
    pairs = (trip.affine, affine), (indices, np.eye(4))
    if tuple(size) == lengths and any(np.allclose(a, b, atol=UNCHANGED) for a, b in pairs):
        return
    shear = indices[:3, :3] - np.diag(np.diag(indices)[:3])
    if (drift := (np.abs(shear) @ size).max()) > MOST_SHEAR:
        raise InputError(
            f"it would shear or turn this scan by {drift:.2g} voxels; resample the scan to square axes first"
        )
    settings = {"padding_mode": padding_mode, "align_corners": align_corners, "dtype": np.dtype(dtype or "float32")}
    undone = np.linalg.solve(affine, trip.affine)
    forth = [_weights(indices, axis, lengths, size, mode, settings) for axis in range(3)]
    if trip.is_nearest:
        mode, settings = "nearest", settings | {"align_corners": False}
        ties = (undone[axis, axis] * np.arange(n) + undone[axis, 3] for axis, n in enumerate(lengths))
        if shear.any() and any(np.isclose(at % 1, 0.5, 0, MOST_SHEAR).any() for at in ties):
            trip.volume.build.left_out.append(
                "Some voxels of this oblique scan lie halfway between two of the network's. MONAI picks either by its "
                "rounding, and the verdicts are about one of them."
            )
    trip.move(indices, forth, [_weights(undone, axis, size, lengths, mode, settings) for axis in range(3)])


def _weights(indices: np.ndarray, axis: int, lengths: Any, size: Any, mode: str | int, settings: Any) -> np.ndarray:
    """MONAI's answer to a unit impulse at each voxel of one axis. The others grow, so that it takes no short cut."""
    affine, impulses = np.eye(4), np.tile(np.eye(lengths[axis])[..., None, None], (1, 1, 2, 2))
    affine[axis, [axis, 3]] = indices[axis, [axis, 3]]
    resample = extra("monai.transforms", "monai").SpatialResample(mode, **settings)
    grid = [size[axis] if other == axis else 3 for other in range(3)]
    answers = resample(_image(np.moveaxis(impulses, 1, axis + 1), np.eye(4)), affine, grid).numpy()
    weights = np.moveaxis(answers, axis + 1, 0)[..., 0, 0].astype(float)
    return np.where(np.abs(weights) < matrices.NEGLIGIBLE, 0, weights)


def resize(trip: Trip, mode: str = "area", align_corners: bool | None = None, **arguments: Any) -> None:
    import torch

    def weights(length: int, count: int, mode: str, corners: bool | None) -> np.ndarray:
        impulses, mode = torch.eye(length)[None], "linear" if mode in _LINEAR else mode
        return torch.nn.functional.interpolate(impulses, count, mode=mode, align_corners=corners)[0].T.double().numpy()

    indices, size = trip.grid("Resize", align_corners=align_corners, **arguments)
    pairs, undoing = list(zip(trip.volume.size, size, strict=True)), ("nearest", None)
    back = [weights(new, old, *undoing if trip.is_nearest else (mode, align_corners)) for old, new in pairs]
    trip.move(indices, [weights(old, new, mode, align_corners) for old, new in pairs], back)
