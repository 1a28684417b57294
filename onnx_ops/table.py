"""The manual's operator table. `python -m onnx_ops.table docs/models.md` brings it up to date."""

import re
import sys
from pathlib import Path

from onnx_ops.building.registry import OPERATORS, Operator

HEADER = "| Operator | Attributes | How it is handled |\n|---|---|---|\n"


def operator_table() -> str:
    """The Markdown table of all supported operators, from the registry."""
    names: dict[Operator, list[str]] = {}
    for name, operator in sorted(OPERATORS.items(), key=lambda entry: ("." in entry[0], entry[0])):
        names.setdefault(operator, []).append(name)
    rows = [
        (", ".join(kinds), ", ".join(f"`{name}`" for name in operator.attributes), operator.function.__doc__ or "")
        for operator, kinds in names.items()
    ]
    return HEADER + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_current_table(page: str) -> str:
    """The Markdown page with its operator table replaced by the current one."""
    return re.sub(re.escape(HEADER) + r"(\|.*\n)*", operator_table(), page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_current_table(path.read_text(encoding="utf-8")), encoding="utf-8")
