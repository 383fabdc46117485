"""Each row's place in its request, in plain PyTorch that never waits for the device."""

from typing import Any

import torch
from torch import Tensor

from keysieve.runtime.checks import MAX_SLOTS


def owners(
    query_starts: Tensor | None, requests: int, rows: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's request among at least one, whether that owns it, and how many of the request's rows come after it."""
    row = torch.arange(rows, device=device)
    if query_starts is None:
        each = max(rows // requests, 1)
        return (row // each).clamp_(max=requests - 1), row < rows // requests * requests, each - 1 - row % each
    starts = query_starts.long().contiguous()
    found = torch.searchsorted(starts, row, right=True) - 1
    request = found.clamp(0, requests - 1)
    return request, found == request, starts[request + 1] - 1 - row


def seen_by(batch: Any, rows: int, capacity: int | Tensor) -> tuple[Tensor, Tensor]:
    """Each row's request in a `Batch`, and the keys that it sees, as int64."""
    if not batch.requests:
        return batch.lengths.new_zeros(2, rows, dtype=torch.int64).unbind()  # type: ignore[no-any-return]
    request, owned, later = owners(batch.query_starts, batch.requests, rows, batch.lengths.device)
    if batch.visible is None:
        tokens = batch.lengths[request].long().clamp(min=0).clamp(max=(capacity + 1) * batch.compression - 1) - later
        seen = tokens if batch.compression == 1 else tokens // batch.compression
    else:
        seen = batch.visible.long().clamp(max=capacity)
    return request, (seen * owned).clamp_(min=0)


def slots_in(table: Tensor, page_size: int, request: Tensor, positions: Tensor) -> Tensor:
    """The int64 slots of `positions` [rows, n]. A negative one gives -1, and so does a page without int32 slots."""
    pages = table[request[:, None], positions.clamp(min=0) // page_size].long()
    has_slot = (positions >= 0) & (pages >= 0) & (pages < MAX_SLOTS // page_size)
    return torch.where(has_slot, pages * page_size + positions % page_size, -1)
