"""Where each row's key goes, as an operation."""

import torch
import triton
import triton.language as tl

from keysieve.batch.device import find_rows
from keysieve.batch.rows import owners
from keysieve.runtime import checks
from keysieve.runtime.backends import Backend, Call, FixedLaunches, reference
from keysieve.runtime.operation import Operation
from keysieve.runtime.signature import Arguments, Array, Option
from keysieve.runtime.triton_kernels import triton_launch, with_stride

LONGEST = tl.constexpr(checks.MAX_SLOTS - 1)  # a length is clamped to it
ROWS_AT_ONCE = tl.constexpr(32)


@triton.jit
def new_slots_kernel(
    table: tl.tensor,
    table_strides: tl.tuple,
    columns: tl.tensor,
    batch: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    LAST_PAGE: tl.constexpr,
    COMPRESSION: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS_AT_ONCE + tl.arange(0, ROWS_AT_ONCE)
    request, tokens = find_rows(row, rows, batch, LONGEST, 1)
    position = tokens // COMPRESSION - 1
    column = position // PAGE_SIZE
    completes = (tokens > 0) & (tokens % COMPRESSION == 0) & (column < columns)
    page = tl.load(
        table + request.to(tl.int64) * table_strides[0] + column.to(tl.int64) * table_strides[1], completes, -1
    )
    slot = page.to(tl.int32) * PAGE_SIZE + position % PAGE_SIZE
    tl.store(out + row, tl.where((page >= 0) & (page <= LAST_PAGE), slot, -1), row < rows)


def _prepare(call: Call) -> FixedLaunches:
    (requests, columns), (rows,) = call.table.shape, call.out.shape
    arguments = {
        "table": call.table,
        "columns": columns,
        "batch": (requests, *with_stride(call.lengths), *with_stride(call.starts), *with_stride(None)),
        "out": call.out,
        "rows": rows,
        "PAGE_SIZE": call.page_size,
        "LAST_PAGE": checks.MAX_SLOTS // call.page_size - 1,
        "COMPRESSION": call.compression,
    }
    grid = (rows.ceil_div(ROWS_AT_ONCE.value),)
    return FixedLaunches(triton_launch(call, "find slots", new_slots_kernel, grid, arguments))


def _by_reference(args: Arguments) -> None:
    table, lengths, starts, page_size, compression, out = args
    if not table.numel():
        out.fill_(-1)
        return
    request, owned, later = owners(starts, len(table), len(out), table.device)
    tokens = lengths[request].long().clamp(0, LONGEST.value) - later
    position = tokens // compression - 1
    column = position // page_size
    page = table[request, column.clamp(0, table.shape[1] - 1)].long()
    completes = owned & (tokens > 0) & (tokens % compression == 0)
    has_slot = (column < table.shape[1]) & (page >= 0) & (page < checks.MAX_SLOTS // page_size)
    out.copy_(torch.where(completes & has_slot, page * page_size + position % page_size, -1))


NEW_SLOTS = Operation(
    "new_slots",
    {
        "table": Array("requests columns"),
        "lengths": Array("requests"),
        "starts": Array("requests+1", optional=True),
        "page_size": Option(int),
        "compression": Option(int),
        "out": Array("rows", written=True),
    },
    None,  # `Batch.new_slots` has checked them, to allocate the result
    [Backend("portable", _prepare), reference(_by_reference)],
)
