"""Families that add one multiple of a fixed pattern."""

import math

import numpy as np

from specs.families.registry import CleanImage, family
from specs.phrase import LARGEST, Phrase
from specs.steps import ArtefactStep, FieldStep

MOST_STREAKS = 64
_NONE_ALLOWED = "Quality control allows no visible one; ±5 HU, the limit on uniformity, is our choice."


@family("offset low=A high=B", example="low=0 high=60", usual="±5 HU: the tolerance on the CT number of water [1]")
def offset(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t`: a drift of the calibration."""
    return _field_step(phrase, clean, np.ones((1, 1, 1, 1)))


@family(
    "beam-hardening low=A high=B [slices=F,L]",
    example="low=0 high=120",
    usual="0 to 5 HU: the tolerance between a water phantom's centre and its edge [1]",
)
def beam_hardening(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image − t·g` for a cone `g` that is 1 at each slice's centre and 0 on its inscribed ellipse: cupping."""
    height, width = clean.image.shape[2:]
    radius = np.hypot(np.linspace(-1, 1, height)[:, None], np.linspace(-1, 1, width))
    return _field_step(phrase, clean, -np.maximum(0, 1 - radius)[None, None])


@family(
    "ring low=A high=B [radius=R] [width=W] [centre=Y,X] [slices=F,L]",
    example="low=0 high=100 width=1.5",
    usual=_NONE_ALLOWED,
)
def ring(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t·max(0, 1 − abs(r − R)/W)` at the distance `r` from the centre: a faulty detector element."""
    y, x = _plane(phrase, clean, "centre")
    inscribed = min(np.ptp(y), np.ptp(x)) / 2
    radius = phrase.lengths("radius", clean.spacing)[2] if "radius" in phrase.settings else inscribed / 2
    return _line_step(phrase, clean, _ridge(np.hypot(y, x) - radius, _width(phrase, clean)))


@family(
    "streak low=A high=B [angle=D] [count=N] [width=W] [through=Y,X] [slices=F,L]",
    example="low=0 high=100 angle=20 count=4 width=1.5 through=45,64",
    usual=_NONE_ALLOWED,
)
def streak(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t·max(0, 1 − d/W)` at the distance `d` from a line: metal, or too few photons.

    `N` lines form a star, bright and dark in turn.
    """
    y, x = _plane(phrase, clean, "through")
    width = _width(phrase, clean)
    first = math.radians(phrase.number("angle")) if "angle" in phrase.settings else 0.0
    count = phrase.count("count", MOST_STREAKS)
    angles = first + np.arange(count) * math.pi / count
    lines = (_ridge(y * math.cos(angle) - x * math.sin(angle), width) for angle in angles)
    return _line_step(phrase, clean, np.clip(sum((-1) ** k * line for k, line in enumerate(lines)), -1, 1))


@family("field file=F low=A high=B", example="file=measured.npy low=0 high=1", usual="What you measured")
def field(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t·F`: an artefact [of your own](#your-own-artefact)."""
    name = phrase.settings["file"]
    shape = clean.image.shape
    if not clean.read_field:
        raise phrase.error(f"{name} cannot be read here")
    array = clean.read_field(name)
    if array.dtype.kind not in "buif":
        raise phrase.error(f"{name} holds {array.dtype}, not real numbers")
    own = (*(1,) * 4, *array.shape)[-4:]
    if array.size != math.prod(own) or any(n not in (1, length) for n, length in zip(own, shape, strict=True)):
        wanted = shape if len(clean.image) > 1 else shape[1:]
        raise phrase.error(f"{name} has shape {array.shape}, which does not broadcast to the image's {wanted}")
    if not -LARGEST <= float(array.min()) <= float(array.max()) <= LARGEST:
        place = tuple(np.argwhere(~(np.abs(array, dtype=np.float64) <= LARGEST))[0].tolist())
        raise phrase.error(f"{name} holds NaN, infinity or a value above {LARGEST:g}, first at {place}")
    return _field_step(phrase, clean, array.reshape(own))


def _plane(phrase: Phrase, clean: CleanImage, key: str) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's offsets `[y, 1]` and `[x]` from the point in setting `key`, in units of a voxel's x side.

    The point is the slice's centre by default.
    """
    height, width = clean.image.shape[2:]
    y, x = phrase.numbers(key, 2) if key in phrase.settings else ((height - 1) / 2, (width - 1) / 2)
    return (np.arange(height)[:, None] - y) * _aspect(clean), np.arange(width) - x


def _aspect(clean: CleanImage) -> float:
    return clean.spacing[1] / clean.spacing[2] if clean.spacing else 1.0


def _width(phrase: Phrase, clean: CleanImage) -> float:
    """A line's `width=` at half its height, in voxels: by default the least that cannot pass between voxels."""
    least = max(_aspect(clean), 1.0)
    width = phrase.lengths("width", clean.spacing)[2] if "width" in phrase.settings else least
    if width < least and not math.isclose(width, least, rel_tol=1e-3):
        side = f"{max(clean.spacing[1:]):g}mm" if clean.spacing else "1"
        raise phrase.error(f"width={phrase.settings['width']} would pass between voxels; give at least width={side}")
    return width


def _ridge(distance: np.ndarray, width: float) -> np.ndarray:
    return np.maximum(0, 1 - np.abs(distance) / width)


def _line_step(phrase: Phrase, clean: CleanImage, plane: np.ndarray) -> ArtefactStep:
    if not plane.any():
        raise phrase.error("it lies outside the image, whose slices are {} x {} voxels".format(*plane.shape))
    return _field_step(phrase, clean, plane[None, None])


def _field_step(phrase: Phrase, clean: CleanImage, pattern: np.ndarray) -> ArtefactStep:
    """The step that adds a multiple of `pattern`, which broadcasts to the image, in the chosen channels and slices."""
    shape = clean.image.shape
    channels = clean.channels(phrase)
    if channels != slice(0, shape[0]):
        pattern = pattern * (np.arange(shape[0]) == channels.start)[:, None, None, None]
    z, y, x = (slice(0, length) for length in shape[1:])
    if "slices" in phrase.settings:
        slices = phrase.integers("slices", 1, 2)
        first, last = slices[0], slices[-1]
        if first > last:
            raise phrase.error(f"slices={first},{last} has its first slice after its last")
        if first < 0 or last >= shape[1]:
            raise phrase.error(f"slices={first},{last} reaches outside the volume, whose slices are 0 to {z.stop - 1}")
        z = slice(first, last + 1)
    step = FieldStep(shape, (z, y, x), pattern, *phrase.interval())
    # Checkpoints name a set by its window, so beam hardening keeps whole slices.
    return step if phrase.word == "beam-hardening" else step.trimmed()
