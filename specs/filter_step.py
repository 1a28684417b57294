"""The step whose change is computed from the image itself: gain, blur, bias fields, ghosts and thick slices."""

import math
from dataclasses import dataclass, replace

import numpy as np
import scipy

from specs.input_set import Fields
from specs.windows import Shape, Window, shape_of, whole

TRUNCATE = 4.0  # deviations at which SciPy's kernel ends by default


@dataclass(frozen=True)
class Blur:
    """A Gaussian filter."""

    sigma: tuple[float, ...]  # voxels along z, y and x

    own = -1.0  # the step adds the blurred image less the image

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return scipy.ndimage.gaussian_filter(images, self.sigma, mode="nearest", truncate=TRUNCATE, axes=(-3, -2, -1))

    def halo(self, axis: int, length: int) -> int:
        return math.ceil(TRUNCATE * self.sigma[axis])


@dataclass(frozen=True)
class Ghost:
    """The filter that makes a ghost: a copy of the image, shifted along one axis."""

    axis: int
    shift: int

    own = 0.0

    def __call__(self, images: np.ndarray) -> np.ndarray:
        return np.roll(images, self.shift, self.axis - 3)

    def halo(self, axis: int, length: int) -> int:
        return length if axis == self.axis else 0


@dataclass(frozen=True, eq=False)
class Slabs:
    """A filter that averages over slabs along one axis, and interpolates linearly between the slabs' centres."""

    axis: int
    weights: "scipy.sparse.csr_array"  # [voxel of the result, voxel of the image] along that axis

    own = -1.0

    @classmethod
    def of(cls, axis: int, length: int, thickness: float) -> "Slabs":
        """The filter that averages an axis over slabs of `thickness` voxels, and interpolates back between them.

        Slabs are counted from the first voxel's outer face, and the last may be thinner.
        """
        thickness = max(thickness, 1 / 3)  # this changes no voxel, and nor would thinner slabs
        faces = np.append(thickness * np.arange(max(math.ceil(length / thickness - 1e-6), 1)), length)
        voxels = np.arange(length)
        overlaps = (np.minimum(faces[1:, None], voxels + 1) - np.maximum(faces[:-1, None], voxels)).clip(0)
        means = overlaps / overlaps.sum(1, keepdims=True)
        centres = (faces[1:] + faces[:-1]) / 2
        weights = np.column_stack([np.interp(voxels + 0.5, centres, column) for column in means.T]).clip(0)
        return cls(axis, scipy.sparse.csr_array(weights))

    def __call__(self, images: np.ndarray) -> np.ndarray:
        along = np.moveaxis(images, self.axis - 3, 0)
        mixed = self.weights @ along.reshape(len(along), -1)
        return np.moveaxis(mixed.reshape(along.shape), 0, self.axis - 3)

    def halo(self, axis: int, length: int) -> int:
        return int(np.abs(np.subtract(*self.weights.nonzero())).max(initial=0)) if axis == self.axis else 0

    def crop(self, window: Window) -> "Slabs":
        return replace(self, weights=self.weights[window[self.axis], window[self.axis]])


