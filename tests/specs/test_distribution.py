"""What a distribution tells of itself, the user's own perturbations, and the random artefacts of an acquisition."""

import random as python_random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchio
from monai import transforms as monai
from skimage.transform import iradon, radon

from specs import SpecError
from specs.distribution import Distribution

IMAGE = np.random.default_rng(0).random((1, 6, 7, 8), np.float32)
LABELS = np.zeros((14, 16, 18), np.uint8)
LABELS[3:9, 4:12, 2:9] = 2
PATCH = "patch corner=1,2,3 size=2 low=4 high=6"


@pytest.mark.parametrize(
    ("texts", "is_fixed", "ends"),
    [
        (["offset low=2 high=2", "gamma low=2 high=2", "gaussian-noise sigma=0", "scale percent=0"], True, 0),
        (["patch corner=0,0,0 size=2 low=1 high=1", "low-dose share=1 sigma=9"], True, 0),
        (["gaussian-noise sigma=1"], False, 0),
        ([lambda image, random: image], False, 0),
        (["gamma low=1 high=2"], False, 2),
        ([PATCH, "rician-noise sigma=1"], False, 2),
        (["bias-field strength=0.1", "translation pixels=0,0,1"], False, 4),
    ],
)
def test_a_distribution_knows_whether_it_is_fixed_and_its_ends(texts, is_fixed, ends):
    distribution = Distribution(IMAGE, texts)
    assert distribution.is_fixed == is_fixed and len(list(distribution.ends())) == ends


def test_the_ends_of_two_ranges_are_their_corners():
    ends = Distribution(np.zeros_like(IMAGE), [PATCH, "offset low=10 high=20"]).ends()
    assert [np.unique(end.image).tolist() for end in ends] == [[20, 26], [10, 14], [10, 16], [20, 24]]


@pytest.mark.parametrize(
    "texts",
    [
        [PATCH],
        [PATCH, "beam-hardening low=0 high=1 slices=2,4"],
        ["ring low=0 high=1 slices=1,4", "bias-field strength=0.2", "blur sigma=0,1,1 low=0 high=1"],
        ["anisotropy factor=2.5 low=0 high=1", "bias-field strength=0.2"],
        ["offset low=0 high=1", "blur sigma=1 low=0 high=1"],
    ],
)
def test_a_draw_in_parts_is_the_whole_draw_rounded_once(texts, monkeypatch):
    whole = Distribution(IMAGE, [*texts, "gaussian-noise sigma=0"]).draw(1, 2).image
    monkeypatch.setattr("specs.distribution.SLAB", 120)
    distribution = Distribution(IMAGE, texts, precision=np.float32)
    np.testing.assert_array_equal(distribution.draw(1, 2).image, whole.astype(np.float32), strict=True)
    whole[:, *distribution.support()] = IMAGE[:, *distribution.support()]
    np.testing.assert_array_equal(whole, IMAGE)


def test_the_support_is_the_box_that_can_change():
    assert Distribution(IMAGE, [PATCH]).support() == np.s_[1:3, 2:4, 3:5]
    assert Distribution(IMAGE, ["offset low=0 high=0"]).support() is None


def with_every_generator(image, random):
    image += random.random() + np.random.rand() + python_random.random() + torch.rand(1).item()
    return image[0]


@pytest.mark.parametrize(
    "code",
    [
        with_every_generator,
        torchio.Compose([torchio.RandomNoise(), torchio.OneOf([torchio.RandomGamma(), torchio.RandomAnisotropy()])]),
        monai.RandGaussianNoise(prob=1),
        monai.Compose([monai.RandBiasFieldd("ct", prob=1), monai.RandShiftIntensityd("ct", 1, prob=1)]),
    ],
)
def test_own_code_gives_the_same_draws_in_any_order_and_thread(code):
    distribution, before, state = Distribution(IMAGE, [code]), IMAGE.copy(), torch.get_rng_state()
    alone = [distribution.draw(3, index).image for index in range(8)]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda index: distribution.draw(3, index).image, range(7, -1, -1)))
    np.testing.assert_array_equal(alone, together[::-1])
    assert len({one.tobytes() for one in alone}) == 8 and not distribution.moves
    assert np.array_equal(IMAGE, before) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("axes", [None, "SPL"])
