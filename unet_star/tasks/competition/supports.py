"""The answers to the `supports` command of VNN-LIB 2.0."""

from collections.abc import Callable


def _operators() -> list[str]:
    from onnx_ops.lowering.registry import OPERATORS

    return sorted(name for name in OPERATORS if "." not in name)


def _opsets() -> list[str]:
    from onnx import defs

    from onnx_ops.files import OLDEST_OPSET

    return [str(OLDEST_OPSET), str(defs.onnx_opset_version())]


CAPABILITIES: dict[str, str | Callable[[], list[str]]] = {
    "vnnlib-versions": "1.0 2.0",
    "onnx-opset-versions": _opsets,
    "onnx-element-types": "real float32 float64",
    "onnx-operators": _operators,
    "hidden-node-theories": "NH H",
    "multiple-input-output-theories": "SIO MIO",
    "multiple-network-theories": "SNET MENET MINET MNET",
    "multiple-node-comparison-theories": "SNC MNC",
    "arithmetic-complexity-theories": "BND OUTC LIN",
    "optimised-disjunctive-reasoning": "true",
    "serialise-assignments": "true",
}


def supports(capability: str) -> list[str]:
    answer = CAPABILITIES[capability]
    return answer.split() if isinstance(answer, str) else answer()
