"""The kernels on windows, against the same arithmetic on dense tensors in plain torch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from onnx_ops.layers import Conv, ConvTranspose
from unet_star import native, tuning
from unet_star.star.generators import correlation, kernels
from unet_star.star.generators.block import Block
from unet_star.star.generators.convolution import convolve
from unet_star.star.generators.stencil import stencil_of

both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@pytest.fixture(params=[2**20, 3000], ids=["one batch", "many batches"])
def any_batches(request, monkeypatch):
    monkeypatch.setitem(tuning.KERNEL_BYTES, "cpu", request.param)


def random_block(rng, shape, dtype, count=5, most=99):
    """The third generator is zero. Unless windows share a place, the first two lie in opposite corners."""
    lengths = np.array(shape[1:])
    size = (lengths if rng.random() < 0.2 else rng.integers(1, lengths + 1)).clip(max=most)
    origins = rng.integers(lengths - size + 1, size=(count, 3))
    origins[0], origins[1] = 0, lengths - size
    if rng.random() < 0.4:
        origins[rng.choice([0, 0, 1]) :] = origins[-1]
    values = torch.tensor(rng.standard_normal((count, shape[0], *size)), dtype=dtype)
    values[2] = 0
    scale = torch.tensor(rng.standard_normal(shape), dtype=dtype) if rng.random() < 0.5 else None
    return Block(np.sort(rng.choice(2 * count, count, replace=False)), origins, values, shape, scale)


def boxes(block):
    return [(..., *map(slice, origin, origin + block.size)) for origin in block.origins]


def spelt_out(block):
    """The generators as a dense float64 tensor, one at a time."""
    out = torch.zeros((len(block), *block.shape), dtype=torch.float64)
    for generator, box, window in zip(out, boxes(block), block.values, strict=True):
        generator[box] = window
    return out if block.scale is None else out * block.scale


def inside(block):
    """1 in the block's windows, and 0 elsewhere."""
    return spelt_out(Block(block.variables, block.origins, torch.ones_like(block.values), block.shape))


def assert_close(found, expected):
    tolerance = 100 * torch.finfo(found.dtype).eps * max(float(expected.abs().max()), 1)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=tolerance)


def random_convolution(rng, kind):
    """A stencil, the shapes of its input and output, and the same map in plain torch."""
    inputs, outputs = rng.choice([1, 2, 5, 17], 2).tolist()
    kernel, stride, dilation = rng.integers(1, 4, 3), rng.integers(1, 4, 3), rng.integers(1, 3, 3)
    if rng.random() < 0.15:
        kernel = stride if kind is ConvTranspose else (stride := np.ones(3, int))
        dilation = np.ones(3, int)
    lengths, pad, extent = rng.integers(5, [7, 8, 14]), rng.integers(kernel + 1), (kernel - 1) * dilation
    if kind is Conv:
        weight, after = rng.standard_normal((outputs, inputs, *kernel)), (lengths + 2 * pad - extent - 1) // stride + 1
    else:
        weight, after = rng.standard_normal((inputs, outputs, *kernel)), (lengths - 1) * stride + extent + 1 - pad
    stride, dilation, pad = (tuple(array.tolist()) for array in (stride, dilation, pad))

    def plain(x):
        if kind is Conv:
            return functional.conv3d(x, torch.tensor(weight), None, stride, pad, dilation)
        whole = functional.conv_transpose3d(x, torch.tensor(weight), None, stride, dilation=dilation)
        return whole[..., pad[0] :, pad[1] :, pad[2] :]

    shapes = (inputs, *lengths.tolist()), (outputs, *after.tolist())
    return stencil_of(kind(weight, np.zeros(outputs), stride, dilation, pad)), *shapes, plain


