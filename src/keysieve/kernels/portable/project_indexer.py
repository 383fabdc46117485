"""An indexer's three projections of a few rows, in one launch. With x a row of the hidden states:

    q = RoPE(W_q x + b_q),    key = RoPE(W_k x + b_k),    weights = W_w x + b_w

The time goes on reading the matrices, so each program takes just 16 of their rows: 8 of RoPE's pairs, or 16 weights.
Each warp sums its own columns, as one chain of MMAs would take longer than the reading.
"""

import triton
import triton.language as tl

from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents
from keysieve.runtime.sizes import ceil_div, dot_side
from keysieve.runtime.triton_kernels import strided, triton_launch

ROWS = 16  # of a tile
_ROWS, _PAIRS, _WARPS = tl.constexpr(ROWS), tl.constexpr(8), tl.constexpr(4)


@triton.jit
def _linear(
    x: tl.tuple, linear: tl.tuple, feature: tl.tensor, real: tl.tensor, SIZE: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """[rows, features] in fp32, but rounded as `nn.Linear` gives them. `x` has the rows' starts, stride and mask."""
    starts, stride, exists = x
    weight, feature_stride, input_stride, bias, bias_stride = linear
    parts, feature = tl.full((_WARPS, _ROWS, 2 * _PAIRS), 0.0, tl.float32), feature.to(tl.int64)
    within = tl.arange(0, _WARPS)[:, None, None] * STEP + tl.arange(0, STEP)[None, None, :]
    for first in range(0, SIZE, _WARPS * STEP):
        column = (first + within).to(tl.int64)
        inputs = tl.load(starts[None] + column * stride, exists[None] & (column < SIZE), 0.0)
        own = weight + feature[None, :, None] * feature_stride + column * input_stride
        parts = tl.dot(inputs, tl.load(own, real[None, :, None] & (column < SIZE), 0.0).permute(0, 2, 1), parts)
    acc = tl.sum(parts, 0)
    acc += tl.load(bias + feature * bias_stride, real, 0.0).to(tl.float32)[None, :]
    return acc.to(weight.dtype.element_ty).to(tl.float32)


@triton.jit
def _angles(
    table: tl.tuple, row: tl.tensor, column: tl.tensor, turns: tl.tensor, other: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    return tl.load(table[0] + row * table[1] + column[None, :] * table[2], turns, other).to(dtype).to(tl.float32)


@triton.jit
def project_indexer_kernel(
    hidden: tl.tuple,
    rows: tl.tensor,
    to_q: tl.tuple,
    to_key: tl.tuple,
    to_weights: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    angles: tl.tensor,
    columns: tl.tuple,
    q: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    SIZE: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (the parts of each head of q, of the key, and of the weights; tiles of rows)."""
    pdl_wait_and_launch_dependents(PDL)
    row, n = (tl.program_id(1).to(tl.int64) * _ROWS + tl.arange(0, _ROWS))[:, None], tl.arange(0, 2 * _PAIRS)
    x, parts = (hidden[0] + row * hidden[1], hidden[2], row < rows), (DIM // 2 + _PAIRS - 1) // _PAIRS
    head, first = tl.program_id(0) // parts, tl.program_id(0) % parts * _PAIRS
    if head > HEADS:
        own = (tl.program_id(0) - (HEADS + 1) * parts) * 2 * _PAIRS + n
        found = _linear(x, to_weights, own, own < HEADS, SIZE, STEP)
        tl.store(weights + row * HEADS + own[None, :], found, (row < rows) & (own < HEADS)[None, :])
    else:
        dim, real = first + n // 2 + n % 2 * (DIM // 2), first + n // 2 < DIM // 2
        if head < HEADS:
            both, out = _linear(x, to_q, head * DIM + dim, real, SIZE, STEP), q + (row * HEADS + head) * DIM
        else:
            both, out = _linear(x, to_key, dim, real, SIZE, STEP), keys + row * DIM
        pair = first + tl.arange(0, _PAIRS)
        column = tl.load(columns[0] + pair * columns[1], pair < DIM // 2, -1)
        turns = (row < rows) & ((column >= 0) & (column < angles))[None, :]
        c = _angles(cos, row, column, turns, 1.0, q.dtype.element_ty)
        s = _angles(sin, row, column, turns, 0.0, q.dtype.element_ty)
        a, b = tl.split(both.reshape(_ROWS, _PAIRS, 2))
        exists = (row < rows) & (pair < DIM // 2)[None, :]
        tl.store(out + pair[None, :], a * c - b * s, exists)
        tl.store(out + pair[None, :] + DIM // 2, b * c + a * s, exists)


def _prepare(call: Call) -> FixedLaunches:
    (rows, heads, dim), size = call.q.shape, call.hidden.shape[1]
    linears = {name: getattr(call, name) for name in ("to_q", "to_key", "to_weights")}
    arguments = {name: (*strided(one.weight), *strided(one.bias)) for name, one in linears.items()}
    arguments |= {name: strided(getattr(call, name)) for name in ("hidden", "cos", "sin", "columns")}
    arguments |= {"rows": rows, "angles": call.cos.shape[1], "q": call.q, "keys": call.keys, "weights": call.weights}
    arguments |= {"HEADS": heads, "DIM": dim, "SIZE": size, "STEP": min(64, dot_side(ceil_div(size, _WARPS.value)))}
    grid = (heads + 1) * ceil_div(dim, 2 * _PAIRS.value) + ceil_div(heads, 2 * _PAIRS.value), rows.ceil_div(ROWS)
    return FixedLaunches(triton_launch(call, "project", project_indexer_kernel, grid, arguments, num_stages=5))


BACKEND = Backend("portable", _prepare)
