"""The Triton kernels around top-k that make a row take its `first` and its `local` keys. They hold a pass's rows.

The first keys get a score of +inf, with which they beat any later key. The local ones might lose such a tie, so they
are cut off the row and written behind top-k's k - local columns:

    ranked = max(seen - local, min(seen, k - local)),    column k - local + i = position ranked + i, if the row sees it
"""

import triton
import triton.language as tl

from keysieve.runtime import checks
from keysieve.runtime.pdl import pdl_wait_and_launch_dependents

MAX_SLOTS = tl.constexpr(checks.MAX_SLOTS)


@triton.jit
def force_keys_kernel(
    scores: tl.tensor,
    scores_strides: tl.tuple,
    lengths: tl.tensor,
    requests: tl.tensor,
    table: tl.tensor,
    table_strides: tl.tuple,
    ranked: tl.tensor,
    first_scores: tl.tensor,
    positions: tl.tensor,
    positions_strides: tl.tuple,
    slots: tl.tensor,
    slots_strides: tl.tuple,
    selected_scores: tl.tensor,
    selected_scores_strides: tl.tuple,
    k: tl.tensor,
    first: tl.tensor,
    local: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """On a grid of (rows, runs of WIDTH). Where scores are a result, `first_scores` keeps those that it overwrites."""
    pdl_wait_and_launch_dependents(PDL)
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    seen, own = tl.load(lengths + row), scores + row * scores_strides[0]
    cut = tl.maximum(seen - local, tl.minimum(seen, k - local))
    if tl.program_id(1) == 0:
        tl.store(ranked + row, cut)
    is_first = i < tl.minimum(first, seen)
    if first_scores is not None:
        tl.store(first_scores + row * first + i, tl.load(own + i, is_first, float("-inf")), i < first)
        tl.debug_barrier()  # the load and the next store may have different layouts
    tl.store(own + i, float("inf"), is_first)

    position, column = cut + i, k - local + i
    is_local = (i < local) & (position < seen)
    if positions is not None:
        tl.store(positions + row * positions_strides[0] + column, tl.where(is_local, position, -1), i < local)
    if slots is not None:
        pages = table + tl.load(requests + row).to(tl.int64) * table_strides[0]
        page = tl.load(pages + (position // PAGE_SIZE).to(tl.int64) * table_strides[1], is_local, -1)
        has_slots = (page >= 0) & (page <= MAX_SLOTS // PAGE_SIZE - 1)
        slot = tl.where(has_slots, page.to(tl.int32) * PAGE_SIZE + position % PAGE_SIZE, -1)
        tl.store(slots + row * slots_strides[0] + column, slot, i < local)
    if selected_scores is not None:
        score = tl.load(own + position, is_local, float("-inf"))
        tl.store(selected_scores + row * selected_scores_strides[0] + column, score, i < local)


@triton.jit
def restore_scores_kernel(
    first_scores: tl.tensor,
    selected_scores: tl.tensor,
    selected_scores_strides: tl.tuple,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """After top-k, on the same grid."""
    pdl_wait_and_launch_dependents(PDL)
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    score = tl.load(first_scores + row * first + i, i < first)
    tl.store(selected_scores + row * selected_scores_strides[0] + i, score, i < first)
