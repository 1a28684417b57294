"""An extended spec as plain ONNX and VNN-LIB."""

import math
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import helper
from scipy import sparse

from onnx_ops import Network, load_model
from specs.input_set import InputSet, Voxels
from specs.vnnlib import ExtendedSpec, read_spec
from unet_star.errors import InputError
from unet_star.files.atomic import result_folder
from unet_star.tasks.competition.planar import LAYOUTS, OPSET, leading_scaling
from unet_star.tasks.competition.writer import Writer

TIE = 2.0**-14  # a label that leads by less than this is partly counted as changed
MOST_DENSE = 2**24  # weights in a first layer that is one matrix
MOST_BYTES = 2**31 - 2**27  # of constants, within ONNX's 2 GB
_PRODUCT = "a gain, blur, bias field or ghost after another perturbation multiplies their parameters, which"


Planar = bool | Literal["channels", "slices"]  # where depth goes; `True` is the channels


def export(model: Any, spec: Path | str, out: Path | str, *, planar: Planar = False, force: bool = False) -> Path:
    """Turn an extended spec into plain ONNX and VNN-LIB, which any verifier reads. Returns the folder's path.

    Args:
        model: As for `spec`.
        spec: A file that `spec` wrote.
        out: The folder for `property.vnnlib` and `model.onnx`, whose inputs are the spec's parameters in `[0, 1]`.
        planar: Write a model with only 2D convolutions and no ArgMax. Depth goes into the `"channels"`, which `True`
            also means, or into the `"slices"`.
        force: Replace an earlier export in `out`.

    Examples:
        With the file from the example of `spec`:

        >>> folder = unet_star.export("demo/model.onnx", "cupping.vnnlib", "plain")
        >>> "(declare-const X_0 Real)" in (folder / "property.vnnlib").read_text()
        True
    """
    with result_folder(out, force) as folder:
        if not isinstance(extended := read_spec(spec), ExtendedSpec):
            raise InputError(f"{spec} is plain VNN-LIB already; export takes a file that `unet-star spec` wrote")
        proto, text = exported(model, extended, planar)
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        (folder / "property.vnnlib").write_text(text, encoding="utf-8")
    return Path(out)


def exported(model: Any, spec: ExtendedSpec, planar: Planar = False) -> tuple[onnx.ModelProto, str]:
    if not spec.input_set.affine:
        cause = _PRODUCT if spec.input_set.is_local else "a geometric perturbation"
        raise InputError(f"{cause} can only be enclosed, not written as a layer, so it has no export")
    network = load_model(model, labels=spec.labels).segmenter(spec.image.shape)
    labels, _ = network.segment(spec.image)
    allowed = spec.allowed(labels)
    inputs = max(spec.input_set.parameters, 1)
    graph, scores, shape = _planar_model(network, spec, planar) if planar else _whole_model(network, spec)
    regions = bool(network.labels and network.labels.regions)
    if spec.share and not planar:
        scores = _add_combinations(graph, scores, shape) if regions else scores
        output = _add_count(graph, scores, labels.reshape(1, 1, *shape[2:]))
        violation = f"(<= Y_0 {labels.size - allowed - 1})"
        meaning = f"Y_0 counts the voxels that keep their label; {allowed} of {labels.size} may lose it."
    else:
        rivalries = (_region_rivalries if regions else _class_rivalries)(labels.ravel(), shape[1])
        output = _add_flips(graph, scores, shape[2:], *rivalries, is_capped=allowed > 0)
        violation = f"(>= Y_0 {allowed + 1:.1f})"
        meaning = f"Each voxel that loses its label adds {'' if allowed else 'at least '}1 to Y_0."

    if sum(len(constant.raw_data) for constant in graph.constants) > MOST_BYTES:
        raise InputError("the exported model does not fit ONNX's 2 GB")
    declared = helper.make_tensor_value_info("parameters", graph.element, (1, inputs))
    whole = helper.make_graph(graph.nodes, "exported", [declared], [output], graph.constants)
    original = network.model.proto
    opsets = [helper.make_opsetid("", OPSET)] if planar else original.opset_import
    proto = helper.make_model(whole, opset_imports=opsets, ir_version=7 if planar else max(original.ir_version, 4))
    lines = [
        f"; Each input is a parameter of the perturbation, from its low end to its high end. {meaning}",
        *(f"(declare-const X_{i} Real)" for i in range(inputs)),
        "(declare-const Y_0 Real)",
        *(f"(assert (>= X_{i} 0.0))\n(assert (<= X_{i} 1.0))" for i in range(inputs)),
        f"(assert {violation})\n",
    ]
    return proto, "\n".join(lines)


