"""The small Triton kernels around the token scorer and top-k. They hold only a pass's rows, but for the batch."""

import triton
import triton.language as tl

from keysieve.batch.device import PAST_ALL_ROWS, find_rows
from keysieve.runtime import checks
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents

MAX_SLOTS = tl.constexpr(checks.MAX_SLOTS)
NO_BLOCK = PAST_ALL_ROWS


@triton.jit
def block_maxima_kernel(
    scores: tl.tensor,
    score_stride: tl.tensor,
    lengths: tl.tensor,
    maxima: tl.tensor,
    maxima_stride: tl.tensor,
    ranked: tl.tensor,
    newest: tl.tensor,
    newest_stride: tl.tensor,
    count: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each block's best score, on a grid of (rows, splits). NaN counts as -inf.

    If a row has `count` blocks or more, its newest goes to `newest`, the result's last column, and is not `ranked`.
    """
    pdl_wait_and_launch_dependents(PDL)
    row = tl.program_id(0).to(tl.int64)
    seen = tl.load(lengths + row)
    blocks = tl.cdiv(seen, BLOCK_SIZE)
    if tl.program_id(1) == 0:
        tl.store(newest + row * newest_stride, tl.where(blocks >= count, blocks - 1, -1))
        tl.store(ranked + row, tl.where(blocks >= count, blocks - 1, blocks))
    within = tl.arange(0, KEYS)[None, :]
    for first in range(tl.program_id(1) * BLOCKS, blocks, tl.num_programs(1) * BLOCKS):
        block = first + tl.arange(0, BLOCKS)
        position = block[:, None] * BLOCK_SIZE + within
        values = tl.load(
            scores + row * score_stride + position, (within < BLOCK_SIZE) & (position < seen), float("-inf")
        )
        best = tl.max(tl.where(values == values, values, float("-inf")), 1)
        tl.store(maxima + row * maxima_stride + block, best, block < blocks)


@triton.jit
def list_candidates_kernel(
    candidates: tl.tensor,
    candidates_strides: tl.tuple,
    table: tl.tensor,
    table_strides: tl.tuple,
    batch: tl.tuple,
    capacity: tl.tensor,
    offset: tl.tensor,
    rows: tl.tensor,
    listed: tl.tensor,
    entries: tl.tensor,
    lengths: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    COMPRESSION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Makes a request of each row, whose keys are those of its visible candidates, ascending and without repeats.

    `listed` gets those blocks, and `entries` each one's first slot over BLOCK_SIZE: a page table for pages of a block.
    """
    pdl_wait_and_launch_dependents(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    request, seen = find_rows(offset + tl.program_id(0) + tl.arange(0, 1), rows, batch, capacity, COMPRESSION)
    request, seen = tl.max(request).to(tl.int64), tl.max(seen)
    given = tl.load(candidates + row * candidates_strides[0] + column * candidates_strides[1], column < COUNT, -1)
    block = tl.where((given >= 0) & (given < tl.cdiv(seen, BLOCK_SIZE)), given, NO_BLOCK).to(tl.int32)
    before = tl.gather(block, tl.maximum(column - 1, 0), 0)
    if tl.max((block < before).to(tl.int32)) > 0:
        block = tl.sort(block)
        before = tl.gather(block, tl.maximum(column - 1, 0), 0)
    kept = (block < NO_BLOCK) & ((column == 0) | (block != before))
    place = row * COUNT + tl.cumsum(kept.to(tl.int32)) - 1
    PER_PAGE: tl.constexpr = PAGE_SIZE // BLOCK_SIZE
    page = tl.load(table + request * table_strides[0] + (block // PER_PAGE).to(tl.int64) * table_strides[1], kept, -1)
    has_slots = (page >= 0) & (page <= MAX_SLOTS // PAGE_SIZE - 1)
    tl.store(listed + place, block, kept)
    tl.store(entries + place, tl.where(has_slots, page.to(tl.int32) * PER_PAGE + block % PER_PAGE, -1), kept)
    tl.store(lengths + row, tl.sum(tl.where(kept, tl.minimum(seen - block * BLOCK_SIZE, BLOCK_SIZE), 0)))


@triton.jit
def to_positions_kernel(
    positions: tl.tensor,
    stride: tl.tensor,
    k: tl.tensor,
    listed: tl.tensor,
    COUNT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Turns places among a row's `listed` keys into positions, on a grid of (rows, runs of WIDTH)."""
    pdl_wait_and_launch_dependents(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    place = tl.load(positions + row * stride + column, column < k, -1)
    block = tl.load(listed + row * COUNT + place // BLOCK_SIZE, place >= 0)
    tl.store(positions + row * stride + column, block * BLOCK_SIZE + place % BLOCK_SIZE, place >= 0)
