import pytest
import torch

from tests.engine.conftest import one_thread  # noqa: F401
from unet_star import tuning


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def always_gain(monkeypatch):
    """The forecast would give these tiny networks to the star."""
    monkeypatch.setattr(tuning, "LEAST_ENTRIES", 0)
    monkeypatch.setattr(tuning, "GAIN_PASSES", 0)
    monkeypatch.setattr(tuning, "PIECE_SHARE", 1)
    monkeypatch.setattr(tuning, "FEWEST_STEPS", 8)
