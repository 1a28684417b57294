"""From bounds to answers: witnesses, branching, and the units of work that carry them."""

from unet_star.execution.opening import staying_connected
from unet_star.search.violation import find_violation
from unet_star.search.voxels import decide_voxels
from unet_star.tiling.scan import TileableScan

__all__ = ["TileableScan", "decide_voxels", "find_violation", "staying_connected"]
