"""Block scores: out[row, head, block] = max or logsumexp of scale · q[row, head] · key, over the block's seen keys."""

import triton
import triton.language as tl

from keysieve.batch.device import find_pages, find_tile, share_of
from keysieve.formats.index_tiles import load_keys, load_operand
from keysieve.kernels.portable.softmax import LOG2_E
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents

FILL_STEP = tl.constexpr(32)


@triton.jit
def _reduce(logits: tl.tensor, scale: tl.tensor, LSE: tl.constexpr) -> tl.tensor:
    """The maximum or the log-sum-exp of `scale * logits` along the keys. NaN counts as -inf."""
    if LSE:
        logits = tl.where(logits == logits, logits, float("-inf"))
        row_max = tl.max(logits, 1)
        safe_max = tl.where(tl.abs(row_max) == float("inf"), 0.0, row_max)
        score = safe_max * scale + tl.log(tl.sum(tl.exp2((logits - safe_max[:, None]) * (scale * LOG2_E)), 1))
    else:
        row_max = tl.max(logits, 1)  # skips NaN unless there is nothing else
        score = tl.where(row_max == row_max, row_max * scale, float("-inf"))
    return score


@triton.jit
def _combine(a: tl.tensor, b: tl.tensor, LSE: tl.constexpr) -> tl.tensor:
    """The score of two tiles of one block. A tile that scores -inf leaves the other's bits as they are."""
    high, low = tl.maximum(a, b), tl.minimum(a, b)
    if LSE:
        high = tl.where((low == float("-inf")) | (high == float("inf")), high, high + tl.log(1.0 + tl.exp(low - high)))
    return high


