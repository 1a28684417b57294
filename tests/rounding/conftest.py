import pytest

from tests.engine.cases import without_witnesses
from tests.engine.conftest import either_kernels, library, one_thread  # noqa: F401
from unet_star import tuning
from unet_star.tasks.competition.queries import rounds


@pytest.fixture
def proofs_only(monkeypatch):
    """No real input is tried, so each question that the engine closes is a proof."""
    without_witnesses(monkeypatch)
    monkeypatch.setattr(rounds, "_observe", lambda *_: None)


@pytest.fixture(params=["float64", "float32"])
def either_generators(request, monkeypatch):
    if request.param == "float32":
        monkeypatch.setattr(tuning, "SMALL_NETWORK", -1)
