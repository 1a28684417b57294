import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

import unet_star  # noqa: F401  (its settings must be made before torch loads)
from unet_star.cli import main

pytest.register_assert_rewrite("tests.engine.cases", "tests.rounding.cases")


def pytest_configure():
    """A shell's background job starts with Ctrl-C ignored, and so would every process that a test sends it to."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "kidney").is_dir():
        pytest.skip("needs the trained networks and scans in ../shared")
    return folder


@dataclass
class Run:
    code: int
    out: str
    err: str

    def refused(self, cause):
        assert (self.code, self.err.count("\n")) == (2, 1), self.err
        assert cause in self.err


@pytest.fixture
def run(capfd):
    def command(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as stop:
            code = stop.code
        return Run(code, *capfd.readouterr())

    return command
