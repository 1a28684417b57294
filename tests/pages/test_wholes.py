"""The pages of tolerances, protocols and cohorts, and of their parts, in Chromium."""

import html
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import unet_star
from tests.pages.cases import BEAM, GREY, GRID, ONE, column, cursor, nearest_level, open_page, shown, style, write_scan
from tests.tasks.conftest import tiny_network
from tests.tasks.figures import measure
from unet_star.printing import down
from unet_star.results.pages import write_page
from unet_star.results.pages.record import runnable
from unet_star.results.pages.strengths import unit_of
from unet_star.study.limits import MEASURES, Measure

FIXTURES = Path(__file__).parents[1] / "tasks/fixtures"
QUICK = {"risk": 0.3, "confidence": 0.8}
LATIN = os.fsdecode(b"caf\xe9.npy")


def protocol_of(folder, *perturbations):
    rows = [f'[[artefact]]\nname = "<i>Row {n}"\nperturb = "{text}"' for n, text in enumerate(perturbations, 1)]
    (folder / "own.toml").write_text("\n".join(['format = 1\nname = "Own"\n[limits]\nmin_dice = 0.8', *rows]))
    return unet_star.protocol(tiny_network(), GREY, folder / "own.toml", folder / "out", options=ONE, **QUICK)


def facts(tab):
    return dict(zip(tab.locator("dt").all_inner_texts(), tab.locator("dd").all_inner_texts(), strict=True))


@pytest.fixture(scope="module")
def tolerance(tmp_path_factory):
    """The artefact lies in slice 1 of a CT, and flips voxels of slice 3, of which some gain and some lose."""
    folder = tmp_path_factory.mktemp("tolerance")
    image = np.full((5, 9, 9), -1000, np.int16)
    image[1, 1:8, 1:8] = np.linspace(-70, 270, 49).reshape(7, 7)
    write_scan(folder / "ct.nii", image)
    text, model = "beam-hardening low=-? high=? slices=1,1", nearest_level([0, 101], below=2)
    found = unet_star.tolerance(model, folder / "ct.nii", text, (0, 400), folder / "out", min_dice=0.9, options=ONE)
    return found, unet_star.report(folder / "out").parent


@pytest.fixture(scope="module")
def failed_protocol(tmp_path_factory):
    folder, image = tmp_path_factory.mktemp("ct"), 4 * GREY.astype(int) - 400
    return unet_star.protocol(tiny_network(), image, "ct", folder, preprocessing=GRID, options=ONE, **QUICK), folder


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Smith")
    for name, image in {LATIN: np.full_like(GREY, 250), "<b>#1.npy": GREY, "nan.npy": GREY * np.nan}.items():
        np.save(folder / name, image)
    return folder


@pytest.fixture(scope="module")
def cohort(scans, tmp_path_factory):
    folder = tmp_path_factory.mktemp("Smith")
    onnx.save(tiny_network(), folder / "model.onnx")
    settings = {"options": ONE, "preprocessing": GRID, "fail_above": 0.001}
    found = unet_star.cohort(folder / "model.onnx", scans, BEAM, folder / "out", **settings)
    return found, unet_star.report(folder / "out").parent


def test_each_page_of_a_tolerance_says_its_answer_and_its_strength_with_the_unit(tab, tolerance):
    found, folder = tolerance
    open_page(tab, folder)
    assert facts(tab)["Refuted"].startswith(f"at {found['tolerance']['refuted']:g} HU")
    for name, strength in found["tolerance"].items():
        tab.get_by_role("link", name=f"at the {name} strength").click()
        assert tab.inner_text("h1").startswith(name.capitalize()) and not tab.locator(".unfinished").count()
        assert tab.inner_text(".gate").startswith(f"{name.capitalize()} at {strength:g} HU")
        tab.get_by_role("link", name="Back to the tolerance").click()


