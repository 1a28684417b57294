"""A VNN-LIB property as boxes of inputs and comparisons of outputs. Any term that is not spelt out here is refused."""

import itertools
import re
from collections.abc import Iterator
from math import inf, prod
from typing import Any

import numpy as np

from star_check.maps import Array, Rejected, Start, gamma, points, require
from star_check.settings import NUMBER

Atom = tuple[str, int, int, float]  # `v[plus] - v[minus] <= limit` of the X or of the Y, where `v[-1]` is 0
OPERAND = re.compile(rf"([XY])_(0|[1-9][0-9]{{0,9}})|({NUMBER})")
DEEPEST, MOST_CLAUSES, MOST_ATOMS = 200, 100_000, 30_000_000
AS_TEXT = str.maketrans("[]", "()", "',")  # of a term, for a message
SCOPE = "the property is out of scope: "


def read_property(text: str, inputs: int, outputs: int) -> Iterator[tuple[Array, list[Atom]]]:
    """Each way to violate it, as a box `[2, inputs]` and rows on the outputs. Both are closed and rounded outwards."""
    asserted = []
    for command in _nested(text):
        if command[:1] == ["assert"] and len(command) == 2:
            asserted.append(command[1])
        else:
            require(command[::2] == ["declare-const", "Real"], f"{SCOPE}it has {str(command).translate(AS_TEXT)!a:.60}")
    for clause in _clauses(["and", *asserted]):
        box = np.tile([[-inf], [inf]], inputs)
        for letter, plus, minus, limit in clause:
            require(max(plus, minus) < (inputs if letter == "X" else outputs), SCOPE + "the model lacks a variable")
            if letter == "X" and minus < 0:
                box[1, plus] = min(box[1, plus], limit)
            elif letter == "X":
                require(plus < 0, SCOPE + "it compares two inputs")
                box[0, minus] = max(box[0, minus], -limit)
        if (box[0] <= box[1]).all():
            yield box, [atom for atom in clause if atom[0] == "Y"]


def _nested(text: str) -> list[Any]:
    """The commands of a text, with a list for each pair of brackets."""
    stack: list[list[Any]] = [[]]
    for token in re.findall(r"[()]|[^ \t\r\n()]+", re.sub(r";[^\r\n]*", "", text)):
        if token == "(":
            stack.append([])
            require(len(stack) <= DEEPEST, SCOPE + "it is nested too deeply")
        elif token == ")":
            require(len(stack) > 1, "the property closes a bracket that is not open")
            stack[-2].append(stack.pop())
        else:
            stack[-1].append(token)
    require(len(stack) == 1, "the property leaves a bracket open")
    return stack[0]


def _clauses(term: Any) -> list[list[Atom]]:
    """A term as a disjunction of conjunctions."""
    match term:
        case ["and" | "or" as word, *parts] if parts:
            each = [_clauses(part) for part in parts]
            count = prod(map(len, each)) if word == "and" else sum(map(len, each))
            atoms = count * sum(max(map(len, clauses)) for clauses in each) if word == "and" else 0
            require(count <= MOST_CLAUSES and atoms <= MOST_ATOMS, SCOPE + "it has too many clauses")
            if word == "or":
                return list(itertools.chain(*each))
            return [list(itertools.chain(*choice)) for choice in itertools.product(*each)]
        case ["<=" | "<" | ">=" | ">" | "=" as word, first, second]:
            left, right = _operand(first), _operand(second)
            letters = {left[0], right[0]} - {""}
            pairs = {"<": [(left, right)], ">": [(right, left)], "=": [(left, right), (right, left)]}[word[0]]
            if len(letters) == 1:
                return [[(min(letters), low[1], high[1], np.nextafter(high[2] - low[2], inf)) for low, high in pairs]]
    raise Rejected(f"{SCOPE}it has the term {str(term).translate(AS_TEXT)!a:.60}")


def _operand(term: Any) -> tuple[str, int, float]:
    """A variable's letter and number, or else no letter, -1 and a constant."""
    is_negated = isinstance(term, list) and len(term) == 2 and term[0] == "-"
    found = OPERAND.fullmatch(f"-{term[1]}" if is_negated else str(term))
    if not found or abs(float(found[3] or 0)) == inf:
        raise Rejected(f"{SCOPE}it has the term {str(term).translate(AS_TEXT)!a:.60}")
    return found[1] or "", int(found[2] or -1), float(found[3] or 0)


def enclose_box(shape: tuple[int, ...], low: Array, high: Array) -> Start:
    """A generator for each input whose range is wider than its rounding."""
    half = (high - low) / 2
    error = gamma(0) * (abs(low) + abs(high)) + 1e-300
    free = np.flatnonzero(half > error)
    moves = dict(zip(free.tolist(), points(free, half[free], shape), strict=True))
    return ((low + high) / 2).reshape(shape), 2 * error.reshape(shape), moves
