"""The stages that change intensities and move nothing."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from specs.filter_step import FilterStep
from specs.geometry.mesh import Knob, Mesh, Stage
from specs.input_set import Voxels
from specs.steps import FieldStep, VoxelStep


class Brightness(Stage):
    """`a * image + b`, clipped to `[0, 1]` if asked, for `a` within `contrast` of 1 and `b` within `offset` of 0."""

    parameters = 2

    def __init__(self, contrast: float, offset: float, channels: slice, clips: bool) -> None:
        self.contrast = contrast
        self.offset = offset
        self.channels = channels
        self.clips = clips
        black = (0.5,) if clips else ()  # without an offset, every black pixel is on the point of being clipped
        bends = 0.25 if clips else 0.0
        self.knobs = Knob(bends) if contrast else None, Knob(bends, black) if offset else None

    def apply(self, image: np.ndarray, point: np.ndarray) -> np.ndarray:
        gain, offset = self._values(point[0], point[1])
        shaded = gain * image[self.channels] + offset
        image[self.channels] = shaded.clip(0, 1) if self.clips else shaded
        return image

    def extend(self, mesh: Mesh, low: np.ndarray, high: np.ndarray, knots: Sequence[np.ndarray]) -> Mesh:
        """The mesh after this change of contrast `a` and offset `b`, which become two new axes of the grid.

        The result is linear along each, so the nodes' interpolation stays exact. An error grows by at most the largest
        `a`. A one-voxel parameter keeps the middle `a`, and the rest is error.
        """
        shape = mesh.below.shape
        gains, offsets = self._values(*knots)
        chosen = np.zeros((shape[0], 1, 1, 1))
        chosen[self.channels] = 1
        gain = 1 + np.multiply.outer(gains - 1, chosen)
        values = (mesh.values[:, None] * gain)[:, :, None] + np.multiply.outer(offsets, chosen)
        unsure = mesh.voxel_spread() * (gain[-1] - gain[0]) / 2
        parts = [chosen] if chosen.all() else [chosen, 1 - chosen]  # a shared error must grow alike everywhere
        mesh = Mesh(
            values.reshape(-1, *shape),
            (*mesh.scale_deviations(np.broadcast_to((gain[0] + gain[-1]) / 2, shape)).parameters, *knots),
            np.concatenate([mesh.shared * (gain[-1] * part) for part in parts]),
            mesh.below * gain[-1] - unsure,
            mesh.above * gain[-1] + unsure,
        )
        return _clip(mesh, self.channels) if self.clips else mesh

    def _values(self, contrast: np.ndarray, offset: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return 1 + self.contrast * (2 * contrast - 1), self.offset * (2 * offset - 1)


def _clip(mesh: Mesh, channels: slice) -> Mesh:
    """Clip a mesh's channels to `[0, 1]`, which is `relu(x) - relu(x - 1)`. Its arrays may be overwritten.

    Clipping is monotone and never steeper than 1, so it leaves an error within its bounds. An average of ReLUs lies
    between the ReLU of the average and the chord over the nodes that are averaged, which bounds the new error.
    """
    chosen = np.zeros(mesh.below.shape, bool)
    chosen[channels] = True
    least, most = mesh.values.min(0), mesh.values.max(0)
    spread = mesh.spread()
    mesh = mesh.absorb(chosen & ((least + mesh.below - spread < 0) | (most + mesh.above + spread > 1)))
    for level, error, sign in ((0, mesh.below, -1), (1, mesh.above, 1)):
        crossing = np.flatnonzero(chosen & (least < level) & (most > level))
        if len(crossing):
            nodes = mesh.values.reshape(len(mesh.values), -1).take(crossing, 1) - level
            error.flat[crossing] += sign * _chord_gap(nodes.reshape(*map(len, mesh.knots), -1))
    np.clip(mesh.values[:, channels], 0, 1, out=mesh.values[:, channels])
    return mesh


def _chord_gap(grid: np.ndarray) -> np.ndarray:
    """For each voxel of `[*knots, voxels]`, the most that a ReLU's chord over one grid cell lies above the ReLU."""
    under, over = (-grid).clip(0), grid.clip(0)
    for axis in range(grid.ndim - 1):
        if grid.shape[axis] > 1:
            near, far = ((slice(None),) * axis + (part,) for part in (slice(-1), slice(1, None)))
            under, over = np.maximum(under[near], under[far]), np.maximum(over[near], over[far])
    return (under * over / (under + over + np.finfo(float).tiny)).reshape(-1, grid.shape[-1]).max(0)


class FieldStage(Stage):
    """The stage that adds a multiple of a fixed pattern. It is linear in its parameter, so the mesh stays exact."""

    parameters = 1
    knobs = (Knob(),)

    def __init__(self, step: FieldStep) -> None:
        self.step = step

    def apply(self, image: np.ndarray, point: np.ndarray) -> np.ndarray:
        self.step.apply(image, point)
        return image

    def extend(self, mesh: Mesh, low: np.ndarray, high: np.ndarray, knots: Sequence[np.ndarray]) -> Mesh:
        values = [self.apply(image.copy(), point) for image in mesh.values for point in knots[0][:, None]]
        return replace(mesh, values=np.array(values), parameters=(*mesh.parameters, *knots))


class FilterStage(Stage):
    """Gain, blur, a bias field or ghosting. It is affine in the image and along each of its own new axes of the grid.

    So the nodes' interpolation stays exact, and the step itself carries the deviations from that.
    """

    def __init__(self, step: FilterStep) -> None:
        self.step = step
        self.parameters = step.parameters
        self.knobs = [Knob()] * step.parameters

    def apply(self, image: np.ndarray, point: np.ndarray) -> np.ndarray:
        self.step.apply(image, point)
        return image

    def extend(self, mesh: Mesh, low: np.ndarray, high: np.ndarray, knots: Sequence[np.ndarray]) -> Mesh:
        points = [np.array(point) for point in itertools.product(*knots)]
        values = np.array([self.apply(image.copy(), point) for image in mesh.values for point in points])
        factor, added = self.step.carry_voxels(mesh.voxel_spread() + np.maximum(-mesh.below, mesh.above), low, high)
        scaled = mesh.scale_deviations(factor)
        shared = np.concatenate(self.step.carry(mesh.shared, low, high))
        below, above = np.minimum(scaled.below, scaled.above), np.maximum(scaled.below, scaled.above)
        return Mesh(values, (*scaled.parameters, *knots), shared, below - added, above + added)


class VoxelStage(Stage):
    """The stage for noise, darkening or a patch. Its parameters stay exact until a later stage moves or clips them."""

    def __init__(self, step: VoxelStep) -> None:
        self.step = step
        self.parameters = step.parameters

    def apply(self, image: np.ndarray, point: np.ndarray) -> np.ndarray:
        image = np.ascontiguousarray(image)
        self.step.apply(image, point)
        return image

    def extend(self, mesh: Mesh, low: np.ndarray, high: np.ndarray, knots: Sequence[np.ndarray]) -> Mesh:
        kept = np.ones(mesh.below.shape)
        kept.flat[self.step.overwritten] = 0
        mesh = mesh.scale_deviations(kept)
        middle = (low + high) / 2
        values = np.array([self.apply(image.copy(), middle) for image in mesh.values])
        own = Voxels(self.step.index, self.step.span * (high - low) / 2)
        return replace(mesh, values=values, parameters=(*mesh.parameters, own))
