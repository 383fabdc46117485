"""A counting sort of a pass's picks by their bins.

A pick is one entry of `blocks`, and its bin is that block's place in the cache, with the KV head. `counts` has a row
for each bin, and then one for the live picks. Only its first word is used: atomics on one sector take turns. The order
of the bins, and within them, is a race that no result depends on.
"""

import triton
import triton.language as tl

from keysieve.batch.device import find_rows
from keysieve.kernels.sm90.attention_fwd.by_block import plan
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents

COUNT_WORDS = tl.constexpr(plan.COUNT_WORDS)


@triton.jit
def sort_clear_kernel(counts: tl.tensor, words: tl.tensor, WIDTH: tl.constexpr, PDL: tl.constexpr) -> None:
    pdl_wait_and_launch_dependents(PDL)
    word = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(counts + word, 0, word < words)


@triton.jit
def sort_count_kernel(
    blocks: tl.tensor,
    blocks_strides: tl.tuple,
    table: tl.tensor,
    table_strides: tl.tuple,
    batch: tl.tuple,
    capacity: tl.tensor,
    rows: tl.tensor,
    pages: tl.tensor,
    offset: tl.tensor,
    picks: tl.tensor,
    counts: tl.tensor,
    listed: tl.tensor,
    states: tl.tensor,
    SHAPE: tl.constexpr,
    WIDTH: tl.constexpr,
    COMPRESSION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`listed` gets each pick's bin or -1, the keys that its row sees of it, and its rank in the bin.

    A pick that has no keys gets a total of 0 in `states` here.
    """
    pdl_wait_and_launch_dependents(PDL)
    pick = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row, column, kv_head = pick // (SHAPE.k * SHAPE.kv_heads), pick // SHAPE.kv_heads % SHAPE.k, pick % SHAPE.kv_heads
    row, exists = offset + row, pick < picks
    request, seen = find_rows(row, rows, batch, capacity, COMPRESSION)
    at = row.to(tl.int64) * blocks_strides[0] + kv_head.to(tl.int64) * blocks_strides[1]
    block = tl.load(blocks + at + column.to(tl.int64) * blocks_strides[2], exists, -1)
    live = (block >= 0) & (block < tl.cdiv(seen, SHAPE.block_size))
    block = tl.where(live, block, 0).to(tl.int32)
    at = request.to(tl.int64) * table_strides[0] + (block // SHAPE.per_page).to(tl.int64) * table_strides[1]
    page = tl.load(table + at, live, -1)
    live = (page >= 0) & (page < pages)
    bin = tl.where(live, (page.to(tl.int32) * SHAPE.per_page + block % SHAPE.per_page) * SHAPE.kv_heads + kv_head, -1)
    rank = tl.atomic_add(counts + COUNT_WORDS * bin, 1, live, sem="relaxed")
    tl.store(listed + 3 * pick, bin, exists)
    tl.store(listed + 3 * pick + 1, tl.minimum(seen - block * SHAPE.block_size, SHAPE.block_size), live)
    tl.store(listed + 3 * pick + 2, rank, live)
    member = tl.arange(0, SHAPE.pick_rows)[None, :]
    dead = (exists & ~live)[:, None] & (member < SHAPE.group)
    tl.store(states + 2 * (pick[:, None] * SHAPE.group + member) + 1, 0.0, dead)


@triton.jit
def sort_offsets_kernel(counts: tl.tensor, bins: tl.tensor, WIDTH: tl.constexpr, PDL: tl.constexpr) -> None:
    """Replaces each bin's count by its first place."""
    pdl_wait_and_launch_dependents(PDL)
    bin = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    count = tl.load(counts + COUNT_WORDS * bin, bin < bins, 0)
    first = tl.atomic_add(counts + COUNT_WORDS * bins, tl.sum(count), sem="relaxed")
    tl.store(counts + COUNT_WORDS * bin, first + tl.cumsum(count) - count, bin < bins)


@triton.jit
def sort_scatter_kernel(
    listed: tl.tensor, picks: tl.tensor, counts: tl.tensor, ordered: tl.tensor, WIDTH: tl.constexpr, PDL: tl.constexpr
) -> None:
    """`ordered` gets each live pick's bin, the keys that its row sees, and its number."""
    pdl_wait_and_launch_dependents(PDL)
    pick = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    bin = tl.load(listed + 3 * pick, pick < picks, -1)
    live = bin >= 0
    seen, rank = tl.load(listed + 3 * pick + 1, live), tl.load(listed + 3 * pick + 2, live, 0)
    place = tl.load(counts + COUNT_WORDS * bin, live, 0) + rank
    tl.store(ordered + 3 * place, bin, live)
    tl.store(ordered + 3 * place + 1, seen, live)
    tl.store(ordered + 3 * place + 2, pick, live)
