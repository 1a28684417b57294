"""The stage that raises intensities to a power."""

from collections.abc import Sequence

import numpy as np

from specs.geometry.mesh import Knob, Mesh, Stage


class Gamma(Stage):
    """Gamma correction: `L + (H - L) u^t` for `u = (x - L) / (H - L)` between 0 and 1, and elsewhere `x`.

    The result rises with `x` and falls with `t`.
    """

    parameters = 1

    def __init__(self, channels: slice, low: float, high: float, ranges: list[tuple[float, float]]) -> None:
        self.channels = channels
        self.low = low
        self.high = high
        self.ranges = ranges  # `L` and `H` of each chosen channel
        self.knobs = [Knob(bends=1.0) if low < high else None]

    def apply(self, image: np.ndarray, point: np.ndarray) -> np.ndarray:
        power = self._power(point[0])
        for volume, (least, most) in zip(image[self.channels], self.ranges, strict=True):
            for plane in volume:  # a whole scan's temporaries would take gigabytes
                inside = (least < plane) & (plane < most)
                plane[inside] = least + (most - least) * ((plane[inside] - least) / (most - least)) ** power
        return image

    def extend(self, mesh: Mesh, low: np.ndarray, high: np.ndarray, knots: Sequence[np.ndarray]) -> Mesh:
        """The mesh after gamma correction, with a new axis for the exponent and bounds on the interpolation's error.

        A voxel that nothing has varied is convex in `t`, and lies below its chord by at most `f'' h² / 8`. Any other
        voxel and its interpolation both lie between the results for its least and its largest value.
        """
        chosen = np.zeros(mesh.below.shape, bool)
        chosen[self.channels] = True
        mesh = mesh.absorb(chosen)
        least, most = mesh.values.min(0) + mesh.below, mesh.values.max(0) + mesh.above
        span = np.where(least < most, self.apply(most.copy(), low) - self.apply(least.copy(), high), 0)
        gap = (self.high - self.low) * np.diff(knots[0]).max(initial=0)
        below = -np.where(least < most, span, self._curvature(least, low[0]) * gap**2 / 8)
        values = np.array([self.apply(image.copy(), point) for image in mesh.values for point in knots[0][:, None]])
        errors = np.where(chosen, below, mesh.below), np.where(chosen, span, mesh.above)
        return Mesh(values, (*mesh.parameters, *knots), mesh.shared, *errors)

    def _power(self, share: float) -> float:
        return self.low + (self.high - self.low) * share

    def _curvature(self, image: np.ndarray, share: float) -> np.ndarray:
        """Each voxel's second derivative in the exponent `t`, `(H - L) u^t log² u`, which falls with `t`."""
        curvature = np.zeros_like(image)
        for own, volume, (least, most) in zip(curvature[self.channels], image[self.channels], self.ranges, strict=True):
            inside = (least < volume) & (volume < most)
            unit = (volume[inside] - least) / (most - least)
            own[inside] = (most - least) * unit ** self._power(share) * np.log(unit) ** 2
        return curvature
