"""The definition of `indexer_loss`, in fp64 and a row at a time. autograd gives its gradients."""

import math

import torch
from torch import Tensor

from keysieve.caches.index import IndexCache
from keysieve.formats.slots import in_cache
from keysieve.kernels.common.sources import Cache
from keysieve.ops.attention.reference import logits_and_values


def indexer_loss(
    index_q: Tensor,
    weights: Tensor | None,
    index_cache: IndexCache,
    q: Tensor,
    cache: Cache,
    slots: Tensor,
    scale: float,
    lse: Tensor | None = None,
) -> Tensor:
    """One row's, over its `slots` [k], or without `weights` over each KV head's [kv_heads, k]."""
    divergences = []
    for head, own in enumerate(slots.expand(len(index_q), -1) if weights is None else slots[None]):
        own = own[in_cache(cache.buffers[0], own) & in_cache(index_cache.buffer, own)]
        logits, products = (
            logits_and_values(q, [(cache, own)], scale)[0],
            index_q.double() @ index_cache.read(own).double().T,
        )
        logarithms = (logits.log_softmax(1) if lse is None else logits - lse[:, None]).detach()
        if weights is None:
            logarithms, scores = logarithms.chunk(len(index_q))[head], products[head] / math.sqrt(index_cache.dim)
        else:
            scores = weights.double() @ products.relu()
        target = logarithms.logsumexp(0).log_softmax(0)
        divergences.append((target.exp() * (target - scores.log_softmax(0))).sum())
    return torch.stack(divergences).mean()
