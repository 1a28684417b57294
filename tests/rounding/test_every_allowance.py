"""No allowance is added without a scenario that fails without it."""

import re
from pathlib import Path

import pytest

from unet_star import rounding

SCENARIOS = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*_allowances.py"))


@pytest.mark.parametrize("name", [name for name in vars(rounding) if name.isupper()])
def test_some_scenario_takes_it_away(name):
    taken = rf'needs\(\s*monkeypatch,\s*"{name}"|setattr\(rounding, "{name}", 0\)|parametrize\("name", \[.*"{name}"'
    assert re.search(taken, SCENARIOS)
