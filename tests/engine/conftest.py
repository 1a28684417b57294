import importlib.util

import pytest
import torch

from unet_star import native


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def library():
    if native.LIBRARY is None:
        pytest.skip("the install found no C++ compiler")


@pytest.fixture(params=["compiled", "portable"])
def either_kernels(request, monkeypatch):
    if request.param == "compiled":
        request.getfixturevalue("library")
    else:
        monkeypatch.setattr(native, "LIBRARY", None)


@pytest.fixture(params=["highs", "gurobi"])
def solver(request):
    if request.param == "gurobi" and not importlib.util.find_spec("gurobipy"):
        pytest.skip("needs the extra `gurobi`")
    return request.param
