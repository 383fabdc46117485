"""A `Batch` as Triton kernels read it: each row's request and keys, as `reference.rows_of` defines them."""

import triton
import triton.language as tl

from keysieve.runtime.sizes import ceil_div

PAST_ALL_ROWS = tl.constexpr(2**31 - 1)
SEARCH_STEP = tl.constexpr(128)  # requests that are compared at once


def count_tiles(ragged: bool, requests: int, offset: int, count: int, rows: int, width: int, tile: int) -> int:
    """The programs that `find_tile` needs for rows [offset, offset + count). In a ragged batch some may be idle."""
    if ragged:
        return count * width // tile + (requests + 2 if width % tile else 0)
    each = rows // requests

    def tile_of(m: int) -> int:
        request, within = divmod(m, each * width)
        return request * ceil_div(each * width, tile) + within // tile

    return tile_of((offset + count) * width - 1) - tile_of(offset * width) + 1


@triton.jit
def _keys_seen(
    row: tl.tensor,
    request: tl.tensor,
    later: tl.tensor,
    owned: tl.tensor,
    batch: tl.tuple,
    capacity: tl.tensor,
    COMPRESSION: tl.constexpr,
) -> tl.tensor:
    """`later` counts the request's rows after this one."""
    _, lengths, length_stride, _, _, visible, visible_stride = batch
    if visible is None:
        tokens = tl.load(lengths + request.to(tl.int64) * length_stride, owned, 0).to(tl.int64)
        tokens = tl.minimum(tl.maximum(tokens, 0), (tl.cast(capacity, tl.int64) + 1) * COMPRESSION - 1)
        seen = tl.maximum(tokens - later, 0) // COMPRESSION
    else:
        seen = tl.load(visible + row.to(tl.int64) * visible_stride, owned, 0)
    return tl.where(owned, tl.minimum(tl.maximum(seen, 0), capacity), 0).to(tl.int32)


@triton.jit
def find_rows(
    row: tl.tensor, rows: tl.tensor, batch: tl.tuple, capacity: tl.tensor, COMPRESSION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The request of each of some rows, and the keys that it sees."""
    requests, starts, start_stride = batch[0], batch[3], batch[4]
    if starts is None:
        width = rows // requests
        owned = row < rows
        request = tl.where(owned, row // width, 0)
        later = (width - 1 - row % width).to(tl.int64)
    else:
        request = tl.zeros_like(row)
        for base in range(0, requests, SEARCH_STEP):
            index = base + tl.arange(0, SEARCH_STEP).to(tl.int64)
            ends = tl.load(starts + (index + 1) * start_stride, index < requests, PAST_ALL_ROWS)
            request += tl.sum((ends[None, :] <= row[:, None]).to(tl.int32), 1)
        owned = (row < rows) & (request < requests) & (row >= tl.load(starts))
        request = tl.where(owned, request, 0)
        later = tl.load(starts + (request + 1).to(tl.int64) * start_stride, owned, 0).to(tl.int64) - 1 - row
    return request, _keys_seen(row, request, later, owned, batch, capacity, COMPRESSION)


@triton.jit
def find_tile(
    tile: tl.tensor,
    offset: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    batch: tl.tuple,
    capacity: tl.tensor,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    COMPRESSION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Cuts rows [offset, offset + count), each of WIDTH tile rows, into tiles of TILE that hold one request each.

    Returns the tile's request and, for each tile row: its row, its place in that, whether it exists, and the keys
    that it sees. Rows that no request owns get tiles too, and see nothing.
    """
    requests, starts, start_stride = batch[0], batch[3], batch[4]
    low, high = offset.to(tl.int64), (offset + count).to(tl.int64)
    if starts is None:
        each = rows // requests
        per_request = tl.cdiv(each.to(tl.int64) * WIDTH, TILE).to(tl.int32)
        tile += offset // each * per_request + ((offset % each).to(tl.int64) * WIDTH // TILE).to(tl.int32)
        request, m = tile // per_request, (tile % per_request).to(tl.int64) * TILE
        first = request.to(tl.int64) * each
        end = first + each
    else:
        # A run of rows starts at the tile that its first tile row would have if the runs were packed, plus one for each
        # run before it, which covers their partly filled tiles. The unowned rows at either end are runs too.
        spare = 1 if WIDTH % TILE else 0
        request = tl.full((), -1, tl.int32)
        for base in range(0, requests + 1, SEARCH_STEP):
            index = base + tl.arange(0, SEARCH_STEP)
            bounds = tl.load(starts + index.to(tl.int64) * start_stride, index <= requests, 0)
            begins = (tl.minimum(tl.maximum(bounds, low), high) - low) * WIDTH // TILE + (index + 1) * spare
            request += tl.sum(((begins <= tile) & (index <= requests)).to(tl.int32))
        first = tl.load(starts + request.to(tl.int64) * start_stride, request >= 0, 0)
        first = tl.minimum(tl.maximum(first, low), high)
        end = tl.load(starts + (request + 1).to(tl.int64) * start_stride, request < requests, PAST_ALL_ROWS).to(
            tl.int64
        )
        m = (tile - (first - low) * WIDTH // TILE - (request + 1) * spare) * TILE
    within = (m % WIDTH).to(tl.int32) + tl.arange(0, TILE)
    row = first + m // WIDTH + within // WIDTH
    real = (row >= low) & (row < tl.minimum(end, high))
    owned = row < tl.where((request >= 0) & (request < requests), end, 0)
    requested = tl.broadcast_to(request, row.shape)
    seen = _keys_seen(row, requested, end - 1 - row, real & owned, batch, capacity, COMPRESSION)
    return request, row, within % WIDTH, real, seen


@triton.jit
def find_pages(
    table_row: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    limit: tl.tensor,
    KEYS: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ONE_PAGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For KEYS positions from `start`: their page ids, or -1 from `limit` on, and their places in those pages.

    ONE_PAGE promises that `start` and the page size are multiples of KEYS. The id is then one number, the first key's.
    """
    if ONE_PAGE:
        position = start
        token = start // KEYS % (PAGE_SIZE // KEYS) * KEYS + tl.arange(0, KEYS)
    else:
        position = start + tl.arange(0, KEYS)
        token = position % PAGE_SIZE
    return tl.load(table_row + (position // PAGE_SIZE).to(tl.int64) * stride, position < limit, -1), token


@triton.jit
def share_of(count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This split's contiguous run of `count` tiles. The splits are the grid's second axis."""
    split, splits, count = tl.program_id(1), tl.num_programs(1), tl.cast(count, tl.int64)
    return (split * count // splits).to(tl.int32), ((split + 1) * count // splits).to(tl.int32)
