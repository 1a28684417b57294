import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

import unet_star
from tests.tasks.test_regions import REGIONS, nested
from unet_star.files.pages import volumes, write_page

BEAM = "beam-hardening low=0 high=20"
RED = [0xE8, 0x29, 0x0B, 255]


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


def test_the_viewer_opens_at_the_worst_slice_and_draws_voxels_where_they_are(tab, model, grey, tmp_path):
    scan = sitk.GetImageFromArray(grey)
    scan.SetDirection(np.diag([-1.0, -1.0, 1.0]).ravel())
    sitk.WriteImage(scan, tmp_path / "<script>.nii")
    result = unet_star.analyze(model, tmp_path / "<script>.nii", BEAM, tmp_path / "out")
    tab.goto(unet_star.report(tmp_path / "out").as_uri())
    tab.get_by_text("Voxel (z, y, x)").wait_for()
    assert tab.inner_text("h1") == "Robustness on <script>.nii" and tab.locator("canvas").count() == 6
    flips = (result.verdicts > 0).sum((1, 2))
    z = int(tab.input_value("[data-axis='0']"))
    assert flips[z] == flips.max()

    axial = tab.locator("canvas").first
    for y, x in np.argwhere(result.verdicts[z] == 2).tolist():
        across, down = (9.7 - x) / 10, (8.7 - y) / 10  # the patient's right on the left, and the front at the top
        side = axial.bounding_box()["width"]
        axial.click(position={"x": across * side, "y": down * side})
        assert tab.inner_text("#readout").endswith(f"({z}, {y}, {x}): label {result.reference[z, y, x]}, unstable")
        pixel = f"c => [...c.getContext('2d').getImageData({across} * c.width, {down} * c.height, 1, 1).data]"
        assert axial.evaluate(pixel) == RED
    tab.uncheck("#overlay")
    assert axial.evaluate(pixel) != RED
    tab.click("#next")
    assert tab.input_value("[data-axis='0']") != str(z) and "unstable" in tab.inner_text("#readout")


def test_the_viewer_names_a_voxels_regions_and_shows_one_alone(tab, grey, tmp_path):
    result = unet_star.analyze(nested(8), grey, BEAM, tmp_path / "out", deployment=REGIONS)
    tab.goto(unet_star.report(tmp_path / "out").as_uri())
    tab.get_by_text("Voxel (z, y, x)").wait_for()
    tab.evaluate(f"cursor.splice(0, 3, ...{np.argwhere(result.reference == 255)[0].tolist()}), refresh()")
    assert f"regions {' + '.join(map(str, range(8)))}, " in tab.inner_text("#readout")
    picture = tab.locator("canvas").first.evaluate("c => c.toDataURL()")
    tab.select_option("#region", label="region 7")
    assert tab.locator("canvas").first.evaluate("c => c.toDataURL()") != picture


def test_the_overview_sorts_and_links_to_each_scan(tab, model, grey, tmp_path):
    (tmp_path / "scans").mkdir()
    np.save(tmp_path / "scans" / "<b>#1.npy", grey)
    np.save(tmp_path / "scans" / "flat.npy", np.full_like(grey, 250))
    np.save(tmp_path / "scans" / "nan.npy", grey * np.nan)
    unet_star.cohort(model, tmp_path / "scans", BEAM, tmp_path / "out", options=unet_star.Options(workers=1))
    tab.goto(unet_star.report(tmp_path / "out").as_uri())
    names = tab.locator("tbody td:first-child")
    assert names.all_inner_texts() == ["nan.npy", "<b>#1.npy", "flat.npy"]
    tab.get_by_role("button", name="Fragility").click()
    assert names.all_inner_texts() == ["flat.npy", "<b>#1.npy", "nan.npy"]
    tab.get_by_role("link", name="<b>#1.npy").click()
    assert tab.inner_text("h1") == "Robustness on <b>#1.npy"


def test_a_large_page_stays_small_and_hides_no_flip(tab, model, grey, tmp_path):
    small = unet_star.analyze(model, grey, BEAM)
    noise, witness = np.random.default_rng(0).integers(0, 256, (2, 1, 150, 150, 150), np.uint8)
    verdicts = np.zeros(noise.shape[1:], np.uint8)
    verdicts[77, 33, 55] = 2
    result = replace(small, verdicts=verdicts, reference=0 * verdicts, subject=replace(small.subject, image=noise))
    page = write_page(tmp_path, result.report, viewer=volumes.viewer_data(result, (witness, verdicts)), caption="")
    assert page.stat().st_size < 15e6
    tab.goto(page.as_uri())
    tab.get_by_text("(76, 33, 55): label 0, unstable").wait_for()


def test_an_assessment_shows_flip_rates_in_colours_of_its_own(tab, model, grey, tmp_path):
    result = unet_star.assess(model, grey, "gaussian-noise sigma=4", tmp_path / "out", risk=0.1, confidence=0.9)
    tab.goto(unet_star.report(tmp_path / "out").as_uri())
    tab.get_by_text("Voxel (z, y, x)").wait_for()
    z, y, x, _, rate = map(int, re.findall(r"\d+", tab.inner_text("#readout")))
    assert rate - 1 < 100 * result.flip_rate[z, y, x] <= rate and "statistical guarantee" in tab.inner_text(".likely")
    pixels = tab.locator("canvas").first.evaluate(
        "c => [...new Set(new Uint32Array(c.getContext('2d').getImageData(0, 0, 640, 640).data.buffer))]"
    )
    colours = np.array(pixels, np.uint32).view(np.uint8).reshape(-1, 4).tolist()
    assert [0xD4, 0x14, 0xE8, 255] in colours and RED not in colours
