"""Errors of the runtime that a layer's own weights and magnitudes do not show."""

import numpy as np
import pytest

from tests.onnx_ops.sketch import Sketch
from tests.rounding.cases import is_sound

pytestmark = pytest.mark.usefixtures("proofs_only", "either_generators")


def test_a_batch_norm_whose_mean_and_bias_cancel():
    s = Sketch(1, 2, 2, 2)
    s.BatchNormalization("x", np.array([1.1, 1.3]), np.array([1100.0, 1300]), np.full(2, 1000.0), np.ones(2))
    assert is_sound(s, 0.3)


def test_a_pool_of_voxels_that_share_one_error():
    s = Sketch(1, 1, 32, 32, 32)
    s.GlobalAveragePool(s.Relu(s.Sub(s.Add("x", 40000.0), 40000.0)))
    assert is_sound(s, 0.3026, count=0)


def test_a_normalisation_spreads_one_error_over_its_group():
    s = Sketch(1, 4)
    s.LayerNormalization(s.Relu(s.Sub("x", np.array([1e4, 0, 0, 0]))), np.ones(4), np.zeros(4))
    assert is_sound(s, [1e4 + 0.3, 0.1, 0.2, 0.5])


def test_a_gelu_in_float64_has_float32_constants():
    s = Sketch(1, 8, opset=20, dtype=np.float64)
    s.Gelu("x", approximate="tanh")
    assert is_sound(s, np.linspace(-2, 2, 8))
