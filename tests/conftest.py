import signal
from pathlib import Path

import pytest

import unet_star  # noqa: F401  (its settings must be made before torch loads)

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
