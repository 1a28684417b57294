"""Comparisons of a final Softmax's outputs, restated on tensors that the engine can bound."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import helper, numpy_helper
from scipy import sparse

from onnx_ops import Model, Network, load_model
from onnx_ops.errors import UnsupportedError
from onnx_ops.layers import Softmax
from specs.vnnlib.atoms import Atoms
from unet_star import rounding
from unet_star.tasks.competition.queries.binding import copy_of, opset_of


def without_softmax(network: Network, atoms: Atoms, shapes: Sequence[Sequence[int]]) -> tuple[Network, Atoms, Atoms]:
    """For atoms over the model's outputs: the network to analyse, atoms over its outputs that are equivalent in real
    arithmetic, and the same eased by the Softmax's rounding. A network that keeps its head needs `with_ties` too.

    Outputs of one Softmax are in the order of their logits, so plain comparisons stay as they are, and a Softmax of two
    classes is a Sigmoid. Otherwise, with `e = exp(z - max z)` and `p = e / sum(e)`, the atom `a @ p <= c` is
    `(a - c) @ e <= 0`.
    """
    if not (head := network.head):
        return network, atoms, atoms
    entries = atoms.matrix.tocoo()
    count = len(atoms.limit)
    first, last = np.full(count, np.iinfo(np.int64).max), np.full(count, -1)
    np.minimum.at(first, entries.row, head.groups[entries.col])
    np.maximum.at(last, entries.row, head.groups[entries.col])
    soft = last >= 0
    where = f"node {head.name!r} ({head.kind})"
    width = np.diff(atoms.matrix.indptr)
    total = atoms.matrix.sum(axis=1)
    order = (width == 2) & (total == 0) & (atoms.limit == 0)
    if ((first == last) & (order if head.kind == "Softmax" else total == 0))[soft].all():
        return network, atoms, atoms
    # The probabilities add up to 1, and weighted by them, the depths to at most `log n`. Underflow is far below that.
    sizes = abs(atoms.matrix) @ sparse.diags_array(1.0 * (head.groups >= 0))
    classes = np.bincount(head.groups + 1)[1:].max()
    own, slope, shared = rounding.softmax_error(network.precision, classes, head.kind == "LogSoftmax")
    error = own + slope * np.log(classes) + shared
    with suppress(UnsupportedError):
        whole = network.model.function(network.threads, shapes, peel=False)
        # A Softmax's enclosure is looser than the restatement below, so it serves only where that cannot.
        if (first != last)[soft].any() or not any(isinstance(node.layer, Softmax) for node in whole.graph.nodes):
            return whole, atoms, replace(atoms, limit=atoms.limit + error * sizes.sum(axis=1))
    if (first != last)[soft].any():
        raise UnsupportedError(
            f"{where}: a comparison of its outputs with anything outside their group is not supported"
        )

    limit = atoms.limit
    if head.kind == "LogSoftmax":
        if not (order | (width == 1) & (abs(total) == 1))[soft].all():
            raise UnsupportedError(f"{where}: a bound on one output cannot be combined with sums of its outputs")
        limit = np.where(soft & ~order, total * np.exp(np.minimum(total * limit, 1)), limit)  # a probability is under e
    rows, members = np.flatnonzero(soft), np.flatnonzero(head.groups >= 0)
    groups = head.groups.max() + 1
    group = sparse.csr_array((np.ones(len(members)), (head.groups[members], members)), (groups, len(head.groups)))

    def restated(limit: np.ndarray) -> Atoms:
        shift = sparse.csr_array((limit[rows], (rows, last[rows])), shape=(count, groups))
        return replace(atoms, matrix=atoms.matrix - shift @ group, limit=np.where(soft, 0, limit))

    room = error * sizes.max(axis=1).toarray().ravel()
    return _unnormalised(network).function(network.threads, shapes), restated(limit), restated(limit + room)


def _unnormalised(network: Network) -> Model:
    """The model with `exp(z - max z)` for each final Softmax. Below zero, `exp` is `Elu + 1`."""
    proto = copy_of(network.model.proto)
    graph = proto.graph
    opset = opset_of(proto)
    ranks = {tap.name: tap.source.ndim for tap in network.taps}
    for node in [node for node in graph.node if node.op_type.endswith("Softmax") and node.input[0] in ranks]:
        (logits,), (out,) = node.input, node.output
        axis = next((given.i for given in node.attribute), 1 if opset < 13 else -1) % ranks[logits]
        axes = list(range(axis, ranks[logits])) if opset < 13 else [axis]
        constants = {f"{out}/one": np.ones((), network.precision), f"{out}/axes": np.array(axes, np.int64)}
        graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants.items())
        graph.node.remove(node)
        graph.node.extend([
            helper.make_node("ReduceMax", [logits], [f"{out}/max"], axes=axes)
            if opset < 18
            else helper.make_node("ReduceMax", [logits, f"{out}/axes"], [f"{out}/max"]),
            helper.make_node("Sub", [logits, f"{out}/max"], [f"{out}/shifted"]),
            helper.make_node("Elu", [f"{out}/shifted"], [f"{out}/elu"]),
            helper.make_node("Add", [f"{out}/elu", f"{out}/one"], [out]),
        ])  # fmt: skip
    proto.ir_version = max(proto.ir_version, 4)  # from which weights need not be listed as inputs
    return load_model(proto)