def _whole_model(network: Network, spec: ExtendedSpec) -> tuple[Writer, str, tuple[int, ...]]:
    """The generators and the model's own nodes, with the name and the shape `[1, classes, ...]` of its scores."""
    graph = Writer(network.precision)
    offset, matrix = _generators(spec.input_set)
    positions = network.inputs.split(np.arange(len(offset)).reshape(spec.image.shape))
    for name, position in zip(network.inputs.names, positions, strict=True):
        _add_generators(graph, offset, matrix, position, name)
    return graph, *_add_model(graph, network)


def _planar_model(network: Network, spec: ExtendedSpec, planar: Planar) -> tuple[Writer, str, tuple[int, ...]]:
    """The generators and the model in 2D operators, with the name and shape of its scores. The generators do any input
    scaling."""
    if (layout := "channels" if planar is True else str(planar)) not in LAYOUTS:
        raise InputError(f"planar must be {' or '.join(LAYOUTS)}, not {planar!r}")
    graph = LAYOUTS[layout](network.precision)
    offset, matrix = _generators(spec.input_set)
    scale, shift, first = leading_scaling(network.graph)
    matrix = sparse.csr_array(sparse.diags_array(scale.ravel()) @ matrix)
    position = graph.laid_out(np.arange(len(offset)).reshape(spec.image.shape))
    image = _add_generators(graph, scale.ravel() * offset + shift.ravel(), matrix, position)
    return graph, graph.add_graph(network.graph, image, first), (1, *network.graph.shape(network.graph.output))


def _generators(input_set: InputSet) -> tuple[np.ndarray, sparse.csr_array]:
    """The input set as `(offset, matrix)`, such that the flattened image is `offset + matrix @ parameters`."""
    if 20 * (size := int(np.prod(input_set.shape))) > MOST_BYTES:
        raise InputError(f"an image of shape {input_set.shape} with its generators does not fit ONNX's 2 GB")
    ends = np.zeros(input_set.parameters), np.ones(input_set.parameters)
    columns = []
    for term in input_set.enclose(*ends).terms:
        if isinstance(term, Voxels):
            columns.append(
                sparse.csc_array((2 * term.radius, term.index, np.arange(len(term.index) + 1)), (size, len(term.index)))
            )
        else:
            columns.append(sparse.csc_array(2 * term.dense(input_set.shape).reshape(-1, size).T))
    matrix = sparse.hstack(columns, format="csr") if columns else sparse.csr_array((size, 1))
    return input_set.realise(ends[0]).ravel(), matrix


def _add_generators(
    graph: Writer, offset: np.ndarray, matrix: sparse.csr_array, position: np.ndarray, name: str = ""
) -> str:
    """Add nodes that compute the image's entries at the flat `position` from the parameters, and return their tensor's
    name.

    It is one matrix, which every tool reads, unless that is too large; then each voxel gathers its own parameters.
    """
    rows = matrix[position.ravel()]
    shift = offset[position.ravel()]
    if math.prod(matrix.shape) <= MOST_DENSE:
        flat = graph.add("Gemm", "parameters", rows.toarray(), shift, transB=1)
    else:
        flat = shift[None]
        width = np.diff(rows.indptr)
        if len(offset) * (20 + 12 * width.max()) > MOST_BYTES:
            raise InputError(f"an image of {len(offset):,} values with its generators does not fit ONNX's 2 GB")
        for k in range(width.max()):
            entry = np.minimum(rows.indptr[:-1] + k, rows.nnz - 1)
            own = graph.add("Gather", "parameters", rows.indices[entry], axis=1)
            flat = graph.add("Add", graph.add("Mul", own, rows.data[entry][None] * (k < width)), flat)
    # Some tools run many inputs at once, which a batch of -1 allows.
    return graph.add("Reshape", flat, (-1, *position.shape[1:]), name=name)


