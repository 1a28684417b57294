"""`realise`, `expected_labels` and `split`, against SciPy and DeepG's own output."""

import json
import pickle

import numpy as np
import pytest
from scipy import ndimage

from specs import SpecError, perturb
from specs.input_set import VARIES

random = np.random.default_rng(0)
PICTURE, VOLUME = random.random((3, 1, 7, 10)), 50 + 100 * random.random((2, 5, 6, 7))


def resample(image, forward, fill, order=1):
    """Move `[channel, z, y, x]` by a forward 4 x 4 matrix on centred (z, y, x, 1)."""
    centre = np.eye(4)
    centre[:3, 3] = (np.array(image.shape[1:]) - 1) / 2
    matrix = centre @ np.linalg.inv(forward) @ np.linalg.inv(centre)
    return np.array([ndimage.affine_transform(c, matrix, order=order, mode="grid-constant", cval=fill) for c in image])


def turn(degrees, one, other):
    matrix, angle = np.eye(4), np.radians(degrees)
    matrix[np.ix_([one, other], [one, other])] = [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    return matrix


def shift(*voxels):
    matrix = np.eye(4)
    matrix[:3, 3] = voxels
    return matrix


@pytest.mark.parametrize("name", ["mnist", "fashion", "cifar"])
def test_agrees_with_deepg(shared, name):
    cases = np.load(shared / "geometric" / "transforms_reference.npz")
    words = {  # the phrase, and the middle and half-width of its range
        "rotate": ("rotation degrees=40", 0, 40),
        "translate": ("translation pixels=3,3", 0, 3),
        "scale": ("scale percent=30", 1, 0.3),
        "shear": ("shear percent=25", 0, 0.25),
    }
    for case, expected in enumerate(cases[f"{name}_out"]):
        steps = json.loads(str(cases["steps"][case]))
        texts = [words[word][0] for word, *_ in steps] + ["brightness contrast=20 offset=0.1"]
        point = [(value - words[word][1]) / words[word][2] for word, *values in steps for value in values]
        point += [(cases["contrast"][case] - 1) / 0.2, cases["brightness"][case] / 0.1]
        for image, result in zip(cases[f"{name}_in"], expected, strict=True):
            moved = perturb(image[:, None] / 255, texts).realise((np.array(point) + 1) / 2)
            np.testing.assert_allclose(moved[:, 0], result, atol=1e-12)


def test_motions_in_a_row_are_interpolated_once():
    texts = ["shear percent=20", "rotation degrees=30", "scale percent=10", "translation pixels=2,1"]
    shear = np.eye(4)
    shear[2, 1] = 0.2
    forward = shift(0, -1, 1) @ np.diag([1, 0.9, 0.9, 1]) @ turn(15, 2, 1) @ shear
    moved = perturb(PICTURE, texts).realise(np.array([1, 0.75, 0, 0.75, 0]))
    np.testing.assert_allclose(moved, resample(PICTURE, forward, 0), atol=1e-12)


@pytest.mark.parametrize(("axis", "plane"), [("z", (2, 1)), ("x", (1, 0)), ("y", (0, 2))])
def test_rotation_in_a_volume_respects_spacing(axis, plane):
    spacing = np.diag([3, 1, 0.7, 1])
    moved = perturb(VOLUME, [f"rotation degrees=20 axis={axis}"], (3, 1, 0.7)).realise(np.ones(1))
    forward = np.linalg.inv(spacing) @ turn(20, *plane) @ spacing
    np.testing.assert_allclose(moved, resample(VOLUME, forward, VOLUME.min()), atol=1e-10)


def test_steps_apply_in_the_order_given():
    texts = ["brightness contrast=10 offset=500", "translation pixels=1,0,0.5 fill=-7", "beam-hardening low=0 high=9"]
    moved = perturb(VOLUME, texts).realise(np.array([1, 1, 0.75, 0.1, 0, 1]))
    expected = perturb(resample(1.1 * VOLUME + 500, shift(0.5, 0, -0.5), -7), texts[2:]).realise(np.ones(1))
    np.testing.assert_allclose(moved, expected, atol=1e-10)


def test_one_channel_moves_alone_and_leaves_the_labels():
    images, labels = perturb(VOLUME, ["translation pixels=0,0,1 channel=1"]), np.arange(210).reshape(5, 6, 7) % 3
    moved = images.realise(np.ones(3))
    np.testing.assert_array_equal(moved[0], VOLUME[0])
    np.testing.assert_allclose(moved[1, ..., 1:], VOLUME[1, ..., :-1])
    np.testing.assert_array_equal(images.expected_labels(labels, np.zeros(3), np.ones(3)), labels)


def test_the_middle_is_the_clean_image_after_pickling():
    images = perturb(VOLUME, ["rotation degrees=9 axis=y", "scale percent=5", "translation pixels=1,2,3"])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(images)).realise(np.full(5, 0.5)), VOLUME)


