"""report.html: one file that needs no network. Everything that a user named is escaped by the templates."""

import base64
from pathlib import Path

import jinja2

from unet_star.files.atomic import result_file
from unet_star.files.results import likely, next_steps, pictures, rows, signing, wording
from unet_star.files.results.wording import Report

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.globals |= {"wording": wording, "likely": likely, "next_steps": next_steps, "rows": rows, "signing": signing}
_PROVED = {"organ": pictures.ORGAN, "flip": pictures.FLIP, "unknown": pictures.UNKNOWN}
_LIKELY = {"organ": "#9aa7b5", "flip": "#d414e8", "rare": "#f5b8fb", "unknown": "#6d5bf0"}  # none is a proof's


def write_page(folder: Path, report: Report, **content: object) -> Path:
    """Fill the template of the report's task."""
    statistical = report["task"].startswith("assess")
    content |= {"statistical": statistical, "colours": _LIKELY if statistical else _PROVED}
    html = _TEMPLATES.get_template(f"{report['task']}.html").render(report=report, **content)
    with result_file(folder / "report.html") as staged:
        staged.write_text(html, encoding="utf-8", errors="replace")
    return folder / "report.html"


def embedded(png: Path) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.read_bytes()).decode()}"
