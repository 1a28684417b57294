"""Many small input sets as one, so that a single search can handle them in batches."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from specs.vnnlib.atoms import Atoms
from specs.vnnlib.property import Property

MOST_INPUTS = 8  # the most inputs that may differ between clauses; with more, a hull is mostly empty space


def merged(claim: Property) -> Property | None:
    """An equivalent property with one case: a box around all clauses, whose own bounds become conditions.

    A side of an input that every clause bounds gets the loosest of those bounds, which all clauses imply.
    """
    clauses = len(claim.starts) - 1
    own = ~claim.conditions[claim.mentions]
    rows = claim.mentions[own]
    clause = np.repeat(np.arange(clauses), np.diff(claim.starts))[own]
    atoms = claim.atoms[rows]
    if len(np.unique(atoms.matrix.indices)) > MOST_INPUTS:
        return None
    simple = np.flatnonzero(np.diff(atoms.matrix.indptr) == 1)
    bounds, clause = atoms[simple], clause[simple]
    side = 2 * bounds.matrix.indices + (bounds.matrix.data > 0)
    value = bounds.limit
    sides = [np.flatnonzero(side == each) for each in np.unique(side)]
    loosest = [found[value[found].argmax()] for found in sides if len(np.unique(clause[found])) == clauses]
    hull = bounds[np.array(loosest, int)]

    conditions = claim.conditions.copy()
    conditions[rows] = True
    matrix = sparse.vstack([claim.atoms.matrix, hull.matrix], format="csr")
    limit = np.append(claim.atoms.limit, hull.limit)
    closed = np.zeros(len(loosest), bool)
    return replace(
        claim,
        atoms=Atoms(matrix, limit, np.append(claim.atoms.strict, closed), np.append(claim.atoms.faithful, closed)),
        common=np.append(claim.common, np.arange(len(conditions), matrix.shape[0])),
        conditions=np.append(conditions, closed),
    )
