"""Each family against a version written from its definition, alone and in every order."""

import itertools
import pickle

import numpy as np
import pytest
from scipy import ndimage, optimize

from docs import draw_families
from specs import SpecError, perturb
from specs.distribution import Distribution
from specs.families import FAMILIES
from specs.geometry import motion, moved_set
from specs.input_set import Voxels
from specs.perturbations import phrases_of, strength_range

SHAPE, SPACING = (2, 4, 6, 7), (3.0, 2.0, 1.0)
C, Z, Y, X = np.indices(SHAPE)
U, V, W = Z / 1.5 - 1, Y / 2.5 - 1, X / 3 - 1
MEASURED = np.pad(np.random.default_rng(5).standard_normal((2, 3, 4)), ((1, 1), (2, 1), (0, 3))).astype(np.float16)


def gaussian(image, sigma):
    return np.stack([ndimage.gaussian_filter(volume, sigma, mode="nearest") for volume in image])


def nyquist(image, t):
    """Every other line of k-space is too strong, and the rest too weak."""
    return np.fft.ifft(np.fft.fft(image, axis=2) * (1 + t * (-1) ** Y), axis=2).real


def line(degrees):
    """The distance in mm from a line through (y, x) = (2, 3), by a cross product."""
    direction = np.exp(1j * np.radians(degrees))
    return np.interp(abs((((X - 3) + 2j * (Y - 2)) * direction.conjugate()).imag), [0, 2.5], [1, 0])


def thick(image, axis, halves):
    """Slabs of so many half voxels."""

    def along(values):
        fine, places = values.repeat(2), np.arange(2 * len(values)) / 2 - 0.25
        slabs = [slice(at, at + halves) for at in range(0, len(fine), halves)]
        return np.interp(range(len(values)), [places[s].mean() for s in slabs], [fine[s].mean() for s in slabs])

    return np.apply_along_axis(along, axis, image)


def bias(image, c, terms):
    return image * (1 + sum(one * term for one, term in zip(c, terms, strict=True)))


# The ends of each parameter, and the image from the last one and the parameters' values.
DEFINITIONS = {
    "offset low=-1 high=2": (-1, 2, lambda v, t: v + t),
    "gain low=-1.5 high=0.5 about=0.25": (-1.5, 0.5, lambda v, t: v + t * (v - 0.25)),
    "gain low=0 high=0.5 channel=1": (0, 0.5, lambda v, t: v + t * v * (C == 1)),
    "field file=my scans/a, b.npy low=-1 high=3": (-1, 3, lambda v, t: v + t * MEASURED.astype(float)),
    "blur sigma=0.3 low=-0.5 high=1": (-0.5, 1, lambda v, t: v + t * (gaussian(v, 0.3) - v)),
    "blur sigma=0,1mm,0.5mm low=0.5 high=2": (0.5, 2, lambda v, t: v + t * (gaussian(v, (0, 0.5, 0.5)) - v)),
    "bias-field strength=0.4": (-0.4, 0.4, lambda v, c: bias(v, c, [U, V, W])),
    "ghosting low=-0.1 high=0.3": (-0.1, 0.3, nyquist),
    "ghosting low=0 high=1 axis=x shift=2mm zero=1": (0, 1, lambda v, t: v + t * (v[C, Z, Y, X - 2] - 1)),
    "ring low=-1 high=1 radius=3mm slices=1,2": (
        -1,
        1,
        lambda v, t: v + t * np.interp(np.hypot(2 * (Y - 2.5), X - 3), [1, 3, 5], [0, 1, 0]) * np.isin(Z, (1, 2)),
    ),
    "streak low=0 high=2 angle=30 count=2 width=2.5mm through=2,3": (0, 2, lambda v, t: v + t * (line(30) - line(120))),
    "slice-thickness mm=7.5 low=0 high=1": (0, 1, lambda v, t: v + t * (thick(v, 1, 5) - v)),
    "anisotropy factor=2 axis=x low=-1 high=1": (-1, 1, lambda v, t: v + t * (thick(v, 3, 4) - v)),
    "noise eps=0.1 channel=0": (-0.1, 0.1, lambda v, e: v + np.resize(e, SHAPE) * (C == 0)),
    "patch corner=1,2,3 size=1 low=0 high=3": (
        0,
        3,
        lambda v, p: np.where((Z == 1) & (Y == 2) & (X == 3), p[C], v),
    ),
}
TEXTS = list(DEFINITIONS)
OFFSET, GAIN, ONE_GAIN, FIELD, BLUR, FLAT_BLUR, BIAS, GHOST, _, RING, _, THICK, COARSE, NOISE, PATCH = TEXTS
CHAINS = [
    *([text] for text in TEXTS),
    *itertools.product([OFFSET, FIELD, NOISE, PATCH, GAIN, BLUR], [GAIN, ONE_GAIN, FLAT_BLUR, BIAS, GHOST, COARSE]),
    [RING, BIAS, PATCH, BLUR, OFFSET],
    [NOISE, GAIN, BLUR, PATCH, GAIN, GHOST],
    [OFFSET, PATCH, BLUR],
    [NOISE, COARSE, THICK, COARSE],
]


