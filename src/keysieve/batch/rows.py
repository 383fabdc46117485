"""Each row's place in its request, in plain PyTorch that never waits for the device."""

import torch
from torch import Tensor

from keysieve.runtime.checks import MAX_SLOTS


def owners(
    query_starts: Tensor | None, requests: int, rows: int, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's request among at least one, whether that owns it, and how many of the request's rows come after it."""
    row = torch.arange(rows, device=device)
    if query_starts is None:
        starts = torch.arange(requests + 1, device=device) * (rows // requests)
    else:
        starts = query_starts.long().contiguous()
    found = torch.searchsorted(starts, row, right=True) - 1
    request = found.clamp(0, requests - 1)
    return request, found == request, starts[request + 1] - 1 - row


def new_slots(
    table: Tensor, lengths: Tensor, query_starts: Tensor | None, rows: int, page_size: int, compression: int
) -> Tensor:
    if not table.numel():
        return table.new_full((rows,), -1, dtype=torch.int32)
    request, owned, later = owners(query_starts, len(table), rows, table.device)
    tokens = lengths[request].long().clamp(min=0) - later
    position = tokens // compression - 1
    column = position // page_size
    page = table[request, column.clamp(0, table.shape[1] - 1)].long()
    completes = owned & (tokens > 0) & (tokens % compression == 0)
    has_slot = (column < table.shape[1]) & (page >= 0) & (page < MAX_SLOTS // page_size)
    return torch.where(completes & has_slot, page * page_size + position % page_size, -1).int()