def _add_model(graph: Writer, network: Network) -> tuple[str, tuple[int, ...]]:
    """Add the model's nodes up to its class scores, and return the scores' name and shape `[1, classes, ...]`."""
    tap = network.taps[0]
    original = network.model.proto.graph
    needed = {tap.name}
    kept = []
    for node in reversed(original.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            kept.append(node)
    graph.nodes += reversed(kept)
    graph.constants += (weight for weight in original.initializer if weight.name in needed)

    scores = tap.name
    shape = tap.source.shape
    order = tap.read({tap.name: np.arange(tap.source.size)})
    if (np.diff(order.ravel()) != 1).any() or len(shape) < 4 or shape[:2] != (1, len(order)):
        scores = graph.add("Gather", graph.add("Reshape", scores, [-1]), order[None])
        shape = (1, *order.shape)
    if len(order) == 1:
        scores = graph.mix_channels(scores, np.array([[0.0], [1.0]]), 0.0, shape[2:])
        shape = (1, 2, *shape[2:])
    return scores, shape


def _class_rivalries(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of a label and a rival class, the `[pair, channel]` weights that give the label's lead over the
    rival, and the `[pair, voxel]` mask of the voxels that have that label."""
    own, rival = np.array([(a, b) for a in np.unique(labels) for b in range(classes) if a != b]).T
    _check_fits(len(own), labels.size, f"{classes} classes")
    return np.eye(classes)[own] - np.eye(classes)[rival], own[:, None] == labels


def _region_rivalries(labels: np.ndarray, regions: int) -> tuple[np.ndarray, np.ndarray]:
    """For each region and sign, the `[condition, channel]` weights that give its lead, and the `[condition, voxel]`
    mask of the voxels that must keep it. A logit must stay above 0 inside its region, and below 0 outside."""
    _check_fits(2 * regions, labels.size, f"{regions} regions")
    inside = np.array([labels >> region & 1 for region in range(regions)], bool)
    return np.vstack([np.eye(regions), -np.eye(regions)]), np.vstack([inside, ~inside])


def _check_fits(rivalries: int, voxels: int, subject: str) -> None:
    if 4 * rivalries * voxels > MOST_BYTES // 2:
        raise InputError(f"a check of {subject} at {voxels:,} voxels does not fit ONNX's 2 GB")


def _add_flips(
    graph: Writer, scores: str, shape: tuple[int, ...], leads: np.ndarray, voxels: np.ndarray, is_capped: bool
) -> onnx.ValueInfoProto:
    """Add an output that sums `relu(1 - lead / TIE)` over voxels and their rivals; if capped, a voxel adds at most 1.

    Each rivalry gets a channel and the last layer picks each voxel's own, since some tools read no Mul.
    """
    flips = graph.add("Relu", graph.mix_channels(scores, (0 - leads) / TIE, 1.0, shape))
    if is_capped:  # `min(s, 1)` is `relu(1 - relu(1 - s))`, for the sum `s` of each label's rivalries
        rivalries, label = np.unique(voxels, axis=1, return_inverse=True)
        kept = graph.add("Relu", graph.mix_channels(flips, 0.0 - rivalries.T, 1.0, shape))
        flips = graph.add("Relu", graph.mix_channels(kept, 0 - np.eye(rivalries.shape[1]), 1.0, shape))
        voxels = np.arange(rivalries.shape[1])[:, None] == label.ravel()
    return helper.make_tensor_value_info(graph.total(flips, voxels.reshape(-1, *shape)), graph.element, (1, 1))


def _add_combinations(graph: Writer, logits: str, shape: tuple[int, ...]) -> str:
    """Add a score for each combination of regions: the sum of their logits. The largest is that of the regions above
    0."""
    regions = shape[1]
    members = np.arange(2**regions)[:, None] >> np.arange(regions) & 1
    return graph.mix_channels(logits, members.astype(float), 0.0, shape[2:])


def _add_count(graph: Writer, scores: str, labels: np.ndarray) -> onnx.ValueInfoProto:
    kept = graph.add("Equal", graph.add("ArgMax", scores, axis=1, keepdims=1), labels)
    total = graph.add("ReduceSum", graph.add("Cast", kept, to=onnx.TensorProto.INT64), keepdims=0)
    return helper.make_tensor_value_info(total, onnx.TensorProto.INT64, ())
