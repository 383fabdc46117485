"""What a pass of the loss over ranges starts from: its requests' keys as one list, and each row's range in that.

range_kernels.py describes both. In PyTorch these steps would keep the GPU waiting for the host.
"""

import triton
import triton.language as tl

from keysieve.kernels.portable.attention_bwd.sparse_kernels import gather
from keysieve.runtime import checks

MAX_SLOTS = tl.constexpr(checks.MAX_SLOTS)


@triton.jit
def _owners(column: tl.tensor, starts: tl.tensor, requests: tl.tensor) -> tl.tensor:
    """The last request that starts at each column or before it, by bisection."""
    owner, span = tl.zeros_like(column), tl.cast(requests, tl.int32)
    while span > 1:
        owner += tl.where(tl.load(starts + owner + span // 2) <= column, span // 2, 0)
        span -= span // 2
    return owner


@triton.jit
def pass_list_kernel(
    requests: tl.tensor,
    seen: tl.tensor,
    starts: tl.tensor,
    table: tl.tuple,
    sizes: tl.tuple,
    index_cache: tl.tuple,
    ranges: tl.tensor,
    slots: tl.tensor,
    index_keys: tl.tensor,
    biases: tl.tensor,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A request has the columns from its entry of `starts` to the next. A program takes TILE rows or TILE columns.

    `sizes` counts the rows, the padded rows, the requests, and the pages that both caches have.
    """
    rows, padded_rows, table_rows, pages = sizes
    own = tl.program_id(0) * TILE + tl.arange(0, TILE)
    if tl.program_id(0) * TILE < padded_rows:
        keys = tl.load(seen + own, own < rows, 0)
        first = tl.load(starts + tl.load(requests + own, own < rows, 0), keys > 0, 0)
        tl.store(ranges + 2 * own, first)
        tl.store(ranges + 2 * own + 1, first + keys)
    else:
        own -= padded_rows
        owner = _owners(own, starts, table_rows)
        position = own - tl.load(starts + owner)
        entry = table[0] + owner.to(tl.int64) * table[1] + position // PAGE_SIZE * table[2]
        page = tl.load(entry, own < tl.load(starts + table_rows), -1)
        live = (page >= 0) & (page < pages) & (page <= MAX_SLOTS // PAGE_SIZE - 1)
        slot, dim = tl.where(live, page * PAGE_SIZE + position % PAGE_SIZE, -1), tl.arange(0, DIM_BLOCK)
        values = gather(index_cache, slot, live, 0, dim, DIM, PAGE_SIZE).to(tl.float32)
        zero_or_nan = values * 0.0
        tl.store(slots + own, slot)
        tl.store(biases + own, tl.where(live, tl.sum(zero_or_nan, 1), float("-inf")))
        finite = tl.where(zero_or_nan == 0, values, 0.0)
        tl.store(index_keys + own[:, None] * DIM + dim[None, :], finite, dim[None, :] < DIM)
