"""A VNN-LIB 1.0 property whose comparisons are of one variable with a number, or of two outputs."""

import itertools
import re
from collections.abc import Iterator
from math import inf, prod
from typing import Any

import numpy as np
from numpy import ndarray as Array

from star_check import Rejected
from star_check.maps import Window, gamma, points

Atom = tuple[str, int, int, float]  # `v[plus] - v[minus] <= limit` of the X or the Y, where `v[-1]` is 0
MOST_CLAUSES = 100_000


def read_property(text: str, inputs: int, outputs: int) -> list[tuple[Array, list[Atom]]]:
    """Each way to violate it, as a box `[2, inputs]` and rows on the outputs. Both are closed and rounded outwards."""
    stack: list[list[Any]] = [[]]
    for token in re.findall(r"[()]|[^\s()]+", re.sub(r";.*", "", text)):
        if token == "(":
            stack.append([])
        else:
            term = stack.pop() if token == ")" else token
            stack[-1].append(term)
    (commands,), clauses = stack, []
    if others := [command[0] for command in commands if command[0] not in ("assert", "declare-const")]:
        raise Rejected(f"the property is out of scope: it has the command {others[0]}")
    for clause in _clauses(["and", *(term for word, *terms in commands if word == "assert" for term in terms)]):
        box = np.tile([[-inf], [inf]], inputs)
        for letter, plus, minus, limit in clause:
            if max(plus, minus) >= (inputs if letter == "X" else outputs) or (letter == "X" and min(plus, minus) >= 0):
                raise Rejected("the property is out of scope: it compares two inputs, or names what the model lacks")
            if letter == "X" and plus >= 0:
                box[1, plus] = min(box[1, plus], limit)
            elif letter == "X":
                box[0, minus] = max(box[0, minus], -limit)
        clauses += [(box, [atom for atom in clause if atom[0] == "Y"])] * bool((box[0] <= box[1]).all())
    return clauses


def _clauses(term: list[Any]) -> Iterator[list[Atom]]:
    word, *parts = term
    if word in ("and", "or"):
        each = [list(_clauses(part)) for part in parts]
        if (prod if word == "and" else sum)(map(len, each)) > MOST_CLAUSES:  # type: ignore[operator]
            raise Rejected(f"the property is out of scope: it has over {MOST_CLAUSES:,} clauses")
        yield from (
            itertools.chain(*each) if word == "or" else ([*itertools.chain(*c)] for c in itertools.product(*each))
        )
        return
    sides = ["-" + p[1] if p[:1] == ["-"] and len(p) == 2 and isinstance(p[1], str) else str(p) for p in parts]
    found = [re.fullmatch(r"([XY])_(\d+)|([-+]?[\d.]+(?:[eE][-+]?\d+)?)", side) for side in sides]
    letters = {one[1] for one in found if one and one[1]}
    if word not in ("<=", "<", ">=", ">", "=") or len(found) != 2 or not all(found) or len(letters) != 1:
        raise Rejected(f"the property is out of scope: it has the term ({word} {' '.join(sides)[:60]})")
    left, right = ((int(one[2] or -1), float(one[3] or 0)) for one in found if one)
    ways = [(left, right)] * (word[0] != ">") + [(right, left)] * (word[0] != "<")
    yield [(min(letters), small[0], large[0], np.nextafter(large[1] - small[1], inf)) for small, large in ways]


def enclose(shape: tuple[int, ...], low: Array, high: Array) -> tuple[Array, Array, dict[int, Window]]:
    """The centre of a box of inputs, its error, and a generator for each input that is not fixed."""
    half, error = (high - low) / 2, gamma(0) * (abs(low) + abs(high))
    free = np.flatnonzero(half > error + 1e-300)
    moves = dict(zip(free.tolist(), points(free, half[free], shape), strict=True))
    return ((low + high) / 2).reshape(shape), (2 * error + 2e-300).reshape(shape), moves
