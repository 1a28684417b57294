"""The set of images that perturbations make of a clean one. docs/perturbations.md defines each."""

import itertools
from collections.abc import Iterator
from math import isclose, prod

import numpy as np

from star_check.maps import Array, Start, Window, along, gamma, matrix_of, points, require
from star_check.settings import LARGEST, Settings


class Members:
    """Each lies within `error` of `base + generators @ parameters`, with each parameter in `[0, 1]`."""

    def __init__(self, image: Array, texts: list[str], spacing: list[float] | None, fields: list[Array]) -> None:
        require(spacing is None or (len(spacing) == 3 and min(spacing) > 0), "the spacing is not three lengths")
        self.clean = image.astype(float)
        self.base = image.astype(float)
        self.generators: list[Window] = []
        self.error = 0.0
        self.is_touched = np.zeros(image.shape, bool)  # the other voxels are clean in every member
        self.fields = fields
        self.files: list[str] = []  # the name of each field, in the order of first use
        self.steps = len(texts)
        for settings in [Settings(text, spacing) for text in texts]:
            where = _channels_and_slices(settings, image.shape)
            if settings.word in ("darkening", "patch", "noise"):
                self._add_voxels(settings, where)
            elif settings.word in ("gain", "blur", "bias-field", "ghosting", "slice-thickness", "anisotropy"):
                self._add_filter(settings, where)
            else:
                pattern, size = self._field(settings) if settings.word == "field" else _pattern(settings, image.shape)
                self._add_pattern(where * pattern, size, *settings.interval())

    def enclose(self, low: Array, high: Array) -> Start:
        """The members whose parameters lie in a box."""
        centre = self.base.copy()
        size = abs(self.base)
        moves = {}
        for name, (generator, first, last) in enumerate(zip(self.generators, low, high, strict=True)):
            centre[generator.box] += (first + last) / 2 * generator.values
            size[generator.box] += abs(generator.values) * (abs(first) + abs(last))
            moves[name] = Window((last - first) / 2 * generator.values, generator.origin)
        terms = sum(generator.values.size > 1 for generator in self.generators) + self.steps
        return centre, self.error + gamma(terms) * size, moves

    def _add_voxels(self, settings: Settings, where: Array) -> None:
        """Each chosen voxel gets `low` plus a parameter of its own times `span`. All but noise overwrite the voxel."""
        eps = settings.number("eps", least=0)
        if settings.word == "noise":
            chosen, low, span = where, -eps, np.full(where.shape, 2 * eps)
        elif settings.word == "darkening":
            chosen, low, span = where & (self.clean > settings.number("threshold")), 0, eps * self.clean
        else:
            low, high = settings.interval()
            chosen, span = where & _cube(settings, where.shape), np.full(where.shape, high - low)
        if settings.word != "noise":
            self.base[chosen] = 0
            self.generators = [Window(one.values * ~chosen[one.box], one.origin) for one in self.generators]
        self.base[chosen] += low
        is_free = chosen & (span != 0)
        self.generators += points(np.flatnonzero(is_free), span[is_free], chosen.shape)
        self.error += gamma(0) * (abs(low) + abs(span[chosen]).max(initial=0) + abs(self.base).max())
        self.is_touched |= is_free | chosen & (self.base != self.clean)

    def _add_pattern(self, pattern: Array, size: float, low: float, high: float) -> None:
        """One parameter times a pattern, which was worked out from numbers up to `size`."""
        most = max(abs(low), abs(high))
        self.base += low * pattern
        self.generators.append(Window((high - low) * pattern))
        self.error += gamma(0) * (2 * most * size + abs(self.base).max())
        self.is_touched |= most * pattern != 0

    def _add_filter(self, settings: Settings, where: Array) -> None:
        """Patterns that are made from the image as it is so far."""
        strength = settings.number("strength", least=0)
        low, high = (-strength, strength) if settings.word == "bias-field" else settings.interval()
        key = "about" if settings.word == "gain" else "zero"
        zero = self.clean.min((1, 2, 3), keepdims=True) if settings.values.get(key) == "min" else settings.number(key)
        patterns = list(_responses(settings, self.base - zero))
        size = abs(self.base).max() + np.abs(zero).max() + sum(abs(one.values).max() for one in self.generators)
        size *= 4 + 24 * max(where.shape)  # for the rounding of a filter's weights and sums
        # What the filter makes of earlier parameters is a product of two, which only the error can hold.
        earlier = (each for one in self.generators for each in _responses(settings, one.dense(where.shape)))
        products = sum(abs(where * response).max() for response in earlier)
        most = max(abs(low), abs(high))
        self.error += 1.01 * most * (products + 2 * len(patterns) * self.error)
        self.is_touched |= where & (most * sum(map(abs, _responses(settings, 1.0 * self.is_touched))) != 0)
        for pattern in patterns:
            self._add_pattern(where * pattern, size, low, high)

    def _field(self, settings: Settings) -> tuple[Array, float]:
        if (name := settings.values["file"]) not in self.files:
            self.files.append(name)
        settings.need(len(self.files) <= len(self.fields), "file", "is not stored")
        field = self.fields[self.files.index(name)].astype(float)
        field = field.reshape((1, 1, 1, 1, *field.shape)[-4:])
        fits = all(own in (1, length) for own, length in zip(field.shape, self.base.shape, strict=True))
        settings.need(fits and abs(field).max() <= LARGEST, "file", "does not fit the image")
        return field, abs(field).max()