@pytest.mark.parametrize("width", [0, 0.01, 0.2, 1])
def test_labels_move_to_the_nearest_voxel_or_vary(width):
    random = np.random.default_rng(1)
    labels = random.integers(3, size=(3, 3, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1).repeat(4, 2)
    images = perturb(np.zeros((1, 12, 12, 12)), ["rotation degrees=25 axis=z", "translation pixels=1,0,2"])
    low = random.random(4) * (1 - width)
    expected = images.expected_labels(labels, low, low + width)
    settled = expected != VARIES
    assert settled.mean() >= {0: 1, 0.01: 0.9, 0.2: 0.3, 1: 0}[width]
    for degrees, z, _, x in 2 * (low + width * random.random((60, 4))) - 1:
        moved = resample(labels[None], shift(z, 0, 2 * x) @ turn(25 * degrees, 2, 1), 0, order=0)[0]
        np.testing.assert_array_equal(moved[settled], expected[settled])


def test_a_classifier_keeps_its_label_and_a_cropped_output_is_refused():
    images, box = perturb(VOLUME, ["translation pixels=9,9,9"]), (np.zeros(3), np.ones(3))
    assert images.expected_labels(np.full((1, 1, 1), 4), *box).item() == 4
    with pytest.raises(SpecError, match="output of the image's size"):
        images.expected_labels(np.zeros((3, 4, 5), np.uint8), *box)


def test_splits_go_to_kinks_first_and_skip_ranges_of_zero():
    assert perturb(PICTURE, ["rotation degrees=5"]).split(np.array([0.4]), np.ones(1)) == (0, 0.5)
    images = perturb(VOLUME, ["translation pixels=0,2,2"])
    assert images.split(np.array([0, 0.5, 0.7]), np.array([1, 0.75, 0.9])) == (2, 0.75)
    assert images.split(np.array([0, 0.5, 0.8]), np.array([1, 0.75, 0.81])) == (1, 0.625)
    assert images.split(np.array([0, 0.5, 0.5]), np.array([1, 0.5, 0.5])) is None


@pytest.mark.parametrize(
    ("image", "texts", "message"),
    [
        (PICTURE, ["scale percent=100"], "below 100"),
        (PICTURE, ["rotation degrees=-1"], "must not be negative"),
        (PICTURE, ["rotation degrees=1e9"], "at most 360"),
        (PICTURE, ["rotation degrees=1 axis=y"], "z in a 2D image"),
        (VOLUME, ["rotation degrees=1"], "needs axis="),
        (VOLUME, ["rotation degrees=1 axis=w"], "z, y or x"),
        (VOLUME, ["translation pixels=1,1"], "Z,Y,X"),
        (PICTURE, ["translation pixels=1,1,1"], "X,Y in a 2D"),
        (PICTURE, ["translation pixels=1,-1"], "must not be negative"),
        (PICTURE, ["brightness contrast=101 offset=0"], "at most 100"),
        (PICTURE * 255, ["brightness contrast=1 offset=0"], "clipped to the range 0 to 1"),
        (PICTURE, ["scale percent=1 fill=0", "shear percent=1 fill=1"], "same fill"),
        (PICTURE, ["rotation degrees=1"] * 30, "fewer parameters"),
    ],
)
def test_bad_input_is_named(image, texts, message):
    with pytest.raises(SpecError, match=message):
        perturb(image, texts)
