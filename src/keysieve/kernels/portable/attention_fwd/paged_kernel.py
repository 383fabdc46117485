"""Attention over keys found through a page table, for one split of one tile's keys."""

import triton
import triton.language as tl

from keysieve.batch.device import find_pages, find_tile, share_of
from keysieve.kernels.portable.attention_fwd.core import (
    any_not_finite,
    attend_tile,
    empty_softmax,
    load_queries,
    normalise,
    store_values,
)
from keysieve.kernels.portable.softmax import LOG2_E
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents


@triton.jit
def _block_tile(
    step: tl.tensor, blocks: tl.tensor, stride: tl.tensor, end: tl.tensor, KEYS: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The positions [start, limit) of a step along a list of blocks. A block that the row does not see has none."""
    parts = (BLOCK_SIZE + KEYS - 1) // KEYS
    block = tl.load(blocks + tl.cast(step // parts, tl.int64) * stride)
    seen = (block >= 0) & (block < tl.cdiv(end, BLOCK_SIZE))
    first = tl.where(seen, block, 0).to(tl.int32) * BLOCK_SIZE
    return first + step % parts * KEYS, tl.where(seen, tl.minimum(first + BLOCK_SIZE, end), 0)


@triton.jit
def _listed_positions(
    n: tl.tensor,
    blocks: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    end: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    TAIL_BACK: tl.constexpr,
) -> tl.tensor:
    """Keys `n` of the listed blocks, laid end to end after any tail. An unseen one is at `end` or past it."""
    column = n // BLOCK_SIZE - (1 if TAIL_BACK >= 0 else 0)
    block = tl.load(blocks + column.to(tl.int64) * stride, (column >= 0) & (n // BLOCK_SIZE < k), -1)
    if TAIL_BACK >= 0:
        block = tl.where(column < 0, (end - TAIL_BACK) // BLOCK_SIZE, block)
    seen = (block >= 0) & (block < tl.cdiv(end, BLOCK_SIZE))
    return tl.where(seen, block.to(tl.int32) * BLOCK_SIZE + n % BLOCK_SIZE, end)


@triton.jit
def paged_attention_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    pages: tl.tensor,
    table: tl.tensor,
    table_strides: tl.tuple,
    batch: tl.tuple,
    capacity: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    blocks: tl.tensor,
    blocks_strides: tl.tuple,
    k: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    sink_stride: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    lse: tl.tensor,
    lse_strides: tl.tuple,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ONE_PAGE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    END_TO_END: tl.constexpr,
    TAIL_BACK: tl.constexpr,
    COMPRESSION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attends rows [offset, offset + count) of `q`. `out` and `lse` hold only those, behind a leading split axis.

    The grid is (tiles × KV heads, splits). A query takes WIDTH tile rows, one for each head of a group, padded.
    Queries share a tile, and so each read of the keys, unless WIDTH is whole tiles. The keys are the k `blocks`
    of the tile's one query, or else each query's last `window`. A block starts a new step, unless END_TO_END.
    """
    pdl_wait_and_launch_dependents(PDL)
    kv_head = (tl.program_id(0) % SHAPE.kv_heads).to(tl.int64)
    request, row, member, real, seen = find_tile(
        tl.program_id(0) // SHAPE.kv_heads, offset, count, rows, batch, capacity, WIDTH, SHAPE.head_block, COMPRESSION
    )
    end = tl.max(seen)
    if blocks is None:
        oldest = tl.maximum(seen - window, 0)
        earliest = tl.min(tl.where(seen > 0, oldest, end))
        first, last = share_of(tl.cdiv(end, SHAPE.keys) - earliest // SHAPE.keys)
    else:
        blocks += tl.max(row) * blocks_strides[0] + kv_head * blocks_strides[1]
        earliest = 0
        if END_TO_END:
            first, last = share_of(tl.where(end > 0, tl.cdiv(k * BLOCK_SIZE, SHAPE.keys), 0))
        else:
            first, last = share_of(tl.where(end > 0, k * ((BLOCK_SIZE + SHAPE.keys - 1) // SHAPE.keys), 0))

    head, real = kv_head * SHAPE.group + member, real & (member < SHAPE.group)
    query, state = load_queries(q, q_strides, row, head, real, SHAPE), empty_softmax(real, SHAPE)
    table_row = table + request.to(tl.int64) * table_strides[0]
    scale *= LOG2_E * keys[5]
    for step in range(first, last):
        if END_TO_END:
            n, limit = step * SHAPE.keys + tl.arange(0, SHAPE.keys), end
            position = _listed_positions(n, blocks, blocks_strides[2], k, end, BLOCK_SIZE, TAIL_BACK)
            page = tl.load(table_row + (position // PAGE_SIZE).to(tl.int64) * table_strides[1], position < end, -1)
            token = position % PAGE_SIZE
        else:
            if blocks is None:
                start, limit = (earliest // SHAPE.keys + step) * SHAPE.keys, end
            else:
                start, limit = _block_tile(step, blocks, blocks_strides[2], end, SHAPE.keys, BLOCK_SIZE)
            position = start + tl.arange(0, SHAPE.keys)
            page, token = find_pages(table_row, table_strides[1], start, limit, SHAPE.keys, PAGE_SIZE, ONE_PAGE)
            page = tl.broadcast_to(page, position.shape)
        live = (page >= 0) & (page < pages) & (position >= earliest) & (position < limit)
        allowed = None
        if WIDTH % SHAPE.head_block != 0:
            allowed = live[None, :] & (position[None, :] >= oldest[:, None]) & (position[None, :] < seen[:, None])
        state = attend_tile(state, query, keys, values, page.to(tl.int64), token, kv_head, live, allowed, scale, SHAPE)

    if WIDTH % SHAPE.head_block != 0:  # noqa: SIM102 (it is decided at compile time)
        if any_not_finite(state[2]):  # perhaps by a value that only some of the rows see
            state = empty_softmax(real, SHAPE)
            for step in tl.range(first, last, num_stages=1):
                start = (earliest // SHAPE.keys + step) * SHAPE.keys
                at = start + tl.arange(0, SHAPE.keys)
                ids, places = find_pages(table_row, table_strides[1], start, end, SHAPE.keys, PAGE_SIZE, False)
                held = (ids >= 0) & (ids < pages) & (at >= earliest)
                sees = held[None, :] & (at[None, :] >= oldest[:, None]) & (at[None, :] < seen[:, None])
                ids = ids.to(tl.int64)
                state = attend_tile(state, query, keys, values, ids, places, kv_head, held, sees, scale, SHAPE, True)

    factor, row_lse = normalise(state, sinks, sink_stride, head, real)
    split, row = tl.program_id(1).to(tl.int64), row - offset
    tl.store(lse + split * lse_strides[0] + row * lse_strides[1] + head * lse_strides[2], row_lse, real)
    out += (split * out_strides[0] + row * out_strides[1] + head * out_strides[2])[:, None]
    store_values(out, out_strides[3], state, factor, real, SHAPE)
