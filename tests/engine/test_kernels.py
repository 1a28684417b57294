"""The compiled kernels against their twins in torch, at each vector width."""

import numpy as np
import pytest
import torch

from onnx_ops.layers import Conv, ConvTranspose
from unet_star import native
from unet_star.star.generators import compiled, kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.stencil import stencil_of

pytestmark = [
    pytest.mark.usefixtures("library", "vector_width"),
    pytest.mark.parametrize("dtype", [torch.float32, torch.float64]),
]


@pytest.fixture(params=[16, 32, 64])
def vector_width(request, monkeypatch):
    monkeypatch.setattr(native, "VECTOR_BYTES", request.param)


def assert_twins(compute, monkeypatch):
    result = compute()
    with monkeypatch.context() as patch:
        patch.setattr(native, "LIBRARY", None)
        torch.testing.assert_close(result, compute(), rtol=1e-5, atol=1e-5)


def random_block(rng, shape, dtype, count=5):
    """The first window is in the first corner and the second in the last. The third generator is zero."""
    size = np.array(shape[1:]) if rng.random() < 0.2 else rng.integers(1, np.add(shape[1:], 1))
    origins = rng.integers(shape[1:] - size + 1, size=(count, 3))
    origins[0], origins[1] = 0, shape[1:] - size
    values = torch.tensor(rng.standard_normal((count, shape[0], *size)), dtype=dtype)
    values[2] = 0
    scale = torch.tensor(rng.standard_normal(shape), dtype=dtype) if rng.random() < 0.5 else None
    return Block(np.sort(rng.choice(2 * count, count, replace=False)), origins, values, shape, scale)


def random_convolution(rng, kind):
    inputs, outputs = rng.choice([1, 2, 5, 7, 17, 33], 2).tolist()
    kernel, stride, dilation = rng.integers(1, 4, 3), rng.integers(1, 4, 3), rng.integers(1, 3, 3)
    lengths, pad, extent = rng.integers(5, [7, 8, 22]), rng.integers(kernel), (kernel - 1) * dilation
    if kind is Conv:
        weight, after = rng.standard_normal((outputs, inputs, *kernel)), (lengths + 2 * pad - extent - 1) // stride + 1
    else:
        weight, after = rng.standard_normal((inputs, outputs, *kernel)), (lengths - 1) * stride + extent + 1 - pad
    layer = kind(weight / np.sqrt(inputs * kernel.prod()), np.zeros(outputs), *map(tuple, (stride, dilation, pad)))
    shapes = (inputs, *lengths.tolist()), (outputs, *after.tolist())
    return stencil_of(layer, *shapes), *shapes


@pytest.mark.parametrize("kind", [Conv, ConvTranspose])
@pytest.mark.parametrize("across_channels", [False, True])
def test_convolutions(kind, across_channels, dtype, monkeypatch):
    monkeypatch.setattr(compiled, "_suits_channels", lambda *_: across_channels)

    def images():
        rng = np.random.default_rng(across_channels)
        for threads in (1, 1, 1, 2) * 2:
            torch.set_num_threads(threads if native.LIBRARY else 1)
            stencil, source, target = random_convolution(rng, kind)
            block, part = random_block(rng, source, dtype), random_block(rng, (1, *target[1:]), dtype)
            for window in (None, (part.origins, part.size)):
                yield kernels.convolve(block, stencil, target, window).values
                for share in 0.002, 0.05, 0.5:
                    wanted = rng.random(target[1:]) < share
                    image = kernels.dense(kernels.convolve(block, stencil, target, window, wanted))
                    assert image.abs().max() < 1e3  # elsewhere too, no entry is left as it was allocated
                    yield image[..., torch.from_numpy(wanted)]

    assert_twins(lambda: list(images()), monkeypatch)


def test_sums_products_magnitudes_and_rows(dtype, monkeypatch):
    def results():
        rng = np.random.default_rng(0)
        for _ in range(12):
            shape = tuple(rng.integers(1, [4, 6, 6, 22]).tolist())
            first, second = (random_block(rng, shape, dtype) for _ in range(2))
            radius, rows = torch.ones(shape, dtype=torch.float64), torch.zeros((30, 10), dtype=dtype)
            kernels.read_rows(first, rng.integers(shape, size=(30, 4)), rows)
            yield kernels.add_magnitudes(first, radius), radius, rows
            yield kernels.multiply(first, torch.tensor(rng.standard_normal((radius.numel(), 19)), dtype=dtype))
            yield kernels.dense(kernels.add(first, second)), kernels.cut(first, (second.origins, second.size)).values

    assert_twins(lambda: list(results()), monkeypatch)
