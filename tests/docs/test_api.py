"""The reference of the Python API: it is complete and current, and its examples and the notebook run."""

import dataclasses
import doctest
import inspect
import json
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

import unet_star
from docs import write_api

NOTEBOOK = Path(__file__).parents[2] / "examples/first_steps.ipynb"


def test_the_page_is_current():
    assert sorted(sum(write_api.SECTIONS.values(), [])) == sorted(unet_star.__all__)
    assert write_api.PAGE.read_text("utf-8") == write_api.page(), "run python docs/write_api.py"


@pytest.mark.parametrize("name", unet_star.__all__)
def test_each_parameter_and_field_is_described(name):
    thing = getattr(unet_star, name)
    sections = write_api.sections_of(thing)
    described = [one.name.lstrip("*") for one in sections.get("parameters", sections.get("attributes", []))]
    if inspect.isfunction(thing) or dataclasses.is_dataclass(thing):
        assert described == list(inspect.signature(thing).parameters)
    assert sections["examples"]


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testfile(str(write_api.PAGE), module_relative=False, verbose=False, encoding="utf-8")
    assert not failed and attempted > len(unet_star.__all__)


def test_the_notebook_runs_and_stores_no_output(tmp_path):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=str(tmp_path))
    assert "image/png" in json.dumps(notebook)
    assert (tmp_path / "first-steps/proof/report.html").is_file()


def test_the_package_and_its_help_load_nothing_heavy():
    program = "import sys, unet_star.cli; unet_star.cli.build_parser(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "onnx", "onnxruntime", "scipy"} & set(loaded)
