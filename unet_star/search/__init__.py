"""From bounds to answers: witnesses, branching, and the units of work that carry them."""

from unet_star.search.violation import find_violation
from unet_star.search.voxels import decide_voxels

__all__ = ["decide_voxels", "find_violation"]
