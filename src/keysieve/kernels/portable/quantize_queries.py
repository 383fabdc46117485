"""Quantising each head of the index queries: code = e4m3(q / scale), and folded weight = weight · scale."""

import triton
import triton.language as tl

from keysieve.formats import e4m3
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.launch import Launch, Target
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents
from keysieve.runtime.sizes import ceil_div, power_of_two_above
from keysieve.runtime.symbols import Int, Operand
from keysieve.runtime.triton_kernels import triton_launch

_HEADS_AT_ONCE = 8


@triton.jit
def quantize_queries_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    weights: tl.tensor,
    weights_strides: tl.tuple,
    codes: tl.tensor,
    folded: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Queries that are already e4m3 are copied, with a scale of 1."""
    pdl_wait_and_launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    dim = tl.arange(0, DIM_BLOCK).to(tl.int64)[None, :]
    inside = (head[:, None] < HEADS) & (dim < DIM)
    values = tl.load(q + row * q_strides[0] + head[:, None] * q_strides[1] + dim * q_strides[2], inside, 0)
    weight = tl.load(weights + row * weights_strides[0] + head * weights_strides[1], head < HEADS)
    if q.dtype.element_ty == tl.uint8:
        code, scale = values, 1.0
    else:
        code, scale = e4m3.quantize(values.to(tl.float32), POWER_OF_TWO)
    tl.store(codes + (row * HEADS + head[:, None]) * DIM + dim, code, inside)
    tl.store(folded + row * HEADS + head, weight.to(tl.float32) * scale, head < HEADS)


def quantizer(
    target: Target, rows: Int, q: Operand, weights: Operand, codes: Operand, folded: Operand, power_of_two: bool
) -> Launch:
    """`codes` and `folded` are contiguous."""
    _, heads, dim = q.shape
    arguments = {
        "q": q,
        "weights": weights,
        "codes": codes,
        "folded": folded,
        "HEADS": heads,
        "DIM": dim,
        "HEAD_BLOCK": _HEADS_AT_ONCE,
        "DIM_BLOCK": power_of_two_above(dim),
        "POWER_OF_TWO": power_of_two,
    }
    grid = (rows, ceil_div(heads, _HEADS_AT_ONCE))
    return triton_launch(target, "prepare queries", quantize_queries_kernel, grid, arguments)


def _prepare(call: Call) -> FixedLaunches:
    codes, folded = call.copies.contiguous(call.codes), call.copies.contiguous(call.folded)
    return FixedLaunches(quantizer(call, call.q.shape[0], call.q, call.weights, codes, folded, call.power_of_two))


BACKEND = Backend("portable", _prepare)