@dataclass(frozen=True, eq=False)
class FilterStep:
    """Add `sum_i t_i * profile_i * response(image - zero)`, for each `t_i` from `low` to `high`.

    The response is `own * x + mixer(x)`, or `x` without a mixer. A mixer is linear, with weights of at least 0. So the
    step is affine in the image and affine in its parameters, but not in both together.
    """

    shape: Shape
    channels: slice
    low: float
    high: float
    zero: np.ndarray  # [chosen channels], or one for all
    mixer: Blur | Ghost | Slabs | None = None
    monomials: tuple[tuple[int, ...], ...] = ((),)  # each profile is the product of these axes' places
    places: tuple[np.ndarray, ...] = ()  # of the voxels along z, y and x

    @property
    def parameters(self) -> int:
        return len(self.monomials)

    def apply(self, image: np.ndarray, point: np.ndarray) -> None:
        """Perturb a float64 image in place."""
        response = self._response(image[self.channels] - self.zero[:, None, None, None])
        response *= self._weight(point)
        image[self.channels] += response

    def change(self, image: np.ndarray, half: np.ndarray) -> Fields:
        """The generators of this step on `image`: what each parameter adds over the share `half` of its range."""
        return Fields(self._changes(self._response(image[None, self.channels] - self.zero[:, None, None, None]), half))

    def carry(self, fields: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pass earlier generators `[n, channel, z, y, x]` through this step, with its parameters from `low` to `high`.

        Returns the changed generators, and new ones for their products with each parameter.

        With `t = middle + half * v`, a term `u * g` becomes exactly `u * (g + middle * r) + (u * v) * half * r`, where
        `r` is the response to `g`. A product `u * v` lies in `[-1, 1]`, so it can be a variable of its own.
        """
        response = self._response(fields[:, self.channels])
        carried = fields.copy()
        carried[:, self.channels] += self._weight((low + high) / 2) * response
        products = self._changes(response, (high - low) / 2)
        return carried, products[products.any((1, 2, 3, 4))]

    def carry_voxels(self, spread: np.ndarray, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Pass independent deviations of at most `spread` in each voxel through this step. Returns `(factor, error)`.

        A deviation `d` becomes `factor * d`, give or take `error`.

        The factor is the voxel's effect on itself at the middle weight. The error is what the weight's distance from
        there adds to that, and all that comes through the mixer, which is monotone.
        """
        factor, error = np.ones(self.shape), np.zeros(self.shape)
        chosen = spread[self.channels]
        own = self.mixer.own if self.mixer else 1.0
        middle = self._weight((low + high) / 2)
        sway = sum(abs(self._profile(i)) * (self.high - self.low) * half for i, half in enumerate((high - low) / 2))
        factor[self.channels] += own * middle
        error[self.channels] = abs(own) * sway * chosen
        if self.mixer:
            error[self.channels] += (abs(middle) + sway) * self.mixer(chosen)
        return factor, error

    def moves(self, channels: slice) -> bool:
        return self.low < self.high and self.channels.start < channels.stop and channels.start < self.channels.stop

    def moving(self) -> np.ndarray:
        return np.full(self.parameters, self.low < self.high)

    def support(self) -> Window | None:
        return whole(self.shape) if self.low or self.high else None

    def sources(self, window: Window) -> Window:
        """The window of input voxels on which this `window` of the result depends."""
        halos = (self.mixer.halo(axis, self.shape[1 + axis]) if self.mixer else 0 for axis in range(3))
        spans = zip(window, halos, self.shape[1:], strict=True)
        z, y, x = (slice(max(span.start - halo, 0), min(span.stop + halo, length)) for span, halo, length in spans)
        return z, y, x

    def crop(self, window: Window) -> "FilterStep":
        """The same step on the image cropped to `window`. It is exact at voxels whose `sources` lie in the window."""
        places = tuple(places[span] for places, span in zip(self.places, window, strict=False))
        mixer = self.mixer.crop(window) if isinstance(self.mixer, Slabs) else self.mixer
        return replace(self, shape=shape_of(self.shape[0], window), places=places, mixer=mixer)

    def _response(self, images: np.ndarray) -> np.ndarray:
        if not self.mixer:
            return images
        mixed = self.mixer(images)
        return np.subtract(mixed, images, out=mixed) if self.mixer.own else mixed

    def _profile(self, parameter: int) -> np.ndarray:
        factors = (self.places[axis].reshape(-1, *(1,) * (2 - axis)) for axis in self.monomials[parameter])
        return math.prod(factors, start=np.ones(()))

    def _weight(self, point: np.ndarray) -> np.ndarray:
        values = self.low + point * (self.high - self.low)
        return sum((value * self._profile(i) for i, value in enumerate(values)), np.zeros(()))

    def _changes(self, responses: np.ndarray, half: np.ndarray) -> np.ndarray:
        """The generators of the filter's effect: one for each pair of a parameter and a filtered image in `responses`.

        `half` is each parameter's half-width, as a share of its range.
        """
        changes = np.zeros((self.parameters, len(responses), *self.shape))
        for i, change in enumerate(changes):
            np.multiply((self.high - self.low) * half[i] * self._profile(i), responses, out=change[:, self.channels])
        return changes.reshape(-1, *self.shape)
