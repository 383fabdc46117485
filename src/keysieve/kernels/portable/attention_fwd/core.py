"""The online softmax of the kernels for a `KVCache`, which differ only in how they find their keys. For each tile:

    S = scale · Q Kᵀ    m' = max(m, rowmax(S))    P = exp2(S - m')    alpha = exp2(m - m')
    l = alpha · l + rowsum(P)    acc = alpha · acc + P V        and at the end, O = acc / l

The state is (m, l, acc). Keys and values come as (pointer, four strides, scale): flat tuples, because Triton 3.6
loses the constants of nested ones inside loops.
"""

import triton
import triton.language as tl

from keysieve.formats import e4m3
from keysieve.kernels.portable.softmax import LN_2, finish


@triton.jit
def _load_tile(
    tensor: tl.tuple,
    page: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    live: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> tl.tensor:
    """From a [pages, page_size, kv_heads, DIM] tensor, padded with zeros to BLOCK."""
    base, page_stride, token_stride, head_stride, dim_stride, _ = tensor
    dim = tl.arange(0, BLOCK)[None, :]
    start = base + page * page_stride + token.to(tl.int64) * token_stride + kv_head * head_stride
    values = tl.load(start[:, None] + dim.to(tl.int64) * dim_stride, live[:, None] & (dim < DIM), 0)
    if values.dtype == tl.uint8:
        values = e4m3.decode(values, NATIVE_FP8)
    return values


@triton.jit
def _load_values(
    values: tl.tuple, page: tl.tensor, token: tl.tensor, kv_head: tl.tensor, live: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    return _load_tile(values, page, token, kv_head, live, SHAPE.value_dim, SHAPE.value_block, SHAPE.native_fp8)


@triton.jit
def load_queries(
    q: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    dim = tl.arange(0, SHAPE.dim_block).to(tl.int64)[None, :]
    starts = q + (row * strides[0] + head * strides[1])[:, None]
    return tl.load(starts + dim * strides[2], real[:, None] & (dim < SHAPE.dim), 0.0)


@triton.jit
def empty_softmax(real: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The state of a softmax over no keys."""
    row_max, row_sum = tl.full(real.shape, float("-inf"), tl.float32), tl.zeros(real.shape, tl.float32)
    return row_max, row_sum, tl.full((SHAPE.head_block, SHAPE.value_block), 0.0, tl.float32)


@triton.jit
def clear_not_finite(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Zeros in place of the NaNs and infinities of [keys, dims]; and NaN for each key that had one, or else 0."""
    finite = tl.abs(tile.to(tl.float32)) < float("inf")
    return tl.where(finite, tile, 0.0).to(tile.dtype), tl.sum(tl.where(finite, 0.0, float("nan")), 1)


@triton.jit
def any_not_finite(sums: tl.tensor) -> tl.tensor:
    return ~(tl.sum(tl.abs(sums)) < float("inf"))


@triton.jit
def attend_tile(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    page: tl.tensor,
    token: tl.tensor,
    kv_head: tl.tensor,
    live: tl.tensor,
    allowed: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    CAREFUL: tl.constexpr = False,
    UNSCALED: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds the `live` keys of a tile, which alone are read. `scale` makes the logits base 2.

    `allowed` [head_block, keys] says which of them each query sees, or is None if every query sees them all.
    A value that is not finite spoils every query, as 0 × NaN is NaN. If CAREFUL, it spoils those that see it, whole.
    UNSCALED promises that the values' scale is 1, which spares a second accumulator.
    """
    row_max, row_sum, acc = state
    tile = _load_tile(keys, page, token, kv_head, live, SHAPE.dim, SHAPE.dim_block, SHAPE.native_fp8)
    logits = tl.dot(query, tl.trans(tile.to(query.dtype)))
    if CAREFUL:
        own_values, marks = clear_not_finite(_load_values(values, page, token, kv_head, live, SHAPE))
        logits += marks[None, :]
    logits = tl.where(live[None, :] if allowed is None else allowed, logits * scale, float("-inf"))

    new_max = tl.maximum(row_max, tl.max(logits, 1))
    safe_max = tl.where(new_max == float("-inf"), 0.0, new_max)
    p, alpha = tl.exp2(logits - safe_max[:, None]), tl.exp2(row_max - safe_max)
    row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
    rounded = p.to(query.dtype)
    if not CAREFUL:
        own_values = _load_values(values, page, token, kv_head, live, SHAPE)
    if UNSCALED:
        acc = tl.dot(rounded, own_values, acc * alpha[:, None])
    else:
        acc = acc * alpha[:, None] + tl.dot(rounded, own_values.to(query.dtype)) * values[5]
    return row_max, row_sum, acc


@triton.jit
def normalise(
    state: tl.tuple, sinks: tl.tensor, sink_stride: tl.tensor, head: tl.tensor, real: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The factor that turns the state's sums into the output, and the natural lse."""
    sink = tl.full(head.shape, float("-inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * sink_stride, real, 0.0).to(tl.float32)
    factor, row_lse = finish(state[0] * LN_2, state[1], sink)
    return factor, row_lse


@triton.jit
def store_values(
    out: tl.tensor, dim_stride: tl.tensor, state: tl.tuple, factor: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr
) -> None:
    dim = tl.arange(0, SHAPE.value_block).to(tl.int64)[None, :]
    tl.store(out + dim * dim_stride, state[2] * factor[:, None], real[:, None] & (dim < SHAPE.value_dim))
