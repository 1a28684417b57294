"""Families whose change is made from the image itself."""

import itertools

import numpy as np

from specs.families.registry import CleanImage, family
from specs.filter_step import Blur, FilterStep, Ghost, Slabs
from specs.phrase import Phrase
from specs.steps import ArtefactStep

HIGHEST_ORDER = 5


@family(
    "gain low=A high=B [about=V]",
    example="low=0 high=0.5",
    usual="±3%, which is 30 HU in dense bone, is our choice for CT. nnU-Net trains with ±25% [4].",
)
def gain(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t·(image − V)`: a change of contrast, as from another tube voltage."""
    return FilterStep(clean.image.shape, clean.channels(phrase), *phrase.interval(), clean.levels(phrase, "about"))


@family(
    "blur sigma=S low=A high=B",
    example="sigma=2.5 low=0 high=1",
    usual="nnU-Net trains with `t = 1` and `S` from 0.5 to 1 voxel [4].",
)
def blur(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t·(G − image)`, where `G` is SciPy's `gaussian_filter(image, S, mode="nearest")`: another kernel.

    A negative `t` sharpens. `sigma=Z,Y,X` gives each axis its own.
    """
    shape = clean.image.shape
    sigma = phrase.lengths("sigma", clean.spacing, 1, 3)
    if max(sigma) > max(shape[1:]):
        raise phrase.error(f"sigma={phrase.settings['sigma']} is longer than the image's {max(shape[1:])} voxels")
    return FilterStep(shape, clean.channels(phrase), *phrase.interval(), np.zeros(1), Blur(sigma))


@family(
    "bias-field strength=S [order=N] [zero=V]",
    example="strength=0.3 zero=min",
    usual="A field within ±10 to ±20% over the brain [2]. With `order=1`, `S` is its swing along each axis.",
)
def bias_field(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`V + (image − V)·(1 + Σ cᵢφᵢ)` with each `cᵢ` within ±`S`: an MR coil's uneven sensitivity.

    The `φᵢ` are the monomials of degree 1 to `N` (default 1) in coordinates from −1 to 1.
    """
    shape = clean.image.shape
    strength = phrase.magnitude("strength")
    order = phrase.count("order", HIGHEST_ORDER)
    axes = [axis for axis in range(3) if shape[1 + axis] > 1]
    terms = [term for n in range(1, order + 1) for term in itertools.combinations_with_replacement(axes, n)]
    places = tuple(np.linspace(-1, 1, length) for length in shape[1:])
    zero = clean.levels(phrase, "zero")
    return FilterStep(shape, clean.channels(phrase), -strength, strength, zero, monomials=tuple(terms), places=places)


@family(
    "ghosting low=A high=B [axis=z|y|x] [shift=L] [zero=V]",
    example="low=0 high=0.3 zero=min",
    usual="Up to 2.5% of the signal, in the ACR's phantom test [3]",
)
def ghosting(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t·roll(image − V, L)` along the phase-encoding axis, `y` by default.

    `L` is half of that axis unless given: the Nyquist ghost.
    """
    shape = clean.image.shape
    axis = clean.axis(phrase, "y")
    length = shape[1 + axis]
    shift = phrase.voxels("shift", clean.spacing)[axis] if "shift" in phrase.settings else length // 2
    if not 0 < shift < length:
        raise phrase.error(f"a shift of {shift} voxels leaves no ghost along {'zyx'[axis]}, which has {length}")
    zero = clean.levels(phrase, "zero")
    return FilterStep(shape, clean.channels(phrase), *phrase.interval(), zero, Ghost(axis, shift))


@family(
    "slice-thickness mm=T low=A high=B",
    example="mm=9 low=0 high=1",
    usual="3 and 5 mm are both in use for planning radiotherapy [6].",
)
def slice_thickness(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """`image + t·(S − image)`, where `S` is the scan as thicker slices would give it.

    `S` averages it over slabs of `T` mm from its first slice on, and is linear between the slabs' centres.
    """
    if not clean.spacing:
        raise phrase.error("it needs the size of a voxel; give a scan, or --spacing")
    if (thickness := phrase.magnitude("mm")) == 0:
        raise phrase.error("mm must be above 0")
    return _slab_step(phrase, clean, 0, thickness / clean.spacing[0])


@family(
    "anisotropy factor=F low=A high=B [axis=z|y|x]",
    example="factor=6 low=0 high=1 axis=y",
    usual="nnU-Net trains with resolutions down to a half [4], which is `factor=2`.",
)
def anisotropy(phrase: Phrase, clean: CleanImage) -> ArtefactStep:
    """The same with slabs of `F` voxels along one axis, `z` by default: an MR scan with a coarser axis."""
    if (factor := phrase.number("factor")) < 1:
        raise phrase.error(f"factor must be at least 1, which changes nothing; found {phrase.settings['factor']}")
    return _slab_step(phrase, clean, clean.axis(phrase, "z"), factor)


def _slab_step(phrase: Phrase, clean: CleanImage, axis: int, thickness: float) -> ArtefactStep:
    shape = clean.image.shape
    if shape[1 + axis] == 1:
        raise phrase.error(f"the image is a single voxel thick along {'zyx'[axis]}")
    slabs = Slabs.of(axis, shape[1 + axis], thickness)
    return FilterStep(shape, clean.channels(phrase), *phrase.interval(), np.zeros(1), slabs)
