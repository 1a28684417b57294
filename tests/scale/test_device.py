"""The CUDA path without a GPU: tensors that only pretend to be on one must never meet those that do not."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from tests.onnx_ops.sketch import unet
from tests.scale.cases import LINE, case, decide, normalised, residual
from unet_star.errors import InputError
from unet_star.execution import budget
from unet_star.execution.device import device_name, started_card
from unet_star.execution.torch_settings import torch_settings
from unet_star.options import Options, Resources

CUDA = torch.device("cuda")
QUESTIONS = [
    (LINE, unet, "exact"),
    ("patch corner=1,3,3 size=2 low=-1 high=1", unet, "exact"),
    ("patch corner=1,3,3 size=3 low=-0.3 high=0.3", unet, "exact"),
    ("patch corner=1,3,3 size=2 low=-1 high=1", unet, "star"),
    ("patch corner=1,3,3 size=1 low=-1 high=1", unet, "paper"),
    ("noise eps=0.01", residual, "exact"),
    (LINE, normalised, "exact"),
    ("rotation degrees=0.5 axis=z", unet, "star"),
]


def is_far(value):
    return isinstance(value, torch.Tensor) and "on_gpu" in vars(value)


def names_gpu(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class PretendedGpu(TorchFunctionMode):
    """Computes on the CPU, and refuses what CUDA would refuse."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        leaves = tree_leaves((args, kwargs))
        far = any(is_far(leaf) or names_gpu(leaf) for leaf in leaves)
        if (
            name == "__get__"
            and far
            and (answer := {"device": CUDA, "is_cpu": False}.get(function.__self__.__name__)) is not None
        ):
            return answer
        if name in ("numpy", "__array__"):
            assert not far or kwargs.get("force"), "a GPU tensor is read as an array"
        elif name in ("__getitem__", "__setitem__"):
            assert is_far(args[0]) or not any(map(is_far, tree_leaves(args[1]))), "a GPU index on a host tensor"
        elif far and name not in ("to", "copy_", "tensor", "as_tensor", "new_tensor", "sparse_coo_tensor"):
            near = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor | np.ndarray) and not is_far(leaf)]
            assert not any(leaf.ndim for leaf in near), f"{name} mixes devices"
        if name == "to":
            target = next((one for one in args[1:] if isinstance(one, torch.Tensor | str | torch.device)), args[0])
            far = is_far(target) or names_gpu(target) or names_gpu(kwargs.get("device"))
        far &= name != "cpu"
        here, settings = tree_map(lambda leaf: "cpu" if names_gpu(leaf) else leaf, (args, kwargs))
        result = function(*here, **settings)
        if name in ("to", "cpu") and result is args[0] and far != is_far(result):
            result = result.clone()
        for leaf in tree_leaves(result):
            if far and isinstance(leaf, torch.Tensor) and not (name == "copy_" and not is_far(args[0])):
                vars(leaf)["on_gpu"] = True
        return result


@pytest.fixture
def card(monkeypatch):
    """A card of 16 GB. The list holds each share of it to which torch was held."""
    shares = [1.0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Pretended")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (15e9, 16e9))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda: shares[-1])
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", shares.append)
    started_card.cache_clear()
    yield shares
    started_card.cache_clear()


def test_auto_is_the_cpu_even_beside_a_card(card):
    with torch_settings(chosen := Options().resources):
        assert chosen.device == device_name(chosen) == "cpu" and card == [1]


def test_cuda_has_a_memory_limit_and_no_cudnn(card):
    chosen = Resources(device="cuda", workers=1)
    with PretendedGpu(), torch_settings(chosen):
        assert device_name(chosen) == "cuda (Pretended)" and not torch.backends.cudnn.enabled
    assert card == [1, 0.25, 1] and torch.backends.cudnn.enabled


@pytest.mark.skipif(not budget.CAN_LIMIT, reason="needs Linux")
def test_cuda_keeps_the_limit_on_the_host(card):
    with PretendedGpu(), budget.ceiling(Resources(device="cuda", memory=2)), pytest.raises(MemoryError):
        np.empty(3 * 10**9, np.uint8)


@pytest.mark.parametrize("cause", ["no kernel image is available", "device(s) is/are busy or unavailable", "full"])
def test_an_old_or_busy_card_is_refused_in_one_line(card, monkeypatch, cause):
    def fail(*_):
        raise RuntimeError(f"CUDA error: {cause}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    if cause == "full":
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2e8, 16e9))
    else:
        monkeypatch.setattr(torch, "conv3d", fail)
    with PretendedGpu(), pytest.raises(InputError, match=r"\A--device cuda: .*busy.*\Z"):
        torch_settings(Resources(device="cuda")).__enter__()


def test_the_pretence_catches_a_tensor_on_the_wrong_device():
    with PretendedGpu(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device="cuda") * 2 + torch.ones(2)


@pytest.mark.parametrize(("text", "build", "method"), QUESTIONS)
def test_no_tensor_is_on_the_wrong_device(card, text, build, method):
    question = case(text, build, shape=(4, 8, 8))
    expected = decide(question, method=method, timeout=2).verdicts
    with PretendedGpu():
        found = decide(question, method=method, timeout=3, device="cuda")
    assert found.stages and not ((found.verdicts == 0) & np.isin(expected, (1, 2))).any()
