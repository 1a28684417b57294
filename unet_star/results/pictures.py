"""Slices as a PNG. The colours differ in lightness, and the organ has an outline, for colour-blind readers."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from unet_star.files.scans.subject import Subject
from unet_star.results.analysis import Result
from unet_star.verdict import Verdict

ORGAN = "#00c08b"
FLIP = "#e8290b"
UNKNOWN = "#ffd21f"
NOT_ASKED = "#4a4660"
_PANELS = 6
_COLUMNS = 3
_SIDE = 320  # pixels across a slice
_GAP = 10  # pixels around it
_LINE = 32  # the height of a line of text


def grey_range(subject: Subject) -> tuple[float, float]:
    """The values to show as black and white. A few bright voxels, such as metal, must not darken the rest."""
    image = subject.image[0]
    steps = subject.preprocessing
    ends = np.percentile(image.reshape(-1)[:: image.size // 2**20 * 2 + 1], [0.5, 99.8])
    low, high = ends.clip(*steps.clip) if steps.hounsfield and steps.clip else ends
    return float(low), float(high if high > low else low + 1)


def can_flip(verdicts: np.ndarray) -> np.ndarray:
    return (verdicts == Verdict.MISCLASSIFIED.value) | (verdicts == Verdict.UNSTABLE.value)


def slices_by_uncertainty(result: Result) -> list[int]:
    """All slice indices, sorted by most flips, then by most unknown voxels, then by most segmented voxels."""
    planes = zip(result.subject.inside(result.verdicts), result.subject.inside(result.reference), strict=True)
    weights = [tuple(map(np.count_nonzero, (can_flip(verdicts), verdicts, labels))) for verdicts, labels in planes]
    return sorted(range(len(weights)), key=weights.__getitem__, reverse=True)


def draw_slices(result: Result, path: Path) -> None:
    """Save a PNG of the slices with most flips. It uses Pillow, since matplotlib takes ten times as long as a narrow
    proof."""
    chosen = sorted(slices_by_uncertainty(result)[:_PANELS])
    greys = grey_range(result.subject)
    panels = [_panel(result, z, *greys) for z in chosen]
    columns = min(_COLUMNS, len(chosen))
    width, height = _SIDE + 2 * _GAP, panels[0].height + _LINE + _GAP
    sheet = Image.new("RGB", (columns * width, -(-len(chosen) // columns) * height + _LINE), "white")
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(15)
    for position, (z, panel) in enumerate(zip(chosen, panels, strict=True)):
        middle, top = position % columns * width + width // 2, position // columns * height
        unknown = np.count_nonzero((result.verdicts[z] == Verdict.UNKNOWN) & _asked(result, z))
        title = f"z = {z}: {np.count_nonzero(can_flip(result.verdicts[z])):,} can flip, {unknown:,} unknown"
        pen.text((middle, top + _LINE - 8), title, "black", font, "ms")
        sheet.paste(panel, (middle - panel.width // 2, top + _LINE))
    legend = {"organ": ORGAN, "can flip": FLIP, "unknown": UNKNOWN}
    legend |= {} if result.subject.asked is None else {"not asked": NOT_ASKED}
    step = min(100, sheet.width // len(legend))
    for position, (name, colour) in enumerate(legend.items()):
        left = (sheet.width - step * len(legend)) // 2 + step * position + 2
        base = sheet.height - _LINE // 2
        pen.rectangle((left, base - 11, left + 11, base), colour)
        pen.text((left + 14, base), name, "black", font, "ls")
    sheet.save(path, compress_level=3)


def _panel(result: Result, z: int, black: float, white: float) -> Image.Image:
    """Draw slice `z` with its verdicts in colour, in radiological orientation."""
    verdicts = result.verdicts[z]
    spacing = result.subject.spacing or (1, 1, 1)
    axes = result.subject.axes
    extent = np.multiply(verdicts.shape, spacing[1:])
    rows, columns = (
        (np.arange(pixels) * length // pixels)[:: -1 if axis in "SAR" else 1]
        for pixels, length, axis in zip(
            np.ceil(extent / extent.max() * _SIDE).astype(int), verdicts.shape, axes[1:3], strict=True
        )
    )
    shown = np.ix_(rows, columns)
    scan = result.subject.image[0, z] if result.aligned else np.full(verdicts.shape, black)
    grey = (scan[shown].astype(float) - black) / (white - black)
    labels = result.reference[z][shown]
    picture = np.repeat(255 * grey.clip(0, 1)[..., None], 3, 2)
    is_edge = np.zeros(labels.shape, bool)
    is_edge[1:] = labels[1:] != labels[:-1]
    is_edge[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    asked = _asked(result, z)[shown]
    is_unknown = (verdicts[shown] == Verdict.UNKNOWN) & asked
    is_flip = can_flip(verdicts[shown])
    # In a slice of more voxels than pixels, a flip must not fall between two of them.
    y, x = np.nonzero(can_flip(verdicts))
    is_flip[_nearest(rows, y), _nearest(columns, x)] = True
    layers = (
        ((labels > 0) & ~is_unknown, ORGAN, 0.35),
        (is_unknown, UNKNOWN, 0.7),
        (is_edge, ORGAN, 1),
        (~asked, NOT_ASKED, 0.7),
        (is_flip, FLIP, 1),
    )
    for where, colour, opacity in layers:
        picture[where] += opacity * (np.array(ImageColor.getrgb(colour)) - picture[where])
    return Image.fromarray(picture.round().astype(np.uint8))


def _asked(result: Result, z: int) -> np.ndarray:
    return np.ones(result.verdicts.shape[1:], bool) if result.subject.asked is None else result.subject.asked[z]


def _nearest(shown: np.ndarray, voxels: np.ndarray) -> np.ndarray:
    """Along one axis, the pixel that shows each voxel, or else one beside it."""
    order = shown.argsort()
    return order[np.searchsorted(shown, voxels, sorter=order).clip(max=len(shown) - 1)]
