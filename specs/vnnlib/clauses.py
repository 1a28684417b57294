"""Disjunctive normal form over numbered atoms, within limits."""

import math
from itertools import chain, product

import numpy as np

MOST_CLAUSES = 500_000
MOST_MENTIONS = 30_000_000  # the most occurrences of atoms, over all clauses

Clause = tuple[range, ...]  # all of these atoms hold
Formula = list[Clause]  # one of these clauses holds


class TooLarge(Exception):
    """The assertions multiply out to too many clauses or comparisons. The message names the limit."""


def check_size(clauses: int, mentions: int = 0) -> None:
    if clauses > MOST_CLAUSES:
        raise TooLarge(f"the assertions multiply out to more than the limit of {MOST_CLAUSES:,} disjuncts")
    if mentions > MOST_MENTIONS:
        raise TooLarge(f"the assertions multiply out to more than the limit of {MOST_MENTIONS:,} comparisons")


class Conjunction:
    """Formulas that all hold. Those without alternatives are kept once, not once in each clause of the product."""

    def __init__(self) -> None:
        self.common: list[range] = []
        self.choices: list[Formula] = []
        self._clauses = 1

    def add(self, formula: Formula) -> None:
        if len(formula) == 1:
            self.common += formula[0]
        else:
            self.choices.append(formula)
            self._clauses *= len(formula)
            check_size(self._clauses)

    def alternatives(self, beside: Clause = ()) -> Formula:
        """Multiply the choices out into clauses, each of which also holds the atoms `beside`."""
        if not self._clauses:
            return []
        if len(self.choices) == 1 and not beside:
            return self.choices[0]
        factors = [[beside], *self.choices]
        check_size(0, math.ceil(self._clauses * sum(sum(map(len, factor)) / len(factor) for factor in factors)))
        return [tuple(chain.from_iterable(parts)) for parts in product(*factors)]

    def formula(self) -> Formula:
        return self.alternatives(tuple(self.common))


def flatten(formula: Formula) -> tuple[np.ndarray, np.ndarray]:
    """The atoms of all clauses in a row, and where each clause starts, with the end as a last entry."""
    runs = list(chain.from_iterable(formula))
    first, lengths = np.array([run.start for run in runs], np.int64), np.array([len(run) for run in runs], np.int64)
    check_size(len(formula), lengths.sum())
    ends = np.append(0, np.cumsum(lengths))
    return spans(first, lengths), ends[np.cumsum([0, *map(len, formula)])]


def spans(first: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(first[i], first[i] + lengths[i])` over all `i`."""
    return np.arange(lengths.sum()) + np.repeat(first - np.cumsum(lengths) + lengths, lengths)
