"""Generated abdomens: ellipsoid organs with the grey levels of a contrast CT windowed to 0..255."""

import numpy as np
from scipy import ndimage

SIZE = 32
SPACING = (9.0, 11.0, 11.0)  # mm

# Centre and radii in (z, y, x) from -1 to 1, and grey level. Later organs cover earlier ones.
_ORGANS = {
    "fat": ((0, 0, 0), (9, 0.70, 0.92), 28),
    "muscle": ((0, 0, 0), (9, 0.58, 0.80), 60),
    "bowel": ((-0.4, 0.25, -0.1), (0.5, 0.20, 0.35), 42),
    "liver": ((0.55, 0.08, 0.35), (0.55, 0.42, 0.38), 80),
    "spleen": ((0.55, -0.15, -0.52), (0.32, 0.22, 0.17), 88),
    "aorta": ((0, -0.02, -0.07), (9, 0.08, 0.08), 125),
    "spine": ((0, -0.30, 0), (9, 0.15, 0.14), 165),
    "right kidney": ((-0.1, -0.22, 0.42), (0.42, 0.19, 0.17), 102),
    "left kidney": ((0, -0.22, -0.42), (0.42, 0.19, 0.17), 102),
}


def phantom(random: np.random.Generator, size: int = SIZE) -> tuple[np.ndarray, np.ndarray]:
    """A uint8 image and its kidney mask, both `[z, y, x]`."""
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, size)] * 3, indexing="ij"), axis=-1)
    image, kidneys = np.zeros(grid.shape[:3]), np.zeros(grid.shape[:3], bool)
    for name, (centre, radii, grey) in _ORGANS.items():
        offset = (grid - random.normal(centre, 0.03)) / (np.array(radii) * random.uniform(0.88, 1.12, 3))
        inside = np.square(offset).sum(-1) < 1
        image[inside] = random.normal(grey, 5)
        if name.endswith("kidney"):
            kidneys |= inside
    image = ndimage.gaussian_filter(image, 0.7) + random.normal(0, 2.5, image.shape)
    return image.clip(0, 255).round().astype(np.uint8), kidneys
