"""The token indexer's cache and selection, which all families but MiniMax-M3 share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.errors import UnsupportedValue
from keysieve.formats.fp8_index import FP8_INDEX
from keysieve.integrations.transformers.call import Call
from keysieve.integrations.transformers.forward import require
from keysieve.integrations.transformers.recent import Pools
from keysieve.ops.indexer.select_tokens import select_tokens
from keysieve.ops.indexer_loss.api import indexer_loss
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


class Taught(NamedTuple):
    """What an attention call had, and its `lse`. Without `slots` it attended to every key."""

    q: Tensor
    cache: LatentCache | KVCache
    slots: Tensor | None
    scale: float
    lse: Tensor


class TokenIndex:
    """The token indexer's cache for one call."""

    def __init__(self, call: Call, keys: Tensor, pools: Pools | None = None) -> None:
        """Stores `keys` [batch, n, dim]: one for each new token, or for each of `pools`."""
        self._call, self._size, self._tokens = call, 1 if pools is None else pools.size, call.step.seen
        pages, keys = call.pages("index", self._size, keys.shape[2], FP8_INDEX), keys.flatten(0, 1)
        slots = call.new_slots(pages) if pools is None else pages.slots(pools.finished, pools.sequences)
        IndexCache(pages.buffer).write(slots, keys.detach())
        self._pages = call.tracked(pages, slots, keys)
        self._cache = IndexCache(self._pages.buffer)

    @staticmethod
    def check_config(config: Any, fp8: bool, budget: str = "index_topk", dim: str = "index_head_dim") -> None:
        checks.integer(f"config.{budget}", getattr(config, budget), 1, limit=checks.MAX_KEYS)
        checks.integer(f"config.{dim}", getattr(config, dim), 1, limit=checks.MAX_HEAD_DIM)
        if fp8:
            require(config, dim, FP8_INDEX.dim(), " with fp8=True")

    def _seen(self, part: slice) -> Tensor:
        seen = self._tokens[:, part]
        return seen if self._size == 1 else seen // self._size

    def select(
        self,
        part: slice,
        q: Tensor,
        weights: Tensor,
        k: int,
        first: int = 0,
        local: int = 0,
        skipped: Tensor | None = None,
    ) -> Tensor:
        """[batch, tokens, k], with no keys for `skipped` rows.

        The models scale every score by one positive constant, which changes no ranking.
        """
        call, every, sequences = self._call, self._seen(part), self._call.step.sequences(part)
        every = every if skipped is None else every * ~skipped

        def by_scores(some: slice) -> Tensor:
            seen = every[:, some]
            if k > checks.MAX_K:
                return all_of(seen, k)
            positions = torch.empty(*seen.shape, k, dtype=torch.int32, device=q.device)
            queries, out = q[:, some].flatten(0, 1).to(call.dtype), Selection(positions.flatten(0, 1))
            batch = self._pages.batch(seen, None if sequences is None else sequences[:, some])
            select_tokens(
                queries, weights[:, some].flatten(0, 1), self._cache, batch, k, first=first, local=local, out=out
            )
            return positions

        return call.selection(part, by_scores)

    def teach(self, part: slice, index_q: Tensor, weights: Tensor, taught: Taught) -> None:
        """The loss does depend on that constant."""
        call, (heads, dim) = self._call, index_q.shape[2:]
        student = (
            index_q.flatten(0, 1).to(call.dtype),
            weights.flatten(0, 1).float() * (heads * dim) ** -0.5,
            self._cache,
        )
        batch, (q, cache, slots, scale, lse) = self._pages.batch(self._seen(part), call.step.sequences(part)), taught
        call.keep_loss(indexer_loss(*student, q, cache, batch, slots, scale=scale, lse=lse))