@pytest.fixture
def image():
    return np.random.default_rng(0).random(SHAPE, np.float32)


def members(image, texts):
    return perturb(image, texts, SPACING, {"my scans/a, b.npy": MEASURED}.__getitem__)


def by_definition(image, texts, point):
    result = image.astype(float)
    for text in texts:
        (low, high, apply), count = DEFINITIONS[text], members(image, [text]).parameters
        result, point = apply(result, low + point[:count] * (high - low)), point[count:]
    return result


def generators(enclosure):
    """`[voxels, variables]`."""
    shape = enclosure.anchor.shape
    parts = (
        np.eye(enclosure.anchor.size)[term.index] * term.radius[:, None]
        if isinstance(term, Voxels)
        else term.dense(shape).reshape(-1, enclosure.anchor.size)
        for term in enclosure.terms
    )
    return np.concatenate(list(parts)).T


def holds(enclosure, image, variables):
    """Whether, with the parameters at their own values, some values of the other variables give this image."""
    matrix, count = generators(enclosure), len(variables)
    rest, others = (image - enclosure.anchor).ravel() - matrix[:, :count] @ variables, matrix[:, count:]
    is_own = np.count_nonzero(others, axis=0) == 1  # such a variable only gives its voxel room
    room, shared, ones = abs(others[:, is_own]).sum(1), others[:, ~is_own], np.ones((len(rest), 1))
    if not shared.size:
        return (abs(rest) - room).max() < 1e-12
    rows, count = np.block([[shared, -ones], [-shared, -ones]]), shared.shape[1]
    limits, bounds = np.concatenate([room + rest, room - rest]), [(-1, 1)] * count + [(0, None)]
    return optimize.linprog(np.eye(count + 1)[-1], rows, limits, bounds=bounds).fun < 1e-6


def boxes(count, start=0.0):
    """A box with a point inside it, and another with one of its corners."""
    random = np.random.default_rng(1)
    low, inside, high = np.sort(random.random((3, count)), axis=0)
    for first, point, last in (low, inside, high), (low / 9, random.random(count).round(), 1 - low / 9):
        point = point.clip(first, last)
        yield *(start + (1 - start) * at for at in (first, point, last)), (2 * point - first - last) / (last - first)


@pytest.mark.parametrize("texts", CHAINS, ids=str)
def test_members_enclosures_and_crops_follow_the_definition(image, texts):
    images = pickle.loads(pickle.dumps(members(image, texts)))
    for low, point, high, variables in boxes(images.parameters):
        expected, enclosure = by_definition(image, texts, point), images.enclose(low, high)
        assert np.allclose(images.realise(point), expected, rtol=0, atol=1e-12)
        assert holds(enclosure, expected, variables)
        assert enclosure.variables == images.parameters or not images.affine
        for window in np.s_[3:4, 4:6, 5:], np.s_[:2, :1, 1:3]:
            part = images.crop(np.s_[:, :, :]).crop(window)
            assert np.array_equal(part.realise(point), images.realise(point)[:, *window])
            assert holds(part.enclose(low, high), expected[:, *window], variables)
            others = np.where(part.moving(), point, 1 - point)
            assert np.array_equal(part.realise(others), part.realise(point))
    outside = np.ones(SHAPE, bool)
    outside[:, *images.support()] = False
    assert np.array_equal(expected[outside], image[outside])