def test_going_to_a_witnesss_artefact_keeps_the_witness(tab, tolerance):
    open_page(tab, tolerance[1] / "proved")
    names = set()
    for row in tab.locator("#voxels tbody tr").all():
        row.click()
        names.add(name := shown(tab).partition(". ")[0])
        assert cursor(tab)[0] == 3 and "it lies in z = 1" in tab.inner_text("#artefact")
        tab.locator("[data-axis='0']").fill("2")
        tab.get_by_role("button", name="strongest slice").click()
        assert cursor(tab)[0] == 1 and shown(tab).startswith(name) and "HU" in tab.inner_text("#artefact")
    assert len(names) > 1


def test_one_strength_has_one_proved_dice(tab, tmp_path):
    image = np.float32([[[30, 42, 44, 46, 48, 52, 54, 56, 58, *[100] * 20]]])
    model = nearest_level([0, 101])
    found = unet_star.tolerance(model, image, "offset low=-9 high=?", (0, 30), tmp_path, min_dice=0.9, options=ONE)
    (probe,) = [one for one in found["probes"] if one["strength"] == found["tolerance"]["proved"]]
    part = unet_star.Result.read(tmp_path / "proved")
    assert part.report["dice_at_least"] == probe["dice"][0] > measure(part.reference, part.verdicts, 2)["dice_at_least"]
    open_page(tab, unet_star.report(tmp_path).parent)
    assert tab.locator("dd", has_text=f"at least {down(probe['dice'][0])} with the clean").count() == 1


def test_draws_that_were_stopped_by_their_flips_give_no_guarantee(tab, tmp_path):
    settings = {"max_fragility": 0.2, "assess": unet_star.Sampling(0.5, 0.5), "options": ONE}
    unet_star.tolerance(tiny_network(), GREY, "gaussian-noise sigma=?", (8, 8), tmp_path, **settings)
    open_page(tab, unet_star.report(tmp_path).parent)
    assert "not a proof" in tab.inner_text(".likely")
    tab.get_by_role("link", name="at the exceeded strength").click()
    assert tab.inner_text("h1").startswith("Exceeded") and not tab.locator(".unfinished, .likely").count()


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("noise eps=?", " HU"),
        ("patch corner=0,0,0 size=? low=0 high=5", " voxels"),
        ("blur sigma=?mm low=0 high=1", " mm"),
        ("blur sigma=2 low=0 high=1", ""),
        ("gaussian-noise sigma=?%", " %"),
        ("rotation degrees=2 axis=z", " degrees"),
        ("brightness contrast=0 offset=4", " HU"),
    ],
)
def test_a_strength_has_the_unit_of_its_setting(text, unit):
    assert unit_of([text], "HU") == unit


def test_a_failed_protocol_prints_on_one_page_and_its_rows_pages_name_them(tab, failed_protocol):
    found, folder = failed_protocol
    open_page(tab, folder)
    assert tab.inner_text(".outcome").startswith("Failed.")
    assert tab.locator("tbody .kind").all_text_contents() == [row["kind"] for row in found["rows"]]
    tab.emulate_media(media="print")
    assert len(re.findall(rb"/Type\s*/Page\b", tab.pdf(prefer_css_page_size=True))) == 1
    tab.emulate_media(media="screen")
    for row in {row["kind"]: row for row in found["rows"]}.values():
        tab.get_by_role("link", name=row["name"]).click()
        banner = tab.locator(".gate").text_content()
        assert tab.inner_text("h1").startswith(row["name"]) and banner.startswith(row["outcome"].capitalize())
        assert row["kind"] in banner and f"at least {row['limits']['min_dice']}" in banner and row["reason"] in banner
        tab.get_by_role("link", name="Back to the protocol").click()


def test_a_protocols_results_are_on_a_phones_screen(tab, failed_protocol):
    tab.set_viewport_size({"width": 390, "height": 800})
    for folder in failed_protocol[1], failed_protocol[1] / failed_protocol[0]["rows"][0]["folder"]:
        open_page(tab, folder)
        cells = tab.locator(".cards td").evaluate_all("cells => cells.map((one) => one.getBoundingClientRect().right)")
        assert max(cells) <= 390 and tab.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_new_measure_gets_a_column(tab, failed_protocol, tmp_path, monkeypatch):
    monkeypatch.setitem(MEASURES, "max_twist", Measure("twist", "twist", " mm", 1))
    monkeypatch.setattr("unet_star.study.limits.Limits.max_twist", None, raising=False)
    rows = [row | {"observed": {"twist": 9.000000000009}} for row in failed_protocol[0]["rows"]]
    open_page(tab, write_page(tmp_path, failed_protocol[0] | {"rows": rows}).parent)
    assert all(text.endswith("seen 9.0") for text in column(tab, "table", "Twist, mm"))


