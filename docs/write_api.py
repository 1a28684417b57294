"""Write docs/api.md from the docstrings of the public names: `python docs/write_api.py`."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_type_hints, is_typeddict

import griffe

import unet_star

PAGE = Path(__file__).with_name("api.md")

# Examples run in this order, and some use the files that an earlier one wrote.
SECTIONS = {
    "Segmentations": ["demo", "analyze", "assess", "tolerance", "protocol", "cohort", "dry_run", "inspect"],
    "Result folders": ["report", "witness", "replay", "recheck"],
    "Classifiers": ["certify"],
    "VNN-LIB and VNN-COMP": ["spec", "verify", "export", "generate", "bench", "compare", "supports"],
    "Stars": ["TensorStar", "reach"],
    "Settings": ["Options", "Preprocessing", "Deployment", "Sampling"],
    "Results": ["Result", "Verdict", "Assessment", "Verification", "Plan", "Description", "InputError"],
    "Reports": ["AnalysisReport", "AssessmentReport", "ToleranceReport", "ProtocolReport", "CohortReport"]
    + ["CohortProtocolReport", "CertificationReport"],
}
# The methods and properties that are for users. The others serve the engine.
MEMBERS = {
    "TensorStar": ["of", "generators", "radius", "ranges", "contains"],
    "Preprocessing": ["read", "stated"],
    "Deployment": ["stated"],
    "Result": ["read", "strengths", "main_witness"],
    "Assessment": ["read", "flip_rate"],
}
INTRODUCTION = """# Python API

<!-- Written by docs/write_api.py from the docstrings. -->

Each [command](manual.md) is a function of the same name in `unet_star`. The package is typed, so an editor or mypy
knows every parameter and every key of a report. A report is a plain dict with the contents of `report.json`.
[A notebook](../examples/first_steps.ipynb) goes through the main functions.

The examples run from top to bottom in an empty folder, as `python -m doctest api.md` runs them. Most use the folder
that [`demo`](#demo) writes, and these imports:

```pycon
>>> import json
>>> from pathlib import Path
>>> import numpy as np
>>> import unet_star

```"""


def page() -> str:
    contents = [
        [title, ", ".join(f"[`{name}`](#{name.lower()})" for name in names)] for title, names in SECTIONS.items()
    ]
    blocks = [INTRODUCTION, _table(["Section", "Names"], contents)]
    for title, names in SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            blocks += [f"### {name}", *_entry(name)]
    blocks += [
        "## Other types",
        "The names above return or hold these types, which `unet_star` does not export.",
    ]
    for module, kinds in itertools.groupby(_other_types(), lambda kind: kind.__module__):
        blocks.append(_code(f"# {module}\n" + "\n\n".join(map(_declaration, kinds))))
    return "\n\n".join(blocks) + "\n"


def sections_of(thing: Any) -> dict[str, Any]:
    """A docstring's sections by their kind: text, parameters, attributes and examples."""
    return {
        section.kind.value: section.value for section in griffe.Docstring(thing.__doc__).parse("google", warnings=False)
    }


def _entry(name: str) -> Iterator[str]:
    thing = getattr(unet_star, name)
    sections = sections_of(thing)
    yield sections["text"]
    if inspect.isfunction(thing) or is_typeddict(thing) or dataclasses.is_dataclass(thing):
        yield _code(_declaration(thing))
    for kind, heading in ("parameters", "Parameter"), ("attributes", "Field"):
        if kind in sections:
            yield _table([heading, "Meaning"], [[f"`{one.name}`", one.description] for one in sections[kind]])
    if name in MEMBERS:
        yield _table(["Method or property", "Meaning"], [_member(thing, member) for member in MEMBERS[name]])
    for kind, text in sections["examples"]:
        # Without the blank line, doctest would take the closing fence for output.
        yield text if kind is griffe.DocstringSectionKind.text else _code(f"{text}\n", "pycon")


def _declaration(thing: Any) -> str:
    """A function's signature, or a class's fields with their comments, as they stand in the source."""
    source = textwrap.dedent(inspect.getsource(thing))
    lines = source.splitlines()
    (node,) = ast.parse(source).body
    assert isinstance(node, ast.FunctionDef | ast.ClassDef)
    if isinstance(node, ast.FunctionDef):
        return "\n".join(lines[node.lineno - 1 : node.body[0].lineno - 1]).removesuffix(":")
    is_exported = thing.__name__ in unet_star.__all__ and getattr(unet_star, thing.__name__) is thing
    shown = [
        one for one in node.body if isinstance(one, ast.AnnAssign) or (isinstance(one, ast.Expr) and not is_exported)
    ]
    return "\n".join(
        [lines[node.lineno - 1], *(line for one in shown for line in lines[one.lineno - 1 : one.end_lineno])]
    )


def _member(owner: type, name: str) -> list[str]:
    member = getattr(owner, name)
    if isinstance(member, property):
        return [f"`{name}`", inspect.cleandoc(member.__doc__ or "")]
    parameters = [one.replace(annotation=one.empty) for one in inspect.signature(member).parameters.values()]
    listed = ", ".join(str(one) for one in parameters if one.name != "self")
    return [f"`{name}({listed})`", inspect.cleandoc(member.__doc__)]


def _other_types() -> list[type]:
    """The records that the functions return or pass to callbacks, and those inside the reports."""
    exported = [getattr(unet_star, name) for name in unet_star.__all__]
    pending = [one for one in exported if inspect.isfunction(one) or is_typeddict(one)]
    found = []
    while pending:
        for kind in _mentioned(pending.pop()):
            if kind not in found and kind not in exported:
                found.append(kind)
                pending.append(kind)
    return sorted(found, key=lambda kind: (kind.__module__, kind.__name__))


def _mentioned(thing: Any) -> Iterator[type]:
    """The TypedDicts and dataclasses among the annotations of a function or a class, and among a class's bases."""
    pending = list(get_type_hints(thing).values())
    if inspect.isclass(thing):
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(thing))).body  # a TypedDict does not keep its bases
        assert isinstance(node, ast.ClassDef)
        pending += [getattr(inspect.getmodule(thing), ast.unparse(base)) for base in node.bases]
    while pending:
        hint = pending.pop()
        if is_typeddict(hint) or (inspect.isclass(hint) and dataclasses.is_dataclass(hint)):
            yield hint
        pending += hint if isinstance(hint, list) else get_args(hint)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(' '.join(cell.split()) for cell in row)} |" for row in [headings, *rows]]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines)


def _code(text: str, language: str = "python") -> str:
    return f"```{language}\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
