"""The document of a protocol over a cohort, in a browser."""

import shutil

import unet_star
from tests.tasks.test_cohort_protocol import FIXTURE

MARGINS = """() => [...document.styleSheets[0].cssRules].filter(rule => rule instanceof CSSPageRule)
    .flatMap(rule => [...rule.cssRules]).map(rule => rule.style.content)"""


def test_each_sheet_is_named_the_plots_show_each_scan_and_the_worst_case_opens(tab, tmp_path):
    tab.goto(unet_star.report(shutil.copytree(FIXTURE, tmp_path / "stored")).as_uri())
    title, outcome, _, number = tab.evaluate(MARGINS)
    assert (title, outcome) == (r'"Release \"3\" </style>: new.onnx on 2 scans"', '"Failed"')
    assert "counter(page)" in number
    lost = tab.locator("figure", has_text="tumour: count of lost lesions")
    assert lost.locator("circle").count() == 8 and lost.locator("circle.beyond").text_content().startswith("c.nii.gz")
    assert tab.get_by_role("heading", name="By site").is_visible()
    tab.set_viewport_size({"width": 390, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
    tab.locator(".cases a").first.click()
    assert "Drift" in tab.inner_text("body") and "Failed" in tab.inner_text("body")
