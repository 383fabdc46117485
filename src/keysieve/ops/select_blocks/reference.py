"""The definition of `select_blocks`, given the scores."""

from collections.abc import Sequence

import torch
from torch import Tensor


def select_blocks(scores: Tensor, counts: Sequence[int], k: int, first: int = 0, local: int = 1) -> Tensor:
    """From `scores` [rows, heads, blocks], of which each row sees `counts`: the forced blocks and the best others."""
    chosen = torch.full((*scores.shape[:2], k), -1, dtype=torch.int32, device=scores.device)
    for row, count in enumerate(counts):
        block = torch.arange(count, device=scores.device)
        is_forced = (block < first) | (block >= count - local)
        forced, others = block[is_forced].expand(scores.shape[1], -1), block[~is_forced]
        best = others[scores[row][:, others].sort(descending=True, stable=True).indices[:, : k - forced.shape[1]]]
        chosen[row, :, : min(k, count)] = torch.cat([forced, best], 1).sort().values
    return chosen
