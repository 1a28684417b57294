"""MONAI's spatial transforms. MONAI itself gives each grid, from an image with no channels, and each axis's weights."""

import json
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial, reduce
from typing import Any

import numpy as np

from unet_star.errors import InputError
from unet_star.files.pipelines import matrices
from unet_star.files.pipelines.held import box_above
from unet_star.files.pipelines.matrices import Matrices
from unet_star.files.pipelines.monai.forms import threshold_of
from unet_star.files.pipelines.volume import PipelineImage
from unet_star.files.pipelines.weights import extra

MOST_SHEAR = 1e-3  # voxels, across the whole scan: what the rounding of an oblique header leaves
UNCHANGED = 1e-3  # MONAI's AFFINE_TOL, within which it does not resample
_LINEAR = ("linear", "bilinear", "trilinear")
_IN_MONAI = threading.RLock()


@dataclass(eq=False)
class PreprocessingState:
    """The state of MONAI's preprocessing: the image so far, its affine, and the matrices back to the scan by the file's
    axes."""

    volume: PipelineImage
    affine: np.ndarray
    is_nearest: bool  # whether the inverse transforms take the nearest voxel
    undoes_normalisation: bool  # whether the inverse transforms scale and shift the scores
    back: Matrices = field(init=False)

    def __post_init__(self) -> None:
        self.back = self.volume.pending

    def grid(self, name: str, **arguments: Any) -> tuple[np.ndarray, list[int]]:
        """What one of MONAI's transforms would give: the map from its indices to the present ones, and its size."""
        return _grid(name, json.dumps(arguments), self.volume.size, tuple(self.affine.ravel().tolist()))

    def move(self, indices: np.ndarray, forth: Matrices, back: Matrices, value: float = 0, leaks: bool = False) -> None:
        self.back = [earlier @ step for earlier, step in zip(self.back, self.volume.by_file(back), strict=True)]
        self.volume = self.volume.padded(forth, value, leaks)
        self.affine = self.affine @ indices

    def cut(self, starts: Any, size: Any, mode: str = "constant", value: float = 0) -> None:
        """Crop or pad the image to `size` from `starts`. Undoing it drops what was padded, and gives 0 for what was
        cropped."""
        spans = list(zip(self.volume.size, map(int, starts), map(int, size), strict=True))
        indices = np.eye(4)
        indices[:3, 3] = starts
        forth, back = [matrices.run(*span, mode) for span in spans], [matrices.run(*span).T for span in spans]
        self.move(indices, forth, back, value)


@contextmanager
def quietly() -> Iterator[None]:
    """A context that silences MONAI's warnings. Their filter belongs to the whole process, so threads take turns."""
    with _IN_MONAI, warnings.catch_warnings(action="ignore"):
        yield


@lru_cache(64)
def _grid(name: str, arguments: str, size: tuple[int, ...], affine: tuple[float, ...]) -> tuple[np.ndarray, list[int]]:
    with quietly():
        transform = getattr(extra("monai.transforms", "monai"), name)(**json.loads(arguments), lazy=True)
        moved = transform(_image(np.empty((0, *size)), np.reshape(affine, (4, 4))))
    steps = [np.asarray(operation["lazy_affine"], float) for operation in moved.pending_operations]
    return reduce(np.matmul, steps, np.eye(4)), [matrices.checked_length(n) for n in moved.peek_pending_shape()]


def _image(values: np.ndarray, affine: np.ndarray) -> Any:
    return extra("monai.data", "monai").MetaTensor(values, affine=affine)


def turn(name: str, state: PreprocessingState, **arguments: Any) -> None:
    """Apply MONAI's Orientation or Flip, as `name` says, to the image."""
    indices, _ = state.grid(name, **arguments)
    flips = [
        np.eye(length)[:: round(row.sum())] for length, row in zip(state.volume.size, indices[:3, :3], strict=True)
    ]
    state.move(indices, flips, flips)
    state.volume = state.volume.transposed(np.abs(indices[:3, :3]).argmax(0).tolist())


def crop_or_pad(
    name: str, state: PreprocessingState, mode: str = "constant", value: float = 0, **arguments: Any
) -> None:
    indices, size = state.grid(name, **arguments)
    state.cut(np.rint(indices[:3, 3]), size, mode, value)