@triton.jit
def _score_tile(
    q: tl.tensor,
    source: tl.tuple,
    start: tl.tensor,
    limit: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    SHAPE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """Keys from `start`, up to `limit` and to each tile row's `seen`. With `seen` None, all see the whole tile."""
    buffer, page_stride, token_stride, dim_stride, pages, table_row, table_stride = source
    page_id, token = find_pages(table_row, table_stride, start, limit, SHAPE.keys, SHAPE.page_size, SHAPE.one_page)
    page_ids = tl.broadcast_to(page_id, token.shape)
    present, strides = (page_ids >= 0) & (page_ids < pages), (page_stride, token_stride, dim_stride)
    keys, key_scales = load_keys(buffer, strides, page_ids, present, token, SHAPE, SHAPE.page_size, LAYOUT)
    if keys.dtype != q.dtype:
        keys = keys.to(tl.float16).to(tl.float32).to(q.dtype)  # exact; fp16 straight to bf16 is a slow instruction
    logits = tl.dot(q, tl.trans(keys))
    if LAYOUT is not None:
        logits *= key_scales[None, :]
    if seen is not None:
        logits = tl.where(tl.arange(0, SHAPE.keys)[None, :] < (seen - start)[:, None], logits, float("-inf"))
    if SHAPE.one_page:
        score = tl.where((page_id >= 0) & (page_id < pages), _reduce(logits, scale, SHAPE.lse), float("-inf"))
    else:
        score = _reduce(tl.where(present[None, :], logits, float("-inf")), scale, SHAPE.lse)
    return score


@triton.jit
def _score_blocks(
    q: tl.tensor,
    source: tl.tuple,
    first: tl.tensor,
    last: tl.tensor,
    longest: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    target: tl.tuple,
    SHAPE: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> None:
    """Scores and stores blocks [first, last). `seen` is as for `_score_tile`."""
    out, block_stride, visible_blocks, forced = target
    for block in range(first, last):
        start = block * SHAPE.block_size
        limit = tl.minimum(start + SHAPE.block_size, longest)
        score = _score_tile(q, source, start, limit, seen, scale, SHAPE, LAYOUT)
        if SHAPE.block_size > SHAPE.keys:
            for later in range(start + SHAPE.keys, limit, SHAPE.keys):
                score = _combine(score, _score_tile(q, source, later, limit, seen, scale, SHAPE, LAYOUT), SHAPE.lse)
        score = tl.where(block < forced, float("inf"), score)
        tl.store(out + tl.cast(block, tl.int64) * block_stride, score, block < visible_blocks)


@triton.jit
def _prepare_selection(selection: tl.tuple, m: tl.tensor, blocks: tl.tensor, wanted: tl.tensor) -> None:
    """Writes the last `local` columns of each head's selection, and the length from which top-k fills the others.

    With more than k blocks those columns hold the local blocks, and top-k sees only the earlier ones. With fewer,
    every block is selected, so column j holds j or -1.
    """
    lengths, chosen, row_stride, column_stride, k, local = selection
    tl.store(lengths + m, tl.where(blocks > k, blocks - local, tl.minimum(blocks, k - local)), wanted)
    for column in range(k - local, k):
        block = tl.maximum(blocks - k, 0) + column
        address = chosen + m * row_stride + tl.cast(column, tl.int64) * column_stride
        tl.store(address, tl.where(block < blocks, block, -1), wanted)


@triton.jit
def block_score_kernel(
    q: tl.tensor,
    q_strides: tl.tuple,
    buffer: tl.tensor,
    buffer_strides: tl.tuple,
    pages: tl.tensor,
    scale: tl.tensor,
    table: tl.tensor,
    table_strides: tl.tuple,
    batch: tl.tuple,
    capacity: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    out_strides: tl.tuple,
    forced: tl.tensor,
    selection: tl.tuple,
    SHAPE: tl.constexpr,
    LAYOUT: tl.constexpr,
    COMPRESSION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scores rows [offset, offset + count) of `q` into `out` [count × heads, blocks].

    The grid is (tiles of (row, head) pairs, splits). A split takes a contiguous run of the tile's live blocks, so each
    score is written once. The first `forced` blocks score +inf, where they win every tie. Without a `selection`, unseen
    blocks are filled with -inf.
    """
    pdl_wait_and_launch_dependents(PDL)
    request, row, head, real, seen = find_tile(
        tl.program_id(0), offset, count, rows, batch, capacity, SHAPE.heads, SHAPE.block_m, COMPRESSION
    )
    m, blocks = (row - offset) * SHAPE.heads + head, tl.cdiv(seen, SHAPE.block_size)
    out += m * out_strides[0]
    if selection is not None:
        if tl.program_id(1) == 0:
            _prepare_selection(selection, m, blocks, real)
    else:
        width = tl.cdiv(capacity, SHAPE.block_size)
        shortest = tl.min(tl.where(real, blocks, width))
        for start in range(
            (shortest // FILL_STEP + tl.program_id(1)) * FILL_STEP, width, tl.num_programs(1) * FILL_STEP
        ):
            unseen = start + tl.arange(0, FILL_STEP)[None, :]
            wanted = real[:, None] & (unseen >= blocks[:, None]) & (unseen < width)
            tl.store(out[:, None] + unseen.to(tl.int64) * out_strides[1], float("-inf"), wanted)

    longest = tl.max(seen)
    first, last = share_of(tl.cdiv(longest, SHAPE.block_size))
    if first < last:
        dim = tl.arange(0, SHAPE.dim_block).to(tl.int64)[None, :]
        addresses = q + (row * q_strides[0] + head.to(tl.int64) * q_strides[1])[:, None] + dim * q_strides[2]
        queries = load_operand(addresses, real[:, None] & (dim < SHAPE.dim), SHAPE.native_fp8)
        table_row = table + request.to(tl.int64) * table_strides[0]
        source = (buffer, buffer_strides[0], buffer_strides[1], buffer_strides[2], pages, table_row, table_strides[1])
        target = (out, out_strides[1], blocks, forced)
        if SHAPE.unmasked_run:
            edge = tl.minimum(tl.maximum(tl.min(tl.where(real, seen, longest)) // SHAPE.block_size, first), last)
            _score_blocks(queries, source, first, edge, longest, None, scale, target, SHAPE, LAYOUT)
            first = edge
        _score_blocks(queries, source, first, last, longest, seen, scale, target, SHAPE, LAYOUT)