@pytest.mark.parametrize(
    "code",
    [
        torchio.Compose([torchio.RandomNoise(std=0.01), torchio.RandomAffine(0, 20, 3), torchio.RandomFlip((0, 1))]),
        monai.RandAffine(1, rotate_range=0.4, translate_range=3, padding_mode="zeros"),
        monai.Compose(
            [
                monai.RandGaussianNoised("image", 1, std=0.01),
                monai.OneOf([monai.RandFlipd(["image", "label"], 1), monai.RandRotated("image", 0.5, prob=1)]),
            ]
        ),
    ],
)
def test_a_spatial_transform_carries_the_labels_along(code, axes):
    distribution = Distribution(LABELS[None], [code], (2, 1, 1), axes=axes)
    assert distribution.moves
    for index in range(4):
        member = distribution.draw(0, index)
        moved, image = member.moved(LABELS), member.image[0]
        assert (moved[image > 1.8] == 2).all() and not moved[image < 0.2].any() and (moved != LABELS).any()


def test_torchio_knows_a_scans_left_and_right():
    member = Distribution(IMAGE, [torchio.RandomFlip("LR", 1)], axes="ALS").draw(0, 0)
    np.testing.assert_array_equal(member.image, IMAGE[:, :, ::-1])


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (lambda image, random: None, "not NoneType"),
        (lambda image, random: image[:, 1:], "the shape that it gets"),
        (lambda image, random: image * np.nan, "NaN"),
        (torchio.CropOrPad(4), "the shape that it gets"),
        (torchio.RandomNoise(include=["t1"]), "leave the image out"),
        (monai.RandSpatialCrop(4), "cannot be carried"),
        (monai.RandGaussianNoised(["t1", "t2"]), "one key"),
        (3, "a text, a function or a transform"),
    ],
)
def test_own_code_that_cannot_be_followed_is_refused(code, cause):
    with pytest.raises(SpecError, match=cause):
        Distribution(IMAGE, [code]).draw(0, 0)


def test_low_dose_noise_is_that_of_back_projected_photon_noise():
    y, x = np.indices((64, 64)) - 32
    is_body = np.hypot(y / 14, x / 28) < 1
    angles = np.arange(0, 180, 1.5)
    deviations = np.exp(radon(0.019 * 5.0 * is_body, angles) / 2)
    random = np.random.default_rng(0)
    sinograms = deviations * random.standard_normal((24, *deviations.shape))
    theirs = np.stack([iradon(one, angles, filter_name="cosine", interpolation="cubic") for one in sinograms])
    image = np.broadcast_to(1000.0 * is_body - 1000, (1, 24, 64, 64))
    ours = (Distribution(image, ["low-dose share=0.2 sigma=10"], (3, 5, 5)).draw(0, 0).image - image)[0]
    theirs *= 20 / theirs[:, is_body].std()
    assert ours[:, is_body].std() == pytest.approx(20, rel=0.05)
    for part in np.s_[:, 28:36, 24:40], np.s_[:, 2:12, 24:40]:
        assert ours[part].std() == pytest.approx(theirs[part].std(), rel=0.25)
    for axis in 1, 2:  # the streaks run along x, the body's long axis
        correlations = [np.mean(one * np.roll(one, 1, axis)) / one.var() for one in (ours, theirs)]
        assert correlations[0] == pytest.approx(correlations[1], abs=0.08)


def test_motion_spoils_only_lines_away_from_the_centre_of_kspace():
    image = 50 + np.random.default_rng(0).random((1, 4, 32, 12))
    member = Distribution(image, ["kspace-motion shift=0,2,2 angle=3"]).draw(0, 1)
    change = np.abs(np.fft.fft(member.image - image, axis=2)).mean((0, 1, 3))
    assert change[0] < 0.01 and change.max() > 0.3 and not member.movers
    np.testing.assert_allclose(Distribution(image, ["kspace-motion shift=0"]).draw(0, 0).image, image, rtol=1e-5)
