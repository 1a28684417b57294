"""Comparisons within a final Softmax or LogSoftmax, read from its logits, with the ties that rounding makes.

Near the largest logit, rounding moves a difference by a small gap. Further than a depth below it, probabilities
underflow and log-probabilities lose ever more digits. So a clause can hold only if its rows do within their gaps, or
if one of them lies that deep below some class `k`. Each such row and class gives another clause.
"""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
from scipy import sparse

from onnx_ops.errors import UnsupportedError
from onnx_ops.labelling.outputs import Head
from specs.conditions import AnyOf
from specs.vnnlib.deadline import seconds_left
from unet_star import rounding

MOST_ROWS = 1_000_000  # of the further clauses

OutputRow = tuple[tuple[tuple[int, float], ...], float]  # weights by output, and a limit


def with_ties(stated: AnyOf, head: Head, precision: type[np.floating], sure: bool, deadline: float) -> AnyOf:
    """A condition on the logits that holds wherever onnxruntime's rounded Softmax outputs meet the `stated` one.

    If `sure`, only ties that are likely to happen are added, and no gaps. That is for finding witnesses.
    """
    matrix = stated.matrix
    limits = np.finfo(precision)
    classes = int(np.bincount(head.groups + 1)[1:].max())
    eps = float(limits.eps)
    logarithmic = head.kind == "LogSoftmax"
    floor = max(rounding.SOFTMAX_FLOOR * float(limits.tiny) * classes, math.ulp(0.0))
    depth = -math.log(floor) * (1.3 if sure else 1)  # past the denormals, both are zero
    own, slope, _ = rounding.softmax_error(precision, classes, logarithmic)
    sizes = abs(matrix) @ (head.groups >= 0)
    gaps = sizes * (own + slope * depth) * (not sure)
    near = AnyOf(matrix, stated.limit + gaps, stated.starts)
    if classes == 2 and not logarithmic:  # one of the two is the largest
        return near

    members = defaultdict(set)
    for output, group in enumerate(head.groups.tolist()):
        members[group].add(output)
    entries = list(zip(matrix.indices.tolist(), matrix.data.tolist(), strict=True))
    rows: list[OutputRow] = [
        (tuple(entries[a:b]), limit) for (a, b), limit in zip(pairwise(matrix.indptr), stated.limit, strict=True)
    ]
    # For a row that says `lesser <= greater`, those two.
    orders = {
        r: tuple(output for output, _ in sorted(weights, key=lambda entry: -entry[1]))
        for r, (weights, limit) in enumerate(rows)
        if sizes[r] and len(weights) == 2 and limit == 0
    }
    clauses = [range(a, b) for a, b in pairwise(stated.starts)]
    enough = defaultdict(set)
    for clause in clauses:
        if len(clause) == 1 and clause[0] in orders:
            enough[orders[clause[0]][0]].add(orders[clause[0]][1])

    further: dict[tuple[OutputRow, ...], None] = {}
    count = 0
    for clause in clauses:
        beaten = defaultdict(set)
        for lesser, greater in (orders[r] for r in clause if r in orders):
            beaten[greater].add(lesser)
        for r in filter(sizes.__getitem__, clause):
            seconds_left(deadline)
            tops = members[head.groups[rows[r][0][0][0]]]
            if r in orders:
                # With a top that the greater must reach, or that meets another clause, the near rows hold anyway.
                tops = tops - beaten[orders[r][1]] - enough[orders[r][0]] - set(orders[r])
            others = tuple(rows[s] for s in clause if s != r and (sure or not sizes[s])) if tops else ()
            if (count := count + len(tops) * (len(others) + 2)) > MOST_ROWS:
                raise UnsupportedError(f"node {head.name!r} ({head.kind}): its outputs can tie in too many ways")
            for top in sorted(tops):
                if logarithmic:
                    deep = _absorbed(rows[r], top, depth, *((0.0, eps / 16) if sure else (own, slope)))
                else:
                    deep = tuple((((output, 1.0), (top, -1.0)), -depth) for output in orders[r])
                further[*deep, *others] = None
    return _joined(near, list(further))


def _absorbed(row: OutputRow, top: int, depth: float, constant: float, share: float) -> tuple[OutputRow, ...]:
    """The two rows for a LogSoftmax tie: the row's outputs lie `depth` below the class `top`, and the row holds once
    each output is allowed an error of `constant` plus a `share` of its depth."""
    weights, limit = row
    size = sum(abs(weight) for _, weight in weights)
    height = (*((output, abs(weight)) for output, weight in weights), (top, -size))
    eased = (*weights, *((output, share * weight) for output, weight in height))
    return (height, -depth * size), (eased, limit + constant * size)


def _joined(condition: AnyOf, clauses: list[tuple[OutputRow, ...]]) -> AnyOf:
    if not (rows := [row for clause in clauses for row in clause]):
        return condition
    entries = np.array([(r, *entry) for r, (weights, _) in enumerate(rows) for entry in weights])
    matrix = sparse.csr_array(
        (entries[:, 2], tuple(entries[:, :2].T.astype(int))), (len(rows), condition.matrix.shape[1])
    )
    return AnyOf(
        sparse.vstack([condition.matrix, matrix], format="csr"),
        np.append(condition.limit, [limit for _, limit in rows]),
        np.append(condition.starts, condition.starts[-1] + np.cumsum([len(clause) for clause in clauses])),
    )
