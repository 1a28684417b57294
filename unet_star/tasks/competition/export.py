"""An extended spec as plain ONNX and VNN-LIB."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy import sparse

from onnx_ops import Network, load_model
from specs.input_set import InputSet, Voxels
from specs.vnnlib import ExtendedSpec, read_spec
from unet_star.errors import InputError
from unet_star.files.atomic import result_folder

TIE = 2.0**-14  # a label that leads by less than this is partly counted as changed
MOST_DENSE = 2**24  # weights in a first layer that is one matrix
MOST_BYTES = 2**31 - 2**27  # of constants, within ONNX's 2 GB
_PRODUCT = "a gain, blur, bias field or ghost after another perturbation multiplies their parameters, which"


def export(model: Any, spec: Path | str, out: Path | str, *, force: bool = False) -> Path:
    """Write `model.onnx`, whose inputs are the spec's parameters in `[0, 1]`, and `property.vnnlib` to a folder."""
    with result_folder(out, force) as folder:
        if not isinstance(extended := read_spec(spec), ExtendedSpec):
            raise InputError(f"{spec} is plain VNN-LIB already; export takes a file that `unet-star spec` wrote")
        proto, text = exported(model, extended)
        (folder / "model.onnx").write_bytes(proto.SerializeToString())
        (folder / "property.vnnlib").write_text(text, encoding="utf-8")
    return Path(out)


def exported(model: Any, spec: ExtendedSpec) -> tuple[onnx.ModelProto, str]:
    if not spec.input_set.affine:
        cause = _PRODUCT if spec.input_set.is_local else "a geometric perturbation"
        raise InputError(f"{cause} can only be enclosed, not written as a layer, so it has no export")
    network = load_model(model, labels=spec.labels).segmenter(spec.image.shape)
    labels, _ = network.segment(spec.image)
    allowed, inputs = spec.allowed(labels), max(spec.input_set.parameters, 1)
    graph = _Builder(network.precision)
    _add_generators(graph, network, spec.input_set, inputs)
    scores, shape = _add_model(graph, network)
    labels = labels.reshape(1, 1, *shape[2:])
    regions = bool(network.labels and network.labels.regions)
    if spec.share:
        scores = _add_combinations(graph, scores, shape) if regions else scores
        output, violation = _add_count(graph, scores, labels), f"(<= Y_0 {labels.size - allowed - 1})"
        meaning = f"Y_0 counts the voxels that keep their label; {allowed} of {labels.size} may lose it."
    else:
        rivalries = (_region_rivalries if regions else _class_rivalries)(labels.ravel(), shape[1])
        output, violation = _add_flips(graph, scores, labels.ndim, *rivalries), "(>= Y_0 1.0)"
        meaning = "Each voxel that loses its label adds at least 1 to Y_0."

    declared = helper.make_tensor_value_info("parameters", graph.element, (1, inputs))
    whole = helper.make_graph(graph.nodes, "exported", [declared], [output], graph.constants)
    original = network.model.proto
    proto = helper.make_model(whole, opset_imports=original.opset_import, ir_version=max(original.ir_version, 4))
    lines = [
        f"; Each input is a parameter of the perturbation, from its low end to its high end. {meaning}",
        *(f"(declare-const X_{i} Real)" for i in range(inputs)),
        "(declare-const Y_0 Real)",
        *(f"(assert (>= X_{i} 0.0))\n(assert (<= X_{i} 1.0))" for i in range(inputs)),
        f"(assert {violation})\n",
    ]
    return proto, "\n".join(lines)


class _Builder:
    def __init__(self, precision: type[np.floating]) -> None:
        self.precision, self.element = precision, helper.np_dtype_to_tensor_dtype(np.dtype(precision))
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        """Append a node and name its output. Inputs that are not names become constants."""
        names = [value if isinstance(value, str) else self._constant(np.asarray(value)) for value in inputs]
        name = name or f"unet_star/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, [name], name=name, **attributes))
        return name

    def mix_channels(self, tensor: str, matrix: np.ndarray, bias: float, rank: int) -> str:
        ones = [1] * (rank - 2)
        layout = {"kernel_shape": ones, "strides": ones, "dilations": ones, "pads": [0, 0] * len(ones), "group": 1}
        return self.add(
            "Conv", tensor, matrix.reshape(*matrix.shape, *ones), np.full(len(matrix), bias), name="", **layout
        )

    def _constant(self, value: np.ndarray) -> str:
        value = value.astype(np.int64 if value.dtype.kind in "iu" else self.precision)
        self.constants.append(numpy_helper.from_array(value, f"unet_star/constant_{len(self.constants)}"))
        return self.constants[-1].name


def _generators(input_set: InputSet, inputs: int) -> tuple[np.ndarray, sparse.csr_array]:
    """The flat image is `offset + matrix @ parameters`."""
    ends = np.zeros(input_set.parameters), np.ones(input_set.parameters)
    size, columns = int(np.prod(input_set.shape)), []
    for term in input_set.enclose(*ends).terms:
        if isinstance(term, Voxels):
            columns.append(
                sparse.csc_array((2 * term.radius, term.index, np.arange(len(term.index) + 1)), (size, len(term.index)))
            )
        else:
            columns.append(sparse.csc_array(2 * term.dense(input_set.shape).reshape(-1, size).T))
    matrix = sparse.hstack(columns, format="csr") if columns else sparse.csr_array((size, inputs))
    return input_set.realise(ends[0]).ravel(), matrix


