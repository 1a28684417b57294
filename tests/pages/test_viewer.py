"""The page of one analysis or assessment, in Chromium."""

import re
import shlex
from dataclasses import replace

import numpy as np
import pytest

import unet_star
from tests.pages.cases import (
    BEAM,
    BLUE,
    GREY,
    MAGENTA,
    ONE,
    RED,
    column,
    cursor,
    eight_organs,
    nearest_level,
    open_page,
    pixels,
    shown,
    style,
    write_scan,
)
from tests.tasks.conftest import tiny_network
from tests.tasks.figures import measure
from tests.tasks.test_regions import REGIONS, nested
from unet_star.printing import down
from unet_star.results.pages import lists, volumes, witnesses, write_page
from unet_star.results.pages.witnesses import Shown


def analysed(tab, folder, model, image, perturb, **settings):
    result = unet_star.analyze(model, image, perturb, folder, options=ONE, **settings)
    open_page(tab, unet_star.report(folder).parent)
    return result


def test_the_viewer_opens_at_the_worst_slice_and_draws_voxels_where_they_are(tab, tmp_path):
    write_scan(tmp_path / "<script>.nii", GREY, direction=(-1, -1, 1))
    result = analysed(tab, tmp_path / "out", tiny_network(), tmp_path / "<script>.nii", BEAM)
    assert tab.inner_text("h1") == "Robustness on <script>.nii" and tab.locator("canvas").count() == 6
    flips = (result.verdicts > 0).sum((1, 2))
    z = int(tab.input_value("[data-axis='0']"))
    assert flips[z] == flips.max()

    axial = tab.locator("canvas").first
    for y, x in np.argwhere(result.verdicts[z] == 2).tolist():
        across, below = (9.7 - x) / 10, (8.7 - y) / 10  # the patient's right on the left, and the front at the top
        side = axial.bounding_box()["width"]
        axial.click(position={"x": across * side, "y": below * side})
        is_lost, pixel = result.reference[z, y, x], (640 * across, 640 * below, 1, 1)
        assert f"({z}, {y}, {x}): {'class 1' if is_lost else 'background'}, unstable" in tab.inner_text("#readout")
        assert pixels(axial, pixel) == {RED if is_lost else BLUE: 1}
    assert (style(axial, "outlineStyle"), style(axial, "outlineWidth")) == ("solid", "3px")
    tab.uncheck("#overlay")
    assert not pixels(axial).keys() & {RED, BLUE}
    assert {(0, 0, 0), (255, 255, 255)} <= pixels(tab.locator("canvas").nth(1), (305, 5, 30, 35)).keys()


def test_the_list_reaches_every_flip_with_a_witness_that_flips_it(tab, tmp_path):
    scan = write_scan(tmp_path / "scan.nii", GREY[:3], (0.8, 1.5, 2.0), (-3.0, 4.0, 50.0))
    result = analysed(tab, tmp_path / "out", tiny_network(3), tmp_path / "scan.nii", "offset low=-4 high=4")
    flips, visited = np.argwhere(result.verdicts > 0).tolist(), []
    assert len(result.witnesses) > 1 and len(set(result.reference.flat)) == 3
    for _ in flips:
        tab.keyboard.press("n")
        visited.append(voxel := cursor(tab))
        words = r"Witness \d, at strength \S+ scan units\. It flips the voxel at the cursor\."
        assert re.fullmatch(words, shown(tab))
        assert tab.evaluate("unpacked.volumes.then((own) => own.labels[offsetOf(cursor)])") != result.reference[voxel]
        index = [9 - voxel[2], 7 - voxel[1], voxel[0]]  # the file grows to the left and the back
        left, back, up = scan.TransformIndexToPhysicalPoint(index)
        place = f"{tuple(index)}, at {'RL'[left >= 0]} {abs(left):.1f}, P {back:.1f}, S {up:.1f} mm"
        assert place in tab.inner_text("#readout")
    assert sorted(map(list, visited)) == flips and tab.locator("#voxels tbody tr").count() == len(flips)
    tab.click("#previous")
    assert cursor(tab) == visited[-2]
    assert all(f"class {label}" in tab.inner_text(".legend") for label in (1, 2))

    worst = min(result.report["classes"], key=lambda one: one["dice_at_least"])
    assert tab.inner_text(".verdict").startswith(f"The worst structure is class {worst['label']}")
    assert column(tab, "#structures", "Dice with the clean")[0].startswith(f"≥\xa0{down(worst['dice_at_least'])}")


