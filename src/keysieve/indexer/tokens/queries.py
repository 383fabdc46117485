"""Quantising the indexer's queries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysieve import checks
from keysieve.caches.quantization import quantize
from keysieve.runtime import device as devices
from keysieve.runtime import e4m3
from keysieve.runtime.ops import operator
from keysieve.runtime.sizes import ceil_div, power_of_two_above

_HEADS_AT_ONCE = 8


def quantize_index_queries(q: Tensor, weights: Tensor, *, power_of_two_scales: bool = False) -> tuple[Tensor, Tensor]:
    """Quantises each head of `q` [rows, heads, dim] to e4m3, and folds its scale into `weights` [rows, heads].

    Returns the e4m3 queries and the fp32 weights. `power_of_two_scales` rounds the scales up, as vLLM does.
    """
    checks.tensor("q", q, ("rows", "heads", "dim"), checks.FLOATS)
    checks.tensor("weights", weights, q.shape[:2], checks.FLOATS, q.device)
    checks.integer("q's dim", q.shape[2], 1, checks.MAX_HEAD_DIM)
    codes = torch.empty(q.shape, dtype=checks.FP8, device=q.device)
    folded = torch.empty(weights.shape, dtype=torch.float32, device=q.device)
    _quantize_queries(q, weights, power_of_two_scales, codes, folded)
    return codes, folded


@triton.jit
def quantize_queries_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    weights: tl.tensor,
    weight_strides: tl.tuple,
    codes: tl.tensor,
    folded: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1).to(tl.int64) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)
    dim = tl.arange(0, DIM_BLOCK).to(tl.int64)[None, :]
    inside = (head[:, None] < HEADS) & (dim < DIM)
    values = tl.load(q + row * q_strides[0] + head[:, None] * q_strides[1] + dim * q_strides[2], inside, 0.0)
    weight = tl.load(weights + row * weight_strides[0] + head * weight_strides[1], head < HEADS)
    code, scale = e4m3.quantize(values.to(tl.float32), POWER_OF_TWO)
    tl.store(codes + (row * HEADS + head[:, None]) * DIM + dim, code, inside)
    tl.store(folded + row * HEADS + head, weight.to(tl.float32) * scale, head < HEADS)


@operator(writes=("codes", "folded"))
def _quantize_queries(q: Tensor, weights: Tensor, power_of_two: bool, codes: Tensor, folded: Tensor) -> None:
    if not q.numel():
        return
    rows, heads, dim = q.shape
    if devices.gpu_of(q.device) is None:
        values, scales = quantize(q, power_of_two)
        codes.copy_(values)
        folded.copy_(weights.float() * scales)
        return
    with devices.current(q.device):
        quantize_queries_kernel[rows, ceil_div(heads, _HEADS_AT_ONCE)](
            q, q.stride(), weights, weights.stride(), codes.view(torch.uint8), folded,
            heads, dim, _HEADS_AT_ONCE, power_of_two_above(dim), power_of_two,
        )  # fmt: skip