def _add_generators(graph: _Builder, network: Network, input_set: InputSet, inputs: int) -> None:
    """One matrix, which every tool reads, unless that is too large; then each voxel gathers its own parameters."""
    too_large = InputError(f"an image of shape {input_set.shape} with its generators does not fit ONNX's 2 GB")
    if 20 * (size := int(np.prod(input_set.shape))) > MOST_BYTES:
        raise too_large
    offset, matrix = _generators(input_set, inputs)
    positions = network.inputs.split(np.arange(size).reshape(input_set.shape))
    for name, position in zip(network.inputs.names, positions, strict=True):
        rows, shift = matrix[position.ravel()], offset[position.ravel()]
        if size * inputs <= MOST_DENSE:
            flat = graph.add("Gemm", "parameters", rows.toarray(), shift, transB=1)
        else:
            flat, width = shift[None], np.diff(rows.indptr)
            if size * (20 + 12 * width.max()) > MOST_BYTES:
                raise too_large
            for k in range(width.max()):
                entry = np.minimum(rows.indptr[:-1] + k, rows.nnz - 1)
                own = graph.add("Gather", "parameters", rows.indices[entry], axis=1)
                flat = graph.add("Add", graph.add("Mul", own, rows.data[entry][None] * (k < width)), flat)
        graph.add("Reshape", flat, position.shape, name=name)


def _add_model(graph: _Builder, network: Network) -> tuple[str, tuple[int, ...]]:
    """The model up to its class scores, and their name and shape `[1, classes, ...]`."""
    tap, original = network.taps[0], network.model.proto.graph
    needed, kept = {tap.name}, []
    for node in reversed(original.node):
        if needed.intersection(node.output):
            needed.update(filter(None, node.input))
            kept.append(node)
    graph.nodes += reversed(kept)
    graph.constants += (weight for weight in original.initializer if weight.name in needed)

    scores, shape = tap.name, tap.source.shape
    order = tap.read({tap.name: np.arange(tap.source.size)})
    if (np.diff(order.ravel()) != 1).any() or len(shape) < 4 or shape[:2] != (1, len(order)):
        scores, shape = graph.add("Gather", graph.add("Reshape", scores, [-1]), order[None]), (1, *order.shape)
    if len(order) == 1:
        scores, shape = graph.mix_channels(scores, np.array([[0.0], [1.0]]), 0.0, len(shape)), (1, 2, *shape[2:])
    return scores, shape


def _class_rivalries(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray]:
    """`[rivalry, channel]`, whose product with the scores is a lead, and `[rivalry, voxel]`: who must keep it."""
    own, rival = np.array([(a, b) for a in np.unique(labels) for b in range(classes) if a != b]).T
    _check_fits(len(own), labels.size, f"{classes} classes")
    return np.eye(classes)[own] - np.eye(classes)[rival], own[:, None] == labels


def _region_rivalries(labels: np.ndarray, regions: int) -> tuple[np.ndarray, np.ndarray]:
    """Likewise. A logit must stay above 0 inside its region, and below outside."""
    _check_fits(2 * regions, labels.size, f"{regions} regions")
    inside = np.array([labels >> region & 1 for region in range(regions)], bool)
    return np.vstack([np.eye(regions), -np.eye(regions)]), np.vstack([inside, ~inside])


def _check_fits(rivalries: int, voxels: int, subject: str) -> None:
    if 4 * rivalries * voxels > MOST_BYTES // 2:
        raise InputError(f"a check of {subject} at {voxels:,} voxels does not fit ONNX's 2 GB")


def _add_flips(graph: _Builder, scores: str, rank: int, leads: np.ndarray, voxels: np.ndarray) -> onnx.ValueInfoProto:
    """The sum over voxels and their rivalries of `relu(1 - lead / TIE)`.

    Each rivalry gets a channel and the last layer picks each voxel's own, since some tools read no Mul.
    """
    behind = graph.mix_channels(scores, (0 - leads) / TIE, 1.0, rank)
    flips = graph.add("Flatten", graph.add("Relu", behind), axis=1)
    total = graph.add("Gemm", flips, voxels.reshape(1, -1), [0.0], transB=1)
    return helper.make_tensor_value_info(total, graph.element, (1, 1))


def _add_combinations(graph: _Builder, logits: str, shape: tuple[int, ...]) -> str:
    """A score for each mask: the sum of its regions' logits. The largest is the mask of those that exceed 0."""
    regions = shape[1]
    members = np.arange(2**regions)[:, None] >> np.arange(regions) & 1
    return graph.mix_channels(logits, members.astype(float), 0.0, len(shape))


def _add_count(graph: _Builder, scores: str, labels: np.ndarray) -> onnx.ValueInfoProto:
    kept = graph.add("Equal", graph.add("ArgMax", scores, axis=1, keepdims=1), labels)
    total = graph.add("ReduceSum", graph.add("Cast", kept, to=onnx.TensorProto.INT64), keepdims=0)
    return helper.make_tensor_value_info(total, onnx.TensorProto.INT64, ())
