"""One browser, and result folders that are each made once."""

import shutil

import pytest

import unet_star
from tests.pages.cases import BEAM, GREY, ONE, eight_organs, nearest_level
from tests.tasks.conftest import tiny_network


@pytest.fixture(scope="package")
def window():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page, faults = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or faults.append(request.url))
        yield page, faults


@pytest.fixture
def tab(window):
    """Fails the test on any script error or any request other than for a local file."""
    page, faults = window
    faults.clear()
    page.set_viewport_size({"width": 1200, "height": 1400})
    page.emulate_media(media="screen")
    yield page
    assert not faults


@pytest.fixture(scope="package")
def proof():
    return unet_star.analyze(tiny_network(), GREY, BEAM, options=ONE)


@pytest.fixture(scope="package")
def organs(tmp_path_factory):
    """An assessment of nine classes, and its folder."""
    folder, model = tmp_path_factory.mktemp("organs"), nearest_level(range(0, 900, 100))
    settings = {"risk": 0.3, "confidence": 0.8, "options": ONE}
    result = unet_star.assess(model, eight_organs(), "gaussian-noise sigma=8", folder, **settings)
    unet_star.report(folder)
    return result, folder
