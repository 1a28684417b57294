"""The answers to the `supports` command of VNN-LIB 2.0."""

from collections.abc import Callable
from contextlib import suppress


def _operators() -> list[str]:
    from onnx_ops.building.registry import OPERATORS

    alone = (name for name, operator in OPERATORS.items() if operator.stands_alone and "." not in name)
    return sorted({"Constant", "ConstantOfShape", *alone})  # those two are always folded


def _opsets() -> list[str]:
    """The oldest and newest supported ONNX opsets. The newest is found by trial, since onnxruntime tells it only by
    refusing."""
    from onnx import defs, parser

    from onnx_ops import ModelError
    from onnx_ops.proto.files import OLDEST_OPSET
    from onnx_ops.proto.runtime import Session

    model = '<ir_version: 8, opset_import: ["": {}]> probe (float[1] x) => (float[1] y) {{ y = Identity(x) }}'
    for newest in range(defs.onnx_opset_version(), OLDEST_OPSET, -1):
        with suppress(ModelError):
            Session(parser.parse_model(model.format(newest)), [])
            break
    return [str(OLDEST_OPSET), str(newest)]


CAPABILITIES: dict[str, str | Callable[[], list[str]]] = {
    "vnnlib-versions": "1.0 2.0",
    "onnx-opset-versions": _opsets,
    "onnx-element-types": "real",  # the standard keeps float types for analyses that are sound in floats
    "onnx-operators": _operators,
    "hidden-node-theories": "NH H",
    "multiple-input-output-theories": "SIO MIO",
    "multiple-network-theories": "SNET MENET MINET MNET",
    "multiple-node-comparison-theories": "SNC MNC",
    "arithmetic-complexity-theories": "BND OUTC LIN",
    "optimised-disjunctive-reasoning": "false",  # disjunctions are multiplied out
    "serialise-assignments": "true",
}


def supports(capability: str) -> list[str]:
    """List what this verifier supports of one capability, as the `supports` command of VNN-LIB 2.0 does.

    Args:
        capability: The standard's name without its dashes in front, such as `"onnx-operators"`.

    Examples:
        >>> unet_star.supports("vnnlib-versions")
        ['1.0', '2.0']
    """
    answer = CAPABILITIES[capability]
    return answer.split() if isinstance(answer, str) else answer()
