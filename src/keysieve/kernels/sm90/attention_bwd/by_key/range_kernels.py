"""What comes before and after kernel.cu over ranges. In PyTorch these steps would keep the GPU waiting for the host."""

import triton
import triton.language as tl


@triton.jit
def _up_to(ranks: tl.tensor, rows: tl.tensor, most: tl.tensor) -> tl.tensor:
    """How many of the ascending `ranks` are at most each of `most`, by bisection."""
    count, span = tl.zeros(most.shape, tl.int32), tl.cast(rows, tl.int32)
    while span > 1:
        count += tl.where(tl.load(ranks + count + span // 2) <= most, span // 2, 0)
        span -= span // 2
    return count + (tl.load(ranks + count) <= most)


@triton.jit
def range_bwd_items_kernel(
    ranks: tl.tensor,
    rows: tl.tensor,
    requests: tl.tensor,
    firsts: tl.tensor,
    count: tl.tensor,
    sizes: tl.tuple,
    items: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The `count` work tiles, one for each tile of keys and KV head. A row's rank is request × (capacity + 1) + seen.

    `sizes` is the capacity, the window, and the work tiles that run at once: a wave.

    A tile that no row sees is left empty. But between two seen ones it must pass on the turn of the step they share.

    A prompt's tiles have its rows from their own position to the end. So a wave that goes backward reads the same
    queries at the same time, which L2 then holds. Its CTAs finish one by one, just as those of the next wave need to
    start if that goes forward.
    """
    capacity, window, wave = sizes
    item = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    request, first = (
        tl.load(requests + item // KV_HEADS, item < count, 0),
        tl.load(firsts + item // KV_HEADS, item < count, 0),
    )
    least = request * (capacity + 1)
    begin = _up_to(ranks, rows, least + tl.minimum(first, capacity))
    end = _up_to(ranks, rows, least + tl.minimum(first + TILE_KEYS - 1 + window, capacity))
    before = _up_to(ranks, rows, least + tl.minimum(first - 1 + window, capacity))
    most_seen, next_seen = (
        tl.load(ranks + end - 1, end > 0, 0) - least,
        tl.load(ranks + begin, begin < rows, -1) - least,
    )
    has_steps = (most_seen > 0) & (next_seen > 0) & (next_seen <= capacity)
    has_earlier = (first > 0) & (tl.load(ranks + before - 1, before > 0, 0) > least)
    words = (
        tl.where(has_steps, begin * GROUP, 0),
        tl.where(has_steps, end * GROUP, 0),
        request,
        item % KV_HEADS,
        first,
        tl.where(begin < end, tl.minimum(first + TILE_KEYS, most_seen), 0),
        tl.where(has_earlier, before * GROUP, 0),
        (first // TILE_KEYS * KV_HEADS + item % KV_HEADS) // wave % 2 == 0,
    )
    for word in tl.static_range(8):
        tl.store(items + item.to(tl.int64) * 8 + word, words[word].to(tl.int32), item < count)


@triton.jit
def range_bwd_convert_dq_kernel(
    dq_sums: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    d_q: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """A program takes a quarter of one step of one KV head, as `StagedDq` lays it out."""
    step_head, within = tl.program_id(0) // 4, tl.program_id(0) % 4 * 16 + tl.arange(0, 16)[:, None]
    m, dim = step_head // KV_HEADS * 64 + within, tl.arange(0, 128)[None, :]
    row = tl.load(order + m // GROUP, m < rows * GROUP, 0).to(tl.int64)
    permuted = tl.max_contiguous(tl.multiple_of(dim ^ within % 4 * 8, [8, 8]), [1, 8])
    own = tl.load(dq_sums + step_head.to(tl.int64) * (64 * 128) + within * 128 + permuted)
    tl.store(
        d_q + ((row * KV_HEADS + step_head % KV_HEADS) * GROUP + m % GROUP) * 128 + dim, own * scale, m < rows * GROUP
    )
