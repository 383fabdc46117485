"""The backward pass over blocks and ranges, as in FlashAttention-2: dQ and dKV each recompute P, and need no atomic.

    block_bwd_dq_kernel:  dQ = scale · dS K, for a tile of rows, looping over their keys
    block_bwd_dkv_kernel: dK = scale · dSᵀ Q and dV = Pᵀ dO, for a tile of keys, looping over the rows that see them

A tile row is one head of one entry, and an entry names a query, through `order` if there is one. A program takes an
item, which starts with its tile rows [begin, end), its request and its KV head. `rows` is (q, d_out, stats), all
contiguous. A head's `stats` are its lse in base 2, its delta, and the end and start of its keys, which fp32 holds
exactly. `table` is (pointer, two strides, the cache's pages).
"""

import triton
import triton.language as tl

from keysieve.batch.device import find_pages
from keysieve.kernels.portable.attention_bwd.sparse_kernels import add_products, gather
from keysieve.kernels.portable.attention_fwd.core import any_not_finite, clear_not_finite
from keysieve.kernels.portable.softmax import LOG2_E


@triton.jit
def bwd_preprocess_kernel(
    out: tl.tuple,
    d_out: tl.tensor,
    lse: tl.tuple,
    d_lse: tl.tuple,
    seen: tl.tensor,
    window: tl.tensor,
    stats: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """The grid is (rows, tiles of 16 heads)."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * 16 + tl.arange(0, 16)
    at, real = row * HEADS + head, head < HEADS
    delta = -tl.load(d_lse[0] + row * d_lse[1] + head * d_lse[2], real)
    for first in tl.static_range(0, DIM, 128):
        dim = first + tl.arange(0, 128)[None, :]
        inside = real[:, None] & (dim < DIM)
        own = tl.load(out[0] + row * out[1] + head[:, None] * out[2] + dim * out[3], inside, 0.0).to(tl.float32)
        delta += tl.sum(own * tl.load(d_out + at[:, None] * DIM + dim, inside, 0.0).to(tl.float32), 1)
    total = tl.load(lse[0] + row * lse[1] + head * lse[2], real)
    tl.store(stats + 4 * at, tl.where(total == float("-inf"), 0.0, total * LOG2_E), real)
    tl.store(stats + 4 * at + 1, delta, real)
    end = tl.load(seen + row)
    tl.store(stats + 4 * at + 2, end, real)
    tl.store(stats + 4 * at + 3, tl.maximum(end - window, 0), real)


@triton.jit
def item_word(items: tl.tuple, word: tl.constexpr) -> tl.tensor:
    return tl.load(items[0] + tl.program_id(0).to(tl.int64) * items[1] + word)


@triton.jit
def _load_rows(
    rows: tl.tuple, order: tl.tensor, first: tl.tensor, end: tl.tensor, kv_head: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """Each tile row's place among all the queries' heads, and its part of each of `rows`."""
    m = first + tl.arange(0, SHAPE.block_m)
    row, real = m // SHAPE.group, m < end
    if order is not None:
        row = tl.load(order + row, real, 0)
    at = (row.to(tl.int64) * SHAPE.kv_heads + kv_head) * SHAPE.group + m % SHAPE.group
    dim, value_dim = tl.arange(0, SHAPE.dim_block)[None, :], tl.arange(0, SHAPE.value_block)[None, :]
    q = tl.load(rows[0] + at[:, None] * SHAPE.dim + dim, real[:, None] & (dim < SHAPE.dim), 0.0)
    inside = real[:, None] & (value_dim < SHAPE.value_dim)
    d_out = tl.load(rows[1] + at[:, None] * SHAPE.value_dim + value_dim, inside, 0.0)
    stats = tl.load(rows[2] + at[:, None] * 4 + tl.arange(0, 4)[None, :], real[:, None], 0.0)
    even, odd = tl.split(stats.reshape(SHAPE.block_m, 2, 2))
    lse, seen = tl.split(even)
    delta, oldest = tl.split(odd)
    return at, q, d_out, lse, delta, seen, oldest


@triton.jit
def _load_keys(
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tuple,
    request: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    limit: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """For a tile from `start`: the slots, whether they are live, and their keys and values."""
    table_row = table[0] + request.to(tl.int64) * table[1]
    page, token = find_pages(table_row, table[2], start, limit, SHAPE.keys, SHAPE.page_size, False)
    live, slot = (page >= 0) & (page < table[3]), page.to(tl.int64) * SHAPE.page_size + token
    k = gather(keys, slot, live, kv_head, tl.arange(0, SHAPE.dim_block), SHAPE.dim, SHAPE.page_size)
    v = gather(values, slot, live, kv_head, tl.arange(0, SHAPE.value_block), SHAPE.value_dim, SHAPE.page_size)
    return slot, live, k, v


@triton.jit
def _ds(rows: tl.tuple, key: tl.tensor, value: tl.tensor, scale: tl.tensor) -> tl.tensor:
    q, d_out, lse, delta = rows
    p = tl.exp2(tl.dot(q, tl.trans(key)) * (scale * LOG2_E) - lse[:, None])
    return p * (tl.dot(d_out, tl.trans(value)) - delta[:, None])


@triton.jit
def _in_range(start: tl.tensor, seen: tl.tensor, oldest: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    position = start + tl.arange(0, SHAPE.keys)[None, :]
    return (position < seen[:, None]) & (position >= oldest[:, None])


@triton.jit
def block_bwd_dq_kernel(
    items: tl.tuple,
    order: tl.tensor,
    rows: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tuple,
    blocks: tl.tensor,
    k: tl.tensor,
    scale: tl.tensor,
    d_q: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """An item is one tile. With `blocks` [rows, kv_heads, k] it is one query's, and an unseen block is -1."""
    begin, end, request, kv_head = (
        item_word(items, 0),
        item_word(items, 1),
        item_word(items, 2),
        item_word(items, 3).to(tl.int64),
    )
    at, q, d_out, lse, delta, seen, oldest = _load_rows(rows, order, begin, end, kv_head, SHAPE)
    latest, parts = tl.max(seen).to(tl.int32), (SHAPE.block_size + SHAPE.keys - 1) // SHAPE.keys
    if blocks is None:
        earliest = tl.min(tl.where(seen > 0, oldest, latest)).to(tl.int32)
        steps = tl.cdiv(latest - earliest, SHAPE.keys)
    else:
        blocks += ((begin // SHAPE.group).to(tl.int64) * SHAPE.kv_heads + kv_head) * k
        steps = tl.where(latest > 0, k * parts, 0)

    acc = tl.full((SHAPE.block_m, SHAPE.dim_block), 0.0, tl.float32)
    for step in range(steps):
        if blocks is None:
            start, limit = earliest + step * SHAPE.keys, latest
        else:
            first = tl.load(blocks + step // parts) * SHAPE.block_size
            start = tl.maximum(first, 0) + step % parts * SHAPE.keys
            limit = tl.minimum(first + SHAPE.block_size, latest)
        _, live, key, value = _load_keys(keys, values, table, request, kv_head, start, limit, SHAPE)
        allowed = live[None, :]
        if blocks is None:
            allowed &= _in_range(start, seen, oldest, SHAPE)
        acc = add_products(acc, tl.where(allowed, _ds((q, d_out, lse, delta), key, value, scale), 0.0), key)

    if blocks is None:  # noqa: SIM102, as only this condition is known when compiling
        if any_not_finite(acc):  # perhaps from a key that only some of the tile's rows see, as 0 × NaN is NaN
            acc = tl.zeros_like(acc)
            for begins in tl.range(earliest, latest, SHAPE.keys, num_stages=1):
                _, held, tile, its_values = _load_keys(keys, values, table, request, kv_head, begins, latest, SHAPE)
                tile, marks = clear_not_finite(tile)
                own = _ds((q, d_out, lse, delta), tile, its_values, scale) + marks[None, :]
                acc = add_products(
                    acc, tl.where(held[None, :] & _in_range(begins, seen, oldest, SHAPE), own, 0.0), tile
                )

    dim = tl.arange(0, SHAPE.dim_block)[None, :]
    inside = (begin + tl.arange(0, SHAPE.block_m) < end)[:, None] & (dim < SHAPE.dim)
    tl.store(d_q + at[:, None] * SHAPE.dim + dim, tl.where(seen[:, None] > 0, acc * scale, 0.0), inside)


@triton.jit
def store_partial(out: tl.tensor, place: tl.tensor, acc: tl.tensor, DIM: tl.constexpr) -> None:
    dim = tl.arange(0, acc.shape[1])[None, :]
    tl.store(out + place[:, None] * DIM + dim, acc, dim < DIM)


@triton.jit
def block_bwd_dkv_kernel(
    items: tl.tuple,
    order: tl.tensor,
    rows: tl.tuple,
    keys: tl.tuple,
    values: tl.tuple,
    table: tl.tuple,
    scale: tl.tensor,
    places: tl.tensor,
    d_keys: tl.tensor,
    d_values: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """An item ends with a tile of positions [first, limit), up to the last that any of its queries sees.

    It gives their part of dK and dV, and each key's place in a [slots × kv_heads], or -1.
    """
    begin, end, request, kv_head = (
        item_word(items, 0),
        item_word(items, 1),
        item_word(items, 2),
        item_word(items, 3).to(tl.int64),
    )
    start = item_word(items, 4)
    position = start + tl.arange(0, SHAPE.keys)
    slot, live, key, value = _load_keys(keys, values, table, request, kv_head, start, item_word(items, 5), SHAPE)
    own = tl.program_id(0).to(tl.int64) * SHAPE.keys + tl.arange(0, SHAPE.keys)
    tl.store(places + own, tl.where(live, slot * SHAPE.kv_heads + kv_head, -1))
    dk = tl.full((SHAPE.keys, SHAPE.dim_block), 0.0, tl.float32)
    dv = tl.full((SHAPE.keys, SHAPE.value_block), 0.0, tl.float32)
    for first in range(begin, end, SHAPE.block_m):
        _, q, d_out, lse, delta, seen, oldest = _load_rows(rows, order, first, end, kv_head, SHAPE)
        allowed = position[:, None] < seen[None, :]
        if SHAPE.block_size == 0:
            allowed &= position[:, None] >= oldest[None, :]
        p = tl.where(allowed, tl.exp2(tl.dot(key, tl.trans(q)) * (scale * LOG2_E) - lse[None, :]), 0.0)
        ds = tl.where(allowed, p * (tl.dot(value, tl.trans(d_out)) - delta[None, :]), 0.0)
        dv, dk = add_products(dv, p, d_out), add_products(dk, ds, q)

    store_partial(d_keys, own, dk * scale, SHAPE.dim)
    store_partial(d_values, own, dv, SHAPE.value_dim)