def _channels_and_slices(settings: Settings, shape: tuple[int, ...]) -> Array:
    slices = settings.integers("slices", range(shape[1]), (0, shape[1] - 1), counts=(1, 2))
    settings.need(slices[0] <= slices[-1], "slices")
    where = np.zeros(shape, bool)
    where[settings.integers("channel", range(shape[0]), range(shape[0])), slices[0] : slices[-1] + 1] = True
    return where


def _cube(settings: Settings, shape: tuple[int, ...]) -> Array:
    """A patch. In an image of one slice, a corner of two numbers gives a square."""
    corner = settings.integers("corner", range(max(shape) + 1), counts=(2, 3) if shape[1] == 1 else (3,))
    stop = corner + settings.voxels("size")[-len(corner) :]
    settings.need(stop <= shape[-len(corner) :], "corner and size", "reach outside the image")
    cube = np.zeros(shape, bool)
    cube[:, *map(slice, (0, *corner)[-3:], (1, *stop)[-3:])] = True
    return cube


def _responses(settings: Settings, image: Array) -> Iterator[Array]:
    """What a filter adds to an image, for each of its parameters."""
    if settings.word == "gain":
        yield image
    elif settings.word == "blur":
        blurred = Window(image)
        for axis, sigma in enumerate(settings.lengths("sigma", counts=(1, 3)), 1):
            settings.need(sigma <= max(image.shape[1:]), "sigma")
            taps = np.arange(-int(4 * sigma + 0.5), int(4 * sigma + 0.5) + 1)
            bell = np.exp(-0.5 * (taps / max(sigma, 1e-15)) ** 2)
            matrix = matrix_of(np.arange(image.shape[axis])[:, None] + taps, bell / bell.sum(), image.shape[axis])
            blurred = along(axis, matrix).apply(matrix, blurred)
        yield blurred.values - image
    elif settings.word == "ghosting":
        axis = settings.axis("y")
        shift = settings.voxels("shift", image.shape[axis] // 2)[axis - 1]
        settings.need(0 < shift < image.shape[axis], "shift")
        yield np.roll(image, shift, axis)
    elif settings.word in ("slice-thickness", "anisotropy"):
        matrix = _slabs(settings, image.shape[axis := settings.axis("z")])
        yield along(axis, matrix).apply(matrix, Window(image)).dense(image.shape) - image
    else:  # a bias field has a parameter for each monomial
        places = [line for line in np.ix_(*(np.linspace(-1, 1, n) for n in image.shape[1:])) if line.size > 1]
        for degree in range(1, settings.integers("order", range(1, 6), 1)[0] + 1):
            yield from (prod(term, start=image) for term in itertools.combinations_with_replacement(places, degree))


def _slabs(settings: Settings, length: int) -> Array:
    """The matrix that takes the means over slabs, and then interpolates between their centres."""
    in_mm = settings.number("mm") / settings.spacing[0] if settings.spacing else 0
    thickness = settings.number("factor", least=1) if settings.word == "anisotropy" else in_mm
    settings.need(thickness > 0 and length > 1, "the thickness")
    faces = np.append(max(thickness, 1 / 3) * np.arange(max(np.ceil(length / max(thickness, 1 / 3) - 1e-6), 1)), length)
    overlaps = np.diff((faces[:, None] - np.arange(length)).clip(0, 1), axis=0)
    means = overlaps / overlaps.sum(1, keepdims=True)
    return np.column_stack([np.interp(np.arange(length) + 0.5, (faces[1:] + faces[:-1]) / 2, one) for one in means.T])


def _pattern(settings: Settings, shape: tuple[int, ...]) -> tuple[Array, float]:
    """A pattern that is the same in each slice, and the size of the numbers that it was worked out from."""
    height, width = shape[2:]
    if settings.word == "offset":
        return np.ones(()), 1
    if settings.word == "beam-hardening":
        return -(1 - np.hypot(np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width))).clip(0), 2
    aspect = settings.spacing[1] / settings.spacing[2] if settings.spacing else 1
    key = "centre" if settings.word == "ring" else "through"
    centre = settings.numbers(key, ((height - 1) / 2, (width - 1) / 2), counts=(2,))
    y, x = (np.arange(height)[:, None] - centre[0]) * aspect, np.arange(width) - centre[1]
    size = abs(y).max() + abs(x).max() + 1
    side = settings.lengths("width", max(aspect, 1))[2]
    settings.need(side >= max(aspect, 1) or isclose(side, max(aspect, 1), rel_tol=1e-3), "width")
    if settings.word == "ring":
        radius = settings.lengths("radius", min(np.ptp(y), np.ptp(x)) / 4)[2]
        plane = (1 - abs(np.hypot(y, x) - radius) / side).clip(0)
        size += radius
    else:
        (count,) = settings.integers("count", range(1, 65), 1)
        angles = np.radians(settings.number("angle")) + np.arange(count) * np.pi / count
        lines = [(-1) ** k * (1 - abs(y * np.cos(a) - x * np.sin(a)) / side).clip(0) for k, a in enumerate(angles)]
        plane = np.sum(lines, 0).clip(-1, 1)
        size *= count * (1 + abs(angles).max())
    settings.need(plane.any(), "its line", "lies outside the image")
    return plane, size