@pytest.mark.parametrize("text", [GAIN, FLAT_BLUR, BIAS, GHOST, THICK])
@pytest.mark.parametrize("first", [NOISE, "rotation degrees=8 axis=z", "translation pixels=0,0,1.5"])
def test_a_filter_is_enclosed_on_either_side_of_a_motion(image, first, text, monkeypatch):
    monkeypatch.setattr(motion, "SHARED_COST", 0)  # as in a large image
    monkeypatch.setattr(moved_set, "JOINT_EFFORT", (1, 1))
    images = members(image, [first, text, "translation pixels=0,0,0.01"] if first == NOISE else [first, text])
    for low, point, high, variables in *boxes(images.parameters), *boxes(images.parameters, 0.55):
        assert holds(images.enclose(low, high), images.realise(point), variables)


@pytest.mark.parametrize(
    ("texts", "is_exact"),
    [
        ([BLUR, OFFSET, RING, NOISE], True),
        ([OFFSET, BLUR], True),
        (["bias-field strength=0.1 channel=0", ONE_GAIN], True),
        (["offset low=1 high=1", GAIN], True),
        ([OFFSET, GAIN], False),
        ([RING, BLUR], False),
        ([OFFSET, "patch corner=0,0,0 size=1 low=1 high=1", BLUR], False),
    ],
)
def test_only_a_product_of_parameters_is_not_exact(image, texts, is_exact):
    assert members(image, texts).affine == is_exact


def test_products_shrink_with_the_square_of_the_box(image):
    images = members(image, [OFFSET, GAIN, BIAS])
    wide, narrow = (generators(images.enclose(np.full(5, 0.5 - h), np.full(5, 0.5 + h)))[:, 5:] for h in (0.1, 0.01))
    assert abs(narrow).sum() <= abs(wide).sum() / 100


def test_the_monomials_come_by_degree_and_a_flat_image_has_none_of_z(image):
    point, terms = np.random.default_rng(2).random(9), [U, V, W, U * U, U * V, U * W, V * V, V * W, W * W]
    expected = 0.5 + bias(image - 0.5, 0.2 * point - 0.1, terms)
    assert np.allclose(members(image, ["bias-field strength=0.1 order=2 zero=0.5"]).realise(point), expected)
    assert members(image[:, :1], ["bias-field strength=0.1 order=2"]).parameters == 5


def test_min_is_each_channels_own(image):
    image[1] -= 4
    least = image.min((1, 2, 3), keepdims=True)
    assert np.allclose(members(image, ["gain low=0 high=1 about=min"]).realise(np.ones(1)), 2 * image - least)


@pytest.mark.parametrize("text", [text for text in TEXTS if text != FIELD])
def test_a_draw_is_a_uniform_member(image, text):
    images, random = members(image, [text]), np.random.default_rng(np.random.SeedSequence(3, spawn_key=(7,)))
    drawn = Distribution(image, [text], SPACING).draw(3, 7).image
    assert np.array_equal(drawn, images.realise(random.random(images.parameters)))


def test_gamma_keeps_the_ends_of_its_range(image):
    least, span = image.min((1, 2, 3), keepdims=True), np.ptp(image, (1, 2, 3), keepdims=True)
    drawn = Distribution(image, ["gamma low=0.5 high=0.5"]).draw(0, 0).image
    assert np.allclose(drawn, least + np.sqrt((image - least) * span), atol=1e-6)
    part = Distribution(image, ["gamma low=2 high=2 range=0,0.5"]).draw(0, 0).image
    assert np.allclose(part, np.where(image < 0.5, 2 * image**2, image))
    assert np.array_equal(perturb(image, ["gamma low=0.5 high=1.5"]).realise(np.zeros(1)), drawn)


def test_noise_in_percent_is_of_the_brightest_tissue():
    image = np.repeat([-10.0, 190.0], 4000).reshape(1, 20, 20, 20)
    assert (Distribution(image, ["gaussian-noise sigma=3%"]).draw(0, 0).image - image).std() == pytest.approx(6, 0.05)


