"""PNG figures. The colours differ in lightness, and the organ has an outline, for colour-blind readers."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from unet_star.files.results.result import Report, Result
from unet_star.files.scans.subject import Subject
from unet_star.search.outcomes import Verdict

ORGAN, FLIP, UNKNOWN, BOUND = "#00c08b", "#e8290b", "#ffd21f", "#0072b2"
_PANELS, _COLUMNS = 6, 3
_TITLES = ("Every strength tried", "Near the limit")


def grey_range(subject: Subject) -> tuple[float, float]:
    """The values to show as black and white. A few bright voxels, such as metal, must not darken the rest."""
    image, steps = subject.image[0], subject.preprocessing
    ends = np.percentile(image.reshape(-1)[:: image.size // 2**20 * 2 + 1], [0.5, 99.8])
    low, high = ends.clip(*steps.clip) if steps.hounsfield and steps.clip else ends
    return float(low), float(high if high > low else low + 1)


def can_flip(verdicts: np.ndarray) -> np.ndarray:
    return (verdicts == Verdict.MISCLASSIFIED.value) | (verdicts == Verdict.UNSTABLE.value)


def slices_by_doubt(result: Result) -> list[int]:
    """Every z, from the one with most flips; then by its unknown voxels, and by how much organ it shows."""
    planes = zip(result.verdicts, result.reference, strict=True)
    weights = [tuple(map(np.count_nonzero, (can_flip(verdicts), verdicts, labels))) for verdicts, labels in planes]
    return sorted(range(len(weights)), key=weights.__getitem__, reverse=True)


def draw_slices(result: Result, path: Path) -> None:
    chosen = sorted(slices_by_doubt(result)[:_PANELS])
    columns = min(_COLUMNS, len(chosen))
    rows = -(-len(chosen) // columns)
    figure = Figure((max(3.4 * columns, 4.6), 3.6 * rows + 0.4))
    figure.subplots_adjust(0.01, 0.45 / figure.get_figheight(), 0.99, 1 - 0.3 / figure.get_figheight(), 0.03, 0.1)
    black, white = grey_range(result.subject)
    for position, z in enumerate(chosen):
        axes = figure.add_subplot(rows, columns, position + 1)
        scan = result.subject.image[0, z] if result.aligned else np.full(result.verdicts[z].shape, black)
        axes.imshow(scan, cmap="gray", vmin=black, vmax=white, interpolation="nearest")
        _draw_verdicts(axes, result.reference[z], result.verdicts[z])
        unknown = np.count_nonzero(result.verdicts[z] == Verdict.UNKNOWN)
        flips = np.count_nonzero(can_flip(result.verdicts[z]))
        axes.set_title(f"z = {z}: {flips:,} can flip, {unknown:,} unknown", fontsize=10, y=1)
        _orient(axes, result)
    legend = {"organ": ORGAN, "can flip": FLIP, "unknown": UNKNOWN}
    handles = [Patch(color=colour, label=name) for name, colour in legend.items()]
    figure.legend(handles=handles, loc="lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=100)


def _draw_verdicts(axes: Axes, labels: np.ndarray, verdicts: np.ndarray) -> None:
    tints = np.zeros((*labels.shape, 4))
    tints[labels > 0] = to_rgba(ORGAN, 0.35)
    tints[verdicts == Verdict.UNKNOWN] = to_rgba(UNKNOWN, 0.7)
    axes.imshow(tints, interpolation="nearest")
    axes.imshow(can_flip(verdicts)[..., None] * np.array(to_rgba(FLIP)), interpolation="nearest", zorder=3)  # topmost
    edges = [[(x - 0.5, y + 0.5), (x + 0.5, y + 0.5)] for y, x in np.argwhere(labels[1:] != labels[:-1])]
    edges += [[(x + 0.5, y - 0.5), (x + 0.5, y + 0.5)] for y, x in np.argwhere(labels[:, 1:] != labels[:, :-1])]
    axes.add_collection(LineCollection(edges, colors=ORGAN, linewidths=1), autolim=False)


def _orient(axes: Axes, result: Result) -> None:
    """Show a scan's slice as radiologists do."""
    axes.set_axis_off()
    if spacing := result.subject.spacing:
        axes.set_aspect(spacing[1] / spacing[2])
    if result.subject.axes[1] in "SAR":
        axes.invert_yaxis()
    if result.subject.axes[2] in "SAR":
        axes.invert_xaxis()


def draw_tolerance(report: Report, path: Path) -> None:
    """Both bounds against strength: the whole search, and the strengths near the answer."""
    ((kind, limit),) = report["limit"].items()
    quantity = "dice" if kind == "min_dice" else "fragility"
    probes = sorted(report["probes"], key=lambda probe: probe["strength"])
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
        axes.set(xlabel="strength", ylabel="Dice" if quantity == "dice" else quantity, title=title)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)
