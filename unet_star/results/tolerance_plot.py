"""The figure of a search for tolerance."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from unet_star.results.pictures import FLIP
from unet_star.results.reports import ToleranceReport

BOUND = "#0072b2"
_TITLES = ("Every strength tried", "Near the limit")


def draw_tolerance(report: ToleranceReport, path: Path) -> None:
    """Save a plot of the proved and the observed figure against strength: for the whole search, and near the answer."""
    ((kind, limit),) = report["limit"].items()
    quantity = "dice" if kind == "min_dice" else "fragility"
    probes: list[Any] = sorted(report["probes"], key=lambda probe: probe["strength"])
    found = [strength for strength in report["tolerance"].values() if strength is not None]
    near = [probe for probe in probes if found and probe["strength"] <= 2 * max(found) - report["search"][0]]
    views = [probes, near] if 1 < len(near) < len(probes) else [probes]
    figure = Figure((5.5 * len(views) + 1, 4.2), layout="constrained")
    for axes, shown, title in zip(figure.subplots(1, len(views), squeeze=False)[0], views, _TITLES, strict=False):
        proof = 0 if quantity == "dice" else 1
        for side, colour, label in (proof, BOUND, "proved bound"), (1 - proof, FLIP, "shown by real images"):
            points = [
                (probe["strength"], probe[quantity][side]) for probe in shown if side != proof or probe["analysed"]
            ]
            style = {"marker": "v" if side else "^", "markersize": 8, "linewidth": 1, "alpha": 0.85}
            axes.plot(*np.reshape(points, (-1, 2)).T, color=colour, label=label, **style)  # type: ignore[arg-type]
        axes.axhline(limit, color="black", linestyle="--", linewidth=1, label=f"limit {limit:g}")
        for (name, strength), colour in zip(report["tolerance"].items(), (BOUND, FLIP), strict=True):
            if strength is not None:
                axes.axvline(strength, color=colour, linestyle=":", label=f"{name} at {strength:g}")
        axes.set(
            xlabel="strength",
            ylabel="least Dice with the clean segmentation" if quantity == "dice" else quantity,
            title=title,
        )
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)
