"""A torch module gets a network only if its export is the module."""

import threading

import numpy as np
import pytest
import torch
from torch import nn

from onnx_ops import ModelError, load_model
from unet_star import Deployment, Options, analyze

SHAPE = (1, 2, 4, 4)


class Wrapped(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.conv, self.step = nn.Conv3d(1, 2, 1), step
        self.eval()

    def forward(self, x):
        return self.conv(self.step(x))


def through_a_buffer(x):
    kept = torch.zeros(2)
    kept[:1].copy_(x.mean())
    return x * 2 if kept.sum() > 1e6 else x


FROZEN = {
    "NumPy": lambda x: x + 1e-6 * torch.from_numpy(np.sign(x.detach().numpy())),
    "NumPy at": lambda x: x + torch.tensor(np.asarray(x).max() > 1e6),
    "Python number": lambda x: x / max(x.max().item(), 1e6),
    "Python condition": lambda x: -x if 5000 < x.mean() < 5001 else x,
    "condition at": through_a_buffer,
    "not traced": lambda x: x + 1e-6 * x.data,
}


@pytest.mark.parametrize("cause", FROZEN)
def test_a_step_that_tracing_freezes_is_refused_even_if_no_probe_shows_it(cause):
    with pytest.raises(ModelError, match=rf"{cause}.*test_torch_export.py:\d+, which an export would freeze"):
        load_model(Wrapped(FROZEN[cause])).segmenter(SHAPE)


def test_conditions_on_shapes_and_constants_are_exported():
    def step(x):
        gain = torch.tensor(2.0).to(x) + torch.zeros_like(x).sum()
        return x * gain.item() if x.shape[2] > 1 else x

    module, image = Wrapped(step), np.ones(SHAPE, np.float32)
    assert np.allclose(load_model(module).segmenter(SHAPE).run(image), module(torch.tensor(image)[None]).detach()[0])


def test_an_export_that_differs_on_one_image_is_refused():
    model = load_model(
        Wrapped(lambda x: x.clamp(max=1e4) if torch.jit.is_tracing() else x), threshold=0.3, labels="regions"
    )
    model.segmenter(SHAPE)
    model.check_export([np.full(SHAPE, 9e3)])
    with pytest.raises(ModelError, match="export is not the module"):
        model.check_export([np.full(SHAPE, 2e4)])


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm3d(1)])
def test_a_training_mode_that_matters_is_refused(layer):
    module = nn.Sequential(layer, nn.Conv3d(1, 2, 1))
    with pytest.raises(ModelError, match=r"call eval\(\)"):
        load_model(module).segmenter(SHAPE)
    assert load_model(module.eval()).segmenter(SHAPE)


def test_a_module_in_half_precision_is_refused():
    with pytest.raises(ModelError, match="float16"):
        load_model(nn.Conv3d(1, 2, 1).half())


@pytest.mark.parametrize("step", [lambda x: torch.fft.fftn(x).real, lambda x: x[9], threading.Lock()])
def test_a_failed_export_gives_one_line(step, capfd):
    with pytest.raises(ModelError, match=r"\Acannot (export|copy) the module.*\Z"):
        load_model(Wrapped(step)).segmenter(SHAPE)
    assert capfd.readouterr() == ("", "")


def test_analyze_compares_the_export_at_the_ends_of_the_set():
    module = Wrapped(lambda x: x.clamp(max=1e4) if torch.jit.is_tracing() else x)
    image, options = np.full(SHAPE, 9e3, np.float32), Options(workers=1)
    assert not analyze(module, image, "offset low=0 high=1", options=options).verdicts.any()
    with pytest.raises(ModelError, match="export is not the module"):
        analyze(module, image, "offset low=0 high=2000", options=options)


def test_analyze_cuts_a_module_at_the_stated_threshold():
    module, image = nn.ReLU(), np.arange(32, dtype=np.float32).reshape(SHAPE)
    with pytest.raises(ModelError, match="--threshold"):
        analyze(module, image, "offset low=0 high=1", options=Options(workers=1))
    found = analyze(
        module, image, "offset low=0 high=1", options=Options(workers=1), deployment=Deployment(threshold=7.5)
    )
    assert np.flatnonzero(found.verdicts).tolist() == [7]
