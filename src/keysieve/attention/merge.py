"""Combining attention over disjoint sets of keys."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysieve import checks, reference
from keysieve.attention.softmax import finish
from keysieve.results import AttentionState
from keysieve.rows import strided
from keysieve.runtime import device as devices
from keysieve.runtime.dependent import take_turn
from keysieve.runtime.ops import operator
from keysieve.runtime.sizes import ceil_div, power_of_two_above

_VALUES_AT_ONCE = 4096
_SPLITS_AT_ONCE = 64


def merge_states(
    outs: Tensor, lses: Tensor, *, sinks: Tensor | None = None, base: float = math.e, out: AttentionState | None = None
) -> AttentionState:
    """Merges the parts of a softmax into the whole.

    Args:
        outs: fp32, bf16 or fp16 [splits, rows, heads, dim], each part's normalised output.
        lses: fp32 [splits, rows, heads]. Both -inf and +inf mark an empty part, whose values are ignored.
        sinks: [heads], a natural logit that joins the denominator once. The parts must not include it.
        base: the base of the logarithms in `lses`. The result's `lse` is always a natural log.
        out: buffers to write. By default the output has the dtype of `outs`.
    """
    checks.tensor("outs", outs, ("splits", "rows", "heads", "dim"), checks.FLOATS)
    checks.tensor("lses", lses, outs.shape[:3], (torch.float32,), outs.device)
    checks.optional_tensor("sinks", sinks, (outs.shape[2],), checks.FLOATS, outs.device)
    checks.integer("outs' dim", outs.shape[3], 1)
    checks.number("base", base, above=1.0)
    out = prepare_state(out, (outs.shape[1], outs.shape[2], outs.shape[3]), outs.dtype, outs.device)
    merge_into(outs, lses, sinks, float(base), out.out, out.lse)
    return out


def prepare_state(
    out: AttentionState | None, shape: tuple[int, int, int], dtype: torch.dtype, device: torch.device
) -> AttentionState:
    """Checks the caller's buffers, or allocates them."""
    if out is None:
        lse = torch.empty(shape[:2], dtype=torch.float32, device=device)
        return AttentionState(torch.empty(shape, dtype=dtype, device=device), lse)
    checks.instance("out", out, AttentionState)
    checks.tensor("out.out", out.out, shape, checks.FLOATS, device)
    checks.tensor("out.lse", out.lse, shape[:2], (torch.float32,), device)
    return out


@triton.jit
def merge_kernel(
    outs: tl.tensor,
    part_strides: tl.tuple,
    lses: tl.tensor,
    part_lse_strides: tl.tuple,
    sinks: tl.tensor,
    sink_stride: tl.tensor,
    to_natural: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    lse: tl.tensor,
    lse_strides: tl.tuple,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (rows × heads, blocks of dims). The order of the sums depends on the splits alone."""
    take_turn(DEPENDENT)
    row, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    dim = tl.program_id(1).to(tl.int64) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)
    outs += row * part_strides[1] + head * part_strides[2] + dim[None, :] * part_strides[3]
    lses += row * part_lse_strides[1] + head * part_lse_strides[2]
    sink = tl.full((), float("-inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * sink_stride).to(tl.float32)

    top, total = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    weighted = tl.zeros((DIM_BLOCK,), tl.float32)
    for first in range(0, splits, SPLIT_BLOCK):
        split = first + tl.arange(0, SPLIT_BLOCK).to(tl.int64)
        logs = tl.load(lses + split * part_lse_strides[0], split < splits, float("-inf"))
        values = tl.load(outs + split[:, None] * part_strides[0], (split[:, None] < splits) & (dim[None, :] < DIM), 0.0)
        empty = tl.abs(logs) == float("inf")
        logs = tl.where(empty, float("-inf"), logs * to_natural)
        new_top = tl.maximum(top, tl.max(logs))
        anchor = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, decay = tl.exp(logs - anchor), tl.exp(top - anchor)
        top, total = new_top, total * decay + tl.sum(weights)
        weighted = weighted * decay + tl.sum(tl.where(empty[:, None], 0.0, values.to(tl.float32)) * weights[:, None], 0)

    factor, log_total = finish(top, total, sink)
    tl.store(out + row * out_strides[0] + head * out_strides[1] + dim * out_strides[2], weighted * factor, dim < DIM)
    tl.store(lse + row * lse_strides[0] + head * lse_strides[1], log_total, tl.program_id(1) == 0)


@operator(writes=("out", "lse"))
def merge_into(outs: Tensor, lses: Tensor, sinks: Tensor | None, base: float, out: Tensor, lse: Tensor) -> None:
    checks.separate({"out.out": out, "out.lse": lse}, {"outs": outs, "lses": lses, "sinks": sinks})
    splits, rows, heads, dim = outs.shape
    if not out.numel():
        return
    gpu = devices.gpu_of(outs.device)
    if gpu is None:
        for row in range(rows):
            out[row], lse[row] = reference.merge_states(outs[:, row], lses[:, row], sinks, base)
        return
    split_block = min(power_of_two_above(splits), _SPLITS_AT_ONCE)
    dim_block = min(power_of_two_above(dim), _VALUES_AT_ONCE // split_block, 512)
    with devices.current(outs.device):
        merge_kernel[rows * heads, ceil_div(dim, dim_block)](
            outs, outs.stride(), lses, lses.stride(), *strided(sinks), math.log(base),
            splits, heads, out, out.stride(), lse, lse.stride(), dim, dim_block, split_block,
            gpu.tuned, num_stages=1, launch_pdl=gpu.tuned,
        )  # fmt: skip
