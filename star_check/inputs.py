"""The set of inputs, from the texts of perturbations or from a VNN-LIB property."""

import itertools
import re
from collections.abc import Iterator
from math import inf, prod
from typing import Any

import numpy as np

from star_check.maps import Array, Rejected, Window, along, gamma, matrix_of, points

Start = tuple[Array, Array, dict[int, Window]]  # the centre of a box, its error, and a generator for each parameter
Atom = tuple[str, int, int, float]  # `v[plus] - v[minus] <= limit` of the X or of the Y, where `v[-1]` is 0
SETTING = re.compile(r"""\s(\w+)\s*=\s*(?:"([^"]+)"|'([^']+)'|(\S.*?))(?=\s+\w+\s*=|\s*$)""", re.DOTALL)


class Members:
    """Each lies within `error` of `base + generators @ parameters`, with each parameter in `[0, 1]`."""

    def __init__(self, image: Array, texts: list[str], spacing: list[float] | None, fields: list[Array]) -> None:
        self.clean, self.base, self.spacing = image.astype(float), image.astype(float), np.array(spacing or [1.0] * 3)
        self.generators, self.error, self.fields, self.files = list[Window](), 0.0, fields, dict[str, int]()
        self.is_touched, self.steps = np.zeros(image.shape, bool), len(texts)
        for text in texts:
            word, self.settings = text.split()[0], {key: "".join(value) for key, *value in SETTING.findall(text)}
            (channel, z, _, _), slices = np.ix_(*map(range, image.shape)), self.numbers("slices", 0, inf)
            self.where = np.isin(channel, self.numbers("channel", channel)) & (slices[0] <= z) & (z <= slices[-1])
            self._voxels(word) if word in ("darkening", "patch", "noise") else self._fields(word)

    def numbers(self, key: str, *default: Any) -> Array:
        return np.array(self.settings[key].replace("mm", "").split(",") if key in self.settings else default, float)

    def lengths(self, key: str, default: float = np.nan) -> Array:
        """In voxels along z, y and x."""
        in_mm = ["mm" in part for part in self.settings.get(key, "").split(",")]
        return self.numbers(key, default) / np.where(in_mm, self.spacing, 1)

    def whole(self, key: str, default: float = np.nan) -> Array:
        return np.maximum(np.floor(self.lengths(key, default) + 0.5), self.lengths(key, default) > 0).astype(int)

    def _voxels(self, word: str) -> None:
        chosen, (eps,) = np.broadcast_to(self.where, self.base.shape), self.numbers("eps", 0)
        low, span = -eps, np.full(chosen.shape, 2 * eps)
        if word == "darkening":
            chosen, low, span = chosen & (self.clean > self.numbers("threshold")), 0, eps * self.clean
        elif word == "patch":
            corner, (low,) = np.array([0, 0, *self.numbers("corner")][-4:], int), self.numbers("low")
            chosen = chosen & (Window(np.ones((len(chosen), *self.whole("size"))), corner).dense(chosen.shape) > 0)
            span += self.numbers("high") - low
        if word != "noise":
            self.base[chosen] = 0
            self.generators = [Window(one.values * ~chosen[one.box], one.origin) for one in self.generators]
        self.base[chosen] += low
        self.generators += points(np.flatnonzero(chosen & (span != 0)), span[chosen & (span != 0)], chosen.shape)
        self.error += gamma(0) * (abs(low) + abs(span[chosen]).max(initial=0) + abs(self.base).max())
        self.is_touched |= chosen & ((span != 0) | (self.base != self.clean))

    def _fields(self, word: str) -> None:
        (strength,), shape = self.numbers("strength", np.nan), self.base.shape
        (low,), (high,) = self.numbers("low", -strength), self.numbers("high", strength)
        most, key = max(abs(low), abs(high)), "about" if word == "gain" else "zero"
        if word in ("gain", "blur", "bias-field", "ghosting"):
            zero = self.clean.min((1, 2, 3), keepdims=True) if self.settings.get(key) == "min" else self.numbers(key, 0)
            patterns = list(self._responses(word, self.base - zero))
            size = abs(self.base).max() + abs(zero).max() + sum(abs(one.values).max() for one in self.generators)
            size *= 4 + 8 * np.nansum(self.lengths("sigma"))
            # What the filter makes of earlier parameters is a product of two, which only the error can hold.
            earlier = (each for one in self.generators for each in self._responses(word, one.dense(shape)))
            products = sum(abs(self.where * one).max() for one in earlier)
            self.error += 1.01 * most * (products + 2 * len(patterns) * self.error)
            self.is_touched |= self.where & (most * sum(map(abs, self._responses(word, 1.0 * self.is_touched))) != 0)
        else:
            *patterns, size = self._pattern(word)
        for pattern in (np.broadcast_to(self.where * one, shape) for one in patterns):
            self.base += low * pattern
            self.generators.append(Window((high - low) * pattern))
            self.error += gamma(0) * (2 * most * size + abs(self.base).max())
            self.is_touched |= most * pattern != 0

    def _responses(self, word: str, image: Array) -> Iterator[Array]:
        if word == "blur":
            blurred = Window(image)
            for axis, sigma in enumerate(self.lengths("sigma"), 1):
                taps, length = np.arange(-int(4 * sigma + 0.5), int(4 * sigma + 0.5) + 1), image.shape[axis]
                bell = np.exp(-0.5 * (taps / max(sigma, 1e-15)) ** 2)
                step = along(axis, matrix_of(np.arange(length)[:, None] + taps, bell / bell.sum(), length))
                blurred = step.apply(step.weight, blurred)
            yield blurred.values - image
        elif word == "ghosting":
            axis = "zyx".index(self.settings.get("axis", "y"))
            yield np.roll(image, self.whole("shift", image.shape[1 + axis] // 2)[axis], 1 + axis)
        else:
            places = [one for one in np.ix_(*(np.linspace(-1, 1, n) for n in image.shape[1:])) if one.size > 1]
            for degree in range(1, int(self.numbers("order", 1)[0]) + 1) if word == "bias-field" else [0]:
                yield from (prod(one, start=image) for one in itertools.combinations_with_replacement(places, degree))

    def _pattern(self, word: str) -> tuple[Any, Any]:
        """With the size of the numbers that it is rounded against."""
        (height, width), aspect = self.base.shape[2:], self.spacing[1] / self.spacing[2]
        centre = self.numbers("centre" if word == "ring" else "through", (height - 1) / 2, (width - 1) / 2)
        y, x = (np.arange(height)[:, None] - centre[0]) * aspect, np.arange(width) - centre[1]
        side, size = self.lengths("width", max(aspect, 1))[2], abs(y).max() + abs(x).max() + 1
        if word == "offset":
            return np.ones(()), 1
        if word == "beam-hardening":
            return -(1 - np.hypot(np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width))).clip(0), 2
        if word == "ring":
            radius = self.lengths("radius", min(np.ptp(y), np.ptp(x)) / 4)[2]
            return (1 - abs(np.hypot(y, x) - radius) / side).clip(0), size + radius
        if word == "streak":
            (count,) = self.numbers("count", 1)
            angles = np.radians(self.numbers("angle", 0)) + np.arange(count) * np.pi / count
            lines = [(-1) ** k * (1 - abs(y * np.cos(a) - x * np.sin(a)) / side).clip(0) for k, a in enumerate(angles)]
            return np.sum(lines, 0).clip(-1, 1), size * count * (1 + abs(angles).max())
        if word != "field":
            raise Rejected(f"the perturbation {word} is out of scope: it is not linear")
        field = self.fields[self.files.setdefault(self.settings["file"], len(self.files))].astype(float)
        return field.reshape((1, 1, 1, 1, *field.shape)[-4:]), abs(field).max()

    def enclose(self, low: Array, high: Array) -> Start:
        centre, size, moves = self.base.copy(), abs(self.base), {}
        for name, (one, first, last) in enumerate(zip(self.generators, low, high, strict=True)):
            centre[one.box] += (first + last) / 2 * one.values
            size[one.box] += abs(one.values) * (abs(first) + abs(last))
            moves[name] = Window((last - first) / 2 * one.values, one.origin)
        return centre, self.error + gamma(sum(g.values.size > 1 for g in self.generators) + self.steps) * size, moves


def enclose_box(shape: tuple[int, ...], low: Array, high: Array) -> Start:
    half, error = (high - low) / 2, gamma(0) * (abs(low) + abs(high)) + 1e-300
    free = np.flatnonzero(half > error)
    moves = dict(zip(free.tolist(), points(free, half[free], shape), strict=True))
    return ((low + high) / 2).reshape(shape), 2 * error.reshape(shape), moves


def read_property(text: str, inputs: int, outputs: int) -> Iterator[tuple[Array, list[Atom]]]:
    """Each way to violate it, as a box `[2, inputs]` and rows on the outputs. Both are closed and rounded outwards."""
    stack: list[list[Any]] = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r";[^\r\n]*", "", text)):
        stack.append([]) if token == "(" else stack[-1 - (token == ")")].append(stack.pop() if token == ")" else token)
    (commands,) = stack
    asserted = [one[1] if one[0] == "assert" and len(one) == 2 else one for one in commands]
    for clause in _clauses("and", *(one for one in asserted if one[0] != "declare-const")):
        box = np.tile([[inf], [inf]], inputs)  # the negated lower ends, and the upper ends
        for letter, plus, minus, limit in clause:
            if max(plus, minus) >= (inputs if letter == "X" else outputs) or (letter == "X" and min(plus, minus) >= 0):
                raise Rejected("the property is out of scope: it compares two inputs, or names what the model lacks")
            if letter == "X":
                np.minimum.at(box, (int(plus >= 0), max(plus, minus)), limit)
        if (-box[0] <= box[1]).all():
            yield box * [[-1], [1]], [atom for atom in clause if atom[0] == "Y"]


