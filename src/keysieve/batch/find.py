"""`seen_by` as one launch, where its dozen steps in PyTorch would keep the GPU waiting for the host."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from keysieve.batch.device import find_rows
from keysieve.batch.parameter import BATCH, PagedBatch
from keysieve.runtime.backends import Call, FixedLaunches
from keysieve.runtime.operation import launcher
from keysieve.runtime.signature import Array, Option
from keysieve.runtime.triton_kernels import triton_launch

_TILE = 32


@triton.jit
def find_rows_kernel(
    batch: tl.tuple,
    capacity: tl.tensor,
    rows: tl.tensor,
    requests: tl.tensor,
    seen: tl.tensor,
    COMPRESSION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    request, keys = find_rows(row, rows, batch, capacity, COMPRESSION)
    tl.store(requests + row, request, row < rows)
    tl.store(seen + row, keys, row < rows)


def _launches(call: Call) -> FixedLaunches:
    arguments = PagedBatch(call.batch, call.page_size).triton_arguments()
    del arguments["table"]
    arguments |= {"requests": call.requests, "seen": call.seen, "TILE": _TILE}
    grid = [call.seen.shape[0].ceil_div(_TILE)]
    return FixedLaunches(triton_launch(call, "find rows", find_rows_kernel, grid, arguments))


_LAUNCH = launcher(
    "find_rows",
    {**dict.fromkeys(("requests", "seen"), Array("rows", written=True)), "batch": BATCH, "page_size": Option(int)},
    _launches,
)


def found_rows(batch: Any, rows: int, page_size: int) -> tuple[Tensor, Tensor]:
    """int64 [rows]: each row's request among at least one, and the keys that it sees.

    Where nothing launches, as in `explain`, they are those of one full request.
    """
    request = batch.lengths.new_zeros(rows, dtype=torch.int64)
    seen = torch.full_like(request, batch.capacity(page_size))
    _LAUNCH(request, seen, batch, page_size)
    return request, seen
