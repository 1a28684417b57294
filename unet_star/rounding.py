"""Every allowance for rounding, each with its derivation. `tests/rounding` shows a wrong answer without each.

Bounds are those of real arithmetic. Three things lie between them and onnxruntime's answer: its own rounding inside the
network (the *drift*), the ties of a final Softmax or Sigmoid, and the rounding of our own sums. Below, `u` is the unit
roundoff, half of `eps`. Code reads these names when it runs, so that a test can take each away.
"""

import math

import numpy as np

# The drift. Worst-case bounds grow as intervals do, by about 1e12 over a U-Net, and would prove nothing. So roundings
# are taken as independent with mean zero (Higham and Mary 2019), and each layer's rule carries their variance, in units
# of u², from bounds on the magnitudes over the whole set. One rounding of a value `x` adds at most `x² / 3`.

# The slack, in standard deviations. Independent errors would stay within 6 over any volume. The rest is for the errors
# that neighbouring voxels share, which a smooth kernel adds up; docs/benchmarks.md has the least factor seen.
DEVIATIONS = 32.0

# Where large values cancel, their error stays, and is then far above the tensor's own rounding. Many paths carry that
# one error, so no sum shrinks it. A variance counts as shared from this multiple of the tensor's largest square up.
# Below it the error is under `55 u` of that size, and the slack for one more sum covers that. After a normalisation the
# limit is larger: see `allowance_after`.
SHARED_FROM = 1e3

# Large values far away must not hide a cancellation. So the size that counts is at most this multiple of the largest in
# the voxel and its neighbours. With 1, what a deep network gathers in its quiet regions would pass for a cancellation.
FAR_VALUES = 4.0

# An average shrinks no error that its terms share, whatever its size or origin. A sum counts as an average by this
# power of `|sum w| / sum |w|`. The power 2 would be exact for a flat region, if errors never cancelled between
# channels. In trained networks they do, and that would make the slack up to 30,000 times wider.
AVERAGING_POWER = 12

# A sum that passes at most this many times the variance if its errors are shared counts as no average.
LEAST_AVERAGING = 1.25

# Equal terms all round the same way. Adding `n` of them in turn errs by up to `n u / 4` of the sum, and by `n u /
# 18` in onnxruntime's pools, so this deviation for each term makes the slack `0.29 n u` of it.
EQUAL_TERMS = 1 / 64

# All voxels of a normalised group have the error of its one mean, which the next convolution may add up over its 3³
# taps. This factor on the variance is for a mean that is taken in short sums.
SHARED_MEAN = 27.0

# A normalisation's sum of more terms than this may err more than a convolution does, and a deep network magnifies that
# error by far more than `SHARED_MEAN`. So `star/long_sums.py` follows it by real passes. Our own exports stay
# within this length: see `LONGEST_SUM` in `onnx_ops/exporting/torch_norms.py`.
LONG_SUM = 1024

# Terms of random sign give partial sums whose mean square is half the sum of their squares. Weights that stand sorted
# by sign give far larger ones, of which this share counts; `DEVIATIONS` has room for the rest.
SORTED_TERMS = 1 / 16

# The constants that were folded into a layer are added one by one in the runtime, and may cancel only in ours. Each is
# in all of the layer's partial sums, as the output is, and so counts as that does.
FOLDED_CONSTANTS = 1 / 3

# The runtime's exp, erf and tanh are polynomials with an absolute error of a few `u`, however small their value.
CURVE_ERROR = 1.0

# The runtime works out a cubic resize's weights in float32, by polynomials whose terms reach 6 and cancel. So each
# weight has an absolute error of this deviation, however small it is.
CUBIC_WEIGHTS = 4.0

# A result below the least normal number loses its digits, as does the square of one below its root. Every layer's
# deviation is at least this, which is above both.
UNDERFLOW = 1e-12

# No value may pass this share of the largest number, in any partial sum or folded step. One Add can then not overflow.
CEILING = 1 / 4

# nnU-Net's float16 sums. They are few, and nothing deep follows them, so they get a worst case and no statistics.