def test_padding_has_no_place_in_the_scan(tab, tmp_path):
    write_scan(tmp_path / "scan.nii", np.full((2, 8, 10), 400, np.int16))
    steps = unet_star.Preprocessing(size=(6, 8, 10), fill=45)
    analysed(
        tab,
        tmp_path / "out",
        nearest_level([0, 100]),
        tmp_path / "scan.nii",
        BEAM.replace("=0", "=-20"),
        preprocessing=steps,
    )
    assert "It is padding, outside the scan" in tab.inner_text("#readout")
    assert set(column(tab, "#voxels", "Scan's i, j, k")) == {"outside the scan"}
    tab.locator("[data-axis='0']").fill("2")
    assert re.search(r"\(i, j, k\) = \(\d, \d, 0\)", tab.inner_text("#readout"))


def test_a_partly_proved_timeout_is_alarming_and_lists_all_unknown_voxels_from_the_organ_outwards(tab, proof, tmp_path):
    reference = np.zeros_like(proof.reference)
    reference[3:5, 4:7, 5:8] = 1
    verdicts = np.full_like(reference, 3)
    verdicts[4, 4:7, 5:8], verdicts[3, 4, 5] = 0, 2
    command = f"unet-star analyze model.onnx image.npy --perturb '{BEAM}' --out result"
    report = proof.report | measure(reference, verdicts, 2) | {"status": "timeout", "command": command}
    result = replace(proof, verdicts=verdicts, reference=reference, report=report)
    open_page(tab, write_page(tmp_path, report, viewer=volumes.viewer_data(result, None)).parent)
    assert tab.inner_text("h1").startswith("Unfinished") and "--resume --timeout" in tab.inner_text(".unfinished")
    assert "Another 9 voxels are proved" in tab.inner_text(".verdict")

    tab.focus("#list")
    tab.select_option("#list", label="voxels that are unknown (470)")
    assert reference[cursor(tab)] and tab.inner_text("#place") == "1 of 470"
    tab.keyboard.press("n")
    assert reference[cursor(tab)] and tab.inner_text("#place") == "2 of 470" and "unknown" in tab.inner_text("#readout")
    tab.locator(".list").evaluate("box => box.scrollTop = box.scrollHeight")
    tab.get_by_role("cell", name="0, 0, 0", exact=True).click()
    assert cursor(tab) == (0, 0, 0) and tab.inner_text("#place") == "470 of 470"


def test_a_motion_is_shown_against_the_moved_segmentation(tab, tmp_path):
    analysed(tab, tmp_path, tiny_network(), GREY, "translation pixels=0,0,0.05")
    assert "It flips the voxel" in shown(tab) and "moved with it" in tab.inner_text("figcaption.legend")


def test_the_viewer_names_a_voxels_regions_and_shows_one_alone(tab, tmp_path):
    result = analysed(tab, tmp_path, nested(8), GREY, BEAM, deployment=REGIONS)
    tab.evaluate(f"goTo({np.argwhere(result.reference == 255)[0].tolist()})")
    assert " + ".join(f"region {number}" for number in range(8)) in tab.inner_text("#readout")
    picture = pixels(tab.locator("canvas").first)
    tab.select_option("#part", label="region 7")
    assert pixels(tab.locator("canvas").first) != picture


def test_a_thinned_volume_stays_small_hides_no_flip_and_opens_near_it(tab, proof, tmp_path):
    noise, witness = np.random.default_rng(0).integers(0, 256, (2, 1, 150, 150, 150), np.uint8)
    verdicts = np.zeros(noise.shape[1:], np.uint8)
    verdicts[77, 33, 55] = 2
    result = replace(proof, verdicts=verdicts, reference=0 * verdicts, subject=replace(proof.subject, image=noise))
    result = replace(result, unstable=np.argwhere(verdicts), witness_of=np.zeros(1, int))
    viewer = volumes.viewer_data(result, lambda _: Shown("Witness 0", witness, verdicts, 0 * verdicts))
    assert write_page(tmp_path, result.report, viewer=viewer).stat().st_size < 15e6
    open_page(tab, tmp_path)
    assert "(77, 33, 55): background, unstable" in tab.inner_text("#readout") and "2 × 1 × 1" in tab.inner_text(
        "#viewer"
    )
    assert pixels(tab.locator("canvas").first)[BLUE] >= 12**2
    tab.locator("#zoom").fill("1")
    assert pixels(tab.locator("canvas").first)[BLUE] >= 7**2


def test_of_too_many_voxels_the_list_keeps_the_first_by_rank(monkeypatch):
    monkeypatch.setattr(lists, "MOST_LISTED", 50)
    rank = np.random.default_rng(0).permutation(480).reshape(6, 8, 10)
    last = np.unravel_index(rank.argmax(), rank.shape)
    kept = lists.ranked_voxels(rank >= 0, lambda voxels: rank[*voxels.T], last)
    assert rank[*kept.T].tolist() == [*range(49), 479]


