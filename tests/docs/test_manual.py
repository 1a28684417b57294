"""The pages of docs/ against the code: their numbers, their example, their options and their links."""

import dataclasses
import re
import shlex
from pathlib import Path

import pytest

from onnx_ops.inference import sliding
from onnx_ops.labelling import outputs
from specs import intensity_set
from specs.families import acquisition, filters
from tests.compatibility.offered import offered
from unet_star import Options, Preprocessing, Sampling, tuning
from unet_star.execution import alarm
from unet_star.options import LEAST_MEMORY, LEAST_SHARE
from unet_star.results import reports, sample
from unet_star.results.pages import lists, thinning, witnesses
from unet_star.search import checkpoint
from unet_star.study.limits import Limits
from unet_star.tasks.classification import attack, grid
from unet_star.tasks.competition.supports import CAPABILITIES
from unet_star.tasks.segmentation import strengths
from unet_star.tasks.segmentation.assessment import assessor, guarantee
from unet_star.tasks.segmentation.assessment.conclusion import scores_for
from unet_star.tasks.segmentation.assessment.design import Design
from unet_star.tasks.segmentation.assessment.tolerance import MOST_PROBES

DOCS = Path(__file__).parents[2] / "docs"
PAGE, GATE = (DOCS / "assess.md").read_text("utf-8"), Limits(min_dice=0.9)


@pytest.mark.parametrize(("risk", "confidence"), [(0.05, 0.95), (0.01, 0.99), (0.001, 0.99)])
def test_the_numbers_of_draws(risk, confidence):
    sampling = Sampling(risk, confidence)
    counts = [Design(sampling).draws(scores_for(parts)) for parts in (1, 2)] + [Design(sampling, GATE).draws(1)]
    assert f"| {risk}, {confidence} | {' | '.join(f'{count:,}' for count in counts)} |" in PAGE


def test_the_scores_the_search_and_the_formats():
    assert f"`k` is {scores_for(1)} or {scores_for(2)}." in PAGE and f"of its own, {sample.FORMAT}." in PAGE
    assert f"{Design(Sampling(confidence=1 - 0.01 / MOST_PROBES), GATE).draws(1)} draws at the default" in PAGE
    assert f"{reports.VERSION} for the folder's files" in (DOCS / "results.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("manual", f"| `--timeout SECONDS` | {Options.timeout:g} |"),
        ("manual", f"| `--memory GB` | {Options.memory:g} |"),
        ("manual", f"twice the timeout and {assessor.PATIENCE:g} s"),
        ("manual", f"if a pass takes under {tuning.QUICK_PASS_SECONDS:g} s"),
        ("assess", f"| `--risk R` | {Sampling.risk} |"),
        ("assess", f"| `--confidence C` | {Sampling.confidence} |"),
        ("assess", f"up to date every {assessor.SAVE_EVERY:g} s"),
        ("assess", f"up to {sample.LARGEST_PILOT} of them"),
        ("assess", f"to the power {guarantee.SPREAD_POWER}"),
        ("assess", f"the {MOST_PROBES} strengths"),
        ("results", f"within {strengths.PRECISION:.0%}"),
        ("results", f"at least {LEAST_SHARE} GB"),
        ("results", f"up to {lists.MOST_LISTED:,} voxels"),
        ("results", f"Above {thinning.MOST_VOXELS / 1e6:g} million voxels"),
        ("results", f"{witnesses.MOST_BYTES / 1e6:g} MB or {witnesses.MOST_SECONDS:g} s"),
        ("perturbations", f"at most {intensity_set.MOST_PRODUCTS} products"),
        ("perturbations", f"up to `order={filters.HIGHEST_ORDER}`"),
        ("perturbations", f"in {acquisition.DIRECTIONS} directions"),
        ("models", f"up to {outputs.MOST_REGIONS} [regions]"),
        ("models", f"up to {sliding.MOST_WINDOWS:,} windows"),
        ("scale", f"is held as {LEAST_MEMORY}"),
        ("scale", f"| {alarm.GRACE} s | An alarm"),
        ("scale", f"| {alarm.GRACE + alarm.PATIENCE} s, and one inference |"),
        ("scale", f"The file is format {checkpoint.FORMAT}:"),
        ("geometry", f"At most {grid.MOST_CELLS:,} cells"),
        ("geometry", f"up to {attack.SAMPLES + len(attack.STEPS)} points"),
        ("architecture", f"Up to {tuning.MOST_CORNER_PARAMETERS} parameters"),
    ],
)
def test_a_page_states_the_constant(page, words):
    assert words in " ".join((DOCS / f"{page}.md").read_text("utf-8").split())


def test_the_example_of_assess_prints_what_the_page_shows(run, tmp_path, monkeypatch):
    """Another processor may round a near tie the other way, so the figures need only be close."""
    commands, shown = re.search(r"```sh\n(.*?)```.*?```text\n(.*?)```", PAGE, re.DOTALL).groups()
    monkeypatch.chdir(tmp_path)
    for command in commands.splitlines():
        done = run(*shlex.split(command)[1:])
        assert done.code == 0, done.err
    printed = "".join(done.out[done.out.index("Guarantee") :].splitlines(keepends=True)[: shown.count("\n")])
    number = re.compile(r"\d+(?:\.\d+)?")
    assert number.sub("N", printed) == number.sub("N", shown)
    assert list(map(float, number.findall(printed))) == pytest.approx(list(map(float, number.findall(shown))), rel=0.05)


def test_every_option_is_in_some_page():
    pages = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    commands = [names for name, names in offered().items() if name.startswith("unet-star ")]
    options = {name for names in commands for name in names if name.startswith("--")}
    # The settings of a preprocessing file are options too, and the capabilities of `supports` are the standard's.
    elsewhere = {f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(Preprocessing)}
    elsewhere |= {f"--{name}" for name in CAPABILITIES}
    assert not options - elsewhere - set(re.findall(r"--[\w-]+", pages))


@pytest.mark.parametrize("page", [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md"))], ids=lambda p: p.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