# The most that one rounding changes a result by, as a share of it: half an `eps` of float16. Torch forms each product
# and sum in float32 first, which the last factor covers.
HALF_ROUNDOFF = 2**-11 * (1 + 2**-10)

# Below 6e-5 a float16 is a multiple of 2^-24, so one rounding changes a result by up to half of that, however small.
HALF_UNDERFLOW = 2**-25 * (1 + 2**-10)

# The heads, in `eps`.

# A Softmax tells its largest score from another once `exp` of their gap rounds below 1, and the quotient keeps that: 2.
# A LogSoftmax subtracts the log of the sum, at most 11 for 65,536 classes, and so needs 11. A Sigmoid has the slope 1/4
# at the cut of 0.5 and errs by up to 2, so it needs 8.
HEAD_TIE = 16

# Two values of a Sigmoid must differ by this for their order to be that of their logits: each errs by up to 2.
SIGMOID_TIE = 4

# Our own sums, in `eps` of the generators.

# A generator passes some tens of layers, each of which rounds it by about one `eps` of its size. Relative to a radius.
GENERATOR_ULPS = 64

# A bound is a sum of many products, added in blocks or in pairs, so its error is a few `eps` of the sum of their sizes.
# That sum's share is given up by dual ascent, CROWN, the sweep, the convex bound, LP bounds, halfspaces and
# the clipping of domains.
SUM_ULPS = 32

# Of a crossing's radius: the sweep takes a value within this of zero for a kink that it has. Where a MaxPool compares
# two dead ReLUs, the value is rounding alone, and would change its sign between all kinks. What this misses has one
# sign in all neurons, so no slack covers it, and the sweep carries a bound on it.
SWEEP_ZERO = 4

# A probe of the certified gain passes some tens of layers, whose roundings add up to a few `eps` of the largest entry
# of its result. They are independent, so along one fixed direction they have that deviation, times `DEVIATIONS`.
PROBE_ULPS = 8

# Past ±30 every curve is within `30 exp(-30)`, 3e-12, of a line, and is taken for that line.
CURVE_TAIL = 1e-11

# Motion, as a share of the largest intensity. A mesh is summed in float64, and a source that enters a cell by 1e-12
# voxels is taken to stay outside, which costs under 2e-11. Halfspaces get this much room, and a voxel's error that is
# no larger gets no variable. Twice this is the enclosure's `tolerance`, which joins the input's drift.
MESH_SHARE = 1e-10

# A gain, blur, bias field or ghost, as a share of the largest intensity that it is given. It is summed in float64, over
# some hundreds of a kernel's terms at most, and may cancel. This is the enclosure's `tolerance`.
FILTER_SHARE = 1e-13

# Reading a VNN-LIB property.

# Float64 epsilons for each term of a sum. A weight or limit is within eps / 2 of the number as written, and so is a
# bound; a sum of n products then adds at most n eps / 2 of its terms' sizes (Higham, Accuracy and Stability, 3.1).
# So (n + 2) eps / 2 is enough once, and four times that covers the few operations that follow each sum.
TERM_ULPS = 2.0

# An equality's residual gets a parameter of its own, unless casting the input to the model's precision dwarfs it: by
# this factor, on one epsilon of the input's largest size. In float64 none is that small. It is then the enclosure's
# `tolerance`, since the slack for the cast alone vanishes on a box where the input is near zero.
RESIDUAL_FACTOR = 256.0

# Few float64 points meet an equality exactly. A witness may miss a comparison of several inputs by this share of its
# terms' sizes, which is the rounding of a sum of some thousand terms. No proof reads it.
WITNESS_SHARE = 1e-12

# The safety factor on `softmax_error`, whose bounds a test holds onnxruntime's kernels to without it.
SOFTMAX_FACTOR = 2.0

# Below this many of the smallest normal number, a probability may be denormal or flushed to zero, and keeps no order.
# onnxruntime flushes from 0.7 down; 4 leaves what is above it clear of anything below 1.
SOFTMAX_FLOOR = 4.0