def crop_foreground(
    state: PreprocessingState, select_fn: Any = None, mode: str = "constant", value: float = 0, **arguments: Any
) -> None:
    threshold = 0.0 if select_fn is None else threshold_of(select_fn)
    volume = state.volume
    if not volume.hold("the box that CropForegroundd crops to", partial(box_above, threshold)).any():
        raise InputError("it finds no foreground in this scan")
    with quietly():
        crop = extra("monai.transforms", "monai").CropForeground(**arguments)
        start, stop = crop.compute_bounding_box(volume.turned_values > threshold)
    state.cut(start, stop - start, mode, value)


def spacing(
    state: PreprocessingState,
    mode: str | int = "bilinear",
    padding_mode: str = "border",
    align_corners: bool = False,
    dtype: str | None = "float64",
    **arguments: Any,
) -> None:
    (indices, size) = state.grid("Spacing", align_corners=align_corners, **arguments)
    lengths = state.volume.size
    affine = state.affine @ indices
    pairs = (state.affine, affine), (indices, np.eye(4))
    if tuple(size) == lengths and any(np.allclose(a, b, atol=UNCHANGED) for a, b in pairs):
        return
    shear = indices[:3, :3] - np.diag(np.diag(indices)[:3])
    if (drift := (np.abs(shear) @ size).max()) > MOST_SHEAR:
        raise InputError(
            f"it would shear or turn this scan by {drift:.2g} voxels; resample the scan to square axes first"
        )
    undone = np.linalg.solve(affine, state.affine)
    back_mode, back_corners = ("nearest", False) if state.is_nearest else (mode, align_corners)
    for mapping, counts, how in (indices, size, mode), (undone, lengths, back_mode):
        places = np.concatenate(
            [mapping[axis, axis] * np.arange(n) + mapping[axis, 3] for axis, n in enumerate(counts)]
        )
        if how in ("nearest", 0) and shear.any() and np.isclose(places % 1, 0.5, 0, MOST_SHEAR).any():
            raise InputError(
                "voxels of this oblique scan lie halfway between two others, where the nearest depends on MONAI's "
                "rounding; resample the scan to square axes first, or interpolate"
            )
    settings = padding_mode, dtype or "float32"
    forth, back = [], []
    for axis, (length, count) in enumerate(zip(lengths, size, strict=True)):
        forth.append(_weights(axis, *indices[axis, [axis, 3]], length, count, mode, align_corners, *settings))
        back.append(_weights(axis, *undone[axis, [axis, 3]], count, length, back_mode, back_corners, *settings))
    state.move(indices, forth, back, leaks=mode not in ("nearest", 0))


@lru_cache(32)
def _weights(
    axis: int,
    stride: float,
    start: float,
    length: int,
    count: int,
    mode: str | int,
    corners: bool,
    padding_mode: str,
    dtype: str,
) -> np.ndarray:
    """The `[count, length]` matrix of MONAI's resampling along one axis, measured with a unit impulse at each voxel.

    The other axes grow, so that MONAI takes no short cut.
    """
    affine = np.eye(4)
    affine[axis, [axis, 3]] = stride, start
    impulses = np.moveaxis(np.tile(np.eye(length)[..., None, None], (1, 1, 2, 2)), 1, axis + 1)
    grid = [count if other == axis else 3 for other in range(3)]
    with quietly():
        resample = extra("monai.transforms", "monai").SpatialResample(mode, padding_mode, corners, np.dtype(dtype))
        answers = resample(_image(impulses, np.eye(4)), affine, grid).numpy()
    weights = np.moveaxis(answers, axis + 1, 0)[..., 0, 0].astype(float)
    return np.where(np.abs(weights) < matrices.NEGLIGIBLE, 0, weights)


def resize(state: PreprocessingState, mode: str = "area", align_corners: bool | None = None, **arguments: Any) -> None:
    indices, size = state.grid("Resize", align_corners=align_corners, **arguments)
    pairs = list(zip(state.volume.size, size, strict=True))
    doing = "linear" if mode in _LINEAR else mode, align_corners
    undoing = ("nearest", None) if state.is_nearest else doing
    forth = [matrices.interpolated(old, new, *doing) for old, new in pairs]
    state.move(indices, forth, [matrices.interpolated(new, old, *undoing) for old, new in pairs], leaks=True)
