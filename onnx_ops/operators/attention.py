"""Scaled dot-product attention as one operator, which torch exports from opset 23 on."""

import math

import numpy as np
from onnx import TensorProto

from onnx_ops.building.builder import Builder
from onnx_ops.building.registry import choose, operator
from onnx_ops.building.variable import Value, Variable
from onnx_ops.errors import Refusal
from onnx_ops.operators.activations import enclosed_softmax
from onnx_ops.operators.arithmetic import add
from onnx_ops.operators.dense import matmul


@operator("Attention")
def attention(
    b: Builder,
    query: Variable,
    key: Variable,
    value: Variable,
    mask: Value | None = None,
    *cache: Value | None,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    q_num_heads: int = 0,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
) -> Variable:
    """Enclosed, as two products and a Softmax. A mask must be a finite bias, and there is no cache."""
    choose("is_causal", is_causal, 0)
    choose("softcap", softcap, 0)
    if scale is not None and not scale > 0:
        raise Refusal(f"scale={scale} is not positive")
    own_type = TensorProto.FLOAT if b.precision is np.float32 else TensorProto.DOUBLE
    choose("softmax_precision", softmax_precision, None, own_type)
    if any(tensor is not None for tensor in cache):
        raise Refusal("past keys and values are not supported")
    is_packed = query.ndim == 3
    if is_packed:
        query = _unpacked(b, query, q_num_heads)
        key, value = (_unpacked(b, x, kv_num_heads) for x in (key, value))
    # Several heads of the query may share one key and value.
    sharing = np.arange(key.shape[1]).repeat(query.shape[1] // key.shape[1])
    key, value = (b.resample(x, 1, sharing) for x in (key, value))
    scores = b.affine(matmul(b, query, key.transposed((0, 1, 3, 2))), scale or 1 / math.sqrt(query.shape[3]))
    if mask is not None:
        if isinstance(mask, np.ndarray) and (mask.dtype == bool or not np.isfinite(mask).all()):
            raise Refusal("a mask that hides keys is not supported")
        if mask.shape[-1] != scores.shape[-1]:  # the standard pads it with minus infinity
            raise Refusal("a mask that is shorter than the keys is not supported")
        scores = add(b, scores, mask)
    y = matmul(b, enclosed_softmax(b, scores, (3,)), value)
    return b.reshape(y.transposed((0, 2, 1, 3)), (y.shape[0], y.shape[2], y.shape[1] * y.shape[3])) if is_packed else y


def _unpacked(b: Builder, x: Variable, heads: int) -> Variable:
    """`[batch, tokens, heads * width]` as `[batch, heads, tokens, width]`."""
    return b.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)).transposed((0, 2, 1, 3))
