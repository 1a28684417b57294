"""report.html: one file that needs no network. Everything that a user named is escaped by the templates."""

import base64
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from unet_star import printing
from unet_star.files.atomic import result_file
from unet_star.results import likely, next_steps, outlook, rows, signing, wording
from unet_star.results.cohort_protocol import words as cohort_words
from unet_star.results.migrations import EARLIER_RULES
from unet_star.results.pages import colours, record, spread, strengths, tables
from unet_star.results.pages.roles import role_of
from unet_star.revision import REVISION
from unet_star.study.limits import USUAL_TOLERANCE, Limits

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"wording": wording, "likely": likely, "next_steps": next_steps, "outlook": outlook}
_TEMPLATES.globals |= {"rows": rows, "signing": signing, "printing": printing}
_TEMPLATES.globals |= {"record": record, "strengths": strengths, "tables": tables, "EARLIER_RULES": EARLIER_RULES}
_TEMPLATES.globals |= {"cohort_words": cohort_words, "spread": spread, "Limits": Limits}
_TEMPLATES.globals["USUAL_TOLERANCE"] = USUAL_TOLERANCE
_TEMPLATES.filters["css_text"] = lambda text: "".join(f"\\{ord(letter):06x}" for letter in text)
_TEMPLATES.filters["link"] = lambda name: quote(os.fsencode(name))  # a name need not be UTF-8
_TEMPLATES.filters["sentence"] = lambda text: text[:1].upper() + text[1:]
_TEMPLATES.tests["outdated"] = lambda report: report["revision"] < REVISION


def write_page(folder: Path, report: Any, parent: Any = None, **content: object) -> Path:
    """Write the folder's report.html and return its path. `parent` is the report of the result that this one is a part
    of."""
    is_statistical = report["task"].startswith("assess")
    defaults = {
        "statistical": is_statistical,
        "colours": colours.of_marks(is_statistical),
        "units": strengths.units_of(report),
        "parent": parent,
        "links_back": bool(parent),
        "role": parent and role_of(folder.resolve().name, report, parent),
        "parts": {},
        "paged": (),
        "worst": None,
    }
    template = _TEMPLATES.get_template(f"{report['task'].removeprefix('assess-')}.html")
    html = template.render(defaults | content, report=report)
    with result_file(folder / "report.html") as staged:
        staged.write_text(html, encoding="utf-8", errors="replace")
    return folder / "report.html"


def embedded(png: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"
