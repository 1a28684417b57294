from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "kidney").is_dir():
        pytest.skip("needs the trained networks and scans in ../shared")
    return folder