def _clauses(word: str, *parts: Any) -> list[list[Atom]]:
    if word in ("and", "or"):
        each = [_clauses(*part) for part in parts]
        if word == "and" and prod(map(len, each)) > 100_000:
            raise Rejected("the property is out of scope: it has over 100,000 clauses")
        return [*itertools.chain(*each)] if word == "or" else [[*itertools.chain(*c)] for c in itertools.product(*each)]
    sides = ["-" + str(part[1]) if part[:1] == ["-"] and len(part) == 2 else str(part) for part in parts]
    found = [one for side in sides if (one := re.fullmatch(r"([XY])_(\d+)|([-+]?[\d.]+(?:[eE][-+]?\d+)?)", side))]
    letters = {one[1] for one in found if one[1]}
    if word not in ("<=", "<", ">=", ">", "=") or not len(found) == len(sides) == 2 or len(letters) != 1:
        raise Rejected(f"the property is out of scope: it has the term ({word} {' '.join(sides)[:60]})")
    left, right = ((int(one[2] or -1), float(one[3] or 0)) for one in found)
    ways = [(left, right)] * (word[0] != ">") + [(right, left)] * (word[0] != "<")
    return [[(min(letters), small[0], large[0], np.nextafter(large[1] - small[1], inf)) for small, large in ways]]