@pytest.mark.parametrize("kind", [Conv, ConvTranspose])
@pytest.mark.parametrize(
    "way, dtype",
    [
        ("products", torch.float32),
        ("products", torch.float64),
        ("onednn", torch.float32),
        ("toeplitz", torch.float32),
        ("toeplitz", torch.float64),
    ],
)
def test_convolutions(kind, way, dtype, any_batches, monkeypatch):
    if way == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(correlation, "_suits_onednn", lambda *_: way == "onednn")
    monkeypatch.setattr(tuning, "TOEPLITZ_WINDOWS", 1 if way == "toeplitz" else np.inf)
    monkeypatch.setattr(tuning, "TOEPLITZ_ENTRIES", np.inf)
    rng = np.random.default_rng(0)
    for _ in range(25):
        stencil, source, target, plain = random_convolution(rng, kind)
        block = random_block(rng, source, dtype, most=2 if way == "toeplitz" else 99)
        part, expected = random_block(rng, target, dtype), plain(spelt_out(block))
        for window, mask in (None, 1), ((part.origins, part.size), inside(part)):
            out = convolve(block, stencil, target, window)
            assert out.values.is_contiguous() and out.values.dtype == dtype
            assert_close(spelt_out(out).to(dtype), expected * mask)


def random_pairs(dtype):
    rng = np.random.default_rng(0)
    for _ in range(30):
        shape = tuple(rng.integers(1, [4, 6, 6, 22]).tolist())
        yield rng, random_block(rng, shape, dtype), random_block(rng, shape, dtype)


@both_types
def test_sums_and_crops(dtype, any_batches):
    for _, first, second in random_pairs(dtype):
        assert_close(kernels.dense(first), spelt_out(first))
        assert_close(
            kernels.dense(kernels.cut(first, (second.origins, second.size))), spelt_out(first) * inside(second)
        )
        expected = torch.zeros((10, *first.shape), dtype=torch.float64)
        for block in first, second:
            expected[block.variables] += spelt_out(block)
        total = kernels.add(first, second)
        assert total.variables.tolist() == sorted({*first.variables, *second.variables})
        assert_close(kernels.dense(total), expected[total.variables])


@both_types
def test_rows_and_products(dtype, any_batches, monkeypatch):
    for rng, block, _ in random_pairs(dtype):
        neurons, rows = rng.integers(block.shape, size=(200, 4)), torch.zeros((200, 10), dtype=dtype)
        kernels.read_rows(block, neurons, rows)
        expected = torch.zeros((200, 10), dtype=torch.float64)
        expected[:, block.variables] = spelt_out(block)[:, *neurons.T].T
        assert_close(rows, expected)
        matrix = torch.tensor(rng.standard_normal((np.prod(block.shape), 19)), dtype=dtype)
        for small_window in 0, np.inf:
            monkeypatch.setattr(tuning, "SMALL_WINDOW", small_window)
            assert_close(kernels.multiply(block, matrix), spelt_out(block).flatten(1) @ matrix.double())


@both_types
@pytest.mark.parametrize("width", [16, 32, 64])
def test_magnitudes_are_summed_in_float64(dtype, width, any_batches, either_kernels, monkeypatch):
    monkeypatch.setattr(native, "VECTOR_BYTES", width)
    for _, block, _ in random_pairs(dtype):
        block.values[3].view(-1)[:-1] = 0
        block, radius = kernels.unscaled(block), torch.ones(block.shape, dtype=torch.float64)
        expected = 1 + spelt_out(block).abs().sum(0)
        before = block.values.clone()
        assert kernels.add_magnitudes(block, radius).tolist() == [True, True, False, True, True]
        assert_close(radius, expected)
        assert torch.equal(block.values, before)


@both_types
def test_rows_cross_the_lines_of_their_signs(dtype, any_batches):
    for rng, block, _ in random_pairs(dtype):
        lines, rows = torch.tensor(rng.standard_normal((4, *block.shape)), dtype=dtype), spelt_out(block)
        values, sums = kernels.cross_lines(block, lines)
        slopes, heights = torch.where(rows > 0, lines[:2, None], lines[2:, None]) * rows
        assert_close(kernels.dense(Block(block.variables, block.origins, values, block.shape)), slopes)
        assert_close(sums, torch.stack([heights.flatten(1).sum(1), heights.abs().flatten(1).sum(1)]))
