import importlib
import io
import re
import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.benchmarks.tiny_data import write_data
from unet_star.cli import main

ROOT = Path(__file__).parents[2]
SCRIPTS = ROOT / "benchmarks"


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture
def page():
    return (ROOT / "docs/benchmarks.md").read_text("utf-8")


@pytest.fixture
def load(monkeypatch):
    """Imports a script as a module."""
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


@dataclass
class Printed:
    code: object
    text: str
    page: str

    @property
    def tables(self):
        """Each table, as a mapping from the first cell of a line to its cells by heading."""
        assert not self.code, self.code
        tables = []
        for table in re.findall(r"(?:^\|.*\n)+", self.text, re.MULTILINE):
            heading, _, *lines = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
            tables.append({line[0]: dict(zip(heading, line, strict=True)) for line in lines})
        return tables

    @property
    def fits_the_page(self):
        """Whether the page has a table with each printed heading, so that `all.py --write` would update it."""
        return all(f"\n{heading}\n" in self.page for heading in re.findall(r"^(\|.*)\n\|---", self.text, re.MULTILINE))


def in_this_process(*words):
    """Stands in for a fresh process of the command line, which takes seconds to start, and measures nothing."""
    with redirect_stdout(io.StringIO()):
        assert main([str(word) for word in words]) == 0
    return 0.0


@pytest.fixture
def script(load, monkeypatch, capsys, page):
    """Runs a script in this process, as if from the command line."""
    monkeypatch.setattr(load("measuring"), "command", in_this_process)
    monkeypatch.setattr(load("measuring"), "timed_command", lambda *words: (0.0, in_this_process(*words)))

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        try:
            runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        except SystemExit as stop:
            return Printed(stop.code, capsys.readouterr().out, page)
        return Printed(0, capsys.readouterr().out, page)

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)
