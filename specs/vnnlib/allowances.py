"""Every allowance for rounding in reading a property. Read them as `allowances.NAME`, when they are needed."""

import math

import numpy as np

# Float64 epsilons for each term of a sum. A weight or limit is within eps / 2 of the number as written, and so is a
# bound; a sum of n products then adds at most n eps / 2 of its terms' sizes (Higham, Accuracy and Stability, 3.1).
# So (n + 2) eps / 2 is enough once, and four times that covers the few operations that follow each sum.
SUM_ULPS = 2.0

# An equality's residual gets a parameter of its own, unless the engine's slack for casting the input to the model's
# precision dwarfs it: by this factor, on one epsilon of the input's largest size. In float64 none is that small.
RESIDUAL_FACTOR = 256.0

# Few float64 points meet an equality exactly. A witness may miss a comparison of several inputs by this share of its
# terms' sizes, which is the rounding of a sum of some thousand terms. No proof reads it.
WITNESS_SHARE = 1e-12

# The safety factor on `softmax_error`, whose bounds a test holds onnxruntime's kernels to without it.
SOFTMAX_FACTOR = 2.0

# Below this many of the smallest normal number, a probability may be denormal or flushed to zero, and keeps no order.
# onnxruntime flushes from 0.7 down; 4 leaves what is above it clear of anything below 1.
SOFTMAX_FLOOR = 4.0


def sum_room(terms: np.ndarray | int, size: np.ndarray | float) -> np.ndarray:
    """The most that a float64 sum of products differs from the one written, if its terms' sizes add up to `size`."""
    limits = np.finfo(np.float64)
    return np.asarray(SUM_ULPS * (terms + 2) * (limits.eps * size + limits.tiny))


def softmax_error(precision: type[np.floating], classes: int, logarithmic: bool) -> tuple[float, float, float]:
    """`(own, slope, shared)`: with `d = max z - z`, a log-probability is off by `own + slope d`, and by up to `shared`
    that is the same for its whole group. A probability is off by that share of itself.

    `exp`, `log` and the division get 4 eps, where under 2 is measured. Taking `d` rounds by `d eps / 2`, and taking the
    logarithm from it by `(d + log n) eps / 2` more. The sum over `n` classes rounds by `n eps / 2`.
    """
    eps = SOFTMAX_FACTOR * float(np.finfo(precision).eps)
    return eps * (4 + logarithmic * math.log(classes)), eps * (1 if logarithmic else 0.5), eps * (4 + classes / 2)
