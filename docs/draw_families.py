"""Write the table and the picture of docs/perturbations.md from the registry of families."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from specs import perturb
from specs.distribution import Distribution
from specs.families import FAMILIES
from specs.families.registry import Family
from unet_star.tasks.demo.phantom import phantom

PAGE = Path(__file__).with_name("perturbations.md")
SIDE, COLUMNS, WINDOW = 128, 4, (-200, 350)


def table() -> str:
    lines = ["| Text | The image becomes | A usual strength |", "|---|---|---|"]
    for one in FAMILIES.values():
        cells = f"`{one.usage}`", one.meaning + " *`assess` only.*" * bool(one.unprovable), one.usual
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def with_table(page: str) -> str:
    return re.sub(r"(?<=draw_families\.py -->\n\n)(\|.*\n)*", lambda _: table() + "\n", page)


def member(family: Family, image: np.ndarray) -> np.ndarray:
    """The high end of a few parameters, and a random choice of many."""
    text, (y, x) = f"{family.word} {family.example}", np.indices(image.shape[2:])
    if family.unprovable:
        return Distribution(image, [text]).draw(0, 0).image
    measured = 150 * np.sin(x / 4) * np.exp(-((y - 70) ** 2 + (x - 50) ** 2) / 900)
    if family.word == "slice-thickness":  # shown from the side
        return perturb(image.swapaxes(1, 2), [text], (1.5, 1.5, 1.5)).realise(np.ones(1)).swapaxes(1, 2)
    images = perturb(image, [text], read_field=lambda name: measured)
    count = images.parameters
    return images.realise(np.ones(count) if count < 10 else np.random.default_rng(0).random(count))


def picture(path: Path) -> None:
    grey = phantom(np.random.default_rng(0), SIDE)[0][None, SIDE // 2, None]
    image = grey * (1000 / 255) - 200
    panels = {"clean": image} | {word: member(family, image) for word, family in FAMILIES.items()}
    rows = -(-len(panels) // COLUMNS)
    figure = Figure((1.8 * COLUMNS, 2 * rows), layout="constrained")
    for number, (word, panel) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, COLUMNS, number, title=word)
        axes.imshow(panel[0, 0], "gray", vmin=WINDOW[0], vmax=WINDOW[1], origin="lower", interpolation="nearest")
        axes.set_axis_off()
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    PAGE.write_text(with_table(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    picture(PAGE.with_name("families.png"))
