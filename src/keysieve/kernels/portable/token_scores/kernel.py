"""Token scores: score[row, key] = scale[key] · Σ over heads h of weight[row, h] · relu(q[row, h] · key)."""

import triton
import triton.language as tl

from keysieve.batch.device import find_rows
from keysieve.formats.index_tiles import load_keys, load_operand

FILL_STEP = tl.constexpr(256)


@triton.jit
def _load_queries(
    queries: tl.tuple, first_row: tl.tensor, count: tl.tensor, first_head: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A block of heads of the tile's rows, as [dim, rows * heads], and half their weights."""
    q, q_row_stride, q_head_stride, q_dim_stride, weights, weight_row_stride, weight_head_stride = queries
    column = tl.arange(0, SHAPE.rows * SHAPE.head_block)
    row = (first_row + column // SHAPE.head_block).to(tl.int64)
    head = (first_head + column % SHAPE.head_block).to(tl.int64)
    dim = tl.arange(0, SHAPE.dim_block).to(tl.int64)[:, None]
    real = (row < count) & (head < SHAPE.heads)
    addresses = q + (row * q_row_stride + head * q_head_stride)[None, :] + dim * q_dim_stride
    values = load_operand(addresses, real[None, :] & (dim < SHAPE.dim), SHAPE.native_fp8)
    weight = tl.load(weights + row * weight_row_stride + head * weight_head_stride, real, 0.0)
    return values, 0.5 * weight.to(tl.float32)


@triton.jit
def _sum_heads(keys: tl.tensor, q: tl.tensor, half_weights: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """[keys, rows]. `x + |x|` is twice the ReLU, at twice the rate of a maximum. But it needs finite logits."""
    logits = tl.dot(keys.to(q.dtype), q)
    if SHAPE.halves:
        terms = tl.maximum(logits, 0.0, tl.PropagateNan.ALL) * (2 * half_weights)[None, :]
    else:
        terms = (logits + tl.abs(logits)) * half_weights[None, :]
    return tl.sum(terms.reshape(SHAPE.keys, SHAPE.rows, SHAPE.head_block), 2)


@triton.jit
def token_score_kernel(
    queries: tl.tuple,
    buffer: tl.tensor,
    buffer_strides: tl.tuple,
    pages: tl.tensor,
    cache_scale: tl.tensor,
    table: tl.tensor,
    table_strides: tl.tuple,
    batch: tl.tuple,
    capacity: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    row_requests: tl.tensor,
    row_lengths: tl.tensor,
    SHAPE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ENTRY_KEYS: tl.constexpr,
    LAYOUT: tl.constexpr,
    COMPRESSION: tl.constexpr,
    FILL: tl.constexpr,
) -> None:
    """Scores rows [offset, offset + count) of a batch of `rows`; `queries` and the outputs hold only those.

    The grid is (row tiles, splits). A tile that spans several requests takes them in turn. Each request's
    live keys are divided among the splits, so the time follows the length and not the capacity.
    """
    split, splits = tl.program_id(1), tl.num_programs(1)
    first_row = tl.program_id(0) * SHAPE.rows
    within = tl.arange(0, SHAPE.rows)
    row = first_row + within
    request, seen = find_rows(offset + row, rows, batch, capacity, COMPRESSION)
    seen = tl.where(row < count, seen, 0)
    if row_lengths is not None:
        reported = row < tl.where(split == 0, count, 0)
        tl.store(row_requests + row, request, reported)
        tl.store(row_lengths + row, seen, reported)
    out_rows = out + row.to(tl.int64)[None, :] * out_strides[0]

    if SHAPE.heads <= SHAPE.head_block:
        q, half_weights = _load_queries(queries, first_row, count, 0, SHAPE)
    waiting = seen
    while tl.max(waiting) > 0:
        owner = tl.max(tl.where(waiting > 0, request, 0))
        limits = tl.where(request == owner, waiting, 0)
        waiting -= limits
        longest = tl.max(limits)
        share = tl.cdiv(longest, splits * SHAPE.keys) * SHAPE.keys
        table_row = table + owner.to(tl.int64) * table_strides[0]
        for start in range(split * share, tl.minimum((split + 1) * share, longest), SHAPE.keys):
            position = start + tl.arange(0, SHAPE.keys)
            place = position
            if ENTRY_KEYS < PAGE_SIZE:
                entry = tl.load(
                    table_row + (position // ENTRY_KEYS).to(tl.int64) * table_strides[1], position < longest, -1
                )
                place = tl.maximum(entry, 0) * ENTRY_KEYS + position % ENTRY_KEYS
                page_id = tl.where(entry < 0, -1, place // PAGE_SIZE)
            elif PAGE_SIZE % SHAPE.keys == 0:
                page_id = tl.load(table_row + tl.cast(start // PAGE_SIZE, tl.int64) * table_strides[1])
                page_id = tl.broadcast_to(page_id, position.shape)
            else:
                page_id = tl.load(
                    table_row + (position // PAGE_SIZE).to(tl.int64) * table_strides[1], position < longest, -1
                )
            present = (page_id >= 0) & (page_id < pages)
            token = place % PAGE_SIZE
            keys, scale = load_keys(buffer, buffer_strides, page_id, present, token, SHAPE, PAGE_SIZE, LAYOUT)
            scale = cache_scale if LAYOUT is None else scale[:, None]
            if SHAPE.heads <= SHAPE.head_block:
                total = _sum_heads(keys, q, half_weights, SHAPE)
            else:
                total = tl.full((SHAPE.keys, SHAPE.rows), 0.0, tl.float32)
                for first_head in range(0, SHAPE.heads, SHAPE.head_block):
                    more_q, more_weights = _load_queries(queries, first_row, count, first_head, SHAPE)
                    total += _sum_heads(keys, more_q, more_weights, SHAPE)
            scores = tl.where(present[:, None], total * scale, float("-inf"))
            column = position[:, None]
            tl.store(out_rows + column.to(tl.int64) * out_strides[1], scores, column < limits[None, :])

    if FILL:
        first = tl.min(tl.where(row < count, seen, capacity)) // FILL_STEP * FILL_STEP
        for start in range(first + split * FILL_STEP, capacity, splits * FILL_STEP):
            unseen = start + tl.arange(0, FILL_STEP)[:, None]
            wanted = (unseen >= seen[None, :]) & (unseen < capacity) & (row < count)[None, :]
            tl.store(out_rows + unseen.to(tl.int64) * out_strides[1], float("-inf"), wanted)
