"""The indexer's loss in MiniMax-M3's form, for a tile of one block's keys and the rows that picked the block.

    block_sides_kernel:   T = log Σ over a KV head's heads of exp(scale · q · key - lse), and I = index_q · key / √dim
    block_kl_bwd_kernel:  partial d_index_q = dI K / √dim for each pick, and partial dK = dIᵀ index_q / √dim

A program takes an item of attention's dKV kernel, whose entries are `picks`: places in [rows, kv_heads, k]. T, I and dI
have a block's keys for each of those. All tensors but the caches and the table are contiguous.
"""

import triton
import triton.language as tl

from keysieve.batch.device import find_pages
from keysieve.kernels.portable.attention_bwd.block_kernels import item_word, store_partial
from keysieve.kernels.portable.attention_bwd.sparse_kernels import gather
from keysieve.kernels.portable.attention_fwd.core import clear_not_finite
from keysieve.kernels.portable.indexer_loss.range_kernels import add_head
from keysieve.kernels.portable.softmax import LN_2, LOG2_E

_NEVER = tl.constexpr(2**31 - 1)  # the position of a dead key, which no row sees


@triton.jit
def _own_keys(items: tl.tuple, table: tl.tuple, index_keys: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """The tile's slots, whether they are live, and their index keys."""
    start, table_row = item_word(items, 4), table[0] + item_word(items, 2).to(tl.int64) * table[1]
    page, token = find_pages(table_row, table[2], start, item_word(items, 5), SHAPE.keys, SHAPE.page_size, False)
    live, slot = (page >= 0) & (page < table[3]), page.to(tl.int64) * SHAPE.page_size + token
    tile = gather(index_keys, slot, live, 0, tl.arange(0, SHAPE.index_block), SHAPE.index_dim, SHAPE.page_size)
    return slot, live, tile


@triton.jit
def _own_picks(picks: tl.tensor, first: tl.tensor, end: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """A step's picks, whether they exist, and each one's row and KV head as one number."""
    entry = first + tl.arange(0, SHAPE.picks)
    pick = tl.load(picks + entry, entry < end, 0)
    return pick, entry < end, pick // SHAPE.k


@triton.jit
def _load(matrix: tl.tensor, row: tl.tensor, real: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    dim = tl.arange(0, BLOCK)[None, :]
    return tl.load(matrix + row[:, None] * DIM + dim, real[:, None] & (dim < DIM), 0.0)


@triton.jit
def _places(pick: tl.tensor, real: tl.tensor, items: tl.tuple, SHAPE: tl.constexpr) -> tl.tuple:
    """Of the picks' and the tile's values in T, I or dI, and which of them exist."""
    part = item_word(items, 4) % SHAPE.block_size // SHAPE.keys if SHAPE.block_size > SHAPE.keys else 0
    column = part * SHAPE.keys + tl.arange(0, SHAPE.keys)[None, :]
    return pick[:, None] * SHAPE.block_size + column, real[:, None] & (column < SHAPE.block_size)


@triton.jit
def _store(
    out: tl.tensor, pick: tl.tensor, real: tl.tensor, items: tl.tuple, values: tl.tensor, SHAPE: tl.constexpr
) -> None:
    place, inside = _places(pick, real, items, SHAPE)
    tl.store(out + place, values, inside)


@triton.jit
def block_sides_kernel(
    items: tl.tuple,
    picks: tl.tensor,
    table: tl.tuple,
    index_q: tl.tensor,
    index_keys: tl.tuple,
    seen: tl.tensor,
    q: tl.tensor,
    keys: tl.tuple,
    lse: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    scores: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    begin, end = item_word(items, 0), item_word(items, 1)
    if begin >= end:
        return
    slot, live, index_tile = _own_keys(items, table, index_keys, SHAPE)
    kv_head = item_word(items, 3).to(tl.int64)
    position = tl.where(live, item_word(items, 4) + tl.arange(0, SHAPE.keys), _NEVER)[None, :]
    tile = tl.trans(gather(keys, slot, live, kv_head, tl.arange(0, SHAPE.dim_block), SHAPE.dim, SHAPE.page_size))
    for first in tl.range(begin, end, SHAPE.picks, num_stages=1):
        pick, real, row_head = _own_picks(picks, first, end, SHAPE)
        ends = tl.load(seen + row_head // SHAPE.kv_heads, real, 0)[:, None]
        row_max, acc = (
            tl.full(pick.shape, float("-inf"), tl.float32),
            tl.full((SHAPE.picks, SHAPE.keys), 0.0, tl.float32),
        )
        for head in range(SHAPE.group):
            own = row_head * SHAPE.group + head
            logits = tl.dot(_load(q, own, real, SHAPE.dim, SHAPE.dim_block), tile) * (scale * LOG2_E)
            logits -= tl.load(lse + own, real, 0.0)[:, None] * LOG2_E
            row_max, acc = add_head(row_max, acc, tl.where(position < ends, logits, float("-inf")))
        _store(target, pick, real, items, (tl.log2(acc) + row_max[:, None]) * LN_2, SHAPE)
        products = tl.dot(_load(index_q, row_head, real, SHAPE.index_dim, SHAPE.index_block), tl.trans(index_tile))
        _store(
            scores, pick, real, items, tl.where(position < ends, products * SHAPE.index_dim**-0.5, float("-inf")), SHAPE
        )


@triton.jit
def block_kl_bwd_kernel(
    items: tl.tuple,
    picks: tl.tensor,
    table: tl.tuple,
    index_q: tl.tensor,
    index_keys: tl.tuple,
    d_scores: tl.tensor,
    d_loss: tl.tensor,
    d_q: tl.tensor,
    places: tl.tensor,
    d_keys: tl.tensor,
    SHAPE: tl.constexpr,
) -> None:
    """`d_q` is [picks, tiles of a block, dim]. `places` gets the slots of `d_keys`, or -1."""
    begin, end = item_word(items, 0), item_word(items, 1)
    if begin >= end:
        return
    slot, live, tile = _own_keys(items, table, index_keys, SHAPE)
    tile, _ = clear_not_finite(tile)  # the rows that see such a key have NaN in dI, and it must reach no other
    parts, dim = (SHAPE.block_size + SHAPE.keys - 1) // SHAPE.keys, tl.arange(0, SHAPE.index_block)[None, :]
    part = item_word(items, 4) % SHAPE.block_size // SHAPE.keys
    acc = tl.full(tile.shape, 0.0, tl.float32)
    for first in range(begin, end, SHAPE.picks):
        pick, real, row_head = _own_picks(picks, first, end, SHAPE)
        factor = tl.load(d_loss + row_head // SHAPE.kv_heads, real, 0.0) * (SHAPE.index_dim**-0.5 / SHAPE.kv_heads)
        place, inside = _places(pick, real, items, SHAPE)
        own = tl.load(d_scores + place, inside, 0.0)
        to = d_q + (pick * parts + part)[:, None] * SHAPE.index_dim + dim
        tl.store(to, tl.dot(own, tile) * factor[:, None], real[:, None] & (dim < SHAPE.index_dim))
        if d_keys is not None:
            queries = _load(index_q, row_head, real, SHAPE.index_dim, SHAPE.index_block)
            acc = tl.dot(tl.trans(own), (queries * factor[:, None]).to(own.dtype), acc)
    if d_keys is not None:
        place = tl.program_id(0).to(tl.int64) * SHAPE.keys + tl.arange(0, SHAPE.keys)
        tl.store(places + place, tl.where(live, slot, -1))
        store_partial(d_keys, place, acc, SHAPE.index_dim)
