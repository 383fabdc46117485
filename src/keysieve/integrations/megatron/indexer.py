"""One call of a layer's indexer: its selection, and its loss as Megatron defines it."""

import math
from typing import Any

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.caches.latent import LatentCache
from keysieve.integrations.megatron.rows import Causal, as_pages, as_rows
from keysieve.integrations.megatron.share import Share
from keysieve.ops.indexer.select_tokens import select_tokens
from keysieve.ops.indexer_loss.api import indexer_loss


class Indexer:
    """`q` is [rows, batch, heads, dim], `weights` [rows, batch, heads] and `k` [keys, batch, dim].

    The ranks of `group` have the same ones. Without `use_relu`, a score is linear: the heads add up to one query.
    """

    def __init__(
        self, q: Tensor, weights: Tensor, k: Tensor, use_relu: bool, ends: Tensor, packing: Any, group: Any = None
    ) -> None:
        self._share = share = Share(group, len(q))
        self._causal = Causal(q.shape[1], len(k), ends[share.rows], packing)
        self._q, self._weights = (as_rows(share.replicated(one)[share.rows]) for one in (q, weights))
        self._cache = IndexCache(as_pages(share.replicated(k), self._causal.page_size))
        self._summed = None if use_relu else (self._weights[..., None].float() * self._q).sum(1, keepdim=True)
        self._slots: Tensor | None = None

    def select(self, k: int) -> Tensor:
        """int32 [batch, rows, k], ascending and then -1."""
        q, weights = self._q.detach(), self._weights.detach()
        if self._summed is not None:  # x = relu(x) - relu(-x), for the query's first bits and for the rest
            high = self._summed.detach().to(q.dtype)
            low = (self._summed.detach() - high).to(q.dtype)
            q = torch.cat([high, low, -high, -low], 1)
            weights = torch.ones_like(q[..., 0])
            weights[:, 2:] = -1
        self._slots = select_tokens(q, weights, self._cache, self._causal.batch, k).slots
        assert self._slots is not None
        return self._share.with_all_rows(self._causal.positions_of(self._slots))

    def loss(
        self,
        query: Tensor,
        key: Tensor,
        scale: float,
        real: Tensor | None,
        *,
        per_token: bool,
        sparse: bool,
        lse: Tensor | None = None,
    ) -> Tensor:
        """Over the selection if it is `sparse`, whose `lse` [rows, batch, heads] saves a pass, or else over all keys.

        It is the sum over the `real` rows [batch, rows], or without `per_token` their mean.
        """
        share, causal = self._share, self._causal
        student = self._q, self._weights
        if self._summed is not None:  # this form divides by √dim
            student = (self._summed * math.sqrt(self._cache.dim)).to(self._q.dtype), None  # type: ignore[assignment]
        teacher = as_rows(share.with_all_heads(query)), LatentCache(as_pages(key.detach(), causal.page_size))
        slots, lse = (self._slots, lse) if sparse else (None, None)
        lse = None if lse is None else as_rows(share.with_all_heads(lse))
        losses = indexer_loss(*student, self._cache, *teacher, causal.batch, slots, scale=scale, lse=lse)
        total = share.total(losses.sum() if real is None else losses.where(real[:, share.rows].flatten(), 0).sum())
        if per_token:
            return total
        return total / (query.shape[0] * query.shape[1] if real is None else real.sum().clamp(min=1))
