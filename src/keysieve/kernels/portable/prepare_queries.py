"""RoPE, and quantising the index queries. A program takes several heads of one row, so that it moves whole vectors."""

import triton
import triton.language as tl

from keysieve.formats import e4m3
from keysieve.runtime.backends import Backend, Call, FixedLaunches
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents
from keysieve.runtime.sizes import ceil_div, power_of_two_above
from keysieve.runtime.triton_kernels import strides, triton_launch

_VALUES_AT_ONCE, _WARPS = 2048, 4  # 16 for each thread: one store of e4m3


@triton.jit
def _cos_sin(
    angles: tl.tensor, angle: tl.tensor, stride: tl.tensor, HALF: tl.constexpr, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    at = angles + angle * stride
    return tl.load(at, wanted, 0).to(tl.float32), tl.load(at + HALF * stride, wanted, 0).to(tl.float32)


@triton.jit
def _rotated(
    source: tl.tuple,
    row: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    inside: tl.tensor,
    ROPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    """Some heads of a row, in fp32, with the shape of `inside`."""
    q, row_stride, head_stride, dim_stride, table, table_stride, angle_stride, table_rows = source
    HALF: tl.constexpr = ROPE // 2
    dim = tl.arange(0, inside.shape[1])
    starts, rotates = q + row * row_stride + head[:, None] * head_stride, (dim < ROPE)[None, :]
    # Every head reads the angles for itself. With one row for all, Triton moves the queries through shared memory.
    angles = table + tl.minimum(tl.maximum(position, 0), table_rows - 1) * table_stride + 0 * head[:, None]
    values = tl.load(starts + dim[None, :] * dim_stride, inside, 0).to(tl.float32)
    if INTERLEAVED:
        pair = tl.arange(0, inside.shape[1] // 2)
        cos, sin = _cos_sin(angles, tl.max_contiguous(pair, 4)[None, :], angle_stride, HALF, pair[None, :] < HALF)
        even, odd = tl.split(tl.reshape(values, (inside.shape[0], inside.shape[1] // 2, 2)))
        turned = tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), inside.shape)
    else:
        angle = tl.max_contiguous(tl.multiple_of(dim % HALF, HALF), HALF)[None, :]
        cos, sin = _cos_sin(angles, angle, angle_stride, HALF, rotates)
        across = tl.max_contiguous(tl.multiple_of((dim + HALF) % ROPE, HALF), HALF)[None, :]
        partners = tl.load(starts + across * dim_stride, inside & rotates, 0).to(tl.float32)
        turned = values * cos + tl.where(dim[None, :] < HALF, -partners, partners) * sin
    return tl.where(rotates, tl.where(position < table_rows, turned, float("nan")), values)


@triton.jit
def prepare_queries_kernel(
    attention: tl.tuple,
    index: tl.tuple,
    weights: tl.tensor,
    weights_strides: tl.tuple,
    positions: tl.tensor,
    positions_strides: tl.tuple,
    weight_scale: tl.tensor,
    rotated: tl.tensor,
    codes: tl.tensor,
    folded: tl.tensor,
    HEADS: tl.constexpr,
    ROPE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INDEX_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    INDEX_HEAD_BLOCK: tl.constexpr,
    INDEX_BLOCKS: tl.constexpr,
    INDEX_INTERLEAVED: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    NATIVE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row's first `INDEX_BLOCKS` programs take its index queries, and the others its attention's."""
    pdl_wait_and_launch_dependents(PDL)
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    position = tl.load(positions + row * positions_strides[0]).to(tl.int64)
    if block < INDEX_BLOCKS:
        index_head, dim = block * INDEX_HEAD_BLOCK + tl.arange(0, INDEX_HEAD_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
        live = index_head < INDEX_HEADS
        inside = live[:, None] & (dim < DIM)
        weight = tl.load(weights + row * weights_strides[0] + index_head * weights_strides[1], live).to(tl.float32)
        values = _rotated(index, row, position, index_head, inside, ROPE, INDEX_INTERLEAVED)
        scales = e4m3.scales_of(values, POWER_OF_TWO)
        if POWER_OF_TWO:  # whose reciprocal is exact
            values *= tl.div_rn(1.0, scales)[:, None]
        else:
            values = tl.div_rn(values, scales[:, None])
        if NATIVE:
            code = values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
        else:
            code = e4m3.encode(values)
        tl.store(codes + (row * INDEX_HEADS + index_head[:, None]) * DIM + dim, code, inside)
        tl.store(folded + row * INDEX_HEADS + index_head, weight * weight_scale * scales, live)
    else:
        head, rope = (block - INDEX_BLOCKS) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK), tl.arange(0, ROPE)[None, :]
        ours = (head[:, None] < HEADS) & (rope < ROPE)
        result = _rotated(attention, row, position, head, ours, ROPE, INTERLEAVED)
        tl.store(rotated + (row * HEADS + head[:, None]) * ROPE + rope, result.to(rotated.dtype.element_ty), ours)


def prepare(call: Call) -> FixedLaunches:
    (rows, heads, rope), (_, index_heads, dim) = call.q_rope.shape, call.index_q.shape
    dim_block = power_of_two_above(dim)
    head_block, index_head_block = _VALUES_AT_ONCE // rope, _VALUES_AT_ONCE // dim_block
    index_blocks = ceil_div(index_heads, index_head_block)
    sources = {"attention": (call.q_rope, call.cos_sin), "index": (call.index_q, call.index_cos_sin)}
    arguments = {
        **{name: (q, *strides(q), table, *strides(table), table.shape[0]) for name, (q, table) in sources.items()},
        "weights": call.weights,
        "positions": call.positions,
        "weight_scale": call.weight_scale,
        **{name: call.copies.contiguous(getattr(call, name)) for name in ("rotated", "codes", "folded")},
        "HEADS": heads,
        "ROPE": rope,
        "HEAD_BLOCK": head_block,
        "INTERLEAVED": call.interleaved,
        "INDEX_HEADS": index_heads,
        "DIM": dim,
        "DIM_BLOCK": dim_block,
        "INDEX_HEAD_BLOCK": index_head_block,
        "INDEX_BLOCKS": index_blocks,
        "INDEX_INTERLEAVED": call.index_interleaved,
        "POWER_OF_TWO": call.power_of_two,
        "NATIVE": call.gpu.uses("FP8"),
    }
    grid = (rows, index_blocks + ceil_div(heads, head_block))
    launch = triton_launch(
        call, "prepare queries", prepare_queries_kernel, grid, arguments, num_warps=_WARPS, enable_fp_fusion=False
    )
    return FixedLaunches(launch)


BACKEND = Backend("portable", prepare)
