import numpy as np
import pytest
from scipy import stats

from specs import SpecError, perturb
from specs.distribution import Distribution


def drawn(image, texts, count=1, spacing=None):
    distribution = Distribution(image, texts, spacing)
    return np.stack([distribution.draw(0, index).image for index in range(count)])


def test_gaussian_noise_is_normal_and_keeps_to_its_channel():
    (image,) = drawn(np.full((2, 20, 20, 20), 7), ["gaussian-noise sigma=3 channel=1"])
    assert (image[0] == 7).all() and stats.kstest(image[1].ravel(), stats.norm(7, 3).cdf).pvalue > 0.01


def test_correlated_noise_has_its_deviation_everywhere_and_its_length_in_millimetres():
    noise = drawn(np.zeros((1, 3, 4, 5)), ["gaussian-noise sigma=2 length=2mm"], 4000, (4, 2, 1))[:, 0]
    assert np.allclose(noise.std(0), 2, rtol=0.06)
    for neighbour, millimetres in ((1, 0, 0), 4), ((0, 1, 0), 2), ((0, 0, 1), 1), ((0, 0, 4), 4):
        correlation = np.corrcoef(noise[:, 0, 0, 0], noise[:, *neighbour])[0, 1]
        assert correlation == pytest.approx(np.exp(-(millimetres**2) / 16), abs=0.04)


@pytest.mark.parametrize(("value", "text", "zero"), [(3, "", 0), (-2, " zero=-5", -5)])
def test_rician_noise_follows_rices_law(value, text, zero):
    image = drawn(np.full((1, 20, 20, 20), value), [f"rician-noise sigma=2{text}"])
    assert stats.kstest(image.ravel(), stats.rice(3 / 2, zero, 2).cdf).pvalue > 0.01


def test_bounded_parameters_are_uniform_and_steps_keep_their_order():
    texts = ["gaussian-noise sigma=100", "patch corner=0,0,0 size=2 low=4 high=6"]
    images = drawn(np.zeros((1, 3, 3, 3)), texts, 200)[:, 0]
    assert stats.kstest(images[:, :2, :2, :2].ravel(), stats.uniform(4, 2).cdf).pvalue > 0.01
    assert images[:, 2].std() > 90 and drawn(np.zeros((1, 3, 3, 3)), texts[::-1], 200)[:, 0, 0, 0, 0].std() > 80


def test_labels_move_with_a_drawn_image():
    labels = np.zeros((9, 9, 9), np.uint8)
    labels[2:7, 2:7, 2:7] = 1
    member = Distribution(labels[None], ["translation pixels=0,0,2", "gaussian-noise sigma=0"]).draw(1, 0)
    assert np.array_equal(member.moved(labels), member.image[0] > 0.5) and (member.moved(labels) != labels).any()


def test_a_large_image_moves_slab_by_slab_as_it_would_whole(monkeypatch):
    labels = np.random.default_rng(0).integers(0, 4, (7, 5, 6))
    distribution = Distribution(labels[None], ["rotation degrees=40 axis=x", "translation pixels=2,1,0"])
    whole = distribution.draw(0, 0)
    expected = whole.moved(labels)
    monkeypatch.setattr("specs.geometry.motion.SLAB", 90)
    assert np.allclose(distribution.draw(0, 0).image, whole.image) and np.array_equal(whole.moved(labels), expected)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gaussian-noise sigma=-1", "must not be negative"),
        ("gaussian-noise sigma=1 length=2mm", "needs the size of a voxel"),
        ("gaussian-noise sigma=1 length=2cm", "finite number"),
        ("rician-noise sigma=1", "give zero="),
    ],
)
def test_bad_noise_is_refused(text, cause):
    with pytest.raises(SpecError, match=cause):
        Distribution(-np.ones((1, 2, 2, 2)), [text])


@pytest.mark.parametrize("word", ["gaussian-noise", "rician-noise"])
def test_unbounded_noise_is_no_set(word):
    with pytest.raises(SpecError, match="assess"):
        perturb(np.ones((1, 2, 2, 2)), [f"{word} sigma=1"])
