"""The token indexer's cache and selection, which all families but MiniMax-M3 share."""

from typing import Any

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.errors import UnsupportedValue
from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.integrations.transformers.forward import Call, require
from keysieve.ops.select_tokens.api import select_tokens
from keysieve.results import Selection
from keysieve.runtime import checks


def check_selectable(name: str, budget: int, candidates: int, each: int = 1) -> None:
    """A k beyond our limit is served while it takes every candidate. A candidate uses up `each` of the budget."""
    if checks.MAX_K < budget // each < candidates:
        got = f"config.{name} is {budget}, and there are {candidates * each} to select from"
        takes = f"at most {checks.MAX_K * each}, unless the context is short enough to select all"
        raise UnsupportedValue(f"{got}; keysieve takes {takes}")


def all_of(count: Tensor, k: int) -> Tensor:
    """The selection of the first `count` [...] items, as [..., k]."""
    every = torch.arange(k, dtype=torch.int32, device=count.device)
    return torch.where(every < count[..., None], every, -1)


class TokenIndex:
    """The token indexer's cache for one call."""

    def __init__(self, call: Call, keys: Tensor, positions: Tensor, capacity: int) -> None:
        """Stores `keys` [sequences, n, dim] at `positions`."""
        self.pages, self.dtype = call.pages("index", capacity, keys.shape[2], FP8_INDEX), call.dtype
        self.cache = IndexCache(self.pages.buffer)
        self.cache.write(self.pages.slots(positions), keys.flatten(0, 1))

    @staticmethod
    def check_config(config: Any, fp8: bool, budget: str = "index_topk", dim: str = "index_head_dim") -> None:
        checks.integer(f"config.{budget}", getattr(config, budget), 1, limit=checks.MAX_KEYS)
        checks.integer(f"config.{dim}", getattr(config, dim), 1, limit=checks.MAX_HEAD_DIM)
        if fp8:
            require(config, dim, FP8_INDEX.dim(), " with fp8=True")

    def select(self, q: Tensor, weights: Tensor, seen: Tensor, k: int) -> Tensor:
        """[sequences, tokens, k]. The models scale every score by one positive constant, which changes no ranking."""
        if k > checks.MAX_K:
            return all_of(seen, k)
        positions = torch.empty(*seen.shape, k, dtype=torch.int32, device=q.device)
        queries, out = q.flatten(0, 1).to(self.dtype), Selection(positions.flatten(0, 1))
        select_tokens(queries, weights.flatten(0, 1), self.cache, self.pages.batch(seen), k, out=out)
        return positions
