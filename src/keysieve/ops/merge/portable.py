"""The Triton kernel that merges parts, for `merge_states` and for attention's own splits."""

import math

import triton
import triton.language as tl

from keysieve.ops.merge.softmax import finish, flash_mla_lse
from keysieve.runtime.launch import Launch, Target
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents
from keysieve.runtime.sizes import ceil_div, power_of_two_above
from keysieve.runtime.symbols import Int, Operand
from keysieve.runtime.triton_kernels import strides, triton_launch, with_stride

_VALUES_AT_ONCE = 4096
_SPLITS_AT_ONCE = 64
_DIMS_AT_ONCE = 512
_REGISTERS = 128  # without a budget, ptxas saves registers by loading in batches, and each waits for memory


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
    FLASH_MLA: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (rows × heads, blocks of dims). The order of the sums depends on the splits alone."""
    pdl_wait_and_launch_dependents(PDL)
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
    if FLASH_MLA:
        log_total = flash_mla_lse(top, total)
    tl.store(out + row * out_strides[0] + head * out_strides[1] + dim * out_strides[2], weighted * factor, dim < DIM)
    tl.store(lse + row * lse_strides[0] + head * lse_strides[1], log_total, tl.program_id(1) == 0)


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
    (outs, lses), (out, lse), pdl = parts, whole, target.gpu.tuned
    splits, _, heads, dim = outs.shape
    dim_block = min(power_of_two_above(dim), _VALUES_AT_ONCE // splits_at_once, _DIMS_AT_ONCE)
    arguments = {
        **dict(zip(("sinks", "sink_stride"), with_stride(sinks), strict=True)),
        "outs": outs,
        "part_strides": strides(outs),
        "lses": lses,
        "part_lse_strides": strides(lses),
        "to_natural": math.log(base),
        "splits": splits,
        "heads": heads,
        "out": out,
        "out_strides": strides(out),
        "lse": lse,
        "lse_strides": strides(lse),
        "DIM": dim,
        "DIM_BLOCK": dim_block,
        "SPLIT_BLOCK": splits_at_once,
        "FLASH_MLA": flash_mla,
        "PDL": pdl,
    }
    grid = (rows * heads, ceil_div(dim, dim_block))
    return triton_launch(target, "reduce", merge_kernel, grid, arguments, pdl=pdl, num_stages=1, maxnreg=_REGISTERS)
