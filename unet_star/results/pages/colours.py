"""The viewer's colours. An assessment uses none of a proof's, and no structure looks like a mark or like another."""

from itertools import product

import numpy as np
from PIL import Image, ImageColor

from unet_star.results import pictures

_SHARED = {"other": "#ffffff", "unasked": pictures.NOT_ASKED}
_PROVED = {"organ": pictures.ORGAN, "flip": pictures.FLIP, "gained": "#1e9bff", "unknown": pictures.UNKNOWN}
_LIKELY = {"organ": "#d9a066", "flip": "#d414e8", "gained": "#19e6e6", "rare": "#f5b8fb", "unknown": "#6d5bf0"}
_LEVELS = range(30, 256, 25)  # of red, green and blue
_LIGHTNESS, _CHROMA = (50, 88), (20, 62)  # in CIELAB: visible on a dark scan and on paper, and paler than the marks


def of_marks(is_statistical: bool) -> dict[str, str]:
    """The colours of the viewer's marks, by the names of the style sheet's variables."""
    return _SHARED | (_LIKELY if is_statistical else _PROVED)


def of_structures(count: int, is_statistical: bool) -> list[str]:
    """`count` distinct colours for structures. Each is the furthest from all marks and earlier ones, as in Glasbey's
    palettes."""
    candidates = ["#{:02x}{:02x}{:02x}".format(*rgb) for rgb in product(_LEVELS, repeat=3)]
    places = _cielab(candidates)
    taken = _cielab([*_SHARED.values(), *_PROVED.values(), *_LIKELY.values()])
    room = np.linalg.norm(places[:, None] - taken, axis=2).min(1)
    for values, (least, most) in (places[:, 0], _LIGHTNESS), (np.hypot(*places[:, 1:].T), _CHROMA):
        room[(values < least) | (values > most)] = -1
    chosen = [of_marks(is_statistical)["organ"]]
    while len(chosen) < count:
        chosen.append(candidates[best := int(room.argmax())])
        room = np.minimum(room, np.linalg.norm(places - places[best], axis=1))
    return chosen[:count]


def _cielab(colours: list[str]) -> np.ndarray:
    """Convert colours to `[colours, 3]` CIELAB coordinates, in which distances are about those that the eye sees."""
    image = Image.fromarray(np.array([[ImageColor.getrgb(colour) for colour in colours]], np.uint8)).convert("LAB")
    lightness, a, b = (np.asarray(band, float)[0] for band in image.split())
    return np.column_stack([lightness / 2.55, a - 128, b - 128])
