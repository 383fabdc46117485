"""The checks of `indexer_loss`."""

import torch

from keysieve.batch.host import check_batch, check_extent
from keysieve.caches.index import check_index_queries
from keysieve.caches.kv import KVCache
from keysieve.caches.latent import LatentCache
from keysieve.errors import UnsupportedValue
from keysieve.kernels.common.sources import dims
from keysieve.ops.attention.shared import check_queries, check_scale
from keysieve.runtime import checks
from keysieve.runtime.signature import Arguments


def check(args: Arguments) -> None:
    index_q, weights, index_cache, q, cache, batch, slots, scale, lse, block_size = args
    check_index_queries(index_q, index_cache, "index_")
    rows, device = index_q.shape[0], index_q.device
    checks.optional_tensor("weights", weights, index_q.shape[:2], checks.FLOATS, device)
    checks.instance("cache", cache, LatentCache, KVCache)
    checks.on_device("cache", cache.buffers[0], device)
    check_queries(q, cache, "the ")
    checks.tensor("q", q, (rows, "heads", "dim"), (q.dtype,), device)
    checks.integer("q's heads", q.shape[1], 1)
    if cache.page_size != index_cache.page_size:
        got = f"cache has pages of {cache.page_size} and index_cache of {index_cache.page_size}"
        raise UnsupportedValue(f"{got}; they share their slots, so it takes one page size")
    kv_heads = dims(cache)[0]
    if weights is None and index_q.shape[1] != kv_heads:
        got = f"index_q has {index_q.shape[1]} heads and weights is None"
        raise ValueError(f"{got}; that form takes one for each of the cache's {kv_heads} KV heads")
    check_batch(batch, q)
    check_extent(rows, batch.requests, batch.query_starts is not None, batch.capacity(cache.page_size))
    if slots is not None:
        by_head = weights is None and checks.is_tensor("slots", slots).dim() == 3
        checks.tensor("slots", slots, (rows, kv_heads, "k") if by_head else (rows, "k"), checks.INTEGERS, device)
    check_scale(scale, cache)
    checks.optional_tensor("lse", lse, q.shape[:2], (torch.float32,), device)
    if block_size is not None:
        checks.integer("block_size", block_size, 1, limit=checks.MAX_BLOCK_SIZE)
        if slots is None:
            raise ValueError(f"block_size is {block_size}, but slots is None; it takes the blocks there")
