import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from tests.tasks.figures import measure
from tests.tasks.test_regions import REGIONS, nested
from unet_star.results.pages import volumes, write_page
from unet_star.results.pages.witnesses import Shown

BEAM = "beam-hardening low=0 high=20"
RED, BLUE = [0xE8, 0x29, 0x0B, 255], [0x1E, 0x9B, 0xFF, 255]
GRID = unet_star.Preprocessing(spacing=(2, 1, 1))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    """Fails the test on any script error or any request other than for a local file."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 1400}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
    yield page
    assert not faults


def open_page(tab, folder):
    tab.goto(unet_star.report(folder).as_uri())
    tab.get_by_text("Voxel (z, y, x)").wait_for()


def test_the_viewer_opens_at_the_worst_slice_and_draws_voxels_where_they_are(tab, model, grey, tmp_path):
    scan = sitk.GetImageFromArray(grey)
    scan.SetDirection(np.diag([-1.0, -1.0, 1.0]).ravel())
    sitk.WriteImage(scan, tmp_path / "<script>.nii")
    result = unet_star.analyze(model, tmp_path / "<script>.nii", BEAM, tmp_path / "out")
    open_page(tab, tmp_path / "out")
    assert tab.inner_text("h1") == "Robustness on <script>.nii" and tab.locator("canvas").count() == 6
    flips = (result.verdicts > 0).sum((1, 2))
    z = int(tab.input_value("[data-axis='0']"))
    assert flips[z] == flips.max()

    axial = tab.locator("canvas").first
    for y, x in np.argwhere(result.verdicts[z] == 2).tolist():
        across, down = (9.7 - x) / 10, (8.7 - y) / 10  # the patient's right on the left, and the front at the top
        side = axial.bounding_box()["width"]
        axial.click(position={"x": across * side, "y": down * side})
        is_lost = result.reference[z, y, x]
        assert f"({z}, {y}, {x}): {'class 1' if is_lost else 'background'}, unstable" in tab.inner_text("#readout")
        pixel = f"c => [...c.getContext('2d').getImageData({across} * c.width, {down} * c.height, 1, 1).data]"
        assert axial.evaluate(pixel) == (RED if is_lost else BLUE)
    tab.uncheck("#overlay")
    assert axial.evaluate(pixel) not in (RED, BLUE)


def test_the_list_reaches_every_flip_with_a_witness_that_flips_it(tab, build, grey, tmp_path):
    scan = sitk.GetImageFromArray(grey)
    scan.SetSpacing((0.8, 1.5, 2.0))
    scan.SetOrigin((-3.0, 4.0, 50.0))
    sitk.WriteImage(scan, tmp_path / "scan.nii")
    result = unet_star.analyze(build(3), tmp_path / "scan.nii", "offset low=-9 high=9", tmp_path / "out")
    flips, visited = np.argwhere(result.verdicts > 0).tolist(), []
    assert len(result.witnesses) > 1 and len(set(result.reference.flat)) == 3
    open_page(tab, tmp_path / "out")
    for _ in flips:
        tab.keyboard.press("n")
        visited.append(voxel := tab.evaluate("cursor"))
        assert re.fullmatch(
            r"Witness \d, at strength \S+\. It flips the voxel at the cursor\.", tab.inner_text("#shown")
        )
        assert tab.evaluate(
            "witness.volumes.differences[witness.slices.indexOf(cursor[0]) * 80 + offsetOf(cursor) % 80]"
        )
        index = [9 - voxel[2], 7 - voxel[1], voxel[0]]  # the file grows to the left and the back
        left, back, up = scan.TransformIndexToPhysicalPoint(index)
        place = f"{tuple(index)}, at {'RL'[left >= 0]} {abs(left):.1f}, P {back:.1f}, S {up:.1f} mm"
        assert place in tab.inner_text("#readout")
    assert sorted(visited) == flips and tab.locator("#voxels tbody tr").count() == len(flips)
    tab.click("#previous")
    assert tab.evaluate("cursor") == visited[-2]
    assert all(f"class {label}" in tab.inner_text(".legend") for label in (1, 2))


def test_a_timed_out_page_is_alarming_and_lists_its_unknown_voxels(tab, model, grey, tmp_path):
    result = unet_star.analyze(model, grey, BEAM)
    verdicts = result.verdicts.copy()
    verdicts[0, 0, :2] = 3
    command = f"unet-star analyze model.onnx image.npy --perturb '{BEAM}' --out result"
    report = result.report | measure(result.reference, verdicts, 2) | {"status": "timeout", "command": command}
    viewer = volumes.viewer_data(replace(result, verdicts=verdicts, report=report), None)
    tab.goto(write_page(tmp_path, report, viewer=viewer).as_uri())
    tab.get_by_text("Voxel (z, y, x)").wait_for()
    assert tab.inner_text("h1").startswith("Unfinished") and "--resume --timeout" in tab.inner_text(".unfinished")
    tab.select_option("#list", label="voxels that are unknown (2)")
    tab.click("#next")
    assert "(0, 0, 1)" in (readout := tab.inner_text("#readout")) and "unknown" in readout


def test_a_motion_is_shown_against_the_moved_segmentation(tab, model, grey, tmp_path):
    options = unet_star.Options(timeout=20, workers=1)
    unet_star.analyze(model, grey, "translation pixels=0,0,0.05", tmp_path / "out", options=options)
    open_page(tab, tmp_path / "out")
    assert "It flips the voxel" in tab.inner_text("#shown") and "moved with it" in tab.inner_text("figcaption.legend")


def test_a_tolerance_has_a_page_for_each_strength(tab, model, grey, tmp_path):
    found = unet_star.tolerance(model, grey, "offset low=0 high=?", (0, 30), tmp_path / "out", max_fragility=0.03)
    tab.goto(unet_star.report(tmp_path / "out").as_uri())
    for name, strength in found["tolerance"].items():
        tab.get_by_role("link", name=f"at the {name} strength").click()
        assert float(tab.inner_text(".lead code").rpartition("=")[2]) == pytest.approx(strength)
        tab.get_by_role("link", name="Back to the tolerance").click()


def test_a_protocol_prints_on_one_page_and_links_to_its_rows(tab, model, grey, tmp_path):
    found = unet_star.protocol(model, 4 * grey.astype(int) - 400, "ct", tmp_path / "out", preprocessing=GRID)
    tab.goto((tmp_path / "out/report.html").as_uri())
    assert tab.locator("tbody .kind").all_text_contents() == [row["kind"] for row in found["rows"] if row["kind"]]
    assert len(re.findall(rb"/Type\s*/Page\b", tab.pdf(prefer_css_page_size=True))) == 1
    tab.get_by_role("link", name="Noise").click()
    assert tab.inner_text("h1").startswith("Random inputs")
    tab.get_by_role("link", name="Back to the protocol").click()
    assert tab.inner_text("h1") == "Artefact protocol: CT"


def test_the_viewer_names_a_voxels_regions_and_shows_one_alone(tab, grey, tmp_path):
    result = unet_star.analyze(nested(8), grey, BEAM, tmp_path / "out", deployment=REGIONS)
    open_page(tab, tmp_path / "out")
    tab.evaluate(f"cursor.splice(0, 3, ...{np.argwhere(result.reference == 255)[0].tolist()}), refresh()")
    assert " + ".join(f"region {number}" for number in range(8)) in tab.inner_text("#readout")
    picture = tab.locator("canvas").first.evaluate("c => c.toDataURL()")
    tab.select_option("#part", label="region 7")
    assert tab.locator("canvas").first.evaluate("c => c.toDataURL()") != picture


def test_the_overview_sorts_and_links_to_each_scan(tab, model, grey, tmp_path):
    (tmp_path / "scans").mkdir()
    np.save(tmp_path / "scans" / "<b>#1.npy", grey)
    np.save(tmp_path / "scans" / "flat.npy", np.full_like(grey, 250))
    np.save(tmp_path / "scans" / "nan.npy", grey * np.nan)
    unet_star.cohort(model, tmp_path / "scans", BEAM, tmp_path / "out", options=unet_star.Options(workers=1))
    tab.goto(unet_star.report(tmp_path / "out").as_uri())
    names = tab.locator("tbody tr:first-child td:first-child")
    assert names.all_inner_texts() == ["nan.npy", "<b>#1.npy", "flat.npy"]
    tab.get_by_role("button", name="Fragility").click()
    assert names.all_inner_texts() == ["flat.npy", "<b>#1.npy", "nan.npy"]
    tab.get_by_role("link", name="<b>#1.npy").click()
    assert tab.inner_text("h1") == "Robustness on <b>#1.npy"
    tab.get_by_role("link", name="Back to the cohort").click()
    tab.wait_for_selector("[aria-sort]")
    assert names.all_inner_texts() == ["flat.npy", "<b>#1.npy", "nan.npy"]


@pytest.mark.parametrize(("medium", "width"), [("print", 680), ("screen", 960), ("screen", 400)])
def test_a_gated_cohort_is_whole_on_paper_and_in_a_narrow_window(medium, width, tab, model, grey, tmp_path):
    (tmp_path / "scans").mkdir()
    for name, image in {"calm": np.full_like(grey, 250), "frail": grey, "nan": grey * np.nan}.items():
        np.save(tmp_path / "scans" / f"{name}.npy", image)
    settings = {"options": unet_star.Options(workers=1), "preprocessing": GRID, "fail_above": 0.001}
    unet_star.cohort(model, tmp_path / "scans", BEAM, tmp_path / "out", **settings)
    tab.set_viewport_size({"width": width, "height": 900})
    tab.emulate_media(media=medium)
    tab.goto(unet_star.report(tmp_path / "out").as_uri())
    assert tab.locator(".chip").all_inner_texts() == ["failed", "undecided", "passed"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert all(why.bounding_box()["width"] > width / 4 for why in tab.locator(".why").all())
    assert tab.locator("tbody.passed .bar i").first.bounding_box()["width"] == 0
    assert tab.evaluate("getComputedStyle(document.body).printColorAdjust") == "exact"


def test_a_large_page_stays_small_and_hides_no_flip(tab, model, grey, tmp_path):
    small = unet_star.analyze(model, grey, BEAM)
    noise, witness = np.random.default_rng(0).integers(0, 256, (2, 1, 150, 150, 150), np.uint8)
    verdicts = np.zeros(noise.shape[1:], np.uint8)
    verdicts[77, 33, 55] = 2
    result = replace(small, verdicts=verdicts, reference=0 * verdicts, subject=replace(small.subject, image=noise))
    result = replace(result, unstable=np.argwhere(verdicts), witness_of=np.zeros(1, int))
    viewer = volumes.viewer_data(result, lambda _: Shown("Witness 0", witness, verdicts, 0 * verdicts))
    page = write_page(tmp_path, result.report, viewer=viewer)
    assert page.stat().st_size < 15e6
    tab.goto(page.as_uri())
    tab.get_by_text("(77, 33, 55): background, unstable").wait_for()


def test_an_assessment_shows_flip_rates_in_colours_of_its_own(tab, model, grey, tmp_path):
    result = unet_star.assess(model, grey, "gaussian-noise sigma=4", tmp_path / "out", risk=0.1, confidence=0.9)
    open_page(tab, tmp_path / "out")
    z, y, x, *_, rate = map(int, re.findall(r"\d+", tab.inner_text("#readout")))
    assert rate - 1 < 100 * result.flip_rate[z, y, x] <= rate and "statistical guarantee" in tab.inner_text(".likely")
    pixels = tab.locator("canvas").first.evaluate(
        "c => [...new Set(new Uint32Array(c.getContext('2d').getImageData(0, 0, 640, 640).data.buffer))]"
    )
    colours = np.array(pixels, np.uint32).view(np.uint8).reshape(-1, 4).tolist()
    assert [0xD4, 0x14, 0xE8, 255] in colours and RED not in colours
