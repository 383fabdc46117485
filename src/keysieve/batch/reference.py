"""The definition of the keys that a row sees, and of their slots."""

import torch
from torch import Tensor

from keysieve.batch.host import Batch
from keysieve.runtime.checks import MAX_SLOTS


def clamp(value: int, most: int) -> int:
    return max(0, min(value, most))


def keys_at_once(q: Tensor) -> int:
    """How many keys a reference should read at a time, which bounds its memory."""
    return 32768 if q.is_cuda else 1024


def rows_of(batch: Batch, rows: int, page_size: int) -> list[tuple[int, int]]:
    """Each row's request, and the number of keys that it sees."""
    capacity, compression = batch.capacity(page_size), batch.compression
    if batch.lengths.is_meta:  # for `explain`: equal requests that fill the table
        each = -(-rows // max(batch.requests, 1))
        return [
            (row // each, clamp(capacity - (each - 1 - row % each) // compression, capacity)) for row in range(rows)
        ]
    if batch.query_starts is None:
        starts = [request * rows // max(batch.requests, 1) for request in range(batch.requests + 1)]
    else:
        starts = batch.query_starts.tolist()
    visible = None if batch.visible is None else batch.visible.tolist()
    found = [(0, 0)] * rows
    for request, length in enumerate(batch.lengths.tolist()):
        tokens, end = clamp(length, (capacity + 1) * compression - 1), starts[request + 1]
        for row in range(clamp(starts[request], rows), clamp(end, rows)):
            seen = (tokens - (end - 1 - row)) // compression if visible is None else visible[row]
            found[row] = (request, clamp(seen, capacity))
    return found


def slots_of(pages: Tensor, page_size: int, positions: Tensor) -> Tensor:
    """The slots of positions, given one row of a page table. A page id that has no int32 slots gives -1."""
    page = pages[positions // page_size].long()
    return torch.where((page >= 0) & (page < MAX_SLOTS // page_size), page * page_size + positions % page_size, -1)
