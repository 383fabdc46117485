"""Each row's place in its request, in plain PyTorch that never waits for the device."""

import torch
from torch import Tensor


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
