"""report.html: one file that needs no network. Everything that a user named is escaped by the templates."""

import base64
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from unet_star import printing
from unet_star.files.atomic import result_file
from unet_star.results import likely, next_steps, outlook, pictures, rows, signing, wording
from unet_star.results.pages.table import table_of
from unet_star.study.limits import Limits

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"wording": wording, "likely": likely, "next_steps": next_steps, "outlook": outlook}
_TEMPLATES.globals |= {"rows": rows, "signing": signing, "table_of": table_of, "printing": printing, "Limits": Limits}
_TEMPLATES.filters["link"] = lambda name: quote(os.fsencode(name))  # a name need not be UTF-8
_SHARED = {"other": "#ffffff", "unasked": pictures.NOT_ASKED}
_PROVED = {"flip": pictures.FLIP, "gained": "#1e9bff", "unknown": pictures.UNKNOWN}
_LIKELY = {"flip": "#d414e8", "gained": "#19e6e6", "rare": "#f5b8fb", "unknown": "#6d5bf0"}  # none is a proof's
_CLASSES = {
    False: (pictures.ORGAN, "#b98cff", "#a9cf38", "#d9a679"),
    True: ("#9aa7b5", "#c9b48a", "#8fb59b", "#5f7f9e"),
}


def write_page(folder: Path, report: Any, parent: Any = None, **content: object) -> Path:
    """Fill the template of the report's task. `parent` is the report of the page one folder up, if it links here."""
    statistical = report["task"].startswith("assess")
    organs = {f"organ{place}": colour for place, colour in enumerate(_CLASSES[statistical])}
    row = next((row for row in (parent or {}).get("rows", ()) if row.get("folder") == folder.resolve().name), None)
    content |= {"statistical": statistical, "colours": _SHARED | organs | (_LIKELY if statistical else _PROVED)}
    content |= {"parent": parent, "row": row if parent and parent["task"].endswith("cohort") else None}
    html = _TEMPLATES.get_template(f"{report['task'].removeprefix('assess-')}.html").render(report=report, **content)
    with result_file(folder / "report.html") as staged:
        staged.write_text(html, encoding="utf-8", errors="replace")
    return folder / "report.html"


def embedded(png: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"