def test_an_all_statistical_protocol_and_a_pooled_share_never_look_proved(tab, failed_protocol, tmp_path):
    open_page(tab, failed_protocol[1])
    proved = style(tab.locator(".result .passed.proved").first, "color")
    found = protocol_of(tmp_path, "gaussian-noise sigma=2", "rician-noise sigma=2")
    open_page(tab, tmp_path / "out")
    assert tab.title().endswith("passed statistically") and "not a proof" in tab.inner_text(".outcome")
    assert style(tab.locator(".outcome"), "color") != proved and "proved" not in tab.inner_text("body").lower()
    tab.get_by_role("link", name="<i>Row 1").click()
    assert "keeps the limits" in tab.inner_text(".likely") and "envelope" not in tab.inner_text("body").lower()

    open_page(tab, write_page(tmp_path, found | {"scans": 11}).parent)
    assert "say nothing of it alone" in tab.inner_text(".outcome")
    assert not re.search("Passed|≥|Signature|confidence", tab.inner_text("body")) and not tab.locator("a").count()


def test_a_proof_that_stopped_once_its_limits_were_settled_is_not_alarming(tab, tmp_path):
    part = tmp_path / "out" / protocol_of(tmp_path, "offset low=-1 high=1")["rows"][0]["folder"]
    result = unet_star.Result.read(part)
    result.verdicts[0, 0, :3] = 3
    np.save(part / "verdicts.npy", result.verdicts)
    stored = json.loads((part / "report.json").read_text("utf-8")) | measure(result.reference, result.verdicts, 2)
    (part / "report.json").write_text(json.dumps(stored | {"status": "timeout", "error_probability": 2e-12}))
    open_page(tab, unet_star.report(part).parent)
    assert tab.inner_text(".gate").startswith("Passed") and "no need to decide 3 voxels" in tab.inner_text("#settled")
    assert not re.search("Unfinished|not a full result|Stopped by|longer", tab.inner_text("body"))
    assert "below 2.1e-12" in facts(tab)["Chance of error"]


@pytest.mark.parametrize("name", ["protocol-1", "result-1", "assessment-1"])
def test_a_result_of_an_earlier_revision_says_so_first(tab, tmp_path, name):
    open_page(tab, unet_star.report(shutil.copytree(FIXTURES / name, tmp_path / name)).parent)
    text = tab.inner_text("body")
    assert text.startswith("Outdated: do not rely") and "outdated" in tab.title().lower()
    assert "Passed" not in text and "Signature" not in text
    answer = tab.locator(".outcome, .verdict, .likely, .observation").first
    assert "outdated" in answer.inner_text().lower() and style(answer, "filter") == "grayscale(1)"


def test_the_overview_sorts_and_links_to_each_scan(tab, cohort):
    open_page(tab, cohort[1])
    assert column(tab, "#cohort", "Scan") == ["<b>#1.npy", "nan.npy", "caf?.npy"]
    tab.get_by_role("button", name="Fragility").click()
    for name in "<b>#1.npy", "caf?.npy":
        tab.get_by_role("link", name=name).click()
        assert tab.inner_text("h1") == f"Robustness on {name}" and "fragility at most 0.001" in tab.inner_text(".gate")
        tab.get_by_role("link", name="Back to the cohort").click()
        tab.wait_for_selector("[aria-sort]")
        assert column(tab, "#cohort", "Scan") == ["caf?.npy", "<b>#1.npy", "nan.npy"]
    (exact,) = {row["fragility_low"] for row in cohort[0]["rows"] if row.get("fragility_low")}
    assert column(tab, "#cohort", "Fragility")[1] == f"{exact:.4f}"