def roundings(terms: int, repeats: float) -> float:
    """The rounding variance of a sum of `terms` products, in `u²` for each unit of its partial sums' mean square.

    `repeats` is the share of the terms that may be equal.
    """
    return (terms + 1) / 3 + (EQUAL_TERMS * repeats * terms) ** 2


def averaging_share(balance: np.ndarray) -> np.ndarray:
    """The degree, from 0 to 1, to which a weighted sum counts as an average. `balance` is `|sum w| / sum |w|`."""
    return balance**AVERAGING_POWER


def allowance_after(before: float, own: float, gathered: float) -> float:
    """The factor on the cancellation threshold `SHARED_FROM` after a normalisation layer; it was `before` at its input.

    The layer's sums add the variance `own` to values of size 1, which is no cancellation. Nor is the variance
    `gathered` over a deep network, so the factor follows that too, but slowly: a cancellation just before the layer
    raises the variance at once, and must stay above the threshold.
    """
    return max(before, own, min(gathered / 10, 4 * before))


def probe_error(precision: type[np.floating]) -> float:
    """A bound on the rounding error of a random probe of the certified gain, along one fixed direction.

    It is a share of the probe's largest entry.
    """
    return DEVIATIONS * PROBE_ULPS * float(np.finfo(precision).eps)


def underflow(stretch: float) -> float:
    """The least standard deviation, in `u`, that a layer's rounding error is given, so that underflow is covered.

    An underflow loses at most 1e-38, or `1e-31 u`, which the layer's later steps magnify by `stretch`.
    """
    return UNDERFLOW * max(1.0, stretch * 1e-18)


def half_error(roundings: np.ndarray, underflows: float) -> tuple[np.ndarray, float]:
    """A worst-case error `(share, least)` of a float16 sum: each term is off by at most `share |term| + least`.

    Each rounding multiplies all that has been summed so far by some `1 + d`, with `|d| <= HALF_ROUNDOFF`, or else
    adds up to `HALF_UNDERFLOW` (Higham, Accuracy and Stability, 2.1 and 4.2). So a term is off by the product of the
    factors that it passes. The error is relative to each term and not to the sum, since windows and folds may cancel.
    """
    return np.expm1(roundings * math.log1p(HALF_ROUNDOFF)), underflows * HALF_UNDERFLOW


def sigmoid_gap(lesser: np.ndarray, greater: np.ndarray, eps: float) -> np.ndarray:
    """The margin that keeps two scores in order behind a Sigmoid, or infinity if none does.

    One score is at most `lesser`, and the other at least `greater`.

    Somewhere between them it is no further than `far` from zero, and within 1 of there its slope is above
    `exp(-far - 1) / 4`.
    """
    far = np.maximum(lesser, -greater).clip(0, 50)
    gap = SIGMOID_TIE * eps * 4 * np.exp(far + 1)
    return np.where(gap < 1, gap, np.inf)


def sum_room(terms: np.ndarray | int, size: np.ndarray | float) -> np.ndarray:
    """A bound on the rounding error of a float64 sum of `terms` products whose magnitudes add up to `size`."""
    limits = np.finfo(np.float64)
    return np.asarray(TERM_ULPS * (terms + 2) * (limits.eps * size + limits.tiny))


def softmax_error(precision: type[np.floating], classes: int, logarithmic: bool) -> tuple[float, float, float]:
    """Bounds `(own, slope, shared)` on the rounding error of a Softmax, or LogSoftmax, over so many `classes`.

    With `d = max z - z`, a log-probability is off by up to `own + slope d`, plus an error of up to `shared` that all
    classes have in common. A probability is off by that share of itself.

    `exp`, `log` and the division get 4 eps, where under 2 is measured. Taking `d` rounds by `d eps / 2`, and taking the
    logarithm from it by `(d + log n) eps / 2` more. The sum over `n` classes rounds by `n eps / 2`.
    """
    eps = SOFTMAX_FACTOR * float(np.finfo(precision).eps)
    return eps * (4 + logarithmic * math.log(classes)), eps * (1 if logarithmic else 0.5), eps * (4 + classes / 2)
