from pathlib import Path

from onnx_ops.table import operator_table


def test_the_manual_lists_the_registered_operators():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    assert operator_table() + "\n" in page, "run: python -m onnx_ops.table docs/models.md"
