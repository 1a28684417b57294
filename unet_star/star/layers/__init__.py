"""A file for each layer kind, with all of its rules. Importing one registers them."""

from unet_star.star.layers import (  # noqa: F401
    add,
    affine,
    concat,
    convolution,
    curve,
    dense,
    elementary,
    matmul,
    normalise,
    product,
    reindex,
    relu,
    resample,
    rounded,
    softmax,
    staircase,
    wave,
)
