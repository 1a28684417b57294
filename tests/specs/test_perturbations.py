import itertools
import pickle

import numpy as np
import pytest

from specs import SpecError, perturb
from specs.input_set import Voxels

TEXTS = [
    "darkening threshold=0.7 eps=0.25",
    "patch corner=1,2,3 size=2 low=-1 high=2 channel=1",
    "beam-hardening low=-0.5 high=2 slices=1,2",
    "noise eps=0.125 channel=0",
]


@pytest.fixture
def image():
    return np.random.default_rng(0).random((2, 4, 5, 7), np.float32)


def by_definition(clean, texts, point):
    """Each perturbation as the manual states it, voxel by voxel."""
    image, parameters = clean.astype(float), iter(point)
    for text in texts:
        t = -0.5 + 2.5 * next(parameters) if text == TEXTS[2] else None
        for at in np.ndindex(clean.shape):
            c, z, y, x = at
            if text == TEXTS[0] and float(clean[at]) > 0.7:
                image[at] = next(parameters) * 0.25 * float(clean[at])
            elif text == TEXTS[1] and c == 1 and z in (1, 2) and y in (2, 3) and x in (3, 4):
                image[at] = -1 + 3 * next(parameters)
            elif text == TEXTS[2] and z in (1, 2):
                image[at] -= t * max(0, 1 - np.hypot((y - 2) / 2, (x - 3) / 3))
            elif text == TEXTS[3] and c == 0:
                image[at] += 0.25 * next(parameters) - 0.125
    assert next(parameters, None) is None
    return image


def member(enclosure, variables):
    image, variables = enclosure.anchor.copy(), iter(variables)
    for term in enclosure.terms:
        if isinstance(term, Voxels):
            np.add.at(image.reshape(-1), term.index, term.radius * [next(variables) for _ in term.index])
        else:
            for values in term.values:
                window = (slice(at, at + n) for at, n in zip(term.origin, values.shape[1:], strict=True))
                image[:, *window] += next(variables) * values
    assert next(variables, None) is None
    return image


@pytest.mark.parametrize("texts", [*itertools.product(TEXTS, repeat=2), TEXTS, TEXTS[::-1]])
def test_images_enclosures_and_crops_follow_the_definition(image, texts):
    images, random = pickle.loads(pickle.dumps(perturb(image, texts))), np.random.default_rng(1)
    low, point, high = np.sort(random.random((3, images.parameters)), axis=0)
    expected, variables = by_definition(image, texts, point), (2 * point - low - high) / (high - low)
    assert np.allclose(images.realise(point), expected)
    assert np.allclose(member(images.enclose(low, high), variables), expected)
    for window in (np.s_[2:4, 1:4, 4:], np.s_[:1, :, :2]):
        assert np.allclose(images.crop(window).realise(point), expected[:, *window])
        assert np.allclose(member(images.crop(window).enclose(low, high), variables), expected[:, *window])
    outside = np.ones(image.shape, bool)
    outside[:, *images.support()] = False
    assert np.array_equal(expected[outside], image[outside])


def test_the_support_of_a_patch_is_its_cube(image):
    assert perturb(image, [TEXTS[1]]).support() == np.s_[1:3, 2:4, 3:5]


@pytest.mark.parametrize(
    "text", ["darkening threshold=9 eps=0.1", "noise eps=0", "patch corner=0,0,0 size=0 low=0 high=1"]
)
def test_touching_nothing_is_valid(image, text):
    images, nothing = perturb(image, [text]), np.zeros(0)
    assert (images.parameters, images.support()) == (0, None)
    assert np.array_equal(images.enclose(nothing, nothing).anchor, image)


def test_a_voxel_left_with_one_value_changes_but_has_no_parameter(image):
    images = perturb(image, ["patch corner=0,0,0 size=1 low=5 high=5"])
    assert images.realise(np.zeros(0))[:, 0, 0, 0].tolist() == [5, 5]


def test_the_threshold_is_not_rounded_to_the_precision_of_the_image():
    assert perturb(np.full((1, 1, 1, 1), 0.1, np.float32), ["darkening threshold=0.1 eps=1"]).parameters == 1


def test_an_integer_image_is_kept_and_does_not_wrap():
    image = np.full((1, 3, 3, 3), 200, np.uint8)
    images = perturb(image, ["darkening threshold=-1 eps=2", "beam-hardening low=0 high=500"])
    assert images.image is image
    assert images.realise(np.ones(28))[0, 1, 1].tolist() == [400, -100, 400]


def test_a_flat_image_takes_a_square_patch_and_spaces_do_not_matter():
    assert perturb(np.zeros((1, 1, 5, 5)), [" patch  corner = 1, 2 size=3\tlow=0 high=1e0\n"]).parameters == 9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("beam_hardning low=0 high=1", "did you mean 'beam-hardening'"),
        ("", "unknown perturbation"),
        ("noise esp=1", "did you mean 'eps'"),
        ("noise 1", "expected key=value"),
        ("noise eps=1 eps=2", "twice"),
        ("noise eps=nan", "finite"),
        ("noise eps=1e999", "finite"),
        ("noise eps=0,5", "one number"),
        ("noise eps=-1", "negative"),
        ("noise eps=1 channel=2", "channels are 0 to 1"),
        ("darkening eps=1", "needs threshold="),
        ("patch corner=0,0,0 size=2 low=1 high=0", "low=1 is above high=0"),
        ("patch corner=3,0,0 size=2 low=0 high=1", "outside the volume"),
        ("patch corner=-1,0,0 size=2 low=0 high=1", "outside the volume"),
        ("patch corner=0,0,0 size=1.5 low=0 high=1", "whole numbers"),
        ("beam-hardening low=0 high=1 slices=0,4", "slices are 0 to 3"),
        ("beam-hardening low=0 high=1 slices=2,1", "after its last"),
    ],
)
def test_a_bad_text_is_refused_with_its_cause(image, text, cause):
    with pytest.raises(SpecError, match=cause):
        perturb(image, [text])


def test_nan_in_the_image_is_refused(image):
    image[1, 2, 3, 4] = np.nan
    with pytest.raises(SpecError, match="NaN"):
        perturb(image, [TEXTS[0]])
