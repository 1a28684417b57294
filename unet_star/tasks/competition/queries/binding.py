"""One ONNX model whose inputs and outputs are a property's variables, in order."""

from collections.abc import Mapping
from typing import Any

import onnx
from onnx import compose, helper, version_converter

from onnx_ops import Model, load_model
from specs.vnnlib import Property
from specs.vnnlib.variables import DeclaredNetwork
from unet_star.errors import InputError


def bind(models: Any, claim: Property) -> Model:
    """Load the one model whose inputs and outputs are the property's variables.

    `models` is one model, or a mapping from the names of a VNN-LIB 2.0 query's networks to models.
    """
    needed = [network.name for network in claim.networks if not network.equal_to]
    if not isinstance(models, Mapping):
        models = {needed[0] if needed else "": models}
    if not claim.networks:
        if len(models) != 1:
            raise InputError(f"a VNN-LIB 1.0 property is about one network, but {len(models)} are given")
        return load_model(*models.values())
    if missing := [name for name in needed if name not in models]:
        raise InputError(f"the query declares the network {missing[0]}; give --network {missing[0]}=MODEL")
    equals = {network.name: network.equal_to for network in claim.networks if network.equal_to}
    if surplus := [name for name in models if name not in needed and name not in equals]:
        raise InputError(f"the query needs no model for a network {surplus[0]!r}, only for {', '.join(needed)}")
    loaded = {name: load_model(model) for name, model in models.items()}
    for name in sorted(equals.keys() & loaded):  # the competition's harness names these too
        if loaded[name].proto != loaded[equals[name]].proto:
            raise InputError(f"the network {name} is declared equal to {equals[name]}, but their models differ")
    parts = {
        network.name: _as_declared(loaded[network.equal_to or network.name], network) for network in claim.networks
    }
    return load_model(_side_by_side(parts) if len(parts) > 1 else parts[needed[0]])


def with_inputs_as_outputs(model: Model) -> Model:
    """A copy of the model that also outputs its inputs, so that comparing inputs with outputs is a condition on
    outputs."""
    proto = copy_of(model.proto)
    for port in model.ports:
        proto.graph.node.append(helper.make_node("Identity", [port.name], [f"{port.name}/as output"]))
        proto.graph.output.add(name=f"{port.name}/as output")
    return load_model(proto)


def copy_of(proto: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(proto.SerializeToString())


def opset_of(proto: onnx.ModelProto) -> int:
    return next(opset.version for opset in proto.opset_import if opset.domain in ("", "ai.onnx"))


def _as_declared(model: Model, network: DeclaredNetwork) -> onnx.ModelProto:
    """The model with the declared hidden tensors among its outputs."""
    for role, count in (("input", len(model.ports)), ("output", len(model.outputs))):
        if (declared := sum(tensor.role == role for tensor in network.tensors)) != count:
            raise InputError(f"the network {network.name} declares {declared} {role}s, but its model has {count}")
    proto = copy_of(model.proto)
    made = {name for node in proto.graph.node for name in node.output}
    outputs = iter(model.proto.graph.output)
    del proto.graph.output[:]
    for tensor in network.tensors:
        if tensor.role == "output":
            proto.graph.output.append(next(outputs))
        elif tensor.role == "hidden":
            if tensor.node not in made:
                raise InputError(f"no node of the network {network.name} has the output {tensor.node!r}")
            proto.graph.node.append(helper.make_node("Identity", [tensor.node], [f"{tensor.node}/as {tensor.name}"]))
            proto.graph.output.add(name=f"{tensor.node}/as {tensor.name}")
    return proto


def _side_by_side(parts: Mapping[str, onnx.ModelProto]) -> onnx.ModelProto:
    opset = max(map(opset_of, parts.values()))
    whole = onnx.ModelProto(ir_version=max(part.ir_version for part in parts.values()))
    domains = {"": opset}
    for name, part in parts.items():
        try:
            part = part if opset_of(part) == opset else version_converter.convert_version(part, opset)
        except (RuntimeError, version_converter.ConvertError) as error:
            raise InputError(f"the network {name} cannot be brought to the others' opset {opset}: {error}") from None
        whole.graph.MergeFrom(compose.add_prefix(part, f"{name}/").graph)
        domains |= {used.domain: used.version for used in part.opset_import}
    whole.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in domains.items())
    return whole
