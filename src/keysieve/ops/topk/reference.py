"""The definition of `topk`."""

import math

import torch
from torch import Tensor

from keysieve.batch.reference import clamp, slots_of
from keysieve.results import Selection


def topk(
    scores: Tensor,
    k: int,
    *,
    lengths: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int = 1,
    requests: Tensor | None = None,
    first: int = 0,
    local: int = 0,
) -> Selection:
    """Each row's best k, in position order: its `first` and its last `local`, then by a stable descending sort."""
    rows, width = scores.shape
    positions = torch.full((rows, k), -1, dtype=torch.int32, device=scores.device)
    slots, chosen = positions.clone(), scores.new_full((rows, k), -math.inf)
    for row in range(rows):
        start = 0 if starts is None else clamp(int(starts[row]), width)
        length = clamp(width if lengths is None else int(lengths[row]), width - start)
        request = row if requests is None else int(requests[row])
        if page_table is not None:
            length = min(length, page_table.shape[1] * page_size) if 0 <= request < len(page_table) else 0
        if length:
            live = scores[row, start : start + length]
            ranked = torch.where(live.isnan(), -math.inf, live.float()) + 0.0  # the sum turns -0.0 into 0.0
            order = ranked.sort(descending=True, stable=True).indices
            if first or local:
                forced = (order < first) | (order >= length - local)
                order = torch.cat([order[forced], order[~forced]])
            best = order[:k].sort().values
            positions[row, : len(best)], chosen[row, : len(best)] = best, live[best]
            if page_table is not None:
                slots[row, : len(best)] = slots_of(page_table[request], page_size, best)
    return Selection(positions, None if page_table is None else slots, chosen)
