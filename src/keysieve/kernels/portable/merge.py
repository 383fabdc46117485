"""Merging the parts i of a softmax, such as attention's splits: lse = log Σ exp(lseᵢ), O = Σ exp(lseᵢ - lse) Oᵢ."""

import math

import triton
import triton.language as tl

from keysieve.kernels.portable.softmax import finish, flash_mla_lse
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.launch import Launch, Target
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents
from keysieve.runtime.sizes import ceil_div, power_of_two_above
from keysieve.runtime.symbols import Int, Operand
from keysieve.runtime.triton_kernels import triton_launch, with_stride

_VALUES_AT_ONCE = 4096
_SPLITS_AT_ONCE = 64
_DIMS_AT_ONCE = 512
_REGISTERS = 128  # without a budget, ptxas saves registers by loading in batches, and each waits for memory


@triton.jit
def merge_kernel(
    outs: tl.tensor,
    outs_strides: tl.tuple,
    lses: tl.tensor,
    lses_strides: tl.tuple,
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
    FLASH_MLA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (rows × heads, blocks of dims). The order of the sums depends on the splits alone."""
    pdl_wait_and_launch_dependents(PDL)
    row, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    dim = tl.program_id(1).to(tl.int64) * DIM_BLOCK + tl.arange(0, DIM_BLOCK)
    outs += row * outs_strides[1] + head * outs_strides[2] + dim[None, :] * outs_strides[3]
    lses += row * lses_strides[1] + head * lses_strides[2]
    sink = tl.full((), float("-inf"), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * sink_stride).to(tl.float32)

    row_max, row_sum = tl.full((), float("-inf"), tl.float32), tl.full((), 0.0, tl.float32)
    acc = tl.zeros((DIM_BLOCK,), tl.float32)
    for first in range(0, splits, SPLIT_BLOCK):
        split = first + tl.arange(0, SPLIT_BLOCK).to(tl.int64)
        logs = tl.load(lses + split * lses_strides[0], split < splits, float("-inf"))
        values = tl.load(outs + split[:, None] * outs_strides[0], (split[:, None] < splits) & (dim[None, :] < DIM), 0.0)
        empty = tl.abs(logs) == float("inf")
        logs = tl.where(empty, float("-inf"), logs * to_natural)
        new_max = tl.maximum(row_max, tl.max(logs))
        safe_max = tl.where(new_max == float("-inf"), 0.0, new_max)
        weights, alpha = tl.exp(logs - safe_max), tl.exp(row_max - safe_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(weights)
        acc = acc * alpha + tl.sum(tl.where(empty[:, None], 0.0, values.to(tl.float32)) * weights[:, None], 0)

    factor, row_lse = finish(row_max, row_sum, sink)
    if FLASH_MLA:
        row_lse = flash_mla_lse(row_max, row_sum)
    tl.store(out + row * out_strides[0] + head * out_strides[1] + dim * out_strides[2], acc * factor, dim < DIM)
    tl.store(lse + row * lse_strides[0] + head * lse_strides[1], row_lse, tl.program_id(1) == 0)


def split_block(splits: int) -> int:
    return min(power_of_two_above(splits), _SPLITS_AT_ONCE)


def merger(
    target: Target,
    rows: Int,
    splits_at_once: int,
    parts: tuple[Operand, Operand],
    sinks: Operand | None,
    base: float,
    whole: tuple[Operand, Operand],
    flash_mla: bool = False,
) -> Launch:
    """`parts` and `whole` each hold an output and an lse. `splits_at_once` comes from `split_block`."""
    (outs, lses), (out, lse) = parts, whole
    splits, _, heads, dim = outs.shape
    dim_block = min(power_of_two_above(dim), _VALUES_AT_ONCE // splits_at_once, _DIMS_AT_ONCE)
    arguments = {
        **dict(zip(("sinks", "sink_stride"), with_stride(sinks), strict=True)),
        "outs": outs,
        "lses": lses,
        "to_natural": math.log(base),
        "splits": splits,
        "heads": heads,
        "out": out,
        "lse": lse,
        "DIM": dim,
        "DIM_BLOCK": dim_block,
        "SPLIT_BLOCK": splits_at_once,
        "FLASH_MLA": flash_mla,
    }
    grid = (rows * heads, ceil_div(dim, dim_block))
    return triton_launch(target, "reduce", merge_kernel, grid, arguments, num_stages=1, maxnreg=_REGISTERS)


def _prepare(call: Call) -> FixedLaunches:
    splits, rows = call.outs.shape[:2]
    parts, whole = (call.outs, call.lses), (call.out.out, call.out.lse)
    return FixedLaunches(merger(call, rows, split_block(splits), parts, call.sinks, call.base, whole))


BACKEND = Backend("portable", _prepare)