def test_an_assessment_opens_on_its_worst_draw_and_says_what_it_is_not(tab, organs):
    result, folder = organs
    open_page(tab, folder)
    dices = np.array(result.sample.figures)[:, :, 0]
    draw, structure = np.unravel_index(dices.argmin(), dices.shape)
    name = f"Draw {draw}, the worst: Dice {down(dices.min())} with the clean segmentation, for class {structure}"
    assert shown(tab) == f"{name}. It flips the voxel at the cursor." and "not a proof" in tab.inner_text(".likely")
    assert f"flipped in {result.sample.times[cursor(tab)]} of {len(dices)} draws" in tab.inner_text("#readout")
    colours = pixels(tab.locator("canvas").first)
    assert MAGENTA in colours and RED not in colours
    tab.locator("#voxels tbody tr").nth(150).click()
    assert not shown(tab).startswith(name)
    tab.get_by_role("button", name="Worst draw").click()
    assert shown(tab).startswith(name)


def test_the_flips_sort_by_their_rate(tab, organs):
    result, folder = organs
    open_page(tab, folder)
    times = np.sort(result.sample.times[result.sample.times > 0])
    for expected in times[::-1], times:
        tab.get_by_role("button", name="Flip rate").click()
        assert [int(text.split()[2]) for text in column(tab, "#voxels", "Flip rate")] == expected[:200].tolist()


def test_classes_have_a_table_with_the_worst_first_and_colours_of_their_own(tab, organs):
    result, folder = organs
    open_page(tab, folder)
    classes = sorted(result.report["likely"]["classes"], key=lambda one: one["dice_at_least"])
    names = [name.strip() for name in column(tab, "#structures", "Structure")]
    assert names == [*(f"Class {one['label']}" for one in classes), "All together"]
    assert len({style(swatch, "borderColor") for swatch in tab.locator("#structures .swatch").all()}) == 8


def test_choosing_a_class_takes_the_cursor_the_marks_and_the_list_to_it(tab, organs):
    result, folder = organs
    open_page(tab, folder)
    tab.select_option("#part", label="class 2")
    assert "It flips the voxel" in shown(tab) and (result.reference[cursor(tab)] == 2 or "class 2" in shown(tab))
    tab.get_by_role("link", name="Class 7").click()
    assert tab.input_value("#part") == "7"
    rows = zip(column(tab, "#voxels", "Clean label"), column(tab, "#voxels", "Becomes"), strict=True)
    assert all("class 7" in row for row in rows)
    own = np.count_nonzero(result.sample.times[result.reference == 7])
    assert column(tab, "#voxels", "Clean label").count("class 7") == own > 3
    for _ in range(4):
        tab.click("#next")
        assert "class 7" in tab.inner_text("#voxels [aria-selected=true]")

    tab.locator("[data-axis='0']").fill("2")  # of the first four classes, none of which becomes the seventh
    assert MAGENTA not in pixels(tab.locator("canvas").first)
    tab.select_option("#part", label="all classes")
    tab.locator("[data-axis='0']").fill("2")
    assert MAGENTA in pixels(tab.locator("canvas").first)


def test_a_slice_that_did_not_fit_keeps_its_witness_and_gives_a_command_that_runs(tab, run, tmp_path, monkeypatch):
    monkeypatch.setattr(witnesses.Gallery, "is_full", False)
    monkeypatch.setattr(witnesses, "MOST_BYTES", 0)
    image = np.zeros((5, 4, 4), np.float32)
    image[1, :, 1:], image[3, 1, 1] = 55, 45
    analysed(tab, tmp_path, nearest_level([0, 100]), image, "offset low=-10 high=10")
    tab.get_by_role("cell", name="3, 1, 1").click()
    name = shown(tab).partition(". ")[0]
    tab.locator("[data-axis='0']").fill("4")
    assert shown(tab) == f"{name}. This slice of it did not fit in the page."
    monkeypatch.chdir(tmp_path)
    words = shlex.split(tab.inner_text("#command"))
    assert run(*words[1:]).code == 0 and np.load(words[-1])[0, 3, 1, 1] > 50


@pytest.mark.parametrize(
    ("perturb", "draws", "title", "cause"),
    [
        ("offset low=-30 high=30", 5, "Observed inputs", "only what these inputs did"),
        ("offset low=-30 high=-30", None, "A fixed change", "no randomness"),
    ],
)
def test_what_was_only_observed_has_no_bound_and_no_envelope(tab, tmp_path, perturb, draws, title, cause):
    unet_star.assess(nearest_level(range(0, 900, 100)), eight_organs(), perturb, tmp_path, draws=draws, options=ONE)
    open_page(tab, unet_star.report(tmp_path).parent)
    assert tab.inner_text("h1").startswith(title) and cause in tab.inner_text(".observation")
    assert "It flips the voxel" in shown(tab) and not tab.locator(".likely").count()
    assert not re.search("envelope|at least|≥|≤|confidence", tab.inner_text("body"), re.IGNORECASE)
