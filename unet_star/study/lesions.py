"""Whether a lesion can vanish or appear.

A lesion is a component of one structure, whose voxels touch at a face, an edge or a corner. It vanishes if it is in
the clean segmentation and shares no voxel with the perturbed one, and it appears if the reverse holds.
"""

import numpy as np
import scipy

from unet_star.study.surfaces import Bracket

_NEIGHBOURS = np.ones((3, 3, 3), bool)


def unmatched(own: Bracket, other: Bracket) -> int:
    """An upper bound on the lesions of a mask in `own` that share no voxel with a mask in `other`. Exact for two single
    masks.

    Such a lesion either holds a whole component of the sure voxels, which then misses the other's sure voxels, or it
    consists of uncertain voxels with no sure neighbour. All voxels of a 2 x 2 x 2 block touch, so each block of those
    holds a part of one lesion at most.
    """
    numbers, count = scipy.ndimage.label(own.sure, _NEIGHBOURS)
    matched = np.count_nonzero(np.bincount(numbers[own.sure & other.sure]))
    uncertain = own.possible & ~own.sure & ~other.sure
    if not uncertain.any():
        return count - int(matched)
    apart = uncertain & ~scipy.ndimage.maximum_filter(own.sure, 3, mode="constant")
    blocks = np.ravel_multi_index([at // 2 for at in np.nonzero(apart)], apart.shape)
    return count - int(matched) + len(np.unique(blocks))