@pytest.mark.parametrize(
    ("in_mm", "in_voxels"),
    [
        ("translation pixels=1.5mm,0,2mm", "translation pixels=0.5,0,2"),
        ("blur sigma=3mm low=0 high=1", "blur sigma=1,1.5,3 low=0 high=1"),
        ("ring radius=2mm width=3mm low=0 high=1", "ring radius=2 width=3 low=0 high=1"),
        ("ghosting shift=5mm axis=z low=0 high=1", "ghosting shift=2 axis=z low=0 high=1"),
        ("patch corner=0,0,0 size=0.2mm low=0 high=1", "patch corner=0,0,0 size=1 low=0 high=1"),
    ],
)
def test_a_length_in_mm_needs_and_follows_the_spacing(image, in_mm, in_voxels):
    one, other = members(image, [in_mm]), members(image, [in_voxels])
    assert np.allclose(one.realise(point := np.full(one.parameters, 0.9)), other.realise(point))
    with pytest.raises(SpecError, match="mm needs the size of a voxel"):
        perturb(image, [in_mm])


def test_lengths_in_mm_keep_their_axes_and_their_units(image):
    assert members(image, ["patch corner=0,0,0 size=6mm low=0 high=1 channel=0"]).parameters == 2 * 3 * 6
    one, other = (members(image[:, :1], [f"translation pixels={xy}"]) for xy in ("1mm,4mm", "1,2"))
    assert np.array_equal(one.realise(np.ones(2)), other.realise(np.ones(2)))
    assert strength_range(["translation pixels=0,2mm,0"]) == (-2, 2)


@pytest.mark.parametrize(
    "text", ["field file='a b.npy' low=0 high=1", 'field low=0 file = "a b.npy"  high=1', "field low=0 file=a b.npy\n"]
)
def test_a_files_name_may_hold_spaces(text):
    (phrase,) = phrases_of(text)
    assert phrase.settings["file"] == "a b.npy" and phrases_of(phrase.text()) == [phrase]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gain low=0", "needs high="),
        ("gain low=0 high=1 about=max", "finite number"),
        ("field file= low=0 high=1", "key=value|needs|twice"),
        ("blur sigma=-1 low=0 high=1", "negative"),
        ("blur sigma=1e9 low=0 high=1", "longer than the image"),
        ("blur sigma=1,1mm,1mm low=0 high=1", "mixes mm with voxels"),
        ("blur sigma=1cm low=0 high=1", "finite number"),
        ("bias-field strength=0.1 order=0", "from 1 to 5"),
        ("ghosting low=0 high=1 axis=t", "z, y or x"),
        ("ghosting low=0 high=1 shift=6", "no ghost"),
        ("ring low=0 high=1 radius=50", "outside the image"),
        ("ring low=0 high=1 width=1mm", "between voxels; give at least width=2mm"),
        ("slice-thickness mm=0 low=0 high=1", "above 0"),
        ("anisotropy factor=0.5 low=0 high=1", "at least 1"),
        ("streak low=0 high=1 count=1000", "from 1 to 64"),
    ],
)
def test_a_bad_text_is_refused_with_its_cause(image, text, cause):
    with pytest.raises(SpecError, match=cause):
        members(image, [text])


def test_too_many_products_are_refused(image):
    with pytest.raises(SpecError, match="multiply their parameters"):
        members(image, ["bias-field strength=0.1 order=4"] * 2)


def test_the_manual_has_the_registrys_table_and_each_example_shows():
    page, image = (
        draw_families.PAGE.read_text(encoding="utf-8"),
        np.random.default_rng(0).random((1, 1, 128, 128)) * 500,
    )
    assert draw_families.table() in page and draw_families.with_table(page) == page
    assert all(abs(draw_families.member(family, image) - image).max() > 40 for family in FAMILIES.values())


def test_each_family_is_defined_here_or_beside():
    beside = {"darkening", "beam-hardening", "gaussian-noise", "rician-noise", "gamma", "low-dose", "kspace-motion"}
    assert {text.split()[0] for text in TEXTS} | beside == set(FAMILIES)