@pytest.mark.parametrize(("medium", "width"), [("print", 680), ("screen", 960), ("screen", 400)])
def test_a_gated_cohort_is_whole_on_paper_and_in_a_narrow_window(medium, width, tab, cohort):
    tab.set_viewport_size({"width": width, "height": 900})
    tab.emulate_media(media=medium)
    open_page(tab, cohort[1])
    assert tab.locator(".chip").all_inner_texts() == ["Failed", "Undecided", "Passed"]
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert all(why.bounding_box()["width"] > width / 4 for why in tab.locator(".why").all())
    assert tab.locator("tbody.passed .bar i").first.bounding_box()["width"] == 0
    assert tab.evaluate("getComputedStyle(document.body).printColorAdjust") == "exact"


def test_a_cohort_of_the_users_code_that_was_only_gated_has_no_envelope_and_runs_no_draw(tab, cohort, scans, tmp_path):
    open_page(tab, cohort[1])
    proved = style(tab.locator(".passed .chip"), "color")
    settings = {"min_dice": 0.99, "assess": unet_star.Sampling(**QUICK), "options": ONE}
    unet_star.cohort(lambda image: (image[0] > 128).astype(np.uint8), scans, BEAM, tmp_path, **settings)
    open_page(tab, unet_star.report(tmp_path).parent)
    assert "envelope" not in tab.inner_text("body").lower() and "not a proof" in tab.inner_text(".likely")
    assert style(tab.locator(".passed .chip"), "color") != proved
    tab.get_by_role("link", name="<b>#1.npy").click()
    assert "did not keep the limits" in tab.inner_text(".observation") and "Dice 0.9" in tab.inner_text("#worst-draw")
    assert "no draw can be run again" in tab.inner_text("#viewer") and not tab.locator(".likely").count()


def test_a_pipelines_cohort_names_its_files_and_its_steps(tab, cohort, tmp_path):
    found, part = cohort[0], unet_star.Result.read(cohort[1] / "<b>#1").report
    model = {"name": "Task", "sha256": None, "files": [{"name": "fold_0/final.pth", "sha256": "ab" * 32}]}
    deployment = {"names": ["kidney", "cyst"], "weights": "/data/Smith/final.pth"}
    steps = [{"step": "largest_component", "groups": [[1, 2]]}, {"step": "filled_holes", "labels": [1]}]
    part["inputs"] |= {"pipeline": {"steps": ["resample", "normalise"]}, "postprocessing": steps}
    report = found | {"inputs": found["inputs"] | {"model": model, "deployment": deployment}}
    open_page(tab, write_page(tmp_path, report, parts={"<b>#1": part}).parent)
    record = facts(tab)
    assert "in the scan's units" in tab.inner_text(".lead") and record["Preprocessing"] == "resample; normalise"
    assert record["Post-processing"] == "keep the largest component of kidney + cyst; then fill the holes of kidney"
    assert f"fold_0/final.pth SHA-256 {'ab' * 32}" in record["Model"] and "Smith" not in tab.content()


def test_no_page_names_a_folder_and_a_printed_command_runs(cohort, run, tmp_path, monkeypatch):
    assert not any("Smith" in page.read_text("utf-8") for page in cohort[1].rglob("report.html"))
    assert not any(map(runnable, ["unet-star report …/out", f"unet-star report {LATIN}", "unet-star report /a/b"]))
    (folder := tmp_path / "Smith").mkdir()
    monkeypatch.chdir(folder)
    onnx.save(tiny_network(), "model.onnx")
    np.save("an image.npy", GREY)

    def commands(model, out):
        words = [
            "assess",
            model,
            "an image.npy",
            "--perturb",
            BEAM,
            "--out",
            out,
            "--timeout",
            "1e-6",
            "--workers",
            "1",
        ]
        monkeypatch.setattr("sys.argv", ["unet-star", *words])
        assert run(*words).code == 0
        page = unet_star.report(out).read_text("utf-8")
        assert "Smith" not in page
        return [shlex.split(html.unescape(text)) for text in re.findall("<code>(unet-star .*?)</code>", page)]

    assert not commands(str(folder / "model.onnx"), "far")
    resume, _ = commands("model.onnx", "near")
    assert run(*resume[1:], "--risk", 0.5).code == 0
