"""The definitions of nominating blocks, and of selecting among them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from keysieve.batch.reference import slots_of
from keysieve.caches.index import IndexCache
from keysieve.formats.slots import in_cache
from keysieve.ops.select_blocks.reference import select_blocks
from keysieve.ops.topk.reference import topk
from keysieve.results import Selection
from keysieve.runtime.sizes import ceil_div


def nominate(scores: Tensor, seen: Sequence[int], count: int, block_size: int) -> Tensor:
    """From `scores` [rows, capacity], which are -inf past `seen`: the newest block, and those with the best maxima."""
    ranked = torch.where(scores.isnan(), -math.inf, scores)
    padded = torch.nn.functional.pad(ranked, (0, -scores.shape[1] % block_size), value=-math.inf)
    maxima = padded.unflatten(1, (padded.shape[1] // block_size, block_size)).amax(2) + 0.0
    return select_blocks(maxima[:, None], [ceil_div(keys, block_size) for keys in seen], count)[:, 0]


def select_among(
    q: Tensor, weights: Tensor, cache: IndexCache, pages: Tensor, seen: int, blocks: Tensor, block_size: int, k: int
) -> Selection:
    """One row's best k, each as [1, k], of those of its `seen` keys that lie in `blocks`."""
    starts = blocks[(blocks >= 0) & (blocks < ceil_div(seen, block_size))].long().unique() * block_size
    positions = (starts[:, None] + torch.arange(block_size, device=q.device)).flatten()
    positions = positions[positions < seen]
    slots = slots_of(pages, cache.page_size, positions)
    scores = (cache.read(slots).double() @ q.double().T).relu() @ weights.double()
    places, _, best = topk(torch.where(in_cache(cache.buffer, slots), scores, -math.inf).float()[None], k)
    padded = torch.nn.functional.pad(torch.stack([positions, slots]), (0, 1), value=-1).int()
    return Selection(padded[0, places], padded[1, places], best)
